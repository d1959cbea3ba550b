"""Tells the user about a step, once the step is complete: records, sinks, warnings, errors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from .._text import quote_names
from ..core.layout import ParamLayout, unmatched_patterns
from ..core.policy import Kind
from ..core.state import GuardState
from ..core.step import StepOutcome
from ..errors import warn
from ..logs.recorder import Recorder
from ..options import Options
from ..render.messages import divergence_error, first_skip


class Publisher:
    """Publishes the steps of one entry point, and remembers what it has already warned of."""

    def __init__(self, variable: str) -> None:
        self._variable = variable  # What users usually call the entry point: "svi" or "optim".
        self._warned: set[object] = set()

    def publish(
        self, outcome: StepOutcome, guard: GuardState, recorders: Sequence[Recorder]
    ) -> None:
        """Record a step everywhere, and only then run users' sinks, warn, or raise."""
        report = outcome.report
        numbered = [recorder.record(report) for recorder in recorders]
        for recorder, own_report in zip(recorders, numbered, strict=True):
            recorder.sinks.send(own_report)
        if report.groups and report.reason != "error" and self._is_first("names"):
            _warn_of_unmatched_names(guard.options, outcome.layout)
        if outcome.gave_up_after:
            raise divergence_error(
                list(recorders[0].history),
                outcome.gave_up_after,
                guard.options,
                guard.policy.ever_applied,
                restored=outcome.restored is not None,
            )
        if not report.applied and self._is_first(
            (report.reason, outcome.kind is Kind.SCALER_OVERFLOW)
        ):
            warn(first_skip(report, self._variable))

    def _is_first(self, topic: object) -> bool:
        is_first = topic not in self._warned
        self._warned.add(topic)
        return is_first


def _warn_of_unmatched_names(options: Options, layout: ParamLayout) -> None:
    if globs := unmatched_patterns(options.groups, layout.names):
        names = quote_names(layout.names)
        warn(f"groups: {quote_names(globs)} matches none of the parameters {names}")
    limits = options.skip_above if isinstance(options.skip_above, Mapping) else {}
    if unknown := [group for group in limits if group not in layout.groups]:
        groups = quote_names(layout.groups)
        warn(f"skip_above: {quote_names(unknown)} is none of the groups {groups}")
