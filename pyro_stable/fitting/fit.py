"""``StableSVI.fit``: tries curvature, falls back to steps, and says what came of it."""

from __future__ import annotations

import numbers
from dataclasses import replace
from functools import partial
from itertools import cycle, islice

import torch
from pyro import poutine

from ..core.interrupts import HoldInterrupts
from ..errors import warn
from ..forward.run import ForwardPass
from ..forward.trial import ModelCall
from .autoguides import GuideView, kind_of
from .check import wiring_faults
from .density import Density
from .gaussian_check import check_gaussian, density_of
from .newton_fit import NewtonFit
from .problem import Data, NotApplicable, Problem
from .progress import Progress
from .results import CheckResult, FitResult
from .spreads import Gaussian
from .stepping import Ending, Stepper

MAX_STEPS_TO_RECORD = 8
# Curvature is given up once it has cost as much as this many runs of a small model.
MAX_COST, MAX_COST_PER_BATCH = 40_000, 200
_NOT_CHECKED = CheckResult("unknown", ["The fit was interrupted before its check."])
# These findings of the run say why its steps cannot reach the optimum.
_OBSTACLES = ("clamp_bias", "data_left_out", "exploding_rnn", "unbounded_loss", "dead_layer")


def fit(problem: Problem, data: Data, max_steps: int, show: bool, curvature: bool) -> FitResult:
    if isinstance(max_steps, bool) or not isinstance(max_steps, numbers.Integral):
        raise TypeError(f"max_steps must be a whole number >= 1; got {max_steps!r}")
    if max_steps < 1:
        raise ValueError(f"max_steps must be a whole number >= 1; got {max_steps!r}")
    calls, is_all = data.hold()
    problem.prepare(calls[0].args, calls[0].kwargs)
    progress, route, reasons = Progress(int(max_steps), show), "curvature", []
    try:
        ending = None
        try:
            if not curvature:
                raise NotApplicable("curvature=False")
            ending = _by_curvature(problem, calls, is_all, progress)
        except NotApplicable as why:
            route, reasons = "steps", [f"Curvature was not used: {why}."]
            progress.start_again()
        ending = ending or _by_steps(problem, Stepper(problem, data, calls, is_all, progress))
    except KeyboardInterrupt:
        ending = Ending("interrupted", _NOT_CHECKED)
    finally:
        progress.close()
    converged = ending.check.status == "converged"
    if route == "steps" and not converged:
        findings = problem.parts.recorders[0].findings()
        reasons += [str(finding) for finding in findings if finding.kind in _OBSTACLES]
    losses = progress.losses
    result = FitResult(converged, len(losses), losses, ending.check, route, ending.stopped, reasons)
    was_cut_short = ending.stopped in ("max_steps", "interrupted")
    if was_cut_short or ending.check.status == "not_converged":
        warn(" ".join([repr(result).partition("\n")[0], *ending.check.reasons, *reasons[1:]]))
    return result


def _by_steps(problem: Problem, stepper: Stepper) -> Ending:
    guard = problem.parts.guard
    was_watching = guard.options.watches_for_relapse
    guard.watch_for_relapse(was_watching or (problem.has_loss and not problem.is_distributed))
    try:
        return stepper.run()
    finally:  # Later steps are the user's own again.
        guard.watch_for_relapse(was_watching)
        guard.plan_rate(1.0)


def _by_curvature(
    problem: Problem, calls: list[ModelCall], is_all: bool, progress: Progress
) -> Ending:
    """Raise ``NotApplicable``, with nothing changed, unless this gives a converged fit."""
    kind_of(calls[0].guide)
    if problem.is_distributed or not is_all:
        raise NotApplicable("not all of the data is at hand")
    fitter = None
    try:
        with problem.trial(calls[0]) as forward:
            if forward.fatal_error is not None:
                raise forward.fatal_error
            view, density = density_of(problem, calls, forward)
            _require_plain_optimizer(problem, forward)
            faults, notes = wiring_faults(problem, forward, len(calls))
            if faults:
                raise NotApplicable("the model or guide is wired wrongly")
            fitter = NewtonFit(density, partial(_count_step, progress, density))
            try:
                view.write(fitted := fitter.run(view.read()))
            except torch.linalg.LinAlgError:
                raise NotApplicable("the curvature could not be computed") from None
            result = check_gaussian(view, density)
            result = replace(result, notes=[*notes, *result.notes])
            if result.status != "converged":
                raise NotApplicable(f"its fit did not pass the check ({result.reasons[0][:-1]})")
    except KeyboardInterrupt:
        if fitter is not None and fitter.best is not None:
            _put_in_place(problem, calls, fitter.best)
        raise
    _put_in_place(problem, calls, fitted)
    return Ending("converged", result)


def _count_step(progress: Progress, density: Density, loss: float) -> None:
    if density.total_cost > MAX_COST + MAX_COST_PER_BATCH * density.batches:
        raise NotApplicable("it would take too long")
    if len(progress.losses) >= progress.max_steps:
        raise NotApplicable(f"it needs more than max_steps={progress.max_steps:,}")
    progress.add(loss)


def _require_plain_optimizer(problem: Problem, forward: ForwardPass) -> None:
    params = list(forward.params.values())
    traits = problem.parts.adapter.traits(list(forward.params), params)
    if not all(param.requires_grad for param in params) or any(each.lr == 0 for each in traits):
        raise NotApplicable("some of the guide's parameters are frozen")
    if any(each.decays_weights for each in traits):
        raise NotApplicable("the optimizer has weight decay, which changes the objective")


def _put_in_place(problem: Problem, calls: list[ModelCall], fitted: Gaussian) -> None:
    """Write a fit into the guide, and take one step there so that the log and ``save`` have it."""
    guide, parts = calls[0].guide, problem.parts
    with HoldInterrupts(), torch.no_grad(), poutine.block():
        guide(*calls[0].args, **calls[0].kwargs)  # The trial has left the guide as it found it.
        (view := GuideView(guide)).write(fitted)
    parts.monitors.forget_progress(parts.guard.step)
    try:
        for call in islice(cycle(calls), MAX_STEPS_TO_RECORD):
            problem.step(*call.args, **call.kwargs)
            if parts.recorders[0].history[-1].applied:
                break
    finally:
        with HoldInterrupts():
            view.write(fitted)  # Ordinary steps spoil such a fit.
