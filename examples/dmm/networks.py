"""The networks of the Deep Markov Model (Krishnan, Shalit and Sontag, 2017)."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import torch
from pyro.distributions.transforms import affine_autoregressive
from torch import Tensor, nn
from torch.nn.functional import softplus

KEYS = 88


@dataclass(frozen=True)
class Sizes:
    """Layer widths. The defaults are those of Pyro's tutorial."""

    latent: int = 100
    emission: int = 100
    transition: int = 200
    rnn: int = 600
    iaf: int = 100


def mlp(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise(widths):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class Transition(nn.Module):
    """Mean and scale of p(z_t | z_{t-1}): a gate mixes a linear map with a nonlinear proposal."""

    def __init__(self, latent: int, hidden: int) -> None:
        super().__init__()
        self.gate = mlp(latent, hidden, latent)
        self.proposal = mlp(latent, hidden, latent)
        self.linear = nn.Linear(latent, latent)
        self.scale = nn.Linear(latent, latent)
        nn.init.eye_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        gate, proposal = self.gate(z).sigmoid(), self.proposal(z)
        loc = (1 - gate) * self.linear(z) + gate * proposal
        return loc, softplus(self.scale(proposal.relu()))


class Combiner(nn.Module):
    """Mean and scale of q(z_t | z_{t-1}, x_{t:T}), given the RNN's summary of x_{t:T}."""

    def __init__(self, latent: int, hidden: int) -> None:
        super().__init__()
        self.lift = nn.Linear(latent, hidden)
        self.loc = nn.Linear(hidden, latent)
        self.scale = nn.Linear(hidden, latent)

    def forward(self, z: Tensor, summary: Tensor) -> tuple[Tensor, Tensor]:
        mixed = (self.lift(z).tanh() + summary) / 2
        return self.loc(mixed), softplus(self.scale(mixed))


class DMM(nn.Module):
    """All that is learned. ``stepwise`` and ``packed`` each build a model and a guide on it."""

    def __init__(self, sizes: Sizes | None = None, num_iafs: int = 0) -> None:
        super().__init__()
        sizes = sizes or Sizes()
        self.emitter = mlp(sizes.latent, sizes.emission, sizes.emission, KEYS)
        self.trans = Transition(sizes.latent, sizes.transition)
        self.combiner = Combiner(sizes.latent, sizes.rnn)
        self.rnn = nn.RNN(KEYS, sizes.rnn, nonlinearity="relu", batch_first=True)
        self.iafs = nn.ModuleList(
            affine_autoregressive(sizes.latent, hidden_dims=[sizes.iaf]) for _ in range(num_iafs)
        )
        self.z_0 = nn.Parameter(torch.zeros(sizes.latent))
        self.z_q_0 = nn.Parameter(torch.zeros(sizes.latent))
        self.h_0 = nn.Parameter(torch.zeros(sizes.rnn))
