"""Runs the optimizer's update, and undoes it if it overflows."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._text import dotted, quote_names
from .._torch_compat import foreach
from .adapter import OptimizerAdapter, OptimizerTraits
from .clipping import Clipping, clip
from .judging import Judgement, StepInputs
from .layout import ParamLayout
from .norms import overflow_safe_norm
from .policy import unusable
from .snapshots import clone_state
from .state import GuardState

LARGE_MODEL = 1_000_000  # From this many entries on, a copy of the parameters slows a step.
MAY_OVERFLOW = 1e15  # From here on, a gradient entry times the rate may overflow when squared.


class UpdateResult(NamedTuple):
    """What an update did. If its verdict is now a skip, the update has been undone already.

    Attributes:
        judgement: That of the last pass, for an optimizer that evaluates the loss again.
        needs_snapshot_restore: The update overflowed, and there was no backup to undo it with.
        overflowed_unexpectedly: It overflowed, and the optimizer's state had not been backed up.
    """

    judgement: Judgement
    optimizer_result: Any = None
    effective_norms: list[float] | None = None
    clamp_counts: dict[int, float] | None = None
    param_norms: list[float] | None = None
    needs_snapshot_restore: bool = False
    overflowed_unexpectedly: bool = False


class _Rejected(Exception):
    """Leaves the optimizer's ``step`` when the update must not stand."""

    def __init__(self, judgement: Judgement) -> None:
        self.judgement = judgement


def try_update(
    guard: GuardState,
    layout: ParamLayout,
    adapter: OptimizerAdapter,
    traits: list[OptimizerTraits],
    inputs: StepInputs,
    judgement: Judgement,
    judge_again: Callable[[StepInputs], Judgement],
) -> UpdateResult:
    """Clip the gradients, back up what is at risk, step the optimizer and check the result."""
    clipping = clip(layout, judgement.stats, traits, _max_norm(guard, judgement))
    backup = _back_up(guard, layout, adapter, traits, clipping, inputs.closure is not None)
    can_reuse_first_pass = True

    def closure() -> Any:
        """Give LBFGS or SAM a loss. The first pass is reused; each later one is judged anew."""
        nonlocal judgement, clipping, can_reuse_first_pass
        reuse, can_reuse_first_pass = can_reuse_first_pass, False
        if reuse and any(p.grad is not None for p in layout.params) and backup.is_current():
            return inputs.closure_result
        assert inputs.closure is not None
        again = inputs.closure()
        with torch.no_grad():
            latest = judge_again(again)
            if not latest.verdict.apply:
                raise _Rejected(latest)
            clipping = clip(layout, latest.stats, traits, _max_norm(guard, latest))
        # A suspect pass keeps marking the step even if a healthy one follows it.
        judgement = latest if latest.verdict.reason else latest._replace(verdict=first_verdict)
        return again.closure_result

    first_verdict = judgement.verdict
    try:
        args = (closure,) if inputs.closure else inputs.optimizer_args
        result = adapter.step(
            layout.params, clipping.stats.max_abs, *args, **inputs.optimizer_kwargs
        )
        # An optimizer that we do not know may assign to .data instead of writing into it.
        values = [param.data for param in layout.params] if clipping.changed else layout.values
        if guard.policy.lr_scale < 1:
            backup.shorten_update(values, guard.policy.lr_scale)
        param_norms, effective, counts = _measure(layout, values, clipping)
        if broken := backup.overflowed_params(values, param_norms):
            detail = f"the update overflowed {quote_names(broken)} or its optimizer state"
            raise _Rejected(judgement._replace(verdict=unusable("nonfinite", detail)))
    except _Rejected as rejection:
        backup.undo()
        return UpdateResult(
            rejection.judgement,
            needs_snapshot_restore=backup.values is None,
            overflowed_unexpectedly=backup.states is None,
        )
    except BaseException:
        if backup.states is not None:
            backup.undo()
        raise
    norms = judgement.stats.norms
    effective_norms = [effective.get(i, x) for i, x in enumerate(norms)] if effective else norms
    return UpdateResult(judgement, result, effective_norms, counts, param_norms)


def _max_norm(guard: GuardState, judgement: Judgement) -> float:
    limits = guard.options.clip_global_norm, judgement.verdict.clip_to_norm
    return min(limit or math.inf for limit in limits)


