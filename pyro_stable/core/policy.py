"""Decides whether to apply a step. It sees plain numbers only, never a tensor."""

from __future__ import annotations

import math
from collections.abc import Mapping
from enum import Enum, auto
from statistics import median_high
from typing import NamedTuple

from .._text import number, quote_names
from ..options import Options

TYPICAL_WINDOW = 100  # The typical norm is the median of this many recent norms.
MIN_NORMS_FOR_SPIKE = 3  # Nothing is called a spike until this many norms are known.
EARLY_NORMS = 20  # A spike must also be larger than each of the first norms of the run.
APPLY_SUSPECTS_FROM = 3  # The third suspect step in a row is applied, and so are later ones.
RESET_TYPICAL_AFTER = 50  # After this many spikes in a row, their norm becomes the typical one.


class Kind(Enum):
    HEALTHY = auto()
    SUSPECT = auto()  # Skipped at first, but applied if it persists.
    UNUSABLE = auto()  # Never applied. It counts toward a rollback.
    SCALER_OVERFLOW = auto()  # Skipped and not counted, since the loss scaler will mend it.


class Verdict(NamedTuple):
    """The decision on one step. ``reason`` and ``detail`` go into its ``StepReport``.

    ``clip_to_norm`` is set for a spike: if it is applied, it is first rescaled to this norm.
    """

    kind: Kind
    apply: bool
    reason: str | None = None
    detail: str = ""
    clip_to_norm: float | None = None


HEALTHY = Verdict(Kind.HEALTHY, True)
_OVERFLOW_DETAIL = "overflow under loss scaling; the scaler lowers its scale"


def unusable(reason: str, detail: str) -> Verdict:
    return Verdict(Kind.UNUSABLE, False, reason, detail)


class Observation(NamedTuple):
    """What is known of a step when it is judged."""

    norm: float
    group_norms: Mapping[str, float] = {}
    loss: float | None = None
    clamp_removes_inf: bool = False
    has_new_params: bool = False
    scaler_handles_overflow: bool = False


class PolicyState(NamedTuple):
    """What the rules remember. A streak is a run of skipped steps with unusable ones in it."""

    consecutive_skips: int = 0
    consecutive_unusable: int = 0
    rollbacks_in_streak: int = 0
    just_rolled_back: bool = False
    suspects_since_healthy: int = 0
    longest_self_ended_streak: int = 0
    streaks_ended_by_rollback: int = 0
    early_norms_remaining: int = EARLY_NORMS
    max_early_norm: float = 0.0
    lr_scale: float = 1.0
    ever_applied: bool = False
    recent_norms: tuple[float, ...] = ()


def judge(state: PolicyState, options: Options, seen: Observation) -> Verdict:
    """Classify a step by its gradient norm and its loss. docs/rules.md explains each rule."""
    norm = seen.norm
    if seen.scaler_handles_overflow and not math.isfinite(norm):
        return Verdict(Kind.SCALER_OVERFLOW, False, "nonfinite", _OVERFLOW_DETAIL)
    if math.isnan(norm):
        return unusable("nonfinite", "NaN gradient")
    if norm == math.inf and not seen.clamp_removes_inf:
        return unusable("nonfinite", "infinite gradient")
    if excess := _describe_excess(options.skip_above, seen):
        return unusable("nonfinite" if norm == math.inf else "threshold", excess)

    bad_loss = seen.loss is not None and not math.isfinite(seen.loss)
    if norm == math.inf:
        return _suspect(state, options, "nonfinite", "infinite gradient entries")
    if typical := _typical_norm_if_spike(state, options, seen):
        detail = f"raw norm {number(norm)} against a typical {number(typical)}"
        return _suspect(state, options, "nonfinite" if bad_loss else "spike", detail, typical)
    if bad_loss:
        return _suspect(state, options, "nonfinite", "non-finite loss with finite gradients")
    return HEALTHY


def _describe_excess(limit: float | Mapping[str, float] | None, seen: Observation) -> str:
    """Say which norm is over ``skip_above``. Returns an empty string if none is."""
    if isinstance(limit, Mapping):
        for group, bound in limit.items():
            if (norm := seen.group_norms.get(group, 0.0)) > bound:
                name = quote_names([group])
                return f"raw norm {number(norm)} of {name} is over skip_above={bound:g}"
    elif limit is not None and seen.norm > limit:
        return f"raw norm {number(seen.norm)} is over skip_above={limit:g}"
    return ""


def _typical_norm_if_spike(state: PolicyState, options: Options, seen: Observation) -> float | None:
    if options.spike_factor is None or seen.has_new_params or seen.norm <= state.max_early_norm:
        return None
    if len(state.recent_norms) < MIN_NORMS_FOR_SPIKE:
        return None
    typical = median_high(state.recent_norms)
    return typical if seen.norm > options.spike_factor * typical else None


def _suspect(
    state: PolicyState, options: Options, reason: str, detail: str, norm: float | None = None
) -> Verdict:
    if options.strict:
        return unusable(reason, detail)
    persists = state.suspects_since_healthy + 1 >= APPLY_SUSPECTS_FROM
    return Verdict(Kind.SUSPECT, persists, reason, detail, clip_to_norm=norm)


def after_step(state: PolicyState, verdict: Verdict, seen: Observation) -> PolicyState:
    """Count a step, and remember its norm if it was applied as it was."""
    if verdict.kind is Kind.SCALER_OVERFLOW:
        return state
    if verdict.kind is Kind.UNUSABLE:
        return state._replace(
            consecutive_skips=state.consecutive_skips + 1,
            consecutive_unusable=state.consecutive_unusable + 1,
            just_rolled_back=False,
        )
    suspects = state.suspects_since_healthy + 1 if verdict.kind is Kind.SUSPECT else 0
    if not verdict.apply:
        skips = state.consecutive_skips + 1
        return state._replace(consecutive_skips=skips, suspects_since_healthy=suspects)

    norms, early, ceiling = state.recent_norms, state.early_norms_remaining, state.max_early_norm
    is_spike = verdict.clip_to_norm is not None
    if seen.has_new_params:
        norms, early = (), EARLY_NORMS
    if is_spike and suspects >= RESET_TYPICAL_AFTER:
        norms, is_spike = (), False
    if 0 < seen.norm < math.inf and not is_spike:
        norms = (*norms, seen.norm)[-TYPICAL_WINDOW:]
        if early:
            early, ceiling = early - 1, max(ceiling, seen.norm)
    return state._replace(
        suspects_since_healthy=suspects,
        recent_norms=norms,
        early_norms_remaining=early,
        max_early_norm=ceiling,
        ever_applied=True,
    )
