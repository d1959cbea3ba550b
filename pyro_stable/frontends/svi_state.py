"""The ``ModelState`` that ``StableSVI`` hands to the guarded step."""

from __future__ import annotations

from torch import Tensor

from ..checkpoint.restore import Checkpointer
from ..core.snapshots import Snapshot
from ..core.step import ModelState
from ..forward.model_state import PyroModelState
from ..forward.run import ForwardPass


class SVIModelState(ModelState):
    """Joins the model's state with one pass. A rollback by hand has no pass."""

    def __init__(
        self, model: PyroModelState, checkpointer: Checkpointer, forward: ForwardPass | None = None
    ) -> None:
        self._model, self._checkpointer = model, checkpointer
        self._forward = forward or ForwardPass({}, [], False, {})

    def commit(self, step: int, can_reuse_grads: bool) -> None:
        self._forward.zero_grads(can_reuse_grads)
        self._model.commit(self._forward, step)

    def undo(self) -> None:
        self._model.undo_skipped_step(self._forward)

    def copy_buffers(self) -> dict[str, Tensor]:
        return self._model.copy_buffers(self._forward.params)

    def restore(self, snapshot: Snapshot) -> None:
        self._model.restore_buffers(snapshot.buffers, self._forward.params)
        self._checkpointer.roll_back_pending(snapshot)
