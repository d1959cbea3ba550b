"""Sends reports to files, Python logging, TensorBoard and users' own functions."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from typing import Any

from .._files import PathLike
from .._old_pickles import Placeholder
from .._text import first_line
from ..errors import warn
from ..options import Sink, log_targets
from ..render.text import format_report
from ..report import StepReport
from .write import JsonLog, check_writable

Outlets = Placeholder  # Optimizers that version 0.1.0 pickled name this class.


class TensorBoardSink:
    """A ``log`` target that writes each step's numbers as scalars, and its faults as text.

    Args:
        log_dir: The folder for TensorBoard's event files.

    Example:
        >>> optim = ClippedAdam({"lr": 0.01}, log=TensorBoardSink("runs/first"))
        >>> optim.close()
    """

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
        if report.reason or report.rolled_back:  # The indent stops Markdown from acting on names.
            self._writer.add_text("events", "    " + format_report(report), report.step)

    def close(self) -> None:
        self._writer.close()


class _LoggerSink:
    def __init__(self, logger: logging.Logger | logging.LoggerAdapter[Any]) -> None:
        self.logger = logger

    def __call__(self, report: StepReport) -> None:
        level = logging.WARNING if report.reason or report.rolled_back else logging.INFO
        if self.logger.isEnabledFor(level):
            self.logger.log(level, "%s", format_report(report), extra={"report": report})


def targets(log: Any) -> list[Any]:
    return [] if log is None else list(log) if isinstance(log, (list, tuple)) else [log]


class SinkSet:
    """Sends every ``every``-th report, every fault and the last report to each sink."""

    def __init__(self, log: Any, every: int, options: Mapping[str, Any]) -> None:
        self._sinks: list[JsonLog | Sink] = []
        self._paths: list[PathLike] = []
        self._every, self._options = every, options
        self._held: StepReport | None = None  # The newest report, if it was not sent.
        self._unlogged = 0
        self._resumed = self._warned = False
        for target in log_targets(log):
            self.add(target)

    def add(self, target: Any) -> None:
        if isinstance(target, (str, os.PathLike)):
            self._paths.append(target)
            log = JsonLog(target, self._options)
            if not any(isinstance(s, JsonLog) and s.path == log.path for s in self._sinks):
                self._sinks.append(log)
        elif isinstance(target, (logging.Logger, logging.LoggerAdapter)):
            self._sinks.append(_LoggerSink(target))
        elif callable(target):
            self._sinks.append(target)
        else:
            raise TypeError(
                "log takes a path, a logging.Logger, a function of a StepReport or a list of "
                f"these; got {type(target).__name__}"
            )

    def check_writable(self) -> None:
        """Raise now, and not at the first step, if a log file cannot be written."""
        for path in self._paths:
            check_writable(path)

    def remove_all(self) -> None:
        self._sinks = []

    def send(self, report: StepReport) -> None:
        if not self._sinks:
            return
        if report.step % self._every and not (report.reason or report.rolled_back):
            self._held, self._unlogged = report, self._unlogged + 1
        else:
            self._deliver(report)

    def _deliver(self, report: StepReport) -> None:
        unlogged, resumed = self._unlogged, self._resumed
        self._held, self._unlogged, self._resumed = None, 0, False
        for sink in self._sinks:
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
        """Send the newest report, if ``log_every`` held it back."""
        if self._held is not None:
            self._unlogged -= 1
            self._deliver(self._held)

    def resume(self, resumed: bool) -> None:
        self.flush()
        self._resumed = resumed

    def close(self, everything: bool = True) -> None:
        """Close log files, and with ``everything`` also users' sinks, which runs may share."""
        self.flush()
        for sink in self._sinks:
            try:
                if isinstance(sink, JsonLog):
                    sink.close(create=everything)
                elif everything and hasattr(sink, "close"):
                    sink.close()
            except OSError as error:
                self._failed(error)
