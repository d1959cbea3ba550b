"""Gathering a run's state, and putting it back.

In a new process parameters exist only once the model has run. So what cannot be placed at once
waits, and a run that meets a waiting name counts as a rehearsal: it is taken back, the values are
copied in, and the step is run again from the same random state.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyro
import torch
from torch import Tensor

from .. import private
from ..errors import CheckpointError
from ..forward.attempt import Attempt
from ..forward.buffers import write
from ..forward.randomness import random_state, set_random_state
from ..forward.scene import Scene
from ..guard.engine import Guard
from ..guard.snapshots import Snapshot
from ..optim.pyro_backend import PyroBackend
from ..text import first_line, some
from . import format as fmt


class Keeper:
    def __init__(self, scene: Scene, guard: Guard) -> None:
        self._scene, self._guard = scene, guard
        self.scaler: Any = None
        self._params: dict[str, Any] = {}  # waiting
        self._buffers: dict[str, Tensor] = {}  # waiting
        self._placed: dict[str, Tensor] = {}
        # Until a run has shown that the checkpoint fits: its state, and the one to go back to.
        self._unproven: tuple[dict[str, Any], dict[str, Any], bool] | None = None
        scene.on_restore = self._roll_back_waiting

    @property
    def waiting(self) -> bool:
        return bool(self._unproven or self._params or self._buffers)

    @property
    def unproven(self) -> bool:
        return self._unproven is not None

    def waiting_values(self) -> dict[str, Tensor]:
        return {name: entry["value"] for name, entry in self._params.items()}

    @property
    def _backend(self) -> PyroBackend:
        assert isinstance(self._guard.backend, PyroBackend)
        return self._guard.backend

    def _live(self) -> dict[str, Tensor]:
        if pyro.settings.get("module_local_params"):
            return dict(self._scene.params)
        store = private.store_tensors()
        return {name: store[name] for name in self._scene.params if name in store}

    def _entry(self, param: Tensor) -> dict[str, Any]:
        optimizer = self._backend.dump(param)
        return {"value": param, "has_grad": param.grad is not None, "optimizer": optimizer}

    def dump(self, live: Mapping[str, Tensor] | None = None) -> dict[str, Any]:
        live = self._live() if live is None else live
        state = {
            "format": fmt.FORMAT,
            "version": fmt.VERSION,
            "params": {**{name: self._entry(p) for name, p in live.items()}, **self._params},
            "buffers": {**self._scene.copy_buffers(), **self._buffers},
            "varied": self._scene.varied,
            "guard": self._guard.state(),
            "journals": [journal.state() for journal in self._guard.journals],
            "scaler": self.scaler.state_dict() if self.scaler else None,
            "random": random_state(),
        }
        return fmt.plain(state)

    def load(self, state: Any, strict: bool) -> None:
        fmt.check(state)
        state, running = fmt.plain(state), {} if self.unproven else self._live()
        with _damage_reported():
            saved, steps = state["params"], state["journals"][0]["steps"]
            late = {n for n in running if n not in saved and self._scene.since.get(n, -1) >= steps}
            store = private.store_tensors()
            live = {**{name: store[name] for name in saved if name in store}, **running}
            if running:
                _check_names(state, running.keys() - late, strict)
            self._check_fit(saved, live)
        before = self.dump(live)
        before["running"] = list(running)
        with self._or_back_to(before):
            self._apply(state, live, with_buffers=bool(running))
        self._unproven = None if running else (state, before, strict)
        for name in late:  # they did not exist yet
            self._backend.load(name, live[name], None)
            live[name].grad = None
            del self._scene.params[name], self._scene.since[name]
            if name in store:
                private.take_from_store(name)

    def _check_fit(self, saved: Mapping[str, Any], live: Mapping[str, Tensor]) -> None:
        for name in filter(saved.__contains__, live):
            value, param, optimizer = saved[name]["value"], live[name], saved[name]["optimizer"]
            if (value.shape, value.dtype) != (param.shape, param.dtype):
                raise CheckpointError(
                    f"the checkpoint does not fit: {some([name])} has shape {tuple(value.shape)} "
                    f"and {value.dtype} there, but {tuple(param.shape)} and {param.dtype} here"
                )
            if optimizer and optimizer["kind"] != (kind := self._backend.kind(name, param)):
                raise CheckpointError(
                    f"the checkpoint does not fit: its optimizer is {optimizer['kind']}, not {kind}"
                )

    def _apply(self, state: dict[str, Any], live: Mapping[str, Tensor], with_buffers: bool) -> None:
        self._params, self._buffers, self._placed = (
            dict(state["params"]),
            dict(state["buffers"]),
            {},
        )
        self._place(live, with_buffers)
        self._scene.varied = bool(state["varied"])
        self._guard.load(state["guard"], live)
        for i, journal in enumerate(self._guard.journals):
            journal.load(state["journals"][min(i, len(state["journals"]) - 1)])
        if self.scaler and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        set_random_state(state["random"])

    def _place(self, live: Mapping[str, Tensor], with_buffers: bool = True) -> None:
        """Copy into the existing tensors: modules would not follow a replaced one."""
        for name, param in live.items():
            if (entry := self._params.pop(name, None)) is not None:
                param.data.copy_(entry["value"])
                param.grad = torch.zeros_like(param) if entry["has_grad"] else None
                self._backend.load(name, param, fmt.plain(entry["optimizer"]))
                self._scene.provisional.pop(name, None)
                self._placed[name] = self._scene.params[name] = param
        for key, slot in self._scene.slots().items() if with_buffers else ():
            if key in self._buffers:
                write(slot, self._buffers.pop(key))
        self._guard.claim(live)

    @contextmanager
    def _or_back_to(self, before: dict[str, Any]) -> Iterator[None]:
        try:
            with _damage_reported():
                yield
        except CheckpointError:
            live = {n: p for n, p in self._scene.params.items() if n in before["params"]}
            self._unproven = None
            self._apply(before, live, with_buffers=True)
            self._scene.params = {n: p for n, p in live.items() if n in before["running"]}
            raise

    def rehearse(self, run: Callable[[], Attempt]) -> Attempt:
        """Run until a run meets nothing that waits, and return that one."""
        first = self.unproven
        while True:
            streams = random_state()
            attempt = run()
            if attempt.error is not None and attempt.failure is None:
                return attempt
            if self._unproven:  # an autoguide may have swapped a tensor that we had filled
                for name, param in attempt.params.items():
                    if self._placed.get(name, param) is not param:
                        self._params[name] = self._unproven[0]["params"][name]
            met = self._params.keys() & attempt.params.keys()
            met |= self._buffers.keys() & self._scene.slots(attempt.params).keys()
            proving = self.unproven and attempt.error is None
            if not (first or met or proving):
                return attempt
            self._adopt(attempt)
            set_random_state(streams)
            first = False

    def settle(self, run: Callable[[], Attempt]) -> None:
        """Rehearse, with no step to follow."""
        streams = random_state()
        attempt = run()
        self._scene.undo(attempt)
        set_random_state(streams)
        if attempt.error is not None and attempt.failure is None:
            raise attempt.error

    def _adopt(self, attempt: Attempt) -> None:
        if self._unproven is None:
            self._scene.undo(attempt, keep={*self._params, *self._buffers})
            self._check_fit(self._params, attempt.params)
            self._place(attempt.params)
            return
        state, before, strict = self._unproven
        with self._or_back_to(before):
            try:
                if attempt.error is None:
                    _check_names(state, attempt.params.keys(), strict)
                self._check_fit(self._params, attempt.params)
            except CheckpointError:
                self._scene.undo(attempt, forget=True)
                raise
            self._scene.undo(attempt, keep={*state["params"], *state["buffers"]})
            for name, param in attempt.params.items():
                before["params"].setdefault(name, fmt.plain(self._entry(param)))
            self._place(attempt.params)
        if attempt.error is None:
            self._unproven = None

    def _roll_back_waiting(self, snapshot: Snapshot) -> None:
        for key in self._buffers.keys() & snapshot.buffers.keys():
            self._buffers[key] = snapshot.buffers[key]
        for name in self._params.keys() & snapshot.params.keys():
            entry = self._params[name]
            entry["value"].copy_(snapshot.params[name])
            if entry["optimizer"]:
                state, moments = entry["optimizer"]["state"], snapshot.states[name]
                state.get("optimizer", state)["state"] = {0: moments} if moments else {}


@contextmanager
def _damage_reported() -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise CheckpointError(
            f"the checkpoint is damaged ({type(error).__name__}: {first_line(error)})"
        ) from error


def _check_names(state: Mapping[str, Any], names: Any, strict: bool) -> None:
    """Where steps differed in their parameters, one step need only share some with the file."""
    saved = state["params"].keys()
    if not strict or not saved or saved == names or (state["varied"] and saved & names):
        return
    sides = {"only it has": sorted(saved - names), "only the model has": sorted(names - saved)}
    differences = ", and ".join(f"{side} {some(found)}" for side, found in sides.items() if found)
    raise CheckpointError(
        f"the checkpoint does not fit: {differences}. If that is intended, load with strict=False"
    )
