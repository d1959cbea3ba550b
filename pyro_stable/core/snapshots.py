"""Keeps two copies of the parameters, the optimizer's state and the buffers to roll back to."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..options import Recovery
from .adapter import OptimizerAdapter
from .recovery import RecoveryAction


def clone_state(value: Any) -> Any:
    """Copy nested optimizer state so that the copy shares no tensor with it."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        return {key: clone_state(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(clone_state, value))
    return value


def _to_device_of(param: Tensor, state: Any) -> Any:
    """Move state to its parameter's device. Step counts stay where the optimizer put them."""
    return state and {
        key: value.to(param.device) if isinstance(value, Tensor) and key != "step" else value
        for key, value in state.items()
    }


class Snapshot(NamedTuple):
    """The state before the update of ``step``, by name.

    Learning rates and other settings are left out, since they belong to the user or a scheduler.
    """

    step: int
    params: dict[str, Tensor]
    optimizer_states: dict[str, Any]
    buffers: dict[str, Tensor]

    def add(self, named: Mapping[str, Tensor], adapter: OptimizerAdapter) -> None:
        for name, param in named.items():
            self.params[name] = param.detach().clone()
            self.optimizer_states[name] = clone_state(adapter.state(param))


class SnapshotStore:
    """The snapshots, and the parameters that they cover.

    Attributes:
        snapshots: At most two, the older one first.
        updates_until_due: The number of applied steps until the next snapshot.
        pending_names: Parameters that a loaded checkpoint covers but that do not exist yet.
        tracked_params: Every parameter that this guard has updated.
    """

    def __init__(
        self,
        recovery: Recovery | None,
        snapshots: Iterable[Snapshot] = (),
        updates_until_due: int = 0,
        pending_names: Iterable[str] = (),
    ) -> None:
        self._recovery = recovery
        self.snapshots = list(snapshots)
        self.updates_until_due = updates_until_due
        self.pending_names = set(pending_names)
        self.tracked_params: dict[str, Tensor] = {}

    def add_params(self, named: Mapping[str, Tensor], adapter: OptimizerAdapter) -> None:
        """Track new parameters. A rollback to before they existed gives them today's values."""
        self.tracked_params.update(named)
        for snapshot in self.snapshots:
            snapshot.add(named, adapter)

    def bind_restored_params(self, named: Mapping[str, Tensor], adapter: OptimizerAdapter) -> None:
        """Track the tensors that now stand for the parameters of a loaded checkpoint."""
        pending = {name: param for name, param in named.items() if name in self.pending_names}
        self.tracked_params.update({n: p for n, p in named.items() if n in self.tracked_params})
        self.tracked_params.update(pending)
        self.pending_names -= pending.keys()
        for snapshot in self.snapshots:  # A snapshot taken since the load does not have them.
            snapshot.add({n: p for n, p in pending.items() if n not in snapshot.params}, adapter)

    def take_if_due(
        self,
        step: int,
        gradient_is_sound: bool,
        adapter: OptimizerAdapter,
        copy_buffers: Callable[[], dict[str, Tensor]],
    ) -> None:
        """Take a snapshot if one is due and the parameters have just given a sound gradient."""
        due = self.updates_until_due <= 0 and gradient_is_sound
        if self._recovery is not None and (due or not self.snapshots):
            del self.snapshots[:-1]  # This comes first, so that three never exist at once.
            snapshot = Snapshot(step, {}, {}, copy_buffers())
            snapshot.add(self.tracked_params, adapter)
            self.snapshots.append(snapshot)
            self.updates_until_due = self._recovery.snapshot_every

    def count_update(self) -> None:
        self.updates_until_due -= 1

    def restore(self, action: RecoveryAction, adapter: OptimizerAdapter) -> Snapshot:
        """Copy a snapshot back into the parameters and the optimizer, and return it."""
        if action.drop_newest:
            del self.snapshots[1:]
        if self._recovery is not None and not action.gave_up_after:
            self.updates_until_due = self._recovery.snapshot_every
        snapshot = self.snapshots[-1]
        for name, param in self.tracked_params.items():
            if name in snapshot.params and snapshot.params[name].shape == param.shape:
                param.data.copy_(snapshot.params[name])
                state = clone_state(snapshot.optimizer_states[name])
                adapter.set_state(param, _to_device_of(param, state))
        return snapshot

    def clear(self) -> None:
        self.snapshots = []
