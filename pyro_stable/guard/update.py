"""One update that can be taken back."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .. import private
from ..text import some
from .backend import Backend, Rule
from .gradients import Gradients
from .groups import dotted
from .policy import Verdict, unusable
from .snapshots import all_finite, duplicate

RISKY = 1e15  # from here on, a gradient entry times a learning rate may overflow its square


class Aborted(Exception):
    """The update must not stand."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


class Update:
    """Parameters are copied before every update, optimizer state only where there is a risk."""

    def __init__(self, gradients: Gradients, backend: Backend, rules: list[Rule]) -> None:
        self.gradients, self.backend, self.rules = gradients, backend, rules
        self.states: list[Any] | None = None
        self._settings: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._counts: list[float] = []
        self._waiting: dict[int, Tensor] = {}
        self._received: dict[int, Tensor] = {}
        self._norms: list[float] = []
        self._peaks: list[float] = []

    def clip(self, max_norm: float | None) -> None:
        """Apply the guard's own clip, and count what the optimizer's clamp is about to cut."""
        gradients = self.gradients
        self._norms, self._peaks = gradients.limit(self.rules, max_norm)
        self._counts, self._waiting, self._received = [], {}, {}
        limits = {}
        for i, (_, clamp, tensor_norm, hidden) in enumerate(self.rules):
            # This is the factor by which torch's clip_grad_norm_ scales.
            shrink = (
                1.0 if tensor_norm == math.inf else min(1, tensor_norm / (self._norms[i] + 1e-6))
            )
            if self._peaks[i] * shrink > clamp:
                limits[i] = clamp / shrink
            if hidden and (grad := gradients.params[i].grad) is not None:
                copy = grad * shrink
                self._received[i] = copy.clamp_(-clamp, clamp) if i in limits else copy
        if limits:
            self._counts, self._waiting = gradients.meter.count_above(gradients.current(), limits)

    def _risky(self) -> bool:
        largest = max(self._peaks, default=0.0)
        rate = max(self.rules, default=Rule()).lr
        return self.gradients.low_precision or not max(largest, 1.0) * max(rate, 1.0) < RISKY

    def run(self, keep_state: bool, lr_scale: float) -> None:
        gradients, backend = self.gradients, self.backend
        gradients.keep_values()
        if keep_state or self._risky():
            self.states = [duplicate(backend.state(param)) for param in gradients.params]
            self._settings = [(group, dict(group)) for group in backend.settings(gradients.params)]
        backend.update(gradients.params, self._peaks)
        if not backend.clamps_only:  # an optimizer may assign to .data instead of writing into it
            gradients.values = [param.data for param in gradients.params]
        if lr_scale < 1:
            # Shortening the step itself works for any optimizer and leaves its settings alone.
            for value, old in zip(gradients.values, gradients.before, strict=True):
                value.copy_(torch.where(value == old, old, old + (value - old) * lr_scale))

    def finish(self) -> tuple[list[float], list[float], list[float]]:
        """Effective norms, clamp counts and parameter norms. Raises if the update overflowed."""
        gradients = self.gradients
        batches = [gradients.values]
        if not (self.backend.clamps_only and self._norms is gradients.norms and not self._counts):
            batches.append(gradients.current())
            for i, received in self._received.items():
                batches[1][i] = received
        param_norms, *effective = gradients.meter.finish(batches, self._counts, self._waiting)
        if self.states is not None or not math.isfinite(sum(param_norms)):
            broken = [
                dotted(name)
                for i, name in enumerate(gradients.names)
                if self._broke(i, param_norms)
            ]
            if broken:
                evidence = f"the update overflowed {some(broken)} or its optimizer state"
                raise Aborted(unusable("nonfinite", evidence))
        return effective[0] if effective else gradients.norms, self._counts, param_norms

    def _broke(self, i: int, param_norms: list[float]) -> bool:
        value, old = self.gradients.values[i], self.gradients.before[i]
        if not math.isfinite(param_norms[i]) and bool((old.isfinite() & ~value.isfinite()).any()):
            return True
        state = self.backend.state(self.gradients.params[i])
        return self.states is not None and not all_finite(state) and all_finite(self.states[i])

    def undo(self) -> None:
        """Without a copy of the optimizer state, whatever turned non-finite in it starts afresh."""
        gradients = self.gradients
        private.foreach("copy_", [param.data for param in gradients.params], gradients.before)
        for group, saved in self._settings:
            group.update(saved)
        for i, param in enumerate(gradients.params):
            if self.states is not None:
                self.backend.set_state(param, self.states[i])
            elif not all_finite(self.backend.state(param)):
                self.backend.set_state(param, None)
