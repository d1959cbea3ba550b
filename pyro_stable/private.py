"""Every use of a private name of Pyro or torch, with a fallback or a clear error for each."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyro
import torch
from pyro.ops.jit import CompiledFunction
from torch import Tensor, nn

BASELINE_PREFIX = "__baseline_avg_downstream_cost_"
"""TraceGraph_ELBO keeps running averages in the param store under this prefix."""
_TORCH_OPTIMIZER = sys.modules[torch.optim.Optimizer.__module__]


def _require(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise RuntimeError(
            f"pyro_stable needs {type(owner).__name__}.{name}, which pyro-ppl {pyro.__version__} "
            f"with torch {torch.__version__} lacks; see the README for the versions it supports"
        ) from None


# ---------------------------------------------------------------- batched tensor operations


def flatten(tensors: list[Tensor]) -> Tensor:
    """All entries in one vector. For a single tensor this may be a view."""
    if fast := getattr(torch._C._nn, "flatten_dense_tensors", None):
        return fast(tensors)
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def norms(tensors: list[Tensor], order: float, dtype: torch.dtype | None) -> list[Tensor]:
    if batched := getattr(torch, "_foreach_norm", None):
        return list(batched(tensors, order, dtype=dtype))
    return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]


def foreach(operation: str, tensors: list[Tensor], *args: Any) -> list[Tensor]:
    """``torch._foreach_<operation>``, or a loop. List arguments go one item to each tensor."""
    if not tensors:
        return []
    if batched := getattr(torch, "_foreach_" + operation, None):
        return batched(tensors, *args)
    single = getattr(Tensor, operation)
    return [
        single(tensor, *(arg[i] if isinstance(arg, list) else arg for arg in args))
        for i, tensor in enumerate(tensors)
    ]


def fused_adam() -> Any:
    """torch's one-pass Adam kernel, or ``None``."""
    return getattr(torch, "_fused_adam_", None)


# ---------------------------------------------------------------- the param store


def store_tensors() -> dict[str, Tensor]:
    """The store's live dict of unconstrained tensors."""
    return _require(pyro.get_param_store(), "_params")


def _store_names() -> dict[Tensor, str]:
    return _require(pyro.get_param_store(), "_param_to_name")


def put_in_store(name: str, tensor: Tensor, constraint: Any = None) -> None:
    """Make this very tensor the unconstrained value of ``name``."""
    release(store_tensors().get(name))
    store_tensors()[name] = tensor
    _store_names()[tensor] = name
    if constraint is not None:
        _require(pyro.get_param_store(), "_constraints")[name] = constraint


def take_from_store(name: str) -> tuple[Tensor, Any]:
    """Remove a name and return its tensor and constraint. Unlike ``del``, safe for tied names."""
    tensor = store_tensors().pop(name)
    if _store_names().get(tensor) == name:
        release(tensor)
    return tensor, _require(pyro.get_param_store(), "_constraints").pop(name, None)


def release(tensor: Tensor | None) -> None:
    """Drop the reference that the store keeps to a tensor after it has been replaced."""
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


# ---------------------------------------------------------------- PyroOptim


def waiting_states(optim: Any) -> dict[str, Any]:
    """State that was loaded for parameters which the optimizer has not met yet."""
    return _require(optim, "_state_waiting_to_be_consumed")


def new_optimizer(optim: Any, param: Tensor, name: str) -> tuple[Any, Any]:
    """The torch optimizer (or scheduler) and clip function that ``optim`` would make."""
    with _named(param, name):
        return _require(optim, "_get_optim")(param), _require(optim, "_get_grad_clip")(param)


def clip_args(optim: Any, param: Tensor, name: str) -> dict[str, Any]:
    with _named(param, name):
        return _require(optim, "_get_grad_clip_args")(param)


def has_step_hooks(optimizer: Any) -> bool:
    """If there is no telling, the answer is yes."""
    return bool(
        getattr(optimizer, "_optimizer_step_pre_hooks", True)
        or getattr(optimizer, "_optimizer_step_post_hooks", True)
        or getattr(_TORCH_OPTIMIZER, "_global_optimizer_pre_hooks", True)
    )


def forget_compiled(elbo: Any) -> bool:
    """Make a Jit ELBO trace again, and say whether it was one."""
    found = [x for x in getattr(elbo, "__dict__", {}).values() if isinstance(x, CompiledFunction)]
    for function in found:
        function.compiled.clear()
    return bool(found)


# ---------------------------------------------------------------- modules and autograd


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return _require(module, "_buffers")


def own_parameters(module: nn.Module) -> dict[str, Tensor | None]:
    """Read without ``getattr``, which a ``PyroModule`` turns into a ``pyro.param`` statement."""
    return _require(module, "_parameters")


def dispatch_mode() -> Any:
    """The base class for watching every tensor operation, or ``None``."""
    try:
        from torch.utils._python_dispatch import TorchDispatchMode
    except ImportError:
        return None
    return TorchDispatchMode


def newest_node() -> int | None:
    """The serial number of the autograd node that was made last."""
    counter = getattr(torch.autograd, "_get_sequence_nr", None)
    return counter() - 1 if counter else None


def running_node() -> int | None:
    """The serial number of the autograd node that is being run; ``None`` in the forward pass."""
    node = getattr(torch._C, "_current_autograd_node", lambda: None)()
    return None if node is None else getattr(node, "_sequence_nr", lambda: -1)()
