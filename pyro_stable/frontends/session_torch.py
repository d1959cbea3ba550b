"""Guards, in place, the torch optimizers that step a Pyro loss under ``stabilize``.

Each new optimizer gets a ``step`` attribute of its own, which torch leaves out of its pickles. That
calls the class's ``step`` until an ELBO is seen to use the optimizer's parameters.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, wraps
from types import FrameType, MethodType
from typing import Any

import pyro
import torch
from pyro.optim import PyroOptim
from torch import Tensor
from torch.optim import Optimizer

from .._text import name_of
from ..adapters.torch_optim import TorchOptimAdapter
from ..adapters.traits import is_stock
from ..core.judging import StepInputs
from ..core.snapshots import Snapshot
from ..core.step import ModelState, StepOutcome
from ..diagnosis.attach import attach_diagnosis
from ..errors import DivergenceError
from ..forward.buffers import BufferTracker
from ..forward.nan_warnings import HeldNanWarnings
from ..monitors.inputs import ModelPass
from ..options import Recovery, parse_options
from .loss_watcher import WATCHER, LossPass
from .session import Session
from .torch_optim import GuardedOptimizer

LOOKS = 10  # An optimizer is unrelated once this many of its steps followed a loss of others.
_ATTRIBUTE = "_pyro_stable_candidate"
_updating: list[Optimizer] = []  # An optimizer that one of these calls, as SAM does, is left alone.


class _ClassStepAdapter(TorchOptimAdapter):
    def step(self, params: list[Tensor], max_abs: list[float], /, *args: Any, **kwargs: Any) -> Any:
        _updating.append(self.optimizer)
        try:
            return type(self.optimizer).step(self.optimizer, *args, **kwargs)
        finally:
            _updating.pop()


class _Buffers(ModelState):
    def __init__(self, buffers: BufferTracker, params: Mapping[str, Tensor]) -> None:
        self._buffers, self._params = buffers, params

    def undo(self) -> None:
        self._buffers.undo_pass()

    def copy_buffers(self) -> dict[str, Tensor]:
        return self._buffers.copies(self._params)

    def edited_buffers(self) -> dict[str, Tensor]:
        return self._buffers.take_edits(self._params)

    def restore(self, snapshot: Snapshot) -> None:
        self._buffers.restore(snapshot.buffers, self._params)


class _WithValue(torch.autograd.Function):
    """Gives a loss another value, and keeps its gradient."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, value: float) -> Tensor:
        return torch.full_like(loss, value)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0], None


class SessionOptimizer(GuardedOptimizer):
    """A guarded optimizer that also sees the passes of the ELBO."""

    _adapter_class = _ClassStepAdapter
    _pass: LossPass | None = None  # That of the current step.

    def _known_names(self) -> dict[Tensor, str]:
        in_store = {param: name for name, param in pyro.get_param_store().named_parameters()}
        return {**in_store, **(WATCHER.latest.names() if WATCHER.latest else {})}

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        with HeldNanWarnings() as nan_warnings:
            result = super()._step(closure)
            self._publisher.thin_out(nan_warnings, self._step_recorder.history[-1])
        return result

    def rescue(self, failed: LossPass) -> Tensor | None:
        """Return a loss with which a closure can finish. The step is then skipped or judged."""
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return None  # The other ranks would wait for this one's gradients.
        value = self._stand_in() if self._guard.options.skipped_loss == "last" else math.nan
        if failed.forward.error is None:
            keeps_value = math.isnan(value) or not torch.is_tensor(failed.loss)
            return None if keeps_value else _WithValue.apply(failed.loss, value)
        device = self._inner.param_groups[0]["params"][0].device
        return torch.full((), value, device=device, requires_grad=True).clone()

    def _evaluate(self, closure: Callable[[], Any] | None) -> StepInputs:
        with WATCHER.inside_closure(self.rescue):
            inputs = super()._evaluate(closure)
        self._pass = latest = WATCHER.latest
        if latest is None or not (closure is None or latest.has_failed):
            return inputs
        forward = latest.forward
        return inputs._replace(loss=forward.loss, forward_error=forward.numerical_error_text)

    def _guarded_step(self, inputs: StepInputs, seen: ModelPass | None = None) -> StepOutcome:
        if (latest := self._pass) is not None:
            self._model_state = _Buffers(latest.buffers, inputs.params)
            forward = latest.forward._replace(params=dict(inputs.params))
            seen = ModelPass(latest.call, forward, latest.buffers.all_modules, True)
        try:
            return super()._guarded_step(inputs, seen)
        except DivergenceError as error:
            if (latest := self._pass) is not None:
                error.original = error.__cause__ = latest.forward.error
                error.diagnosis = attach_diagnosis(
                    error, partial(latest.diagnose, self._guard.options)
                )
            raise
        finally:
            self._pass = None


