"""Norms, largest entries and clamp counts for many tensors at once.

Small CPU tensors are pooled in one vector and reduced by segment, in float64. The others are
reduced where they live, and each reading moves one vector per device to the host.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import private

POOL_LIMIT = 8192  # entries; above this a call of its own costs a tensor less than the copy
TINY_LIMIT = 128  # entries in all
BLOCK = 4096  # a float32 sum of squares is accurate over this many entries, but not over millions
_FULL = (torch.float32, torch.float64)
# While the largest entry is in this range, squares and their sum neither overflow nor vanish.
_SAFE_FLOAT32, _SAFE_FLOAT64 = (1e-15, 1e14), (1e-140, 1e140)


class Reading(NamedTuple):
    """One number for each tensor. A norm is NaN or inf only if an entry is."""

    norms: list[float]
    peaks: list[float]


def _entries(tensor: Tensor) -> Tensor:
    """A dense, real, full-precision tensor with the same norm and largest magnitude."""
    if tensor.layout is not torch.strided:
        tensor = tensor.to_sparse_coo().coalesce().values()
    if tensor.dtype not in _FULL:
        tensor = tensor.abs() if tensor.is_complex() else tensor.float()
    return tensor if tensor.numel() else tensor.new_zeros(1)


def _cpu_norm(tensor: Tensor) -> float:
    flat = tensor.reshape(-1)
    blocks, rest = divmod(len(flat), BLOCK)
    whole = flat[:-rest] if rest else flat
    parts = torch.linalg.vector_norm(whole.view(blocks, BLOCK), dim=1).tolist()
    if rest:
        parts.append(torch.linalg.vector_norm(flat[-rest:]).item())
    return math.hypot(*parts)


def _cpu_peak(tensor: Tensor) -> float:
    low, high = tensor.aminmax()  # ten times faster than the inf-norm kernel
    return max(abs(low.item()), abs(high.item()))


def _to_host(scalars: list[Tensor]) -> list[float]:
    return torch.stack(scalars).tolist()


def _norms(tensors: list[Tensor], also: list[Tensor]) -> list[float]:
    """The norms of tensors on one device, then the scalars ``also``, in one transfer."""
    if tensors[0].is_cpu:
        return [*map(_cpu_norm, tensors), *map(float, also)]
    return _to_host(private.norms(tensors, 2, torch.float64 if tensors[0].is_cuda else None) + also)


def _norms_and_peaks(tensors: list[Tensor]) -> list[tuple[float, float]]:
    if tensors[0].is_cpu:  # both while a tensor is in the cache
        return [(_cpu_norm(tensor), _cpu_peak(tensor)) for tensor in tensors]
    found = _norms(tensors, private.norms(tensors, math.inf, None))
    return list(zip(found[: len(tensors)], found[len(tensors) :], strict=True))


def careful_norm(tensor: Tensor) -> float:
    """Slow, but right for entries of any size."""
    values = _entries(tensor).cpu().double()
    peak = float(values.abs().max())
    return peak * float((values / peak).norm()) if 0 < peak < math.inf else peak


class Meter:
    """Measures lists of tensors that are shaped like ``params``: their values or gradients."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self._count = len(params)
        self._pooled: list[int] = []
        self._extreme: list[int] = []  # in the last reading, too large or small to square
        self._devices: dict[torch.device, list[int]] = {}
        for i, param in enumerate(params):
            dense = param.layout is torch.strided and param.dtype in _FULL
            if param.is_cpu and dense and 0 < param.numel() <= POOL_LIMIT:
                self._pooled.append(i)
            else:
                self._devices.setdefault(param.device, []).append(i)
        self._sizes = np.array([params[i].numel() for i in self._pooled], dtype=np.intp)
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._tiny: list[slice] = []
        if not self._devices and self._sizes.sum() <= TINY_LIMIT:
            spans = zip(self._starts.tolist(), self._sizes.tolist(), strict=True)
            self._tiny = [slice(start, start + size) for start, size in spans]
        self._double = any(params[i].dtype is torch.float64 for i in self._pooled)

    def _flat(self, tensors: Sequence[Tensor]) -> Tensor:
        small = [tensors[i] for i in self._pooled] if self._devices else tensors
        return private.flatten([t if t.layout is torch.strided else t.to_dense() for t in small])

    def _pool(self, tensors: Sequence[Tensor]) -> np.ndarray:
        return self._flat(tensors).numpy()

    def _read_tiny(self, tensors: Sequence[Tensor]) -> Reading | None:
        """For a handful of finite numbers, plain Python beats the overhead of numpy calls."""
        entries = list(map(abs, self._flat(tensors).tolist()))
        parts = [entries[part] for part in self._tiny]
        if math.isfinite(sum(entries)):
            return Reading([math.hypot(*part) for part in parts], list(map(max, parts)))
        return None

    def _spread(self, pooled: list[float]) -> list[float]:
        if not self._devices:
            return pooled
        values = [0.0] * self._count
        for i, value in zip(self._pooled, pooled, strict=True):
            values[i] = value
        return values

    def _pooled_norms(self, flat: np.ndarray) -> list[float]:
        if self._double:
            with np.errstate(over="ignore", under="ignore"):
                return np.sqrt(np.add.reduceat(np.square(flat), self._starts)).tolist()
        return np.sqrt(np.add.reduceat(np.square(flat, dtype=np.float64), self._starts)).tolist()

    def _mend(self, i: int, tensor: Tensor, norm: float, peak: float, wide: bool) -> float:
        """``wide`` says that the norm was summed in float64."""
        if peak == 0 or not math.isfinite(peak):
            return peak
        low, high = _SAFE_FLOAT64 if wide else _SAFE_FLOAT32
        if low < peak < high:
            return norm
        self._extreme.append(i)
        return careful_norm(tensor)

    def read(self, tensors: Sequence[Tensor]) -> Reading:
        """Norms and largest magnitudes, with one transfer per device."""
        self._extreme = []
        if self._tiny and (reading := self._read_tiny(tensors)):
            return reading
        norms: list[float] = []
        peaks: list[float] = []
        if self._pooled:
            flat = self._pool(tensors)
            norms = self._pooled_norms(flat)
            peaks = np.maximum.reduceat(np.abs(flat), self._starts).tolist()
            if self._double:
                norms = [
                    self._mend(i, tensors[i], norm, peak, wide=True)
                    for i, norm, peak in zip(self._pooled, norms, peaks, strict=True)
                ]
        norms, peaks = self._spread(norms), self._spread(peaks)
        for device, indices in self._devices.items():
            found = _norms_and_peaks([_entries(tensors[i]) for i in indices])
            for i, (norm, peak) in zip(indices, found, strict=True):
                norms[i] = self._mend(i, tensors[i], norm, peak, wide=device.type == "cuda")
                peaks[i] = peak
        return Reading(norms, peaks)

    def count_above(
        self, tensors: Sequence[Tensor], limits: dict[int, float]
    ) -> tuple[list[float], dict[int, Tensor]]:
        """Entries beyond ``limits[i]``. Counts on a device stay there until ``finish``."""
        counts: list[float] = [0.0] * len(self._pooled)
        if any(i in limits for i in self._pooled):
            flat = self._pool(tensors)
            bounds = np.array([limits.get(i, math.inf) for i in self._pooled], dtype=flat.dtype)
            above = np.abs(flat) > np.repeat(bounds, self._sizes)
            counts = np.add.reduceat(above, self._starts, dtype=np.intp).tolist()
        counts, waiting = self._spread(counts), {}
        for indices in self._devices.values():
            for i in filter(limits.__contains__, indices):
                entries = _entries(tensors[i])
                if entries.is_cpu:  # numpy counts twice as fast
                    values = entries.numpy()
                    counts[i] = int(np.count_nonzero(values > limits[i])) + int(
                        np.count_nonzero(values < -limits[i])
                    )
                else:
                    waiting[i] = torch.count_nonzero(entries.abs() > limits[i])
        return counts, waiting

    def finish(
        self,
        values: Sequence[Tensor],
        grads: Sequence[Tensor] = (),
        changed: Collection[int] = (),
        waiting: Mapping[int, Tensor] | None = None,
    ) -> tuple[list[float], dict[int, float], dict[int, float]]:
        """Norms of the values and of the changed gradients, and the counts that were waiting.

        All with one transfer per device.
        """
        if self._tiny:
            norms = self.read(values).norms
            after = self.read(grads).norms if changed else []
            return norms, {i: after[i] for i in changed}, {}
        norms = self._spread(self._pooled_norms(self._pool(values)) if self._pooled else [])
        effective: dict[int, float] = {}
        counts: dict[int, float] = {}
        if changed and any(i in changed for i in self._pooled):
            pooled = zip(self._pooled, self._pooled_norms(self._pool(grads)), strict=True)
            effective = {i: norm for i, norm in pooled if i in changed}
        for indices in self._devices.values():
            again = [i for i in indices if i in changed]
            counted = {i: waiting[i] for i in indices if i in waiting} if waiting else {}
            tensors = [values[i] for i in indices] + [grads[i] for i in again]
            found = iter(_norms(list(map(_entries, tensors)), list(counted.values())))
            for i in indices:
                norms[i] = next(found)
            effective.update({i: next(found) for i in again})
            counts.update({i: next(found) for i in counted})
        if self._devices or self._double:  # squares may have overflowed or vanished
            norms = [careful_norm(values[i]) if x == math.inf else x for i, x in enumerate(norms)]
            effective.update({i: careful_norm(grads[i]) for i in self._extreme if i in changed})
        return norms, effective, counts
