"""Shows reports and summaries: as 80 columns of text, as HTML, and as CSV."""

from __future__ import annotations

import base64
import csv
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TextIO

from .._text import (
    block,
    element,
    headline,
    loss_text,
    number,
    paragraphs,
    plural,
    printable,
    shorten,
    table,
    text_table,
    wrap,
)
from ..finding import NOTE_KIND
from ..findings.kinds import without_repeats
from ..report import REASONS, GroupReport, StepReport, total_loss
from ..stats import StepWays
from .summary import GroupSummary, LogSummary, RunSummary

ROWS = 12  # By default, a summary lists this many groups, and this many sites.

_GROUP_HEADINGS = ("group", "median raw norm", "effective", "largest raw", "clamped")
_GROUP_WIDTHS = (30, 16, 11, 13, 9)
_SITE_WIDTHS = (23, 12, 14, 9, 10, 12)
_TERM_NAMES = {"kl": "KL", "nll": "-log p(obs)", "prior": "-log prior"}
_COMPARISON_HEADINGS = ("log", "steps", "skips", "first lr", "best loss", "last loss", "seconds")
_COMPARISON_WIDTHS = (20, 9, 8, 10, 12, 12, 9)

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 72em; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; margin: 1em 0 }
th, td { padding: .3em .8em; border-bottom: 1px solid #ccc; vertical-align: top }
td, p, h1, h2 { overflow-wrap: break-word }
td:first-child { max-width: 30em }
img { max-width: 100% }
"""
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"

_CSV_STEP_COLUMNS = ("step", "loss", "applied", "reason", "rolled_back", "lr_scale")
_CSV_COLUMNS = (*_CSV_STEP_COLUMNS, "group", *GroupReport._fields, "detail")
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


# The text and the HTML share these sentences and cells.


def _loss_lines(summary: RunSummary) -> list[str]:
    loss = summary.loss
    if loss is None:
        return []
    return [
        f"Loss: {loss_text(loss.start)} at the start, {loss_text(loss.best)} at its best "
        f"(step {loss.best_step}), {loss_text(loss.end)} at the end"
    ]


def _verdict_line(summary: RunSummary) -> str:
    return f"Verdict: {summary.verdict}."


def _counts_line(summary: RunSummary) -> str:
    counts = summary.counts
    suspect = f" ({counts['suspect_applied']:,} suspect)" if counts["suspect_applied"] else ""
    return (
        f"{plural(counts['steps'], 'step')}: {counts['applied']:,} applied{suspect}, "
        f"{counts['skipped']:,} skipped, {plural(counts['rollbacks'], 'rollback')}"
    )


def _ways_lines(ways: StepWays | None) -> list[str]:
    if ways is None:
        return []
    lines = []
    for label, counts in (("Compiled", ways.compiled), ("Eager", ways.eager)):
        parts = [f"{count:,} {way}" for way, count in counts.most_common() if count]
        details = f": {'; '.join(parts)}" if parts else ""
        lines.append(f"{label}, {plural(counts.total(), 'step')}{details}.")
    return lines


def _note_lines(summary: RunSummary) -> list[str]:
    notes = [finding for finding in summary.findings if finding.kind == NOTE_KIND]
    return [f"Note: {note.evidence} {note.advice}" for note in notes]


def _no_findings_line(summary: RunSummary) -> str:
    return f"No findings. Not checked: {'; '.join(summary.not_checked)}."


def _skip_reasons(summary: RunSummary) -> list[str]:
    return [reason for reason in REASONS if summary.counts.get(reason)]


def _percentage(fraction: float | None) -> str:
    if fraction is None:
        return "-"
    return "<0.1%" if 0 < fraction < 0.0005 else f"{fraction:.1%}"


def _group_rows(
    groups: dict[str, GroupSummary], limit: int | None
) -> tuple[list[list[str]], list[str]]:
    """Return the cells of the largest groups, and a line on the others if there are any."""
    names = sorted(groups, key=lambda name: (-(groups[name].median_raw_norm or 0), name))
    rows = []
    for name in names[:limit]:
        group = groups[name]
        norms = (group.median_raw_norm, group.median_effective_norm, group.max_raw_norm)
        rows.append([name, *map(number, norms), _percentage(group.mean_clipped_fraction)])
    more = len(names) - len(rows)
    if not more:
        return rows, []
    return rows, [f"... and {plural(more, 'more group')} with smaller raw norms"]


def _site_rows(summary: RunSummary, limit: int | None) -> tuple[list[list[str]], list[str]]:
    """Return the headings and the cells of the largest terms, and a line on the others."""
    sites = summary.sites
    if not sites:
        return [], []
    first, *latest = summary.site_steps
    late = f"step {latest[0]}{'+' if len(latest) > 1 else ''}"
    rows = [["loss by site", "term", "shape", "scale", f"step {first}", late]]
    largest = sorted(sites, key=lambda label: -abs(sites[label].last))[:limit]
    for label in filter(largest.__contains__, sites):
        site = sites[label]
        name = f"{label} ({site.sites})" if "*" in label and site.sites > 1 else label
        term = shorten(_TERM_NAMES.get(site.term, site.term), 11)
        shape = shorten(str(site.shape), 13)
        rows.append([name, term, shape, *map(number, (site.scale, site.first, site.last))])
    if latest == [first]:
        rows = [row[:-1] for row in rows]
    more = len(sites) - len(largest)
    return rows, [f"... and {plural(more, 'smaller term')}"] if more else []


def _run_rows(log: LogSummary) -> list[tuple[str, str]]:
    """Return what a log says of its run, as labels and texts."""
    distinct_rates = dict.fromkeys(map(number, log.lr))
    rows = {
        "optimizer": ", ".join(f"{key} {value}" for key, value in log.optimizer.items()),
        "learning rate": " to ".join(distinct_rates),
        "time": "" if log.seconds is None else f"{number(log.seconds)} s",
        "versions": ", ".join(f"{name} {version}" for name, version in log.versions.items()),
    }
    return [(label, text.removeprefix("class ")) for label, text in rows.items() if text]


def _comparison_row(log: LogSummary) -> list[str]:
    loss = log.summary.loss
    return [
        log.name,
        f"{log.summary.counts['steps']:,}",
        f"{log.summary.counts['skipped']:,}",
        number(log.lr[0]) if log.lr else "-",
        loss_text(loss.best) if loss else "-",
        loss_text(loss.end) if loss else "-",
        number(log.seconds),
    ]


# Text


def format_report(report: StepReport) -> str:
    """Describe one step in one line."""
    text = f"step {report.step} {'applied' if report.applied else 'skipped'}"
    if report.reason:
        text += f" ({report.reason})"
    if report.loss is not None:
        text += f", loss {total_loss(report.loss):.6g}"
    text += f", raw norm {number(report.raw_norm)}, effective norm {number(report.effective_norm)}"
    if report.rolled_back:
        text += ", rolled back"
    if report.detail:
        text += f": {printable(report.detail)}"
    return text


def format_summary(
    summary: RunSummary, limit: int | None = ROWS, ways: StepWays | None = None
) -> str:
    """Return a summary as text, with at most ``limit`` groups."""
    if not (summary.counts["steps"] or summary.faults):
        return "No steps."
    lines = []
    for sentence in [*_loss_lines(summary), _verdict_line(summary), _counts_line(summary)]:
        lines += wrap(sentence)
    for sentence in _ways_lines(ways):
        lines += wrap(sentence, "", "  ")
    if not summary.faults:
        lines += wrap(_no_findings_line(summary))
    if summary.groups:
        rows, left_out = _group_rows(summary.groups, limit)
        lines += [*text_table([_GROUP_HEADINGS, *rows], _GROUP_WIDTHS), *left_out]
    for note in _note_lines(summary):
        lines += wrap(note)
    if summary.sites:
        rows, left_out = _site_rows(summary, limit)
        lines += ["", *text_table(rows, _SITE_WIDTHS), *left_out]
    if summary.counts["skipped"]:
        lines += ["", "Skips by reason"]
    for reason in _skip_reasons(summary):
        first = shorten(summary.first_skips[reason], 240)
        lines += wrap(f"{reason}: {summary.counts[reason]:,}, first at {first}", "  ", "    ")
        if reason in summary.skip_evidence:
            lines += wrap(summary.skip_evidence[reason], "    ", "    ")
    if summary.faults:
        lines += ["", "Findings"]
        for finding in without_repeats(summary.faults):
            lines += wrap(finding.evidence, "- ", "  ")
            lines += wrap(finding.advice, "  Try: ", "  ")
    return "\n".join(lines)


def format_comparison(logs: Sequence[LogSummary], limit: int | None) -> str:
    """Return a table with one row for each log, and then the summary of each."""
    lines = text_table([_COMPARISON_HEADINGS, *map(_comparison_row, logs)], _COMPARISON_WIDTHS)
    for log in logs:
        lines += ["", f"==== {shorten(log.name, 74)}"]
        for label, text in _run_rows(log):
            lines += wrap(f"{label.capitalize()}: {text}", "", "  ")
        lines.append(format_summary(log.summary, limit))
    return "\n".join(lines)


# HTML


def summary_html(
    summary: RunSummary, limit: int | None = ROWS, ways: StepWays | None = None
) -> str:
    """Return a summary for a notebook or a page. Unlike the text, it has the findings first."""
    if not (summary.counts["steps"] or summary.faults):
        return block(element("p", "No steps."))
    findings = [(x.kind, x.evidence, x.advice) for x in without_repeats(summary.faults)]
    sites, sites_left_out = _site_rows(summary, limit)
    groups, left_out = _group_rows(summary.groups, limit)
    skips = []
    for reason in _skip_reasons(summary):
        evidence = summary.skip_evidence.get(reason, "")
        skips.append((reason, f"{summary.counts[reason]:,}", summary.first_skips[reason], evidence))
    closing = [] if findings else [_no_findings_line(summary)]
    return block(
        headline(_verdict_line(summary)),
        paragraphs([*_loss_lines(summary), _counts_line(summary), *_ways_lines(ways)]),
        table(("finding", "what was seen", "what to try"), findings, text_columns=3),
        table(_GROUP_HEADINGS, groups),
        paragraphs([*left_out, *_note_lines(summary)]),
        table(sites[0], sites[1:], text_columns=3) if sites else "",
        paragraphs(sites_left_out),
        table(("skips", "count", "the first", "its evidence"), skips, text_columns=4),
        paragraphs(closing),
    )


def html_page(logs: Sequence[LogSummary], png: bytes | None, limit: int | None) -> str:
    """Return a page that needs no other file."""
    title = ", ".join(log.name for log in logs)
    if png is None:
        plots = element("p", "For the plots, install matplotlib.")
    else:
        source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
        plots = f'<img alt="The loss and the gradient norms, by step" src="{source}">'
    if len(logs) == 1:
        body = summary_html(logs[0].summary, limit) + plots + _run_table(logs[0])
    else:
        body = table(_COMPARISON_HEADINGS, map(_comparison_row, logs)) + plots
        for log in logs:
            body += element("h2", log.name) + summary_html(log.summary, limit) + _run_table(log)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"{element('title', title)}<style>{_STYLE}</style></head>\n"
        f"<body>{element('h1', title)}{body}</body></html>\n"
    )


def _run_table(log: LogSummary) -> str:
    return table(("run", ""), _run_rows(log), text_columns=2)


# CSV


def write_csv(reports: Iterable[StepReport], file: TextIO) -> None:
    """Write one row for each step and group. A step without groups gets a row too."""
    # Text is always quoted, so a name stays in one cell even where ';' separates cells.
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    file.write(",".join(_CSV_COLUMNS) + "\n")
    no_groups = {"": ("",) * len(GroupReport._fields)}
    for report in reports:
        loss = "" if report.loss is None else total_loss(report.loss)
        reason = report.reason or ""
        step = (report.step, loss, report.applied, reason, report.rolled_back, report.lr_scale)
        groups = report.groups or no_groups
        for name, group in groups.items():
            writer.writerow((*step, _csv_text(name), *group, _csv_text(report.detail)))


@lru_cache(maxsize=4096)
def _csv_text(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would otherwise run as a formula."""
    text = printable(text)
    return "'" + text if text.lstrip().startswith(_FORMULA_STARTS) else text