class _Candidate:
    """An optimizer that may turn out to step a Pyro loss."""

    def __init__(self, optimizer: Optimizer, session: Session) -> None:
        self._optimizer, self._session = optimizer, session
        self._passes_before = WATCHER.passes  # Their number at the end of the last step.
        self._guard: SessionOptimizer | None = None
        self._looks = 0

    def release(self) -> None:
        self._guard, self._looks = None, LOOKS

    def _look_at(self, latest: LossPass | None) -> SessionOptimizer | None:
        if self._guard is None and latest is not None and self._looks < LOOKS:
            self._looks += 1
            if latest.uses_any({p for g in self._optimizer.param_groups for p in g["params"]}):
                options: Any = {"recovery": Recovery(), **self._session.options}
                self._guard = SessionOptimizer(self._optimizer, **options)
                title = (
                    f"{type(self._optimizer).__name__} on the ELBO of {name_of(latest.call.model)}"
                )
                self._session.add_run(self._guard, title)
        return self._guard

    def _rescue(self, failed: LossPass) -> Tensor | None:
        guard = self._look_at(failed)
        return None if guard is None else guard.rescue(failed)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        optimizer, values = self._optimizer, [*args, *kwargs.values()]
        closure = values[0] if values else None
        is_plain_call = len(values) <= 1 and (closure is None or callable(closure))
        # A fused optimizer under a GradScaler gets scaled gradients, and handles overflows itself.
        if _updating or not is_plain_call or "found_inf" in vars(optimizer):
            return type(optimizer).step(optimizer, *args, **kwargs)
        if closure and self._guard is None and self._looks < LOOKS and is_stock(optimizer):
            # torch's optimizers call the closure before anything else, so we may do that for them.
            with torch.enable_grad(), WATCHER.inside_closure(self._rescue):
                closure = _answering_first(closure(), closure)
            args, kwargs = (closure,), {}
        latest = WATCHER.latest
        if (guard := self._look_at(latest)) is None:
            return type(optimizer).step(optimizer, *args, **kwargs)
        if closure and latest and not is_stock(optimizer) and self._has_fresh_gradient():
            closure = _answering_first(latest.loss, closure)  # As with SAM, its first pass has run.
        try:
            return guard.step(closure)
        finally:
            self._passes_before = WATCHER.passes

    def _has_fresh_gradient(self) -> bool:
        params = (param for group in self._optimizer.param_groups for param in group["params"])
        return WATCHER.passes > self._passes_before and any(p.grad is not None for p in params)


def _answering_first(result: Any, closure: Callable[[], Any]) -> Callable[[], Any]:
    """Return a closure whose first call gives a result that is known already."""
    known = [result]
    return lambda: known.pop() if known else closure()


def release_from_session(optimizer: Optimizer) -> None:
    """The user guards this optimizer, so a session must not."""
    if (candidate := vars(optimizer).get(_ATTRIBUTE)) is not None:
        candidate.release()


def _is_built_by_pyro() -> bool:
    """Return whether a ``PyroOptim`` is building this optimizer, for one of its parameters."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(8):
        if frame is None or isinstance(frame.f_locals.get("self"), PyroOptim):
            return frame is not None
        frame = frame.f_back
    return False


@contextmanager
def patching_torch_optimizers(current_session: Callable[[], Session]) -> Iterator[None]:
    stock_init = Optimizer.__init__

    @wraps(stock_init)
    def init(optimizer: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(optimizer, *args, **kwargs)
        if _is_built_by_pyro():
            return
        session = current_session()
        WATCHER.start(parse_options(session.options))

        @wraps(type(optimizer).step)
        def step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            return getattr(optimizer, _ATTRIBUTE).step(*args, **kwargs)

        setattr(optimizer, _ATTRIBUTE, _Candidate(optimizer, session))
        optimizer.step = MethodType(step, optimizer)  # A scheduler expects a bound method.

    Optimizer.__init__ = init  # type: ignore[method-assign, assignment]
    try:
        with WATCHER.patching_elbos():
            yield
    finally:
        Optimizer.__init__ = stock_init  # type: ignore[method-assign]
