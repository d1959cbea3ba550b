"""The guarded step: measure, judge, update, commit or undo, recover, describe."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..report import Groups, StepReport
from .adapter import OptimizerAdapter
from .judging import StepInputs, measure_and_judge
from .layout import ParamLayout
from .norms import joint_norm
from .policy import Kind, after_step
from .recovery import RecoveryAction, decide_recovery, roll_back
from .snapshots import Snapshot
from .state import GuardState
from .update import UpdateResult, try_update


class ModelState:
    """What a forward pass changes besides gradients. An optimizer alone sees none of it."""

    def commit(self, step: int, can_reuse_grads: bool) -> None:
        """Keep what the forward pass of an applied step did."""

    def undo(self) -> None:
        """Undo what the forward pass of a skipped step did."""

    def copy_buffers(self) -> dict[str, Tensor]:
        return {}

    def restore(self, snapshot: Snapshot) -> None:
        """Put back the buffers of a snapshot."""


NO_MODEL_STATE = ModelState()


class StepOutcome(NamedTuple):
    """What one step did, for the entry point to publish.

    Attributes:
        restored: The snapshot that the step rolled back to, if it did.
        gave_up_after: The number of skips in a row, if the run must end. Otherwise 0.
    """

    report: StepReport
    kind: Kind
    layout: ParamLayout
    restored: Snapshot | None
    gave_up_after: int
    optimizer_result: Any


@torch.no_grad()
def guarded_step(
    guard: GuardState,
    adapter: OptimizerAdapter,
    inputs: StepInputs,
    model: ModelState = NO_MODEL_STATE,
) -> StepOutcome:
    """Apply or skip the gradients in ``inputs``. The caller publishes the outcome."""
    # 1 and 2. Measure the gradients, and judge them.
    layout = guard.layout_for(inputs.params)
    traits = [] if inputs.forward_error else adapter.traits(layout.names, layout.params)
    judge = partial(measure_and_judge, guard, layout, traits)
    stats, seen, verdict = judgement = judge(inputs)

    # 3. Try the update. It can still turn into a skip, and then it has been undone.
    update, lr_scale = UpdateResult(judgement), guard.policy.lr_scale
    if verdict.apply:
        guard.snapshots.add_params(guard.new_params, adapter)
        is_sound = verdict.clip_to_norm is None and stats.norm < math.inf
        guard.snapshots.take_if_due(guard.step, is_sound, adapter, model.copy_buffers)
        update = try_update(guard, layout, adapter, traits, inputs, judgement, judge)
        stats, seen, verdict = update.judgement
        guard.always_back_up_optimizer_state |= update.overflowed_unexpectedly

    # 4. Commit or undo what the forward pass did.
    if verdict.apply:
        model.commit(guard.step, can_reuse_grads=all(each.only_clamps_grad for each in traits))
        guard.snapshots.count_update()
        guard.new_params, guard.last_param_norm = {}, sum(update.param_norms or ())
    else:
        model.undo()

    # 5. Count the step, and roll back if faults persist.
    action, guard.policy = decide_recovery(
        after_step(guard.policy, verdict, seen),
        guard.options,
        verdict,
        has_snapshot=bool(guard.snapshots.snapshots),
        must_restore=update.needs_snapshot_restore,
    )
    restored = _restore(guard, action, adapter, model) if action.restore else None

    # 6. Describe the step.
    detail = inputs.detail_prefix + verdict.detail if verdict.reason else ""
    report = StepReport(
        step=guard.step,
        loss=inputs.loss,
        applied=verdict.apply,
        reason=verdict.reason,
        raw_norm=stats.norm,
        effective_norm=math.hypot(*update.effective_norms or ()),
        groups=_describe_groups(layout, update),
        rolled_back=restored is not None or guard.rolled_back_by_hand,
        lr_scale=lr_scale if verdict.apply else guard.policy.lr_scale,
        detail=f"{detail}; back to before step {restored.step}" if restored else detail,
    )
    guard.step, guard.rolled_back_by_hand = guard.step + 1, False
    return StepOutcome(
        report, verdict.kind, layout, restored, action.gave_up_after, update.optimizer_result
    )


@torch.no_grad()
def roll_back_by_hand(guard: GuardState, adapter: OptimizerAdapter, model: ModelState) -> None:
    if guard.options.recovery is None:
        raise RuntimeError("rollback() needs snapshots, and recovery=None keeps none")
    if not guard.snapshots.snapshots:
        raise RuntimeError("there is no snapshot to roll back to: no step has been applied yet")
    action, guard.policy = roll_back(guard.policy, guard.options.recovery)
    guard.rolled_back_by_hand = True
    _restore(guard, action, adapter, model)


def _restore(
    guard: GuardState, action: RecoveryAction, adapter: OptimizerAdapter, model: ModelState
) -> Snapshot:
    snapshot = guard.snapshots.restore(action, adapter)
    model.restore(snapshot)
    return snapshot


def _describe_groups(layout: ParamLayout, update: UpdateResult) -> Groups:
    """Combine the numbers of single parameters into the five of each ``GroupReport``."""
    stats, effective, counts = update.judgement.stats, update.effective_norms, update.clamp_counts
    param_norms = update.param_norms
    if param_norms is None:  # The step was skipped, and perhaps rolled back.
        param_norms = layout.calculator.measure_update([p.data for p in layout.params])[0]
    clamped = [counts.get(i, 0) for i in range(len(layout.params))] if counts else None
    # Where all is finite, hypot alone gives the same result and is faster.
    norm = math.hypot if math.isfinite(stats.norm + sum(param_norms)) else lambda *x: joint_norm(x)
    row: list[float] = []
    for part, size in zip(layout.slices, layout.group_sizes, strict=True):
        raw = norm(*stats.norms[part])
        row += (
            raw,
            norm(*effective[part]) if effective else 0.0,
            sum(clamped[part]) / max(size, 1) if clamped else 0.0,
            math.nan if math.isnan(raw) else max(stats.max_abs[part]),
            norm(*param_norms[part]),
        )
    return Groups(layout.groups, row)
