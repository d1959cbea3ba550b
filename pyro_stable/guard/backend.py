"""What the guard needs to know of an optimizer."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Protocol

from pyro.optim.clipped_adam import ClippedAdam
from pyro.optim.dct_adam import DCTAdam
from torch import Tensor
from torch.optim import SGD, Optimizer

from .. import private


class Rule(NamedTuple):
    """What an optimizer will do to one parameter's gradient."""

    lr: float = 1.0
    clamp: float = math.inf
    """Each entry is limited to this..."""
    max_norm: float = math.inf
    """...after the tensor has been rescaled to at most this norm."""
    hidden: bool = False
    """``.grad`` will not show afterwards what the update rule received."""
    familiar: bool = False
    """The optimizer is known to change ``.grad`` by the clamp alone, and to keep no hold on it."""


def is_stock(optimizer: object) -> bool:
    return type(optimizer).__module__.startswith(("torch.optim.", "pyro.optim."))


def rule_for(
    optimizer: Optimizer, group: dict[str, Any], clip_args: dict[str, Any] | None = None
) -> Rule:
    clamp = max_norm = math.inf
    hidden = False
    if isinstance(optimizer, (ClippedAdam, DCTAdam)):
        clamp, hidden = group["clip_norm"], group.get("subsample_aware", False)
    elif isinstance(optimizer, SGD):
        hidden = group["nesterov"]  # the foreach kernel adds the momentum into .grad
    if clip_args:
        if clip_args.get("clip_value") is not None:
            clamp = min(clamp, clip_args["clip_value"])
        if clip_args.get("clip_norm") is not None:
            max_norm = clip_args["clip_norm"]
    familiar = not (hidden or clip_args or private.has_step_hooks(optimizer)) and is_stock(
        optimizer
    )
    lr = group.get("lr")
    return Rule(lr if isinstance(lr, (int, float)) else 1.0, clamp, max_norm, hidden, familiar)


class Backend(Protocol):
    def rules(self, names: list[str], params: list[Tensor]) -> list[Rule]:
        """Must leave no trace: the step may yet be skipped."""

    def update(self, params: list[Tensor], peaks: list[float]) -> None:
        """Take the step. ``peaks`` bounds the magnitudes in each gradient."""

    def state(self, param: Tensor) -> dict[str, Any] | None:
        """The live moments and step count of a parameter; ``None`` before its first update."""

    def set_state(self, param: Tensor, state: dict[str, Any] | None) -> None: ...

    def settings(self, params: list[Tensor]) -> list[dict[str, Any]]:
        """The live ``param_groups`` entries, in which an update may decay the learning rate."""
