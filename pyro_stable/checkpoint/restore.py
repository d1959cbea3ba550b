"""Collects the state of a ``StableSVI`` for a checkpoint, and puts a checkpoint back.

In a new process, parameters exist only once the model has run. Values that have no tensor yet stay
pending. When a pass creates such a parameter, that pass is undone, the value is copied in, and the
pass is run again from the same random state.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from typing import Any, NamedTuple

import pyro
import torch
from torch import Tensor

from .._pyro_compat import store_tensors, take_from_store
from .._text import quote_names
from ..adapters.pyro_optim import PyroOptimAdapter
from ..core.snapshots import Snapshot
from ..core.state import GuardState
from ..errors import CheckpointError
from ..forward.buffers import write_buffer
from ..forward.model_state import PyroModelState
from ..forward.rng import random_state, set_random_state
from ..forward.run import ForwardPass
from ..logs.recorder import Recorder
from .schema_v1 import Checkpoint, SavedParam, decode, encode, reporting_damage


class RunParts(NamedTuple):
    """The objects that hold the state of one ``StableSVI``."""

    model: PyroModelState
    guard: GuardState
    adapter: PyroOptimAdapter
    recorders: list[Recorder]
    scaler: Any


class _Unvalidated(NamedTuple):
    """A checkpoint loaded before the model ran, and the state to revert to if it does not fit."""

    checkpoint: Checkpoint
    before: Checkpoint
    strict: bool


class Checkpointer:
    """Saves and loads one ``StableSVI``, and holds the loaded values that are still pending."""

    def __init__(self) -> None:
        self._pending_params: dict[str, SavedParam] = {}
        self._pending_buffers: dict[str, Tensor] = {}
        self._filled: dict[str, Tensor] = {}
        self._unvalidated: _Unvalidated | None = None

    @property
    def needs_validation(self) -> bool:
        """Whether no pass has shown yet that the loaded checkpoint fits the model."""
        return self._unvalidated is not None

    @property
    def has_pending_values(self) -> bool:
        return bool(self._unvalidated or self._pending_params or self._pending_buffers)

    def pending_values(self) -> dict[str, Tensor]:
        return {name: saved.value for name, saved in self._pending_params.items()}

    def save(self, run: RunParts, live: Mapping[str, Tensor] | None = None) -> dict[str, Any]:
        """Return a state dict with the parameters in ``live``, or else all that were stepped."""
        live = _stepped_params(run) if live is None else live
        for recorder in run.recorders:
            recorder.sinks.flush()  # A thinned log must reach the step of the checkpoint.
        checkpoint = Checkpoint(
            {**{name: _save_param(run, p) for name, p in live.items()}, **self._pending_params},
            {**run.model.copy_buffers(), **self._pending_buffers},
            run.model.param_set_varies,
            run.guard,
            [recorder.recording() for recorder in run.recorders],
            run.scaler.state_dict() if run.scaler else None,
            random_state(),
        )
        return encode(checkpoint)

    def load(self, run: RunParts, state: Any, strict: bool) -> None:
        """Check a state dict against the parameters that exist, and restore what can be."""
        checkpoint, store = decode(state, run.guard.options), store_tensors()
        stepped = {} if self.needs_validation else _stepped_params(run)
        first_steps = run.model.first_step_of_param
        unsaved = stepped.keys() - checkpoint.params.keys()
        later = [name for name in unsaved if first_steps.get(name, -1) >= checkpoint.guard.step]
        live = {**{name: store[name] for name in checkpoint.params if name in store}, **stepped}
        with reporting_damage():
            if stepped:
                _check_names(checkpoint, stepped.keys() - later, strict)
            _check_compatible(run, checkpoint.params, live)
        before = decode(self.save(run, live), run.guard.options)
        with self._reverting_on_error(run, before, stepped.keys()):
            self._apply(run, checkpoint, live, with_buffers=bool(stepped))
        self._unvalidated = None if stepped else _Unvalidated(checkpoint, before, strict)
        run.model.remove_params(later)
        for name in later:  # These did not exist yet when the checkpoint was saved.
            run.adapter.load(name, live[name], None)
            live[name].grad = None
            if name in store:
                take_from_store(name)

    def _apply(
        self, run: RunParts, checkpoint: Checkpoint, live: Mapping[str, Tensor], with_buffers: bool
    ) -> None:
        self._pending_params, self._pending_buffers = (
            dict(checkpoint.params),
            dict(checkpoint.buffers),
        )
        self._filled = {}
        run.guard.resume(checkpoint.guard)
        self._copy_into(run, live, with_buffers)
        run.model.set_param_set_varies(checkpoint.param_set_varies)
        for i, recorder in enumerate(run.recorders):
            # An optimizer that was not guarded when the run was saved takes the SVI's recording.
            saved = checkpoint.recordings
            recorder.resume(saved[i] if i < len(saved) else copy.deepcopy(saved[0]))
        if run.scaler and checkpoint.scaler:
            run.scaler.load_state_dict(checkpoint.scaler)
        set_random_state(checkpoint.random)

    def _copy_into(
        self, run: RunParts, live: Mapping[str, Tensor], with_buffers: bool = True
    ) -> None:
        """Copy pending values into existing tensors. A module would not follow a replaced one."""
        for name, param in live.items():
            if (saved := self._pending_params.pop(name, None)) is not None:
                param.data.copy_(saved.value)
                param.grad = torch.zeros_like(param) if saved.has_grad else None
                run.adapter.load(name, param, copy.deepcopy(saved.optimizer))
                self._filled[name] = param
        run.model.add_params({name: self._filled[name] for name in live if name in self._filled})
        for key, slot in run.model.buffer_slots().items() if with_buffers else ():
            if key in self._pending_buffers:
                write_buffer(slot, self._pending_buffers.pop(key))
        run.guard.bind_restored_params(live, run.adapter)

    @contextmanager
    def _reverting_on_error(
        self, run: RunParts, before: Checkpoint, stepped: Set[str] = frozenset()
    ) -> Iterator[None]:
        try:
            with reporting_damage():
                yield
        except CheckpointError:
            live = {n: p for n, p in run.model.params.items() if n in before.params}
            self._unvalidated = None
            self._apply(run, before, live, with_buffers=True)
            run.model.remove_params([name for name in run.model.params if name not in stepped])
            raise

    def run_and_restore(self, run: RunParts, run_pass: Callable[[], ForwardPass]) -> ForwardPass:
        """Run passes until one has used loaded values only, and return that one."""
        must_repeat = self.needs_validation  # An autoguide's first call draws extra random numbers.
        while True:
            streams = random_state()
            forward = run_pass()
            if forward.fatal_error is not None:
                return forward
            if self._unvalidated:  # An autoguide may have replaced a tensor that we had filled.
                for name, param in forward.params.items():
                    if self._filled.get(name, param) is not param:
                        self._pending_params[name] = self._unvalidated.checkpoint.params[name]
            if not (
                must_repeat
                or (self.needs_validation and forward.error is None)
                or self._pending_params.keys() & forward.params.keys()
                or self._pending_buffers.keys() & run.model.buffer_slots(forward.params).keys()
            ):
                return forward
            self._restore_from_pass(run, forward)
            set_random_state(streams)
            must_repeat = False

    def _restore_from_pass(self, run: RunParts, forward: ForwardPass) -> None:
        """Undo a pass, and copy pending values into the parameters and buffers that it showed."""
        if self._unvalidated is None:
            run.model.undo(forward, keep={*self._pending_params, *self._pending_buffers})
            _check_compatible(run, self._pending_params, forward.params)
            self._copy_into(run, forward.params)
            return
        checkpoint, before, strict = self._unvalidated
        with self._reverting_on_error(run, before):
            try:
                if forward.error is None:
                    _check_names(checkpoint, forward.params.keys(), strict)
                _check_compatible(run, self._pending_params, forward.params)
            except CheckpointError:
                run.model.undo(forward, forget=True)
                raise
            run.model.undo(forward, keep={*checkpoint.params, *checkpoint.buffers})
            for name in forward.params.keys() - before.params.keys():
                saved = _save_param(run, forward.params[name])
                before.params[name] = copy.deepcopy(saved._replace(value=saved.value.detach()))
            self._copy_into(run, forward.params)
        if forward.error is None:
            self._unvalidated = None

    def roll_back_pending(self, snapshot: Snapshot) -> None:
        """Apply a rollback to the loaded values that have no tensor yet."""
        for key in self._pending_buffers.keys() & snapshot.buffers.keys():
            self._pending_buffers[key] = snapshot.buffers[key]
        for name in self._pending_params.keys() & snapshot.params.keys():
            value, has_grad, optimizer = self._pending_params[name]
            optimizer = optimizer and optimizer.with_moments(snapshot.optimizer_states[name])
            self._pending_params[name] = SavedParam(
                value.copy_(snapshot.params[name]), has_grad, optimizer
            )


def _stepped_params(run: RunParts) -> dict[str, Tensor]:
    if pyro.settings.get("module_local_params"):
        return dict(run.model.params)
    store = store_tensors()
    return {name: store[name] for name in run.model.params if name in store}


def _save_param(run: RunParts, param: Tensor) -> SavedParam:
    return SavedParam(param, param.grad is not None, run.adapter.export(param))


def _check_compatible(
    run: RunParts, saved: Mapping[str, SavedParam], live: Mapping[str, Tensor]
) -> None:
    for name in filter(saved.__contains__, live):
        (value, _, optimizer), param = saved[name], live[name]
        if (value.shape, value.dtype) != (param.shape, param.dtype):
            raise CheckpointError(
                f"the checkpoint does not fit: {quote_names([name])} has shape "
                f"{tuple(value.shape)} and {value.dtype} there, but {tuple(param.shape)} and "
                f"{param.dtype} here"
            )
        if optimizer and optimizer.kind != (kind := run.adapter.kind(name, param)):
            raise CheckpointError(
                f"the checkpoint does not fit: its optimizer is {optimizer.kind}, not {kind}"
            )


def _check_names(checkpoint: Checkpoint, names: Set[str], strict: bool) -> None:
    """If the saved run's steps differed in their parameters, a step need only use some of them."""
    saved = checkpoint.params.keys()
    if not strict or not saved or saved == names or (checkpoint.param_set_varies and saved & names):
        return
    sides = {"only it has": sorted(saved - names), "only the model has": sorted(names - saved)}
    found = ", and ".join(f"{side} {quote_names(some)}" for side, some in sides.items() if some)
    raise CheckpointError(
        f"the checkpoint does not fit: {found}. If that is intended, load with strict=False"
    )
