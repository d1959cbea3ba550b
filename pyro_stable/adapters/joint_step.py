"""Steps all the entries of a stock ``PyroOptim`` in one call, with the same result bit for bit.

Pyro keeps one torch optimizer for each parameter, and most of the time of a small one's step is
overhead. These optimizers treat each parameter on its own. So one of them, given the groups and
the state of all, computes just what they would. The entries keep their state, in place.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from pyro.optim.clipped_adam import ClippedAdam
from torch import Tensor, optim

from .._torch_compat import has_own_step, has_step_hooks, step_without_hooks
from ..core.norms import is_plain_on_cpu, is_pooled

# For these, torch's foreach kernels on a CPU give the very numbers of its loop over tensors.
_FOREACH_IS_EXACT = (optim.Adam, optim.AdamW)
_KINDS = (*_FOREACH_IS_EXACT, optim.SGD, optim.RMSprop, optim.Adamax, ClippedAdam)
MIN_FOR_FOREACH = 4  # For fewer tensors, the loop is faster.


def can_step_jointly(optimizer: Any) -> bool:
    """Return whether no hook or patch would notice that this optimizer's own step is not called."""
    return (
        type(optimizer) in _KINDS
        and len(optimizer.param_groups) == 1
        and len(optimizer.param_groups[0]["params"]) == 1
        and not (has_step_hooks(optimizer) or has_own_step(optimizer))
    )


class _States(dict[Tensor, Any]):
    """The state of each parameter, which is taken from its own entry when it is asked for."""

    def __init__(self, owners: dict[Tensor, Any]) -> None:
        self._owners = owners

    def __missing__(self, param: Tensor) -> Any:
        return self._owners[param].state[param]


def _batches(params: list[Tensor]) -> Iterator[dict[str, Any]]:
    """Divide parameters into groups, and choose for each whether to use the foreach kernels."""
    small = []
    for param in params:
        if is_pooled(param):
            small.append(param)
        elif is_plain_on_cpu(param):
            # Here foreach makes one temporary copy and the loop makes two. Given several large
            # tensors, foreach would hold a copy of each at once.
            yield {"params": [param], "foreach": True}
        else:
            yield {"params": [param]}
    if small:
        yield {"params": small, "foreach": len(small) >= MIN_FOR_FOREACH}


def _joined(groups: list[dict[str, Any]], foreach_is_exact: bool) -> Iterator[dict[str, Any]]:
    """Join neighbouring groups that have the same settings."""
    for settings, alike in groupby(groups, lambda group: {**group, "params": None}):
        params = [group["params"][0] for group in alike]
        is_chosen = settings.get("foreach") is not None or settings.get("fused")
        is_plain = isinstance(settings["lr"], float) and not settings.get("differentiable")
        if foreach_is_exact and is_plain and not is_chosen and params[0].is_cpu:
            yield from ({**settings, **batch} for batch in _batches(params))
        else:
            yield {**settings, "params": params}


def step_jointly(optimizers: list[Any]) -> None:
    """``optimizers`` are of one class, and ``can_step_jointly`` holds for each."""
    kind, groups = type(optimizers[0]), [each.param_groups[0] for each in optimizers]
    joint = object.__new__(kind)
    vars(joint).update(vars(optimizers[0]))
    joint.state = _States({each.param_groups[0]["params"][0]: each for each in optimizers})
    # Pyro's ClippedAdam decays the rate in its group, so it must get the entries' own.
    joint.param_groups = (
        groups if kind is ClippedAdam else list(_joined(groups, kind in _FOREACH_IS_EXACT))
    )
    step_without_hooks(kind)(joint)
