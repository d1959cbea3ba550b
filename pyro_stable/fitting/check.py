"""``StableSVI.check``: picks the sharpest check that suits the guide."""

from __future__ import annotations

from dataclasses import replace

from ..forward.run import ForwardPass
from ..monitors.changes import mean_scale
from ..monitors.inputs import data_sites, observation_label, sites_of
from ..monitors.untrained import leaves_of_pass, shadowed_finding, shadowed_params
from ..monitors.wiring import find_guide_mismatch, find_unscaled_batches
from .gaussian_check import check_gaussian, density_of, maximises_elbo
from .general_check import check_any
from .problem import Data, HeldData, NotApplicable, Problem
from .raw_loss import RawLoss
from .results import CheckResult


def check(problem: Problem, data: Data) -> CheckResult:
    return check_held(problem, data.hold())


def check_held(problem: Problem, held: HeldData) -> CheckResult:
    calls = held.calls
    problem.prepare(calls[0].args, calls[0].kwargs)
    with problem.trial(calls[0]) as forward:
        if forward.fatal_error is not None:
            raise forward.fatal_error
        faults, notes = wiring_faults(problem, forward, len(calls))
        try:
            result = check_gaussian(*density_of(problem, calls, forward))
        except NotApplicable:
            # A loss that is scaled down, as by the number of rows, hides how sharp it is.
            unit = min([1.0, *map(mean_scale, sites_of(forward, "guide", "model"))])
            is_plain = maximises_elbo(problem) and unit > 0
            result = check_any(RawLoss(problem, calls), unit if is_plain else None)
    doubts, status = [*faults], result.status
    if partial := "only this rank's data was used" if problem.is_distributed else held.doubt:
        doubts.append(f"That may not hold for all of the data: {partial}.")
    # On a part of the data the optimum is elsewhere, so a distance proves nothing either way.
    if (partial and result.distance) or (doubts and status == "converged"):
        status = "unknown"
    return replace(
        result, status=status, reasons=[*result.reasons, *doubts], notes=[*notes, *result.notes]
    )


def wiring_faults(
    problem: Problem, forward: ForwardPass, batches: int
) -> tuple[list[str], list[str]]:
    """Return faults that make any optimum wrong, and a note if the batches are not scaled."""
    known = problem.parts.monitors.state.findings
    faults = [known.get("not_trained")]
    if not faults[0] and (shadowed := shadowed_params(forward, leaves_of_pass(forward))):
        faults = [shadowed_finding(shadowed, problem.parts.guard.group_of)]
    unscaled = None
    if problem.is_elbo:
        faults.append(find_guide_mismatch(forward))
        labels = list(map(observation_label, data_sites(forward))) if batches > 1 else []
        unscaled = find_unscaled_batches(forward, labels)
    return [str(fault) for fault in faults if fault], [str(unscaled)] if unscaled else []
