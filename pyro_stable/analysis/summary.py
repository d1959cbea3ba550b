"""A run's totals, medians and findings as plain data."""

from __future__ import annotations

import math
from dataclasses import dataclass

from .findings import Finding, find, median
from .stats import RunStats


@dataclass(frozen=True)
class GroupSummary:
    median_raw_norm: float | None
    median_effective_norm: float | None
    max_raw_norm: float | None
    mean_clipped_fraction: float | None


@dataclass(frozen=True)
class RunSummary:
    """``pyro-stable report --json`` prints these fields, so their names must not change."""

    first_step: int | None
    last_step: int | None
    counts: dict[str, int]
    first_skips: dict[str, str]
    groups: dict[str, GroupSummary]
    findings: list[Finding]


def summarize(stats: RunStats) -> RunSummary:
    stats.flush()
    series, groups = stats.series(), {}
    for name, totals in stats.groups.items():
        _, raw, effective = series[name]
        groups[name] = GroupSummary(
            median(raw) if len(raw) else None,
            median(effective) if len(raw) else None,
            None if totals.max_raw_norm == -math.inf else totals.max_raw_norm,
            totals.clipped_fraction_sum / totals.steps if totals.steps else None,
        )
    first, last = stats.span or (None, None)
    counts, details = dict(stats.counts), dict(stats.first_details)
    return RunSummary(first, last, counts, details, groups, find(stats, series))
