"""The tutorial's form: one ``z_t`` and one ``obs_x_t`` site per time step, with masked padding.

It is the slower form, and the one that takes flows, local parallel sampling, TMC and the JIT.
"""

from __future__ import annotations

from typing import Any, cast

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from pyro_stable.rnn import detach_every, truncate

from .networks import DMM


def _live(t: int, lengths: Tensor) -> Any:
    """Masks the sequences that have ended by step ``t``."""
    return poutine.mask(mask=cast(torch.BoolTensor, t < lengths))


class Stepwise:
    """Model and guide. Both take padded notes, descending lengths and the annealing factor.

    With ``fixed_shape`` the RNN also runs over the padding, so that a trace fits every batch.
    """

    def __init__(
        self, dmm: DMM, detach_every: int | None = None, fixed_shape: bool = False
    ) -> None:
        self.dmm, self.every, self.fixed_shape = dmm, detach_every, fixed_shape
        truncate(dmm.rnn, every=detach_every)

    def model(self, notes: Tensor, lengths: Tensor, annealing: Any = 1.0) -> None:
        dmm = self.dmm
        pyro.module("dmm", dmm)
        z: Tensor = dmm.z_0
        with pyro.plate("sequences", len(notes)):
            for t in pyro.markov(range(notes.size(1))):
                with _live(t, lengths):
                    with poutine.scale(scale=annealing):
                        z = pyro.sample(f"z_{t + 1}", dist.Normal(*dmm.trans(z)).to_event(1))
                    keys = dist.Bernoulli(logits=dmm.emitter(z))
                    pyro.sample(f"obs_x_{t + 1}", keys.to_event(1), obs=notes[:, t])

    def guide(self, notes: Tensor, lengths: Tensor, annealing: Any = 1.0) -> None:
        dmm = self.dmm
        pyro.module("dmm", dmm)
        z: Tensor = dmm.z_q_0
        summaries = self._summaries(notes, lengths).unbind(1)
        with pyro.plate("sequences", len(notes)), poutine.scale(scale=annealing):
            for t in pyro.markov(range(len(summaries))):
                q = dist.Normal(
                    *dmm.combiner(detach_every(z, t, self.every), summaries[t])
                ).to_event(1)
                if dmm.iafs:
                    q = dist.TransformedDistribution(q, list(dmm.iafs))
                with _live(t, lengths):
                    z = pyro.sample(f"z_{t + 1}", q)

    def _summaries(self, notes: Tensor, lengths: Tensor) -> Tensor:
        time = torch.arange(notes.size(1), device=notes.device)
        sequences = torch.arange(len(notes), device=notes.device)[:, None]
        mirror = (lengths[:, None] - 1 - time).clamp(min=0)
        backwards = notes[sequences, mirror]
        h_0 = self.dmm.h_0.expand(1, len(notes), -1).contiguous()
        if self.fixed_shape:
            states = self.dmm.rnn(backwards, h_0)[0]
        else:
            packed = pack_padded_sequence(backwards, lengths.cpu(), batch_first=True)
            states = pad_packed_sequence(self.dmm.rnn(packed, h_0)[0], batch_first=True)[0]
        return states[sequences, mirror] * (time < lengths[:, None])[..., None]
