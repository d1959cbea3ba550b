"""Fits by ordinary steps. At a plateau it averages the parameters, checks, and lowers the rate."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from pyro.optim import PyroLRScheduler
from torch import Tensor
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, ReduceLROnPlateau

from .._torch_compat import foreach
from ..core.interrupts import HoldInterrupts
from ..forward.trial import ModelCall
from ..report import total_loss
from .check import check_calls
from .problem import Data, Problem
from .progress import Progress
from .raw_loss import RawLoss, assign, holding
from .results import CheckResult

# The loss is compared over stretches of this many steps, or a quarter of the run.
MIN_STRETCH = 100
PLATEAU_FACTOR = 0.3
MAX_PLATEAUS = 4  # The rate is lowered at each but the last.
MIN_GAIN_SHARE = 1e-5  # A loss without noise has stopped if it falls by less than this share.
COMPARED_PASSES = 24


class Ending(NamedTuple):
    stopped: str
    check: CheckResult


class _Average:
    """The running mean of the parameters."""

    def __init__(self) -> None:
        self.values: dict[str, Tensor] = {}
        self._count = 0

    def add(self, params: dict[str, Tensor]) -> None:
        dense = {n: p.data for n, p in params.items() if p.requires_grad and not p.is_sparse}
        if [(n, p.shape) for n, p in dense.items()] != [
            (n, v.shape) for n, v in self.values.items()
        ]:
            self.values, self._count = {name: value.clone() for name, value in dense.items()}, 0
        self._count += 1
        foreach("lerp_", list(self.values.values()), list(dense.values()), 1 / self._count)


class _Scheduler:
    """Steps a scheduler after each epoch, as Pyro's users do; a cyclic one after each step."""

    def __init__(self, optim: Any, is_scheduler: bool) -> None:
        self._optim: Any = optim if is_scheduler else None
        self._epoch_losses: list[float] = []

    def _first(self) -> Any:
        return next(iter(self._optim.optim_objs.values()), None) if self._optim else None

    @property
    def has_ended(self) -> bool:
        first = self._first()
        return isinstance(first, OneCycleLR) and first.last_epoch >= first.total_steps

    def after_step(self, loss: float) -> None:
        if isinstance(self._first(), (CyclicLR, OneCycleLR)):
            self._optim.step()
        elif self._optim and math.isfinite(loss):
            self._epoch_losses.append(loss)

    def after_epoch(self) -> None:
        first, losses, self._epoch_losses = self._first(), self._epoch_losses, []
        if isinstance(first, ReduceLROnPlateau):
            if losses:
                self._optim.step(sum(losses) / len(losses))
        elif first is not None and not isinstance(first, (CyclicLR, OneCycleLR)):
            self._optim.step()