def _measure(
    layout: ParamLayout, values: list[Tensor], clipping: Clipping
) -> tuple[list[float], dict[int, float], dict[int, float]]:
    """Return the parameters' norms, the effective norms that differ from raw, and clamp counts."""
    grads = layout.grads() if clipping.changed else []
    for i, received in clipping.as_received.items():
        grads[i] = received
    param_norms, effective, counts = layout.calculator.measure_update(
        values, grads, clipping.changed, clipping.clamp_counts
    )
    for i in clipping.changed.intersection(clipping.stats.out_of_range):
        effective[i] = overflow_safe_norm(grads[i])
    return param_norms, effective, counts


def _back_up(
    guard: GuardState,
    layout: ParamLayout,
    adapter: OptimizerAdapter,
    traits: list[OptimizerTraits],
    clipping: Clipping,
    evaluates_again: bool,
) -> _Backup:
    """Copy the parameters, and the optimizer's state too if the update is at risk of overflow.

    A large model does without the parameter copy when overflow is unlikely. If it overflows
    anyway, the last snapshot is restored.
    """
    largest, rate = max(clipping.stats.max_abs, default=0.0), max(traits, default=(1.0,))[0]
    at_risk = layout.has_float16 or not max(largest, 1.0) * max(rate, 1.0) < MAY_OVERFLOW
    with_state = at_risk or evaluates_again or guard.always_back_up_optimizer_state
    with_state = with_state or bool(guard.new_params)
    can_rely_on_snapshot = (
        not with_state
        and guard.snapshots.snapshots
        and guard.policy.lr_scale == 1
        and guard.last_param_norm < MAY_OVERFLOW
        and sum(layout.group_sizes) > LARGE_MODEL
        and all(each.only_clamps_grad for each in traits)
    )
    values = guard.copy_values(needed=not can_rely_on_snapshot)
    return _Backup(layout, adapter, values, with_state)


def _all_finite(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.layout is not torch.strided or bool(value.isfinite().all())
    if isinstance(value, dict):
        return all(map(_all_finite, value.values()))
    return all(map(_all_finite, value)) if isinstance(value, (list, tuple)) else True


class _Backup:
    """The parameters and the optimizer's state before one update. Either may be ``None``."""

    def __init__(
        self,
        layout: ParamLayout,
        adapter: OptimizerAdapter,
        values: list[Tensor] | None,
        with_state: bool,
    ) -> None:
        self._layout, self._adapter, self.values = layout, adapter, values
        self.states = [clone_state(adapter.state(p)) for p in layout.params] if with_state else None
        groups = adapter.param_groups(layout.params) if with_state else ()
        self._settings = [(group, dict(group)) for group in groups]

    def is_current(self) -> bool:
        """Return whether the parameters still have the values that were backed up."""
        return all(map(torch.equal, self._layout.params, self.values or ()))

    def shorten_update(self, values: list[Tensor], factor: float) -> None:
        """Scale the change of each value. Unlike a lower rate, this suits any optimizer."""
        for value, old in zip(values, self.values or (), strict=True):
            value.copy_(torch.where(value == old, old, old + (value - old) * factor))

    def overflowed_params(self, values: list[Tensor], norms: list[float]) -> list[str]:
        """Return the names of the parameters in which the update put NaN or inf, or whose state."""
        if self.states is None and math.isfinite(sum(norms)):
            return []
        names = enumerate(self._layout.names)
        return [dotted(name) for i, name in names if self._overflowed(i, values[i], norms[i])]

    def _overflowed(self, i: int, value: Tensor, norm: float) -> bool:
        if not math.isfinite(norm) and (
            self.values is None or bool((self.values[i].isfinite() & ~value.isfinite()).any())
        ):
            return True
        state = self._adapter.state(self._layout.params[i])
        return self.states is not None and not _all_finite(state) and _all_finite(self.states[i])

    def undo(self) -> None:
        """Put back what was backed up. State that was not, and is now not finite, is reset."""
        if self.values is None:
            return
        foreach("copy_", [param.data for param in self._layout.params], self.values)
        for group, saved in self._settings:
            group.update(saved)
        for i, param in enumerate(self._layout.params):
            if self.states is not None:
                self._adapter.set_state(param, self.states[i])
            elif not _all_finite(self._adapter.state(param)):
                self._adapter.set_state(param, None)
