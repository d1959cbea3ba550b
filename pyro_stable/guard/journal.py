"""What a door remembers of its steps, and the attributes through which users read it."""

from __future__ import annotations

import json
import weakref
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Generic, TypeVar, cast

from ..logs import format as fmt
from ..logs.sinks import Outlets
from ..logs.summary import render, summarize
from ..logs.tally import Tally
from ..report import StepReport
from .options import Options

HISTORY = 1000
SAVED_HISTORY = 100
Value = TypeVar("Value")


class Journal:
    def __init__(self, options: Options) -> None:
        self.history: deque[StepReport] = deque(maxlen=HISTORY)
        self.tally = Tally()
        self.outlets = Outlets(options.log, options.log_every, options.for_log())
        self.steps = 0

    def record(self, report: StepReport) -> None:
        self.history.append(report)
        if report.step != self.steps:  # several StableSVIs share this optimizer
            report = replace(report, step=self.steps)
        self.steps += 1
        self.tally.add(report)
        if self.outlets.sinks:
            self.outlets.send(report)

    def summary(self) -> str:
        return render(summarize(self.tally))

    def state(self) -> dict[str, Any]:
        self.outlets.flush()  # a thinned log must reach the checkpoint
        history = [fmt.encode(report) for report in list(self.history)[-SAVED_HISTORY:]]
        return {"steps": self.steps, "history": history, "tally": self.tally.state()}

    def load(self, state: Mapping[str, Any]) -> None:
        history = [fmt.decode(json.loads(line))[0] for line in state["history"]]
        self.tally, self.steps = Tally.from_state(state["tally"]), int(state["steps"])
        self.history = deque(history, maxlen=HISTORY)
        self.outlets.resume(self.steps > 0)


class _Reading(Generic[Value]):
    """A property that gives way to an attribute: a subclass may have its own ``history``."""

    def __init__(self, read: Callable[[Any], Value]) -> None:
        self._read, self.__doc__ = read, read.__doc__

    def __get__(self, door: Any, owner: Any = None) -> Value:
        return cast(Value, self) if door is None else self._read(door)


class Door:
    """``last``, ``history``, ``counts``, ``summary()`` and ``close()``, the same on every door."""

    _journal: Journal

    def _open_journal(self, options: Options) -> Journal:
        self._journal = Journal(options)
        weakref.finalize(self, self._journal.outlets.close, False)
        return self._journal

    @_Reading
    def last(self) -> StepReport | None:
        """The report of the latest step; ``None`` before the first."""
        return self._journal.history[-1] if self._journal.history else None

    @_Reading
    def history(self) -> list[StepReport]:
        """The latest 1,000 reports at most, oldest first."""
        return list(self._journal.history)

    @_Reading
    def counts(self) -> Counter[str]:
        """Totals over the whole run: steps, applied, skipped, skips by reason, rollbacks."""
        self._journal.tally.settle()
        return self._journal.tally.counts.copy()

    def summary(self) -> str:
        """Raw beside effective norms per group, the skips by reason, and findings."""
        return self._journal.summary()

    def close(self) -> None:
        """Write what ``log_every`` held back, and close the log and the sinks."""
        self._journal.outlets.close()
