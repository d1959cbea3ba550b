"""Remembers the causes of skipped steps, and tells faults of the data from those of the updates."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from .._text import dotted, plural, quote_names
from ..finding import Finding
from ..report import StepReport
from .evidence import Evidence
from .networks import is_weight

CULPRITS_KEPT = 500
DATA, UNKNOWN = "<data>", "<unknown>"  # Causes of a rollback other than a parameter.
_HOW_TO_LET_IN = {
    "spike": "If it is real, let it in with spike_factor=None, and consider a likelihood with "
    "heavier tails. If it is corrupt, remove it.",
    "threshold": "If it is real, let it in by raising skip_above. If it is corrupt, remove it.",
}
_HOW_TO_MEND = (
    "Remove or replace it, so that the other rows of its batches count. If it marks a missing "
    "value, replace it with a finite number and mask that. If it is real, the likelihood must "
    "allow it."
)


@dataclass
class SkipCauses:
    """What the skipped steps have shown.

    Attributes:
        first_evidence: For each reason, the text for the first such skip.
        culprits: For each row or batch that was refused: how often, at which step first, the
            reason, and the text.
        streak: The cause and the text for the current streak of skips.
        rollbacks: For each cause, which is a parameter's name, ``DATA`` or ``UNKNOWN``: how many
            rollbacks it had, and the text for the first.
    """

    first_evidence: dict[str, str] = field(default_factory=dict)
    culprits: dict[str, list[Any]] = field(default_factory=dict)
    streak: list[Any] = field(default_factory=list)
    rollbacks: dict[str, list[Any]] = field(default_factory=dict)

    def add(self, report: StepReport, evidence: Evidence, moved: tuple[str, str] | None) -> None:
        """Add a skipped step. ``moved`` is a parameter's name, and a sentence on how it moved."""
        assert report.reason is not None
        self.first_evidence.setdefault(report.reason, evidence.text)
        if not self.streak:
            name, movement = moved or (UNKNOWN, "")
            cause = DATA if evidence.culprit and evidence.text else name
            text = evidence.text if cause == DATA else f"{evidence.text} {movement}".strip()
            self.streak = [cause, f"The faults began at step {report.step}. {text}".strip()]
        if evidence.culprit:
            if evidence.culprit not in self.culprits and len(self.culprits) >= CULPRITS_KEPT:
                del self.culprits[min(self.culprits, key=lambda key: self.culprits[key][0])]
            entry = [0, report.step, report.reason, evidence.text]
            self.culprits.setdefault(evidence.culprit, entry)[0] += 1

    def add_rollback(self) -> None:
        if self.streak:
            cause, text = self.streak
            self.rollbacks.setdefault(cause, [0, text])[0] += 1

    def end_streak(self) -> None:
        self.streak = []

    def findings(self, data: str, group_of: Callable[[str], str]) -> Iterator[Finding]:
        """``data`` says whether the steps' data is the same, varies, or is unknown."""
        repeated = [entry for entry in self.culprits.values() if entry[0] > 1]
        if repeated and data == "varies":
            yield _data_left_out(repeated)
        if self.rollbacks:
            cause = max(self.rollbacks, key=lambda cause: self.rollbacks[cause][0])
            count, text = self.rollbacks[cause]
            if cause != UNKNOWN or data != "unknown":
                yield _rollback(cause, plural(count, "rollback"), text, data, group_of)


def _data_left_out(repeated: list[list[Any]]) -> Finding:
    count, step, reason, text = max(repeated, key=lambda entry: entry[0])
    others = f" So was other data, in {plural(len(repeated) - 1, 'more place')}." * (
        len(repeated) > 1
    )
    advice = _HOW_TO_LET_IN.get(reason, _HOW_TO_MEND) if text else "Pass it to svi.diagnose(...)."
    return Finding(
        "data_left_out",
        [],
        f"The same data was refused {count:,} times ({reason}), first at step {step}, so the fit "
        f"leaves it out.{others} {text}".strip(),
        f"look at that {'row' if text else 'batch'}. {advice}",
    )


def _rollback(
    cause: str, rollbacks: str, text: str, data: str, group_of: Callable[[str], str]
) -> Finding:
    if cause == DATA:
        evidence = f"Bad values in the data caused {rollbacks}. {text}"
        return Finding(
            "rollback", [], evidence, "mend the data. The learning rate is not at fault."
        )
    reasons = {
        "same": "The faults follow the updates, since every step has the same data",
        "varies": "The faults seem to follow the updates, since the data shows no bad value",
        "unknown": "Faults persisted after some updates",
    }
    advice = "lower the learning rate"
    if cause != UNKNOWN:
        name = quote_names([dotted(cause)])
        advice += (
            f", or bound what the layer of {name} computes"
            if is_weight(cause)
            else f", or if {name} must stay within bounds, give it that constraint"
        )
    return Finding(
        "rollback",
        [] if cause == UNKNOWN else [group_of(cause)],
        f"{reasons[data]}. They caused {rollbacks}. {text}",
        advice + ("." if data == "same" else ". If that does not help, look at those steps' data."),
    )
