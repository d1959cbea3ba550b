"""A ``torch.optim.Optimizer`` that guards another."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer
from typing_extensions import Unpack

from ..adapters.amp import Unscaler
from ..adapters.torch_optim import TorchOptimAdapter
from ..adapters.traits import is_stock
from ..core.clipping import scale_grads
from ..core.judging import StepInputs
from ..options import GuardOptions
from .wrapper import OptimizerWrapper

# After scaler.unscale_(optimizer) we cannot read the scale. After this many overflows in a row,
# even a scale of 2**24 is below 1, so we treat further ones as real NaNs.
MAX_OVERFLOWS_AT_UNKNOWN_SCALE = 25


class GuardedOptimizer(OptimizerWrapper, Optimizer):
    """A torch optimizer that guards another. ``guarded`` makes one.

    Its groups, state and hooks are the wrapped optimizer's, so step hooks run on applied steps.
    """

    _adapter_class = TorchOptimAdapter
    _step_supports_amp_scaling = True  # Without this, GradScaler.step hides overflows from us.

    def __init__(
        self,
        optimizer: Optimizer,
        module: nn.Module | None = None,
        scaler: Any = None,
        **options: Unpack[GuardOptions],
    ) -> None:
        if module is not None and not isinstance(module, nn.Module):
            raise TypeError(f"module must be a torch.nn.Module; got {type(module).__name__}")
        if isinstance(optimizer, LBFGS) and options.get("clip_global_norm") is not None:
            raise ValueError("clip_global_norm cannot be used with LBFGS: it needs true gradients")
        super().__init__(optimizer, {"recovery": None, **options})
        self._module = module
        self._unscaler = Unscaler.if_enabled(scaler)
        self._names: dict[Tensor, str] = {}
        self._blind_overflows = 0  # Overflows in a row at a scale that we could not read.
        # Only an optimizer that may evaluate the loss again is handed the closure.
        takes_closure = bool(inspect.signature(optimizer.step).parameters)
        self._reevaluates = isinstance(optimizer, LBFGS) or (
            takes_closure and not is_stock(optimizer)
        )

    def __getattr__(self, name: str) -> Any:
        if name in ("first_step", "second_step"):
            raise AttributeError(f"{name}() would bypass the guard; use step(closure)")
        if name == "_inner" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("param_groups", "state", "defaults"):
            setattr(self._inner, name, value)
        else:
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"guarded({self._inner!r})"

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._inner.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._inner.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """Return the wrapped optimizer's state, so that it loads with or without the guard."""
        return self._inner.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._inner.load_state_dict(state_dict)
        self._guard.snapshots.clear()  # They belong to the run before the load.

    def _named(self) -> dict[str, Tensor]:
        groups = self._inner.param_groups
        live = [p for g in groups for p in g["params"] if p.requires_grad or p.grad is not None]
        if not all(map(self._names.__contains__, live)):
            self._name_parameters()
        return {self._names[param]: param for param in live}

    def _name_parameters(self) -> None:
        in_module = {p: name for name, p in self._module.named_parameters()} if self._module else {}
        taken = set(self._names.values())
        for g, group in enumerate(self._inner.param_groups):
            own = dict(zip(group["params"], group.get("param_names", ()), strict=False))
            for i, param in enumerate(group["params"]):
                if param in self._names:
                    continue
                label = str(group.get("name") or f"param_group_{g}")
                given = in_module.get(param) or own.get(param)
                name = given or f"{label}.{i}"
                while name in taken:  # Two modules can each have a "weight".
                    name += f"_{g}"
                if given is None and self._guard.options.groups is None:
                    self._default_groups[name] = label
                self._names[param] = name
                taken.add(name)

    def _unscale(self, params: list[Tensor]) -> bool:
        """Remove the loss scale, if any. Returns whether a scaler will deal with an overflow."""
        if "found_inf" in self.__dict__:  # GradScaler.step sets it, and grad_scale, for this call.
            if (scale := self.__dict__.get("grad_scale")) is not None:
                scale_grads(params, 1 / max(scale := float(scale), 1e-38))
                return scale >= 1
            if self._unscaler is not None:
                return self._unscaler.handles_overflow()
            self._blind_overflows = self._blind_overflows + 1 if self.__dict__["found_inf"] else 0
            return self._blind_overflows <= MAX_OVERFLOWS_AT_UNKNOWN_SCALE
        if self._unscaler is not None and self._unscaler.unscale(params):
            return self._unscaler.handles_overflow()
        return False

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply the gradient, or skip it and clear it.

        Args:
            closure: Runs the forward and backward pass and returns the loss, as in torch.

        Returns:
            What the closure returned; without one, what the wrapped optimizer's ``step`` did.

        Raises:
            DivergenceError: If too many steps in a row were unusable.
        """
        if not self._step_recorder.steps and _is_other_rank():
            self._step_recorder.sinks.remove_all()
        try:
            inputs = self._evaluate(closure)
            outcome = self._guarded_step(inputs)
        except BaseException:
            self.zero_grad()
            for leftover in ("grad_scale", "found_inf"):
                self.__dict__.pop(leftover, None)
            raise
        if not outcome.report.applied:
            self.zero_grad()
        return inputs.closure_result if closure else outcome.optimizer_result

    def _evaluate(self, closure: Callable[[], Any] | None) -> StepInputs:
        with torch.enable_grad():
            loss = closure() if closure else None
        named = self._named()
        return StepInputs(
            named,
            _number(loss),
            scaler_handles_overflow=self._unscale(list(named.values())),
            closure=partial(self._evaluate, closure) if closure and self._reevaluates else None,
            closure_result=loss,
        )


def _is_other_rank() -> bool:
    """Return whether this is not rank 0. All ranks have the same gradient, and rank 0 logs it."""
    ready = torch.distributed.is_available() and torch.distributed.is_initialized()
    return ready and torch.distributed.get_rank() != 0


def _number(loss: Any) -> float | None:
    if isinstance(loss, Tensor):
        return float(loss.detach()) if loss.numel() == 1 else None
    return float(loss) if isinstance(loss, (int, float)) else None
