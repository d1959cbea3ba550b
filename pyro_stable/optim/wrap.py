"""``guarded``: the right door for an optimizer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, overload

from pyro.optim import PyroOptim
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from ..guard.journal import Door
from ..guard.options import GuardOptions
from .pyro_door import GuardedPyroOptim
from .torch_door import GuardedOptimizer

if TYPE_CHECKING:
    from typing_extensions import Unpack


@overload
def guarded(
    optimizer: Optimizer,
    module: nn.Module | None = None,
    *,
    scaler: GradScaler | None = None,
    **options: Unpack[GuardOptions],
) -> GuardedOptimizer: ...
@overload
def guarded(optimizer: PyroOptim, **options: Unpack[GuardOptions]) -> GuardedPyroOptim: ...
def guarded(optimizer: Any, module: Any = None, *, scaler: Any = None, **options: Any) -> Any:
    """Wrap a Pyro or torch optimizer so that it reports on every step and skips bad ones.

    For a torch optimizer, ``module`` supplies parameter names, and with ``scaler`` the gradient
    of every backward pass is unscaled by ``step`` itself.
    """
    if isinstance(optimizer, Door):
        raise ValueError("this optimizer is guarded already; give the options to that guard")
    if isinstance(optimizer, Optimizer):
        return GuardedOptimizer(optimizer, module, scaler, **options)
    if not isinstance(optimizer, PyroOptim):
        raise TypeError(
            f"guarded() takes a PyroOptim or a torch Optimizer; got {type(optimizer).__name__}"
        )
    if module is not None or scaler is not None:
        raise ValueError(
            "module and scaler are for torch optimizers; with a PyroOptim, names come from the "
            "param store and the scaler goes to StableSVI"
        )
    return GuardedPyroOptim(optimizer, **options)
