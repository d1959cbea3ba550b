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
    """Parameters are copied before the update, and optimizer state too where there is a risk.

    Where there is none, a large model does without the copy and relies on the last snapshot.
    """

    def __init__(self, gradients: Gradients, backend: Backend, rules: list[Rule]) -> None:
        self.gradients, self.backend, self.rules = gradients, backend, rules
        self.states: list[Any] | None = None
        self.copied = False
        self._settings: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._counts: list[float] = []
        self._waiting: dict[int, Tensor] = {}
        self._received: dict[int, Tensor] = {}
        self._changed: set[int] = set()  # gradients that the update rule may not get as measured
        self._norms: list[float] = []
        self._peaks: list[float] = []

    def clip(self, max_norm: float | None) -> None:
        """Apply the guard's own clip, and count what the optimizer's clamp is about to cut."""
        gradients = self.gradients
        self._norms, self._peaks = gradients.limit(self.rules, max_norm)
        self._counts, self._waiting, self._received = [], {}, {}
        limits = {}
        rescaled = self._norms is not gradients.norms
        self._changed = {i for i, rule in enumerate(self.rules) if rescaled or not rule.familiar}
        for i, (_, clamp, tensor_norm, hidden, _) in enumerate(self.rules):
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
            self._changed.update(limits)
            self._counts, self._waiting = gradients.meter.count_above(gradients.current(), limits)

    def _risky(self) -> bool:
        largest = max(self._peaks, default=0.0)
        rate = max(self.rules, default=Rule()).lr
        return self.gradients.has_float16 or not max(largest, 1.0) * max(rate, 1.0) < RISKY

    def run(self, keep_state: bool, lr_scale: float, has_snapshot: bool) -> None:
        gradients, backend = self.gradients, self.backend
        keep_state = keep_state or self._risky()
        self.copied = (
            keep_state
            or lr_scale < 1
            or not (has_snapshot and gradients.large and gradients.param_norm < RISKY)
            or not all(rule.familiar for rule in self.rules)
        )
        if self.copied:
            gradients.keep_values()
        else:
            gradients.before = []
        if keep_state:
            self.states = [duplicate(backend.state(param)) for param in gradients.params]
            self._settings = [(group, dict(group)) for group in backend.settings(gradients.params)]
        backend.update(gradients.params, self._peaks)
        if self._changed:  # an unfamiliar optimizer may assign to .data, not write into it
            gradients.values = [param.data for param in gradients.params]
        if lr_scale < 1:
            # Shortening the step itself works for any optimizer and leaves its settings alone.
            for value, old in zip(gradients.values, gradients.before, strict=True):
                value.copy_(torch.where(value == old, old, old + (value - old) * lr_scale))

    def finish(self) -> tuple[list[float], list[float], list[float]]:
        """Effective norms, clamp counts and parameter norms. Raises if the update overflowed."""
        gradients = self.gradients
        grads = gradients.current() if self._changed else []
        for i, received in self._received.items():
            grads[i] = received
        param_norms, changed, counts = gradients.meter.finish(
            gradients.values, grads, self._changed, self._waiting
        )
        for i, count in counts.items():
            self._counts[i] = count
        gradients.param_norm = sum(param_norms)
        if self.states is not None or not math.isfinite(gradients.param_norm):
            broken = [
                dotted(name)
                for i, name in enumerate(gradients.names)
                if self._broke(i, param_norms)
            ]
            if broken:
                evidence = f"the update overflowed {some(broken)} or its optimizer state"
                raise Aborted(unusable("nonfinite", evidence))
        effective = gradients.norms
        if changed:
            effective = [changed.get(i, norm) for i, norm in enumerate(effective)]
        return effective, self._counts, param_norms

    def _broke(self, i: int, param_norms: list[float]) -> bool:
        if not self.copied:
            return not math.isfinite(param_norms[i])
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
