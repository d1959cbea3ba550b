"""Copies of parameters, optimizer state and buffers, by name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .backend import Backend


def duplicate(value: Any) -> Any:
    """A copy of nested optimizer state that shares no tensor with it."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        return {key: duplicate(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(duplicate, value))
    return value


def all_finite(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.layout is not torch.strided or bool(value.isfinite().all())
    if isinstance(value, dict):
        return all(map(all_finite, value.values()))
    return all(map(all_finite, value)) if isinstance(value, (list, tuple)) else True


def _beside(state: Any, param: Tensor) -> Any:
    """Move state to where its parameter is now. Step counts stay where the optimizer put them."""
    return state and {
        key: value.to(param.device) if isinstance(value, Tensor) and key != "step" else value
        for key, value in state.items()
    }


@dataclass
class Snapshot:
    """Learning rates and other settings are left out: they are the user's and the scheduler's."""

    step: int
    params: dict[str, Tensor] = field(default_factory=dict)
    states: dict[str, Any] = field(default_factory=dict)
    buffers: dict[str, Tensor] = field(default_factory=dict)

    def include(self, named: Mapping[str, Tensor], backend: Backend) -> None:
        for name, param in named.items():
            self.params[name] = param.detach().clone()
            self.states[name] = duplicate(backend.state(param))

    def restore(self, named: Mapping[str, Tensor], backend: Backend) -> None:
        for name, param in named.items():
            if name in self.params and self.params[name].shape == param.shape:
                param.data.copy_(self.params[name])
                backend.set_state(param, _beside(duplicate(self.states[name]), param))
