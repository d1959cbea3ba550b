"""A ``torch.optim.Optimizer`` that guards another."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from ..guard.backend import Rule, is_stock, rule_for
from ..guard.engine import Guard
from ..guard.gradients import rescale
from ..guard.journal import Door
from ..guard.options import GuardOptions, parse_options
from ..scaling import Unscaler

if TYPE_CHECKING:
    from typing_extensions import Unpack

# After scaler.unscale_(optimizer) the scale is not passed on. A scale of 2**24 halves to below 1
# in this many overflows, so a longer run of them is not the scaler's to mend.
BLIND_OVERFLOWS = 25


class TorchBackend:
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.closure: Callable[[], Any] | None = None
        self.result: Any = None

    def rules(self, names: list[str], params: list[Tensor]) -> list[Rule]:
        rules: dict[int, Rule] = {}
        for group in self.optimizer.param_groups:
            rules.update(dict.fromkeys(map(id, group["params"]), rule_for(self.optimizer, group)))
        return [rules[id(param)] for param in params]

    def update(self, params: list[Tensor], peaks: list[float]) -> None:
        self.result = self.optimizer.step(self.closure) if self.closure else self.optimizer.step()

    def _states(self) -> list[dict[Tensor, Any]]:
        """A two-pass optimizer keeps the moments in a second optimizer inside it."""
        nested = [x for x in vars(self.optimizer).values() if isinstance(x, Optimizer)]
        return [optimizer.state for optimizer in (self.optimizer, *nested)]

    def state(self, param: Tensor) -> dict[str, Any] | None:
        own, *nested = (states.get(param) for states in self._states())
        return {"own": own, "nested": nested} if nested else own

    def set_state(self, param: Tensor, state: dict[str, Any] | None) -> None:
        holders = self._states()
        parts = [state["own"], *state["nested"]] if state and len(holders) > 1 else [state]
        for i, states in enumerate(holders):
            states.pop(param, None)
            if i < len(parts) and parts[i] is not None:
                states[param] = parts[i]

    def settings(self, params: list[Tensor]) -> list[dict[str, Any]]:
        return self.optimizer.param_groups


class GuardedOptimizer(Door, Optimizer):
    """Groups, state and hooks are the wrapped optimizer's, so step hooks run on applied steps."""

    _step_supports_amp_scaling = True  # or GradScaler.step would hide overflows from us

    def __init__(
        self,
        optimizer: Optimizer,
        module: nn.Module | None = None,
        scaler: Any = None,
        **options: Unpack[GuardOptions],
    ) -> None:
        parsed = parse_options(options, recovery=None)
        if module is not None and not isinstance(module, nn.Module):
            raise TypeError(f"module must be a torch.nn.Module; got {type(module).__name__}")
        if isinstance(optimizer, LBFGS) and parsed.clip_global_norm is not None:
            raise ValueError("clip_global_norm cannot be used with LBFGS: it needs true gradients")
        self._inner, self._module = optimizer, module
        self._unscaler = Unscaler.around(scaler)
        self._backend = TorchBackend(optimizer)
        self._guard = Guard(parsed, self._backend, [self._open_journal(parsed)])
        self._names: dict[Tensor, str] = {}
        self._blind_overflows = 0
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

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in self.__dict__.items() if key != "step"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def __repr__(self) -> str:
        return f"guarded({self._inner!r})"

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._inner.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._inner.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's own, so that it loads with or without the guard."""
        return self._inner.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._inner.load_state_dict(state_dict)
        self._guard.snapshots.clear()  # they belong to the run that was left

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
                while name in taken:  # two modules can each have a "weight"
                    name += f"_{g}"
                if given is None and self._guard.options.groups is None:
                    self._guard.group_hints[name] = label
                self._names[param] = name
                taken.add(name)

    def _unscale(self, params: list[Tensor]) -> bool:
        """Remove the loss scale, if any. Returns whether a scaler will deal with an overflow."""
        if "found_inf" in self.__dict__:  # GradScaler.step sets it and grad_scale for this call
            if (scale := self.__dict__.get("grad_scale")) is not None:
                rescale(params, 1 / max(scale := float(scale), 1e-38))
                return scale >= 1
            if self._unscaler is not None:
                return self._unscaler.handles_overflow()
            self._blind_overflows = self._blind_overflows + 1 if self.__dict__["found_inf"] else 0
            return self._blind_overflows <= BLIND_OVERFLOWS
        if self._unscaler is not None and self._unscaler.unscale(params):
            return self._unscaler.handles_overflow()
        return False

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Run the closure, if any; then apply the gradient or skip it."""
        if not self._journal.steps and _is_other_rank():
            self._journal.outlets.sinks.clear()
        try:
            with torch.enable_grad():
                loss = closure() if closure else None
            named = self._named()
            params = list(named.values())
            reevaluates = closure is not None and self._reevaluates
            if closure is not None and reevaluates:
                self._backend.closure = self._checked(closure, loss, params)
            scaled = self._unscale(params)
            report = self._guard.step(
                named, loss=_number(loss), scaled=scaled, reevaluates=reevaluates
            )
        except BaseException:
            self.zero_grad()
            for leftover in ("grad_scale", "found_inf"):
                self.__dict__.pop(leftover, None)
            raise
        finally:
            result, self._backend.closure, self._backend.result = self._backend.result, None, None
        if not report.applied:
            self.zero_grad()
        return loss if closure else result

    def _checked(self, closure: Callable[[], Any], loss: Any, params: list[Tensor]) -> Any:
        """The wrapped optimizer's closure: the first pass is reused, later ones are judged."""
        unused = [loss]

        def evaluate() -> Any:
            reusable = unused and any(param.grad is not None for param in params)
            if reusable and not self._guard.parameters_moved():
                return unused.pop()
            unused.clear()
            with torch.enable_grad():
                value = closure()
            self._guard.recheck(_number(value), self._unscale(params))
            return value

        return evaluate


def _is_other_rank() -> bool:
    """Under DistributedDataParallel all ranks see the same gradient, and rank 0 logs it."""
    ready = torch.distributed.is_available() and torch.distributed.is_initialized()
    return ready and torch.distributed.get_rank() != 0


def _number(loss: Any) -> float | None:
    if isinstance(loss, Tensor):
        return float(loss.detach()) if loss.numel() == 1 else None
    return float(loss) if isinstance(loss, (int, float)) else None
