"""The rules for a step: plain numbers in, a verdict out."""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..text import number, some
from .options import Options

WINDOW = 100  # the typical norm is the median of this many accepted norms
WARM_UP = 3  # accepted norms needed before anything is called a spike
EARLY = 20  # a spike must also exceed each of the first so many accepted norms
PERSISTENT = 3  # the suspect step, counted in a row, from which they are applied
NEW_LEVEL = 50  # after this many suspect steps in a row, their norms are the typical ones
FIRST_STEPS_LIMIT = 10
MIN_LR_SCALE = 1e-4


class Verdict(NamedTuple):
    apply: bool
    reason: str | None = None
    evidence: str = ""
    unusable: bool = False
    """Counts toward rollback and giving up."""
    bound: float | None = None
    """Apply, but rescaled to at most this norm."""


HEALTHY = Verdict(True)
OVERFLOW = Verdict(False, "nonfinite", "overflow under loss scaling; the scaler lowers its scale")


def unusable(reason: str, evidence: str) -> Verdict:
    return Verdict(False, reason, evidence, unusable=True)


@dataclass
class Counters:
    skips: int = 0  # in a row; an applied step resets it
    streak: int = 0  # the unusable steps among those
    rollbacks: int = 0  # during this streak
    just_rolled_back: bool = False  # the next step resets it
    suspects: int = 0  # since the last healthy step
    chance: int = 0  # the longest streak that ended by itself; halved when a rollback ends one
    cures: int = 0  # streaks that a rollback ended; never reset
    early_left: int = EARLY  # reset when new parameters appear
    ceiling: float = 0.0  # the largest early norm
    lr_scale: float = 1.0
    ever_applied: bool = False


class Policy:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.now = Counters()
        self._norms: deque[float] = deque()
        self._ordered: list[float] = []

    @property
    def typical(self) -> float | None:
        ordered = self._ordered
        return ordered[len(ordered) // 2] if len(ordered) >= WARM_UP else None

    def judge(
        self,
        norm: float,
        group_norms: Mapping[str, float],
        *,
        bad_loss: bool,
        clamped: bool,
        novel: bool,
    ) -> Verdict:
        """``clamped``: a clamp makes each inf entry finite. ``novel``: some parameters are new."""
        if norm != norm:
            return unusable("nonfinite", "NaN gradient")
        if norm == math.inf and not clamped:
            return unusable("nonfinite", "infinite gradient")
        if self.options.skip_above is not None and (over := self._over_limit(norm, group_norms)):
            return unusable("nonfinite" if norm == math.inf else "threshold", over)
        typical, factor = self.typical, self.options.spike_factor
        if norm == math.inf:
            return self._suspect("nonfinite", "infinite gradient entries", None)
        if typical and factor and norm > factor * typical and norm > self.now.ceiling and not novel:
            evidence = f"raw norm {number(norm)} against a typical {number(typical)}"
            return self._suspect("nonfinite" if bad_loss else "spike", evidence, typical)
        if bad_loss:
            return self._suspect("nonfinite", "non-finite loss with finite gradients", None)
        return HEALTHY

    def _over_limit(self, norm: float, group_norms: Mapping[str, float]) -> str:
        limit = self.options.skip_above
        if isinstance(limit, Mapping):
            for group, bound in limit.items():
                if group_norms.get(group, 0.0) > bound:
                    seen = number(group_norms[group])
                    return f"raw norm {seen} of {some([group])} is over skip_above={bound:g}"
        elif limit is not None and norm > limit:
            return f"raw norm {number(norm)} is over skip_above={limit:g}"
        return ""

    def _suspect(self, reason: str, evidence: str, bound: float | None) -> Verdict:
        if self.options.strict:
            return unusable(reason, evidence)
        return Verdict(self.now.suspects + 1 >= PERSISTENT, reason, evidence, bound=bound)

    def applied(self, verdict: Verdict, norm: float, novel: bool) -> None:
        now = self.now
        if now.streak:
            if now.just_rolled_back:
                now.chance, now.cures = now.chance // 2, now.cures + 1
            else:
                now.chance = max(now.chance, now.streak)
        now.skips = now.streak = now.rollbacks = 0
        now.just_rolled_back, now.ever_applied = False, True
        now.suspects = now.suspects + 1 if verdict.reason else 0
        if now.lr_scale < 1 and self.options.recovery:
            now.lr_scale = min(1.0, now.lr_scale * self.options.recovery.lr_regrowth)
        new_level = verdict.bound is not None and now.suspects >= NEW_LEVEL
        if novel or new_level:
            self._norms.clear()
            self._ordered.clear()
            now.early_left = EARLY if novel else now.early_left
        if 0 < norm < math.inf and (verdict.bound is None or new_level):
            self._accept(norm)

    def _accept(self, norm: float) -> None:
        if self.now.early_left:
            self.now.early_left -= 1
            self.now.ceiling = max(self.now.ceiling, norm)
        if len(self._norms) == WINDOW:
            del self._ordered[bisect_left(self._ordered, self._norms.popleft())]
        self._norms.append(norm)
        insort(self._ordered, norm)

    def skipped(self, verdict: Verdict) -> None:
        if verdict is OVERFLOW:
            return
        self.now.skips += 1
        if verdict.unusable:
            self.now.streak += 1
            self.now.just_rolled_back = False
        else:
            self.now.suspects += 1

    def rollback_due(self) -> bool:
        """Whether the streak is now too long to be chance.

        A streak that ended by itself shows what chance can do, so the wait grows to over twice
        that. A burst of bad batches exactly as long as the wait would look cured by every
        rollback, so every other wait is one step longer, which exposes it.
        """
        now, recovery, limit = self.now, self.options.recovery, self.options.max_consecutive_skips
        if recovery is None or now.rollbacks >= 2:
            return False
        limit = limit or 50
        wait = max(recovery.patience + now.cures % 2, min(2 * now.chance + 1, limit * 4 // 5))
        if now.rollbacks:
            wait += min(wait, max(recovery.patience, (limit - wait) // 2))
        return now.streak >= wait

    def rolled_back(self) -> None:
        if not self.now.rollbacks and self.options.recovery:
            scale = self.now.lr_scale * self.options.recovery.lr_backoff
            self.now.lr_scale = max(MIN_LR_SCALE, float(scale))
        self.now.rollbacks += 1
        self.now.just_rolled_back = True

    def hopeless(self) -> bool:
        limit = self.options.max_consecutive_skips
        if limit is not None and not self.now.ever_applied:
            limit = min(limit, FIRST_STEPS_LIMIT)
        return limit is not None and self.now.skips >= limit

    def gave_up(self) -> None:
        """A caller who catches the error and mends its cause gets a whole new streak."""
        self.now.skips = self.now.streak = self.now.rollbacks = 0

    def state(self) -> dict[str, Any]:
        return {"counters": dict(vars(self.now)), "norms": list(self._norms)}

    def load(self, state: Mapping[str, Any]) -> None:
        self.now = Counters(**state["counters"])
        self._norms = deque(state["norms"])
        self._ordered = sorted(self._norms)
