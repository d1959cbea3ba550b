"""Every use of a private name of Pyro. A name that is missing raises a clear error."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyro
from pyro.ops.jit import CompiledFunction
from torch import Tensor

from ._torch_compat import require

# TraceGraph_ELBO keeps its running averages in the param store under this prefix.
BASELINE_PREFIX = "__baseline_avg_downstream_cost_"


def store_tensors() -> dict[str, Tensor]:
    """Return the param store's own dict of unconstrained tensors, not a copy."""
    return require(pyro.get_param_store(), "_params")


def _store_names() -> dict[Tensor, str]:
    return require(pyro.get_param_store(), "_param_to_name")


def put_in_store(name: str, tensor: Tensor, constraint: Any = None) -> None:
    """Make this very tensor the unconstrained value of ``name``."""
    forget_name_of(store_tensors().get(name))
    store_tensors()[name] = tensor
    _store_names()[tensor] = name
    if constraint is not None:
        require(pyro.get_param_store(), "_constraints")[name] = constraint


def take_from_store(name: str) -> tuple[Tensor, Any]:
    """Remove a name and return its tensor and constraint. Unlike ``del``, safe for tied weights."""
    tensor = store_tensors().pop(name)
    if _store_names().get(tensor) == name:
        forget_name_of(tensor)
    return tensor, require(pyro.get_param_store(), "_constraints").pop(name, None)


def forget_name_of(tensor: Tensor | None) -> None:
    """Drop the reference that the store keeps to a tensor even after it has been replaced."""
    if tensor is not None:
        _store_names().pop(tensor, None)


@contextmanager
def _named(param: Tensor, name: str) -> Iterator[None]:
    """Let the store name a parameter that it does not hold, as with ``module_local_params``."""
    names = _store_names()
    known = param in names
    names.setdefault(param, name)
    try:
        yield
    finally:
        if not known:
            del names[param]


def waiting_states(optim: Any) -> dict[str, Any]:
    """Return the state that a ``PyroOptim`` has loaded for parameters it has not stepped yet."""
    return require(optim, "_state_waiting_to_be_consumed")


def new_optimizer(optim: Any, param: Tensor, name: str) -> tuple[Any, Any]:
    """Build the torch optimizer (or scheduler) and the clip function that ``optim`` would."""
    with _named(param, name):
        return require(optim, "_get_optim")(param), require(optim, "_get_grad_clip")(param)


def clip_args(optim: Any, param: Tensor, name: str) -> dict[str, Any]:
    with _named(param, name):
        return require(optim, "_get_grad_clip_args")(param)


def forget_compiled(elbo: Any) -> bool:
    """Make a Jit ELBO compile again, and return whether ``elbo`` had compiled anything."""
    found = [x for x in getattr(elbo, "__dict__", {}).values() if isinstance(x, CompiledFunction)]
    for function in found:
        function.compiled.clear()
    return bool(found)
