"""Keeps two copies of the parameters, the optimizer's state and the buffers to roll back to."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from ..options import Recovery
from .adapter import OptimizerAdapter
from .copies import LARGE_MODEL, Storage, has_rounded_moments, state_for
from .edits import Edits, EditWatcher, Values
from .layout import ParamLayout
from .recovery import RecoveryAction


class Snapshot(NamedTuple):
    """The state before the update of ``step``, by name.

    Learning rates and other settings are left out, since they belong to the user or a scheduler.
    A parameter in ``edited`` was changed from outside later, and the snapshot has that change.
    Its tensors are never written to, so snapshots share those of parameters that have not moved.
    """

    step: int
    params: dict[str, Tensor]
    optimizer_states: dict[str, Any]
    buffers: dict[str, Tensor]
    edited: set[str]

    def add(self, named: Mapping[str, Tensor], adapter: OptimizerAdapter, storage: Storage) -> None:
        for name, param in named.items():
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
        self._entries = 0  # How many the tracked parameters have.
        self._updated: set[str] | None = None  # Those updated since the last snapshot, if known.
        self._last_layout: ParamLayout | None = None  # Its parameters are in ``_updated`` already.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_last_layout": None}

    @property
    def _storage(self) -> Storage:
        return Storage(bool(self._recovery and self._recovery.on_host), self._entries > LARGE_MODEL)

    def _track(self, named: Mapping[str, Tensor], adapter: OptimizerAdapter) -> None:
        self._entries += sum(p.numel() for n, p in named.items() if n not in self.tracked_params)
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
        named = {n: p for n, p in self.tracked_params.items() if n in snapshot.params}
        return {n: p for n, p in named.items() if snapshot.params[n].shape == p.shape}

    def _moved_since(self, snapshot: Snapshot) -> dict[str, Tensor]:
        """Return the parameters to write. A frozen one is left out, as it may be read-only."""
        named = self._covered_by(snapshot)
        return {n: p for n, p in named.items() if not p.data.equal(snapshot.params[n].to(p))}

    def set_recovery(self, recovery: Recovery | None) -> None:
        """Change the settings, and drop the snapshots."""
        self._recovery, self._watcher = recovery, EditWatcher()
        self.clear()

    def add_params(self, named: Mapping[str, Tensor], adapter: OptimizerAdapter) -> None:
        """Track new parameters. A rollback to before they existed restores their current values."""
        self._track(named, adapter)
        for snapshot in self._all():
            missing = {n: p for n, p in named.items() if n not in snapshot.params}
            snapshot.add(missing, adapter, self._storage)

    def follow_replaced_params(self, named: Mapping[str, Tensor]) -> None:
        """Track the tensors that have taken the place of tracked ones. Their values are edits."""
        self.tracked_params.update({n: p for n, p in named.items() if n in self.tracked_params})

    def bind_restored_params(self, named: Mapping[str, Tensor], adapter: OptimizerAdapter) -> None:
        """Track the tensors that now hold the values of a loaded checkpoint."""
        self._track(named, adapter)
        self._updated = None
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
            if self._updated is not None:
                self._updated.add(name)
            param, entries = self.tracked_params[name], edits[name]
            for snapshot in self._all():
                old = snapshot.params.get(name)
                if entries is None or old is None or old.shape != param.shape:
                    snapshot.add({name: param}, adapter, self._storage)
                else:
                    snapshot.params[name] = (
                        param.detach().where(entries, old.to(param)).to(old.device)
                    )
                snapshot.edited.add(name)

    def _keep_loaded_states(self, named: Mapping[str, Tensor], adapter: OptimizerAdapter) -> None:
        for name, param in named.items():
            owner, known = adapter.state_owner(param), self._state_owners.get(name)
            self._state_owners[name] = owner
            for snapshot in self._all() if known is not None and known is not owner else ():
                snapshot.optimizer_states[name] = self._storage.copy_state(
                    param, adapter.state(param)
                )

    def take_if_due(
        self,
        step: int,
        stepping: Iterable[str],
        gradient_is_sound: bool,
        adapter: OptimizerAdapter,
        copy_buffers: Callable[[], dict[str, Tensor]],
    ) -> None:
        """Take a snapshot if one is due and the parameters have just given a sound gradient."""
        due = self.updates_until_due <= 0 and gradient_is_sound
        if self._recovery is not None and (due or not self.snapshots):
            del self.snapshots[:-1]  # This comes first, so that three never exist at once.
            self._take(Snapshot(step, {}, {}, copy_buffers(), set()), stepping, adapter)
            self.updates_until_due = self._recovery.snapshot_every

    def _take(self, snapshot: Snapshot, stepping: Iterable[str], adapter: OptimizerAdapter) -> None:
        """Fill a new snapshot. It copies only what has moved, and shares the rest with the last."""
        last, storage, moved = self.newest, self._storage, self.tracked_params
        if last is not None and self._updated is not None:
            moved = {name: moved[name] for name in self._updated.union(stepping)}
        self._keep_loaded_states(moved, adapter)
        if last is not None:
            if len(moved) < len(self.tracked_params):
                snapshot.params.update(last.params)
                snapshot.optimizer_states.update(last.optimizer_states)
            for name, param in moved.items() if storage.is_compact else ():
                if has_rounded_moments(param, last.optimizer_states.get(name)):
                    last.optimizer_states[name] = snapshot.optimizer_states[name] = None
        snapshot.add(moved, adapter, storage)
        self.snapshots.append(snapshot)
        self._updated, self._last_layout = set(), None

    def record_update(self, before: Values, pooled: Tensor, param_norms: list[float]) -> None:
        self.updates_until_due -= 1
        if self._updated is not None and before.layout is not self._last_layout:
            self._updated.update(before.layout.names)
            self._last_layout = before.layout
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
        if action.drop_newest:
            del self.snapshots[1:]
        if self._recovery is not None and not action.gave_up_after:
            self.updates_until_due = self._recovery.snapshot_every
        snapshot, self._updated = self.snapshots[-1], None
        named, moved = self._covered_by(snapshot), self._moved_since(snapshot)
        if snapshot.edited and not moved:
            return None
        for name, param in moved.items():
            param.data.copy_(snapshot.params[name])
        for name, param in named.items():
            adapter.set_state(param, state_for(param, snapshot.optimizer_states[name]))
        self._watcher.record_values(named)
        return snapshot

    def clear(self) -> None:
        self.snapshots, self.best = [], None
