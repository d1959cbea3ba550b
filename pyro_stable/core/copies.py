"""Copies optimizer state into a snapshot and back, compactly if the model is large."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .norms import POOL_LIMIT

LARGE_MODEL = 1_000_000  # From this many entries on, copies cost noticeable time and memory.
_HALF_THE_SIZE = {torch.float32: torch.bfloat16, torch.float64: torch.float32}
_ROUNDED = ("exp_avg", "exp_avg_sq", "momentum_buffer")  # Other state may hold weights.


def clone_state(value: Any) -> Any:
    """Copy nested optimizer state so that the copy shares no tensor with it."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        return {key: clone_state(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(clone_state, value))
    return value


def _is_moment(key: str, value: Any, param: Tensor) -> bool:
    """Return whether an item of state has an entry for each of its parameter's."""
    return isinstance(value, Tensor) and key != "step" and value.shape == param.shape


class Storage(NamedTuple):
    """How snapshots are kept.

    Attributes:
        is_compact: The moments of large tensors are kept at half their size, in one snapshot only.
    """

    on_host: bool = False
    is_compact: bool = False

    def shrinks(self, param: Tensor) -> bool:
        return self.is_compact and param.numel() > POOL_LIMIT

    def copy_value(self, param: Tensor) -> Tensor:
        return param.detach().to("cpu", copy=True) if self.on_host else param.detach().clone()

    def copy_state(self, param: Tensor, state: dict[str, Any] | None) -> dict[str, Any] | None:
        if state is None or not (self.on_host or self.shrinks(param)):
            return clone_state(state)
        device = "cpu" if self.on_host else None
        small = _HALF_THE_SIZE.get(param.dtype) if self.shrinks(param) else None
        return {
            key: value.detach().to(
                device, small if _may_round(key, value, param) else None, copy=True
            )
            if _is_moment(key, value, param)
            else clone_state(value)
            for key, value in state.items()
        }


def has_rounded_moments(param: Tensor, saved: dict[str, Any] | None) -> bool:
    """Return whether state is all moments that were rounded, and so may also start afresh."""
    moments = [(key, x) for key, x in (saved or {}).items() if _is_moment(key, x, param)]
    small = _HALF_THE_SIZE.get(param.dtype)
    return bool(moments) and all(key in _ROUNDED and x.dtype is small for key, x in moments)


def _may_round(key: str, value: Tensor, param: Tensor) -> bool:
    return key in _ROUNDED and value.dtype is param.dtype


def state_for(param: Tensor, saved: dict[str, Any] | None) -> dict[str, Any] | None:
    """Return a copy of a snapshot's state, as the parameter's optimizer needs it."""
    state = clone_state(saved)
    for key, value in list(state.items()) if state else ():
        if isinstance(value, Tensor) and key != "step":  # Step counts stay where they were put.
            was_rounded = key in _ROUNDED and value.dtype is _HALF_THE_SIZE.get(param.dtype)
            state[key] = value.to(param.device, param.dtype if was_rounded else None)
    return state
