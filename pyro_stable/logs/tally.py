"""What a summary needs to know of a run, in memory that does not grow with its length."""

from __future__ import annotations

import json
import math
import statistics
from collections import Counter, deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..report import REASONS, WIDTH, StepReport, packed
from . import format as fmt

COUNTS = ("steps", "applied", "skipped", *REASONS, "suspect_applied", "rollbacks")
SAMPLE_STEPS = 1000  # medians are exact up to this many applied steps
SAMPLE_CELLS = 64_000  # with many groups the sample is shorter
BATCH = 128
LEAD_WINDOW = 60
LEAD_FACTOR = 10.0
GOLDEN = (math.sqrt(5) - 1) / 2  # multiples of it spread evenly, whatever the epoch's length


@dataclass
class GroupTotals:
    """Exact figures for one group. All but ``max_raw`` are over applied steps."""

    steps: int = 0
    clamped_steps: int = 0
    zero_steps: int = 0  # the raw gradient was 0
    zeroed_steps: int = 0  # it was not, but the effective one was
    clamped_sum: float = 0.0
    max_raw: float = -math.inf


class Tally:
    """Feed it with ``add``. Call ``settle`` before reading ``groups`` or ``sample``."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter(dict.fromkeys(COUNTS, 0))
        self.span: list[int] = []  # the first and the last step
        self.groups: dict[str, GroupTotals] = {}
        self.sample: list[StepReport] = []  # applied steps, spread evenly over the run
        self.streak_starts: deque[int] = deque(maxlen=500)
        self.first_details: dict[str, str] = {}
        self.leads: dict[str, list[Any]] = {}  # group: [rollbacks it led, the first's evidence]
        self.recent: deque[StepReport] = deque(maxlen=LEAD_WINDOW)
        self._rate = 1.0
        self._batch: list[StepReport] = []

    def add_unlogged(self, steps: int) -> None:
        self.counts["steps"] += steps
        self.counts["applied"] += steps

    def add(self, report: StepReport) -> None:
        self._batch.append(report)
        if len(self._batch) >= BATCH:
            self.settle()

    def settle(self) -> None:
        """Work through the waiting reports. In batches this costs a step almost nothing."""
        alike: dict[tuple[str, ...], list[StepReport]] = {}
        for report in self._batch:
            self._count(report)
            alike.setdefault(packed(report.groups).names, []).append(report)
            if report.applied and report.step * GOLDEN % 1 < self._rate:
                self.sample.append(report)
                if len(self.sample) > min(
                    SAMPLE_STEPS, 64 + SAMPLE_CELLS // (len(report.groups) + 1)
                ):
                    self._rate /= 2
                    self.sample = [r for r in self.sample if r.step * GOLDEN % 1 < self._rate]
        self._batch = []
        for names, reports in alike.items():
            self._total(names, reports)

    def _count(self, report: StepReport) -> None:
        self.counts["steps"] += 1
        self.counts["applied" if report.applied else "skipped"] += 1
        self.span = [self.span[0] if self.span else report.step, report.step]
        if report.reason and report.applied:
            self.counts["suspect_applied"] += 1
        elif report.reason:
            self.counts[report.reason] += 1
            self.first_details.setdefault(report.reason, f"step {report.step}: {report.detail}")
            previous = self.recent[-1] if self.recent else None
            if previous is None or previous.applied or previous.step != report.step - 1:
                self.streak_starts.append(report.step)
        self.recent.append(report)
        if report.rolled_back:
            self.counts["rollbacks"] += 1
            if lead := first_mover(list(self.recent)):
                self.leads.setdefault(lead[0], [0, lead[1]])[0] += 1

    def _total(self, names: tuple[str, ...], reports: list[StepReport]) -> None:
        table = np.frombuffer(b"".join(packed(r.groups).tobytes() for r in reports))
        table = table.reshape(len(reports), len(names), WIDTH)
        peaks = np.fmax.reduce(table[:, :, 0], axis=0, initial=-math.inf)
        raw, effective, clamped = table[[r.applied for r in reports], :, :3].transpose(2, 0, 1)
        sums = [(x).sum(0).tolist() for x in (clamped > 0, raw == 0, (raw > 0) & (effective == 0))]
        for name, peak, shares, cut, zero, zeroed in zip(
            names, peaks.tolist(), clamped.T.tolist(), *sums, strict=True
        ):
            totals = self.groups.setdefault(name, GroupTotals())
            totals.steps += len(raw)
            totals.clamped_steps += cut
            totals.zero_steps += zero
            totals.zeroed_steps += zeroed
            totals.clamped_sum += sum(shares)
            totals.max_raw = max(totals.max_raw, peak)

    def series(self) -> dict[str, np.ndarray]:
        """For each group, the sampled steps, raw norms and effective norms, as three rows."""
        rows: dict[str, list[tuple[float, float, float]]] = {name: [] for name in self.groups}
        for report in self.sample:
            groups = packed(report.groups)
            numbers = groups.numbers()
            for name, raw, effective in zip(
                groups.names, numbers[0::WIDTH], numbers[1::WIDTH], strict=True
            ):
                rows[name].append((report.step, raw, effective))
        return {name: np.array(found).reshape(-1, 3).T for name, found in rows.items()}

    def state(self) -> dict[str, Any]:
        self.settle()
        return {
            "counts": dict(self.counts),
            "span": list(self.span),
            "groups": {name: dict(vars(totals)) for name, totals in self.groups.items()},
            "sample": [fmt.encode(report) for report in self.sample],
            "recent": [fmt.encode(report) for report in self.recent],
            "streak_starts": list(self.streak_starts),
            "first_details": dict(self.first_details),
            "leads": {name: list(lead) for name, lead in self.leads.items()},
            "rate": self._rate,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Tally:
        tally = cls()
        tally.counts.update(state["counts"])
        tally.span = list(state["span"])
        tally.groups = {name: GroupTotals(**totals) for name, totals in state["groups"].items()}
        tally.sample = [fmt.decode(json.loads(line))[0] for line in state["sample"]]
        tally.recent.extend(fmt.decode(json.loads(line))[0] for line in state["recent"])
        tally.streak_starts.extend(state["streak_starts"])
        tally.first_details = dict(state["first_details"])
        tally.leads = {name: list(lead) for name, lead in state["leads"].items()}
        tally._rate = float(state["rate"])
        return tally


def first_mover(reports: list[StepReport]) -> tuple[str, list[float]] | None:
    """The group whose raw norm first left its usual range for good before the last report.

    The evidence is ``[rollback step, step of the move, usual norm, norm then]``. There is no answer
    when all groups turned non-finite at once, or when none moved.
    """
    earlier = [i for i, report in enumerate(reports[:-1]) if report.rolled_back]
    since = earlier[-1] + 1 if earlier else 0
    moves = []
    for name in {name: None for report in reports for name in report.groups}:
        norms = [
            (i, r.groups[name].raw_norm, r.reason is None)
            for i, r in enumerate(reports)
            if r.reason != "error" and name in r.groups
        ]
        healthy = [norm for _, norm, sound in norms if sound and norm > 0]
        if not healthy:
            continue
        usual, move = statistics.median_low(healthy[: max(1, len(healthy) // 2)]), None
        for i, norm, _ in reversed(norms):
            if i < since or norm <= LEAD_FACTOR * usual:
                break
            move = (i, -norm / usual if norm == norm else -math.inf, name, usual, norm)
        if move:
            moves.append(move)
    moves.sort()
    if not moves or (len(moves) > 1 and moves[0][:2] == moves[1][:2]):
        return None
    i, _, name, usual, norm = moves[0]
    return name, [reports[-1].step, reports[i].step, usual, norm]
