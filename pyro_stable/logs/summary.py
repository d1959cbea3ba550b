"""A run as data (``--json``) and as 80 columns of text."""

from __future__ import annotations

import math
from dataclasses import asdict
from typing import Any

from ..report import REASONS
from ..text import number, plural, shorten, width, wrap
from .findings import find, median
from .tally import Tally

ROWS = 20
NAME_COLUMNS = 32


def summarize(tally: Tally) -> dict[str, Any]:
    tally.settle()
    series = tally.series()
    groups = {}
    for name, totals in tally.groups.items():
        _, raw, effective = series[name]
        groups[name] = {
            "median_raw_norm": median(raw) if len(raw) else None,
            "median_effective_norm": median(effective) if len(raw) else None,
            "max_raw_norm": None if totals.max_raw == -math.inf else totals.max_raw,
            "mean_clipped_fraction": totals.clamped_sum / totals.steps if totals.steps else None,
        }
    return {
        "first_step": tally.span[0] if tally.span else None,
        "last_step": tally.span[1] if tally.span else None,
        "counts": dict(tally.counts),
        "first_skips": dict(tally.first_details),
        "groups": groups,
        "findings": [asdict(finding) for finding in find(tally, series)],
    }


def _row(name: str, *cells: str) -> str:
    name = shorten(name, NAME_COLUMNS)
    padded = "".join(cell.rjust(size) for cell, size in zip(cells, (11, 16, 11, 9), strict=True))
    return name + " " * (NAME_COLUMNS - width(name)) + padded


def _share(fraction: float | None) -> str:
    if fraction is None:
        return "-"
    return "<0.1%" if 0 < fraction < 0.0005 else f"{fraction:.1%}"


def _table(groups: dict[str, Any], rows: int | None) -> list[str]:
    names = sorted(groups, key=lambda name: (-(groups[name]["median_raw_norm"] or 0), name))
    lines = [
        _row("", "median", "median", "largest", "entries"),
        _row("group", "raw norm", "effective norm", "raw norm", "clamped"),
    ]
    for name in names[:rows]:
        *norms, clamped = groups[name].values()
        lines.append(_row(name, *map(number, norms), _share(clamped)))
    if rows is not None and len(names) > rows:
        lines.append(f"... and {plural(len(names) - rows, 'more group')} with smaller raw norms")
    return lines


def render(summary: dict[str, Any], rows: int | None = ROWS) -> str:
    counts = summary["counts"]
    if not counts["steps"]:
        return "No steps."
    suspect = f" ({counts['suspect_applied']:,} suspect)" if counts["suspect_applied"] else ""
    lines = wrap(
        f"{plural(counts['steps'], 'step')}: {counts['applied']:,} applied{suspect}, "
        f"{counts['skipped']:,} skipped, {plural(counts['rollbacks'], 'rollback')}"
    )
    if summary["groups"]:
        lines += ["", *_table(summary["groups"], rows)]
    if counts["skipped"]:
        lines += ["", "Skips by reason"]
        for reason in filter(counts.get, REASONS):
            first = shorten(summary["first_skips"][reason], 240)
            lines += wrap(f"{reason}: {counts[reason]:,}, first at {first}", "  ", "    ")
    lines += ["", "Findings" if summary["findings"] else "No findings."]
    for finding in summary["findings"]:
        lines += wrap(finding["evidence"], "- ", "  ") + wrap(finding["advice"], "  Try: ", "  ")
    return "\n".join(lines)
