"""Watches ``ELBO.differentiable_loss`` under ``stabilize``, for the optimizers that step it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from pyro.infer import ELBO
from torch import Tensor

from .._pyro_compat import handler_stack
from ..core.layout import group_of
from ..diagnosis.attach import attach_diagnosis
from ..diagnosis.examine import Diagnoser
from ..diagnosis.result import Diagnosis
from ..forward.buffers import BufferTracker
from ..forward.modules import on_every_module_call, owners_of
from ..forward.run import ForwardPass, ParamCapture, run_forward
from ..forward.tracker import ModelTracker
from ..forward.trial import ModelCall
from ..monitors.tensors import leaves_of, tensors_of_modules
from ..options import Options


class LossPass(NamedTuple):
    """One call of ``differentiable_loss``. ``loss`` is ``None`` if it failed."""

    elbo: Any
    call: ModelCall
    forward: ForwardPass
    loss: Any
    buffers: BufferTracker

    @property
    def has_failed(self) -> bool:
        return self.forward.error is not None or not math.isfinite(self.forward.result)

    def names(self) -> dict[Tensor, str]:
        """Name the parameters that the pass has used: as Pyro does, or else by their module."""
        in_modules = tensors_of_modules(self.buffers.all_modules, buffers=False)
        return {**in_modules, **{param: name for name, param in self.forward.params.items()}}

    def uses_any(self, params: set[Tensor]) -> bool:
        used = self.names() if self.loss is None else leaves_of([self.loss])
        return not params.isdisjoint(used)

    def diagnose(self, options: Options) -> Diagnosis:
        diagnoser = Diagnoser(ModelTracker(self.elbo), options, self.call)
        return diagnoser.run(
            self.elbo.loss_and_grads, True, partial(group_of, spec=options.groups), ()
        )


# Given a pass that has failed inside a closure, returns the loss to go on with, or None.
Rescue = Callable[[LossPass], Tensor | None]


class LossWatcher:
    """Keeps the latest pass, and backs up the buffers before each.

    Attributes:
        latest: The latest pass; within one closure, the first that failed.
        passes: How many there have been.
    """

    def __init__(self) -> None:
        self.latest: LossPass | None = None
        self.passes = 0
        self._options: Options | None = None  # Nothing is watched until there is an optimizer.
        self._buffers, self._look_for_modules = BufferTracker(), True
        self._known: dict[str, Tensor] = {}
        self._rescue: Rescue | None = None
        self._failed_in_closure = False

    def start(self, options: Options | None) -> None:
        """Begin afresh for a new optimizer, or with ``None`` stop and let go of the model."""
        self.latest, self._options, self._known = None, options, {}
        self._buffers, self._look_for_modules = BufferTracker(), True

    @contextmanager
    def inside_closure(self, rescue: Rescue) -> Iterator[None]:
        """Only here is a guard sure to judge the step, so only here may an error be caught."""
        outer, self._rescue, self._failed_in_closure = self._rescue, rescue, False
        try:
            yield
        finally:
            self._rescue, self._failed_in_closure = outer, False

    @contextmanager
    def patching_elbos(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.callback(self.start, None)
            for cls in set(_subclasses(ELBO)):
                if (method := vars(cls).get("differentiable_loss")) is not None:
                    cls.differentiable_loss = self._watched(method)
                    undo.callback(setattr, cls, "differentiable_loss", method)
            yield

    def _watched(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def differentiable_loss(
            elbo: Any, model: Any, guide: Any, *args: Any, **kwargs: Any
        ) -> Any:
            loss = partial(method, elbo, model, guide, *args, **kwargs)
            is_inside_a_step = any(isinstance(each, ParamCapture) for each in handler_stack())
            is_training = torch.is_grad_enabled() and not torch.jit.is_tracing()
            if self._options is None or is_inside_a_step or not is_training:
                return loss()
            return self._run(loss, elbo, ModelCall(model, guide, args, kwargs), self._options)

        return differentiable_loss

    def _run(self, loss: Callable[[], Any], elbo: Any, call: ModelCall, options: Options) -> Any:
        if not self._failed_in_closure:
            self.latest = None
        results: list[Any] = [None]

        def keep_tensor() -> Any:
            results[0] = loss()
            return results[0]

        self._buffers.begin_pass()
        with ExitStack() as contexts:
            if self._look_for_modules:
                for owner in owners_of(call.model, call.guide):
                    self._buffers.watch(owner)
                contexts.enter_context(on_every_module_call(self._buffers.watch))
            forward = run_forward(ParamCapture(self._known, lambda: None), keep_tensor, options)
        self._buffers.keep_pass()
        self._known.update(forward.params)
        self._look_for_modules = forward.has_new_params or forward.error is not None
        if forward.fatal_error is not None:
            raise forward.fatal_error
        found = LossPass(elbo, call, forward, results[0], self._buffers)
        self.latest, self.passes = self.latest or found, self.passes + 1
        if found.has_failed and self._rescue and (rescued := self._rescue(found)) is not None:
            self._buffers.undo_pass()
            self._failed_in_closure = True
            return rescued
        if forward.error is not None:
            self.latest = None
            attach_diagnosis(forward.error, partial(found.diagnose, options))
            raise forward.error
        return found.loss


def _subclasses(cls: Any) -> Iterator[Any]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


WATCHER = LossWatcher()