class Stepper:
    """One fit by steps. ``calls`` are the batches that are held for checks and comparisons."""

    def __init__(
        self, problem: Problem, data: Data, calls: list[ModelCall], is_all: bool, progress: Progress
    ) -> None:
        self._problem, self._data, self._progress = problem, data, progress
        self._calls, self._is_all = calls, is_all
        is_scheduler = isinstance(problem.parts.adapter.optim, PyroLRScheduler)
        self._scheduler, self._average = _Scheduler(problem.optim, is_scheduler), _Average()
        self._applied: list[tuple[int, float]] = []  # Steps and losses since the last plateau.

    def run(self) -> Ending:
        guard = self._problem.parts.guard
        plateaus, stretch = 0, self._stretch()
        for taken, _ in enumerate(self._steps(), 1):
            if taken < stretch or self._progress.max_steps - taken < MIN_STRETCH:
                continue
            if self._is_at_plateau():
                self._take_best()
                result = self._check()
                if result.status == "converged":
                    return Ending("converged", result)
                if (plateaus := plateaus + 1) == MAX_PLATEAUS:
                    return Ending("plateau", result)
                guard.plan_rate(PLATEAU_FACTOR**plateaus)
                self._applied = []
            self._average, stretch = _Average(), taken + self._stretch()
        self._take_best()
        result = self._check()
        stopped = "schedule" if self._scheduler.has_ended else "max_steps"
        return Ending("converged" if result.status == "converged" else stopped, result)

    def _stretch(self) -> int:
        """Return the steps until the next look. Whole epochs make their losses comparable."""
        epoch = len(self._calls)
        return epoch * math.ceil(max(MIN_STRETCH, len(self._progress.losses) / 4) / epoch)

    def _steps(self) -> Iterator[None]:
        problem, progress, scheduler = self._problem, self._progress, self._scheduler
        while True:
            for call in self._data.epoch():
                if len(progress.losses) >= progress.max_steps or scheduler.has_ended:
                    return
                problem.step(*call.args, **call.kwargs)
                with HoldInterrupts():
                    report = problem.parts.recorders[0].history[-1]
                    loss = math.nan if report.loss is None else total_loss(report.loss)
                    progress.add(loss, report)
                    if report.rolled_back:
                        self._average, self._applied = _Average(), []
                    if report.applied:
                        self._average.add(problem.parts.tracker.params)
                        self._applied.append((report.step, loss))
                    scheduler.after_step(loss if report.applied else math.nan)
                yield
            scheduler.after_epoch()

    def _is_at_plateau(self) -> bool:
        """Return whether the loss has stopped falling, and no parameter is still being pulled."""
        state = self._problem.parts.monitors.state
        since, is_local = state.changes.objective_fixed_since or 0, not self._problem.is_distributed
        losses = np.array([x for step, x in self._applied if step >= since or not is_local])
        length = self._stretch()
        if len(losses) < 1.5 * length or (is_local and "not_converged" in state.findings):
            return False
        before, after = (
            x[np.isfinite(x)] for x in (losses[-2 * length : -length], losses[-length:])
        )
        if not (len(before) > 1 and len(after) > 1):  # This loss has no value, only a gradient.
            return True
        # The same batch one epoch later differs by the noise alone, and not by its data.
        lag = len(self._calls) if len(after) > 2 * len(self._calls) else 1
        noise = np.std(after[lag:] - after[:-lag]) / math.sqrt(len(after))
        return bool(
            before.mean() - after.mean() <= max(noise / 2, MIN_GAIN_SHARE * abs(after.mean()))
        )

    def _take_best(self) -> None:
        """Keep the best of the average, the last and the best earlier state, on the same draws."""
        problem, params = self._problem, self._problem.parts.tracker.params
        candidates = [self._average.values, {}]
        if best := problem.parts.guard.snapshots.best:
            candidates.append({n: v for n, v in best.params.items() if n in self._average.values})
        if not self._average.values or problem.is_distributed or not problem.has_loss:
            return
        batches = len(self._calls)
        seeds = range(min(batches * math.ceil(COMPARED_PASSES / batches), 10 * COMPARED_PASSES))
        with problem.trial(self._calls[0], lambda *_, **__: 0.0):
            loss, scores = RawLoss(problem, self._calls), []
            for values in candidates:
                with holding(params, values):
                    scores.append(loss.paired_losses(seeds))
        table = torch.stack(scores)
        table = table[:, table.isfinite().any(0)]  # A batch that always fails says nothing.
        failures, means = table.isnan().sum(1), table[:, table.isfinite().all(0)].mean(1)
        allowed = failures <= failures.min() + len(seeds) // 8
        # The average is the better guess, unless another state beats it by more than the noise.
        errors = (table - table[0])[:, table.isfinite().all(0)].std(1) / math.sqrt(len(seeds))
        ranks = torch.where(allowed, (means + errors.nan_to_num(0.0)).nan_to_num(0.0), math.inf)
        with HoldInterrupts():
            assign(params, candidates[int(ranks.argmin())])

    def _check(self) -> CheckResult:
        return check_calls(self._problem, self._calls, self._is_all)
