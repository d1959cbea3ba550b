"""Tracks what a forward pass changes besides gradients, so that the pass can be undone."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor

from .._pyro_compat import (
    BASELINE_PREFIX,
    forget_compiled,
    put_in_store,
    store_tensors,
    take_from_store,
)
from .buffers import BufferBackup, Slot, write_buffer
from .new_params import ReinitializeParams, UncommittedParam, UninitializedGuides
from .run import ForwardPass, ParamCapture, run_forward


class PyroModelState:
    """The parameters, buffers and autoguides of one model and guide, from step to step.

    Attributes:
        params: The parameters of all applied steps.
        first_step_of_param: For each parameter that appeared after the first step, when it did.
        param_set_varies: Whether applied steps have differed in their parameters.
    """

    def __init__(self, elbo: Any) -> None:
        self.params: dict[str, Tensor] = {}
        self.first_step_of_param: dict[str, int] = {}
        self.param_set_varies = False
        self._elbo = elbo
        self._buffers = BufferBackup()
        self._look_for_modules = True
        self._uncommitted: dict[str, UncommittedParam] = {}
        self._new_guides = UninitializedGuides()
        self._guides_of_skipped_step: tuple[UninitializedGuides, list[str]] | None = None

    def run(
        self, loss: Callable[..., Any], model: Any, guide: Any, args: Any, kwargs: Any
    ) -> ForwardPass:
        """Back up the buffers and run the loss. Follow it with ``commit`` or ``undo``."""
        self._buffers.save()
        capture = ParamCapture(self.params, self._buffers.watch_callers)
        call = partial(loss, model, guide, *args, **kwargs)
        if not (self._uncommitted or self._look_for_modules):
            return run_forward(capture, call)
        with ExitStack() as contexts:
            contexts.enter_context(ReinitializeParams(self._uncommitted))
            if self._look_for_modules:
                owners = [getattr(fn, "__self__", fn) for fn in (model, guide)]
                self._new_guides = UninitializedGuides(owners)
                contexts.enter_context(self._buffers.watching_all_modules(owners))
            return run_forward(capture, call)

    def commit(self, forward: ForwardPass, step: int) -> None:
        """Count the parameters of an applied step among the model's."""
        if self.params and (forward.has_new_params or len(forward.params) != len(self.params)):
            self.param_set_varies = True
            self.first_step_of_param.update(
                {n: step for n in forward.params if n not in self.params}
            )
        if forward.has_new_params or self._uncommitted:
            self.add_params(forward.params)
        self._look_for_modules = forward.has_new_params and step > 0
        self._new_guides = UninitializedGuides()

    def undo(
        self, forward: ForwardPass, *, keep: Container[str] = (), forget: bool = False
    ) -> None:
        """Undo a pass. The parameters that it created will be initialised again by the next one.

        Args:
            keep: Parameters to leave as the pass left them.
            forget: Also remove the created parameters from the store, and reset autoguides.
        """
        forward.discard_grads()
        self._buffers.restore()
        store = store_tensors()
        for name, tensor in forward.store_before.items():
            replaced = store.get(name) is not tensor
            if replaced and (name not in keep or name.startswith(BASELINE_PREFIX)):
                uncommitted = self._uncommitted.get(name)
                put_in_store(name, tensor, uncommitted and uncommitted.constraint)
        new = [name for name in store if name not in forward.store_before]
        created = [name for name in new if name not in keep]
        not_finite = {name for name in created if not store[name].isfinite().all()}
        # An autoguide holds its parameters itself, and an error can leave it half initialised.
        if forget or not_finite or (forward.error is not None and not new):
            self._new_guides.reset()
            forget = forget or bool(self._new_guides)
        if created and forget_compiled(self._elbo):
            forget = True
        for name in created:
            tensor, constraint = take_from_store(name)
            if name not in not_finite and not name.startswith(BASELINE_PREFIX):
                self._uncommitted[name] = UncommittedParam(
                    tensor, tensor.detach().clone(), constraint
                )
                if not forget:
                    put_in_store(name, tensor, constraint)

    def undo_skipped_step(self, forward: ForwardPass) -> None:
        """Undo a pass, and note the autoguides that it initialised for ``reset_skipped_guides``."""
        self.undo(forward)
        if self._new_guides:
            created = list(store_tensors().keys() - forward.store_before.keys())
            self._guides_of_skipped_step = self._new_guides, created

    def reset_skipped_guides(self) -> None:
        """Reset an autoguide that a skipped step initialised, so that it uses the next batch.

        This waits for the next step so that the user can read the guide, or edit it, in between.
        """
        if self._guides_of_skipped_step is None:
            return
        (guides, names), self._guides_of_skipped_step = self._guides_of_skipped_step, None
        uncommitted = self._uncommitted
        if names and all(n in uncommitted and uncommitted[n].is_unchanged(n) for n in names):
            guides.reset()
            for name in names:
                take_from_store(name)

    def keep_values(self, names: Container[str]) -> None:
        """Do not initialise these parameters again, although no applied step has used them."""
        self._uncommitted = {n: p for n, p in self._uncommitted.items() if n not in names}

    def add_params(self, named: Mapping[str, Tensor]) -> None:
        self.params.update(named)
        self.keep_values(named)

    def remove_params(self, names: list[str]) -> None:
        for name in names:
            del self.params[name]
            self.first_step_of_param.pop(name, None)

    def set_param_set_varies(self, varies: bool) -> None:
        self.param_set_varies = varies

    def buffer_slots(self, new_params: Mapping[str, Tensor] | None = None) -> dict[str, Slot]:
        """Return the modules' buffers and the baselines of ``TraceGraph_ELBO``, by stable keys."""
        store = store_tensors()
        baselines = {name: (store, name) for name in store if name.startswith(BASELINE_PREFIX)}
        return {**self._buffers.slots({**self.params, **(new_params or {})}), **baselines}

    def copy_buffers(self, new_params: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        slots = self.buffer_slots(new_params)
        return {key: holder[name].detach().clone() for key, (holder, name) in slots.items()}

    def restore_buffers(
        self, saved: Mapping[str, Tensor], new_params: Mapping[str, Tensor]
    ) -> None:
        for key, slot in self.buffer_slots(new_params).items():
            if key in saved:
                write_buffer(slot, saved[key])
