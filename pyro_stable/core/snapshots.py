"""Keeps two copies of the parameters, the optimizer's state and the buffers to roll back to.

A parameter joins a snapshot just before this run first updates it, so that the cost follows the
work of the steps. A rollback leaves all other parameters alone, since it has nothing to undo there.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from ..options import Recovery
from .adapter import OptimizerAdapter
from .copies import LARGE_MODEL, Storage, state_for, without_direction
from .edits import Edits, EditWatcher, Values
from .layout import ParamLayout
from .recovery import RecoveryAction


class Snapshot(NamedTuple):
    """The state before the update of ``step``, by name.

    It holds the parameters that have been updated since. An optimizer state is ``None`` if there
    was none yet, and an empty dict if only the newer snapshot has it, to save memory.

    Learning rates and other settings are left out, since they belong to the user or a scheduler.
    A parameter in ``edited`` was changed from outside later, and the snapshot has that change.
    Its tensors are never written to, so two snapshots can share them.
    """

    step: int
    params: dict[str, Tensor]
    optimizer_states: dict[str, Any]
    buffers: dict[str, Tensor]
    edited: set[str]

    def add(self, name: str, param: Tensor, adapter: OptimizerAdapter, storage: Storage) -> None:
        self.params[name] = storage.copy_value(param)
        self.optimizer_states[name] = storage.copy_state(param, adapter.state(param))


class SnapshotStore:
    """The snapshots, and the parameters that they cover.

    Attributes:
        snapshots: At most two, the older one first.
        best: With ``Recovery(relapse=True)``, the one with the lowest loss. It may be older.
        updates_until_due: The number of applied steps until the next snapshot.
        tracked_params: Every parameter that this guard has updated.
    """

    def __init__(
        self,
        recovery: Recovery | None,
        snapshots: Iterable[Snapshot] = (),
        updates_until_due: int = 0,
        best: Snapshot | None = None,
    ) -> None:
        self._recovery = recovery
        self.snapshots, self.best = list(snapshots), best
        self.updates_until_due = updates_until_due
        self.tracked_params: dict[str, Tensor] = {}
        self._watcher = EditWatcher()
        self._state_owners: dict[str, object] = {}
        self._tracked_size = 0  # The number of entries in all tracked parameters.
        self._held_layout: ParamLayout | None = None  # Every snapshot holds its parameters.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_held_layout": None}

    @property
    def _storage(self) -> Storage:
        on_host = bool(self._recovery and self._recovery.on_host)
        return Storage(on_host, is_compact=self._tracked_size > LARGE_MODEL)

    def track(self, named: Mapping[str, Tensor], adapter: OptimizerAdapter) -> None:
        new = (param for name, param in named.items() if name not in self.tracked_params)
        self._tracked_size += sum(param.numel() for param in new)
        self.tracked_params.update(named)
        self._state_owners.update({name: adapter.state_owner(p) for name, p in named.items()})

    @property
    def newest(self) -> Snapshot | None:
        return self.snapshots[-1] if self.snapshots else None

    @property
    def oldest(self) -> Snapshot | None:
        return self.snapshots[0] if self.snapshots else None

    def _all(self) -> list[Snapshot]:
        return self.snapshots if self.best is None else [*self.snapshots, self.best]

    def _holding(self, name: str) -> list[Snapshot]:
        return [snapshot for snapshot in self._all() if name in snapshot.params]

    def keep_newest_as_best(self) -> None:
        self.best = self.newest

    def forget_best(self) -> None:
        self.best = None

    def forget_since_best(self) -> None:
        """Make the best snapshot the only one, and drop its optimizer state."""
        assert self.best is not None
        self.best.optimizer_states.update(dict.fromkeys(self.best.optimizer_states))
        self.snapshots = [self.best]

    @contextmanager
    def holding_best_values(self) -> Iterator[None]:
        """Give the parameters their best values until the block ends."""
        assert self.best is not None
        moved = self._moved_since(self.best)
        current = {name: param.detach().clone() for name, param in moved.items()}
        try:
            for name, param in moved.items():
                param.data.copy_(self.best.params[name])
            yield
        finally:
            for name, param in moved.items():
                param.data.copy_(current[name])

    def _covered_by(self, snapshot: Snapshot) -> dict[str, Tensor]:
        # If tied weights have joined under two names, the earlier copy must be written last.
        tracked = self.tracked_params
        named = {name: tracked[name] for name in reversed(snapshot.params) if name in tracked}
        return {n: p for n, p in named.items() if snapshot.params[n].shape == p.shape}

    def _moved_since(self, snapshot: Snapshot) -> dict[str, Tensor]:
        """Return the parameters to write. A frozen one is left out, as it may be read-only."""
        named = self._covered_by(snapshot)
        return {n: p for n, p in named.items() if not p.data.equal(snapshot.params[n].to(p))}

    def set_recovery(self, recovery: Recovery | None) -> None:
        """Change the settings, and drop the snapshots."""
        self._recovery, self._watcher = recovery, EditWatcher()
        self.clear()

    def follow_replaced_params(self, named: Mapping[str, Tensor]) -> None:
        """Track the tensors that have taken the place of tracked ones. Their values are edits."""
        self.tracked_params.update({n: p for n, p in named.items() if n in self.tracked_params})

    def bind_restored_params(self, named: Mapping[str, Tensor], adapter: OptimizerAdapter) -> None:
        """Track the tensors that now hold the values of a loaded checkpoint."""
        self.track(named, adapter)
        if self._recovery is not None:
            self._watcher.record_values(named)

    def keep_edits_of_step(
        self,
        values: Values,
        new_params: Mapping[str, Tensor],
        stepped_elsewhere: Collection[str],
        adapter: OptimizerAdapter,
    ) -> None:
        """Put into the snapshots what others have done to a step's parameters since our last."""
        if self._recovery is None:
            return
        if new_params:
            self.follow_replaced_params(new_params)
        if edits := self._watcher.find_edits_in_step(values, stepped_elsewhere):
            self._keep_edits(edits, adapter)

    def keep_all_edits(self, stepped_elsewhere: Collection[str], adapter: OptimizerAdapter) -> None:
        """Do the same for every tracked parameter, and for optimizer state that was loaded."""
        if self.snapshots:
            edits = self._watcher.find_edits(self.tracked_params, stepped_elsewhere)
            self._keep_edits(edits, adapter)
            self._keep_loaded_states(self.tracked_params, adapter)

    def keep_buffer_edits(self, buffers: Mapping[str, Tensor]) -> None:
        for snapshot in self._all() if buffers else ():
            snapshot.buffers.update(buffers)

    def _keep_edits(self, edits: Edits, adapter: OptimizerAdapter) -> None:
        for name in edits.keys() & self.tracked_params.keys():
            param, mask = self.tracked_params[name], edits[name]
            for snapshot in self._holding(name):
                old = snapshot.params[name]
                if mask is None or old.shape != param.shape:
                    snapshot.add(name, param, adapter, self._storage)
                else:
                    snapshot.params[name] = param.detach().where(mask, old.to(param)).to(old.device)
            for snapshot in self._all():
                snapshot.edited.add(name)

    def _keep_loaded_states(self, named: Mapping[str, Tensor], adapter: OptimizerAdapter) -> None:
        for name, param in named.items():
            owner, known = adapter.state_owner(param), self._state_owners.get(name)
            self._state_owners[name] = owner
            for snapshot in self._holding(name) if known is not None and known is not owner else ():
                snapshot.optimizer_states[name] = self._storage.copy_state(
                    param, adapter.state(param)
                )

    def prepare_for_update(
        self,
        step: int,
        layout: ParamLayout,
        gradient_is_sound: bool,
        adapter: OptimizerAdapter,
        copy_buffers: Callable[[], dict[str, Tensor]],
    ) -> None:
        """Make sure that the coming update of these parameters can be rolled back.

        This starts a new snapshot if one is due and the parameters have given a sound gradient.
        """
        if self._recovery is None:
            return
        if (self.updates_until_due <= 0 and gradient_is_sound) or not self.snapshots:
            del self.snapshots[:-1]  # This comes first, so that three never exist at once.
            self.snapshots.append(Snapshot(step, {}, {}, copy_buffers(), set()))
            self.updates_until_due, self._held_layout = self._recovery.snapshot_every, None
        if layout is not self._held_layout:
            self._add_missing(layout, adapter)
            self._held_layout = layout

    def _add_missing(self, layout: ParamLayout, adapter: OptimizerAdapter) -> None:
        """Copy each parameter once, for all the snapshots that do not hold it yet."""
        *earlier, newest = self.snapshots if self.best is None else [self.best, *self.snapshots]
        named, storage = zip(layout.names, layout.params, strict=True), self._storage
        missing = {name: param for name, param in named if name not in newest.params}
        self._keep_loaded_states(missing, adapter)
        for name, param in missing.items():
            if storage.is_compact and len(self.snapshots) > 1:
                older = self.snapshots[0].optimizer_states
                if storage.keeps_once(param, older.get(name)):
                    older[name] = {}
            newest.add(name, param, adapter, storage)
            for snapshot in earlier:
                if name not in snapshot.params:
                    snapshot.params[name] = newest.params[name]
                    snapshot.optimizer_states[name] = newest.optimizer_states[name]

    def record_update(self, before: Values, pooled: Tensor, param_norms: list[float]) -> None:
        self.updates_until_due -= 1
        if self._recovery is not None:
            self._watcher.record_update(before, pooled, param_norms)

    def record_skip(self, layout: ParamLayout, params_changed: bool) -> None:
        self._watcher.record_skip(layout)
        if params_changed:
            self._watcher.record_values(dict(zip(layout.names, layout.params, strict=True)))

    def restore(self, action: RecoveryAction, adapter: OptimizerAdapter) -> Snapshot | None:
        """Copy a snapshot back into the parameters and the optimizer, and return it.

        Returns ``None`` if changes from outside have left nothing to undo.
        """
        if action.drop_newest and len(self.snapshots) > 1:
            self._drop_newest()
        if self._recovery is not None and not action.gave_up_after:
            self.updates_until_due = self._recovery.snapshot_every
        snapshot = self.snapshots[-1]
        named, moved = self._covered_by(snapshot), self._moved_since(snapshot)
        if snapshot.edited and not moved:
            return None
        for name, param in moved.items():
            param.data.copy_(snapshot.params[name])
        for name, param in named.items():
            saved = snapshot.optimizer_states[name]
            adapter.set_state(param, state_for(param, saved, adapter.state(param)))
        self._watcher.record_values(named)
        return snapshot

    def _drop_newest(self) -> None:
        """Hand the moments that only the newer snapshot has to the older one, and drop it."""
        newer, older = self.snapshots.pop().optimizer_states, self.snapshots[0].optimizer_states
        for name, state in older.items():
            if state == {}:
                older[name] = without_direction(newer.get(name))

    def clear(self) -> None:
        self.snapshots, self.best = [], None
