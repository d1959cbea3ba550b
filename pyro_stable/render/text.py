"""Formats a run's summary as 80 columns of text, and a step's report as one line."""

from __future__ import annotations

from dataclasses import astuple

from .._text import loss_text, number, plural, printable, shorten, width, wrap
from ..analysis.summary import GroupSummary, RunSummary
from ..finding import NOTE_KIND
from ..report import REASONS, StepReport, total_loss

ROWS = 20
NAME_COLUMNS = 32


def format_report(report: StepReport) -> str:
    outcome = "applied" if report.applied else "skipped"
    parts = [f"step {report.step} {outcome}" + (f" ({report.reason})" if report.reason else "")]
    if report.loss is not None:
        parts.append(f"loss {total_loss(report.loss):.6g}")
    parts += [f"raw norm {number(report.raw_norm)}"]
    parts += [f"effective norm {number(report.effective_norm)}"]
    if report.rolled_back:
        parts.append("rolled back")
    return ", ".join(parts) + (f": {printable(report.detail)}" if report.detail else "")


def _row(name: str, *cells: str) -> str:
    name = shorten(name, NAME_COLUMNS)
    padded = "".join(cell.rjust(size) for cell, size in zip(cells, (11, 16, 11, 9), strict=True))
    return name + " " * (NAME_COLUMNS - width(name)) + padded


def _share(fraction: float | None) -> str:
    if fraction is None:
        return "-"
    return "<0.1%" if 0 < fraction < 0.0005 else f"{fraction:.1%}"


def _table(groups: dict[str, GroupSummary], rows: int | None) -> list[str]:
    names = sorted(groups, key=lambda name: (-(groups[name].median_raw_norm or 0), name))
    lines = [
        _row("", "median", "median", "largest", "entries"),
        _row("group", "raw norm", "effective norm", "raw norm", "clamped"),
    ]
    for name in names[:rows]:
        *norms, clamped = astuple(groups[name])
        lines.append(_row(name, *map(number, norms), _share(clamped)))
    if rows is not None and len(names) > rows:
        lines.append(f"... and {plural(len(names) - rows, 'more group')} with smaller raw norms")
    return lines


def format_summary(summary: RunSummary, rows: int | None = ROWS) -> str:
    counts = summary.counts
    if not counts["steps"]:
        return "No steps."
    suspect = f" ({counts['suspect_applied']:,} suspect)" if counts["suspect_applied"] else ""
    lines = []
    if loss := summary.loss:
        lines += wrap(
            f"Loss: {loss_text(loss.start)} at the start, {loss_text(loss.best)} at its best "
            f"(step {loss.best_step}), {loss_text(loss.end)} at the end"
        )
    lines += wrap(f"Verdict: {summary.verdict}.") + wrap(
        f"{plural(counts['steps'], 'step')}: {counts['applied']:,} applied{suspect}, "
        f"{counts['skipped']:,} skipped, {plural(counts['rollbacks'], 'rollback')}"
    )
    if summary.groups:
        lines += ["", *_table(summary.groups, rows)]
    for note in (finding for finding in summary.findings if finding.kind == NOTE_KIND):
        lines += ["", *wrap(f"Note: {note.evidence} {note.advice}")]
    if counts["skipped"]:
        lines += ["", "Skips by reason"]
        for reason in filter(counts.get, REASONS):
            first = shorten(summary.first_skips[reason], 240)
            lines += wrap(f"{reason}: {counts[reason]:,}, first at {first}", "  ", "    ")
            if reason in summary.skip_evidence:
                lines += wrap(summary.skip_evidence[reason], "    ", "    ")
    lines += ["", "Findings" if summary.faults else "No findings."]
    for finding in summary.faults:
        lines += wrap(finding.evidence, "- ", "  ") + wrap(finding.advice, "  Try: ", "  ")
    if not summary.faults:
        lines += wrap(f"Not checked: {'; '.join(summary.not_checked)}.")
    return "\n".join(lines)
