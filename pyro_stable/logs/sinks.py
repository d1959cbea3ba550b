"""Where reports go: files, Python logging, TensorBoard and users' own functions."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import warn
from ..files import PathLike
from ..report import StepReport, total_loss
from ..text import first_line, number, printable
from .write import JsonLog

Sink = Callable[[StepReport], object]
Target = PathLike | logging.Logger | Sink


class TensorBoardSink:
    """Writes ``report.metrics()`` as TensorBoard scalars, and what went wrong as text."""

    def __init__(self, log_dir: PathLike) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise ImportError(
                "TensorBoardSink needs tensorboard: pip install tensorboard"
            ) from error
        self._writer = SummaryWriter(os.fspath(log_dir))

    def __call__(self, report: StepReport) -> None:
        for key, value in report.metrics().items():
            if key != "step":
                self._writer.add_scalar(key, value, report.step)
        if report.reason or report.rolled_back:  # the indent keeps Markdown from acting on names
            self._writer.add_text("events", "    " + describe(report), report.step)

    def close(self) -> None:
        self._writer.close()


def describe(report: StepReport) -> str:
    """A report in one line."""
    outcome = "applied" if report.applied else "skipped"
    parts = [f"step {report.step} {outcome}" + (f" ({report.reason})" if report.reason else "")]
    if report.loss is not None:
        parts.append(f"loss {total_loss(report.loss):.6g}")
    parts += [f"raw norm {number(report.raw_norm)}"]
    parts += [f"effective norm {number(report.effective_norm)}"]
    if report.rolled_back:
        parts.append("rolled back")
    return ", ".join(parts) + (f": {printable(report.detail)}" if report.detail else "")


class _LoggerSink:
    def __init__(self, logger: logging.Logger | logging.LoggerAdapter[Any]) -> None:
        self.logger = logger

    def __call__(self, report: StepReport) -> None:
        level = logging.WARNING if report.reason or report.rolled_back else logging.INFO
        if self.logger.isEnabledFor(level):
            self.logger.log(level, "%s", describe(report), extra={"report": report})


def targets(log: Any) -> list[Any]:
    return [] if log is None else list(log) if isinstance(log, (list, tuple)) else [log]


class Outlets:
    """Sends every ``every``-th report, every fault and the last report to each sink."""

    def __init__(self, log: Any, every: int, options: Mapping[str, Any]) -> None:
        self.sinks: list[JsonLog | Sink] = []
        self._every, self._options = every, options
        self._held: StepReport | None = None  # the newest report, if it was not sent
        self._unlogged = 0
        self._resumed = self._warned = False
        for target in targets(log):
            self.add(target)

    def add(self, target: Any) -> None:
        if isinstance(target, (str, os.PathLike)):
            log = JsonLog(target, self._options)
            if not any(isinstance(s, JsonLog) and s.path == log.path for s in self.sinks):
                self.sinks.append(log)
        elif isinstance(target, (logging.Logger, logging.LoggerAdapter)):
            self.sinks.append(_LoggerSink(target))
        elif callable(target):
            self.sinks.append(target)
        else:
            raise TypeError(
                "log takes a path, a logging.Logger, a function of a StepReport or a list of "
                f"these; got {type(target).__name__}"
            )

    def send(self, report: StepReport) -> None:
        if report.step % self._every and not (report.reason or report.rolled_back):
            self._held, self._unlogged = report, self._unlogged + 1
        else:
            self._deliver(report)

    def _deliver(self, report: StepReport) -> None:
        unlogged, resumed = self._unlogged, self._resumed
        self._held, self._unlogged, self._resumed = None, 0, False
        for sink in self.sinks:
            try:
                if isinstance(sink, JsonLog):
                    sink.write(report, unlogged, resumed)
                else:
                    sink(report)
            except OSError as error:
                self._failed(error)

    def _failed(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            warn(
                f"cannot write the log ({first_line(error)}); training goes on without those steps"
            )

    def flush(self) -> None:
        if self._held is not None:
            self._unlogged -= 1
            self._deliver(self._held)

    def resume(self, resumed: bool) -> None:
        self.flush()
        self._resumed = resumed

    def close(self, everything: bool = True) -> None:
        """Users' own sinks are closed only on request: they may be shared with another run."""
        self.flush()
        for sink in self.sinks:
            try:
                if isinstance(sink, JsonLog):
                    sink.close(create=everything)
                elif everything and hasattr(sink, "close"):
                    sink.close()
            except OSError as error:
                self._failed(error)
