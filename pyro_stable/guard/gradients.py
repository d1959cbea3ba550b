"""A step's parameters and gradients: arranged by group, measured, and clipped."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from .. import private
from ..report import Groups
from ..text import some
from .backend import Rule
from .groups import dotted
from .measure import Meter

LARGE = 1_000_000  # entries; from here on, copying the parameters shows in the time of a step


def unshare(params: Sequence[Tensor]) -> list[Tensor]:
    """The gradients, made safe to change in place: autograd may give two parameters one buffer."""
    grads, seen = [], set()
    for param in params:
        if (grad := param.grad) is not None:
            if grad.layout is torch.strided:
                address = grad.untyped_storage().data_ptr()
                if address in seen:
                    grad = param.grad = grad.clone()
                seen.add(address)
            grads.append(grad)
    return grads


def rescale(params: Sequence[Tensor], factor: float) -> None:
    grads = unshare(params)
    if factor > 1e-30:
        private.foreach("mul_", grads, factor)
    else:  # the factor itself could vanish in float32
        for grad in grads:
            wide = grad.cpu().to(torch.complex128 if grad.is_complex() else torch.float64)
            grad.copy_(wide * factor)


def _norm(norms: Sequence[float]) -> float:
    return math.nan if math.isnan(sum(norms)) else math.hypot(*norms)  # hypot lets inf hide a NaN


class Gradients:
    """Built once, and kept for as long as steps use the same parameters."""

    def __init__(self, named: Mapping[str, Tensor], group_of: Callable[[str], str]) -> None:
        self._given = list(named)
        self._identity = self._identify(named)
        members: dict[str, list[str]] = {}
        for name in named:
            members.setdefault(group_of(name), []).append(name)
        self.groups = tuple(sorted(members))
        self.names = [name for group in self.groups for name in sorted(members[group])]
        self.params = [named[name] for name in self.names]
        self.values = [param.data for param in self.params]
        self.before: list[Tensor] = []  # the values before the update
        self.has_float16 = any(param.dtype is torch.float16 for param in self.params)
        self.large = sum(param.numel() for param in self.params) > LARGE
        self.param_norm = math.nan  # after the last update
        self.meter = Meter(self.params)
        ends = list(accumulate(len(members[group]) for group in self.groups))
        self._slices = [slice(a, b) for a, b in zip([0, *ends], ends, strict=False)]
        self._sizes = [max(1, sum(p.numel() for p in self.params[part])) for part in self._slices]
        self.norms: list[float] = []
        self.peaks: list[float] = []
        self.norm = 0.0

    @staticmethod
    def _identify(named: Mapping[str, Tensor]) -> list[tuple[int, int]]:
        # Module.to() keeps a parameter and swaps its memory.
        return [(id(p), 0 if p.is_sparse else p.data_ptr()) for p in named.values()]

    def fits(self, named: Mapping[str, Tensor]) -> bool:
        return list(named) == self._given and self._identify(named) == self._identity

    def current(self) -> list[Tensor]:
        """The gradients, with zeros for those that are missing."""
        return [torch.zeros_like(p) if (grad := p.grad) is None else grad for p in self.params]

    def measure(self) -> None:
        self.norms, self.peaks = self.meter.read(self.current())
        self.norm = _norm(self.norms)

    def unmeasured(self) -> None:
        """The forward pass failed, so there is no gradient to speak of."""
        self.norms = self.peaks = [math.nan] * len(self.params)
        self.norm = math.nan

    def group_norms(self) -> dict[str, float]:
        return {
            g: _norm(self.norms[part]) for g, part in zip(self.groups, self._slices, strict=True)
        }

    def culprits(self) -> str:
        """The parameters with non-finite gradients, or else the one with the largest."""
        pairs = list(zip(self.names, self.norms, strict=True))
        bad = [dotted(name) for name, norm in pairs if not math.isfinite(norm)]
        if bad:
            return f" in {some(bad)}"
        return f", largest in {some([dotted(max(pairs, key=lambda x: x[1])[0])])}" if pairs else ""

    def infinities_are_clamped(self, rules: list[Rule]) -> bool:
        """Rescaling by a norm turns inf into NaN, so only a clamp that comes first will do."""
        return all(
            norm < math.inf or (rule.clamp < math.inf and rule.max_norm == math.inf)
            for norm, rule in zip(self.norms, rules, strict=True)
        )

    def limit(self, rules: list[Rule], max_norm: float | None) -> tuple[list[float], list[float]]:
        """Rescale all gradients together to at most ``max_norm``. Returns their norms and peaks."""
        norms, peaks, norm = self.norms, self.peaks, self.norm
        if max_norm is None or norm <= max_norm:
            return norms, peaks
        if norm == math.inf:
            unshare(self.params)
            for param, rule, peak in zip(self.params, rules, peaks, strict=True):
                if peak == math.inf and param.grad is not None:
                    param.grad.clamp_(-rule.clamp, rule.clamp)
            norms, peaks = self.meter.read(self.current())
            norm = _norm(norms)
        factor = min(1.0, max_norm / norm)
        rescale(self.params, factor)
        return [x * factor for x in norms], [x * factor for x in peaks]

    def keep_values(self) -> None:
        if self.before:
            private.foreach("copy_", self.before, self.values)
        else:
            self.before = [value.clone() for value in self.values]

    def by_group(
        self, effective: list[float] | None, clamped: list[float] | None, param_norms: list[float]
    ) -> Groups:
        norm = math.hypot if math.isfinite(self.norm + sum(param_norms)) else lambda *x: _norm(x)
        row: list[float] = []
        for part, size in zip(self._slices, self._sizes, strict=True):
            raw = norm(*self.norms[part])
            row += (
                raw,
                raw if effective is self.norms else norm(*effective[part]) if effective else 0.0,
                sum(clamped[part]) / size if clamped else 0.0,
                max(self.peaks[part]) if raw == raw else raw,
                norm(*param_norms[part]),
            )
        return Groups(self.groups, row)
