"""Writes a log file."""

from __future__ import annotations

import contextlib
import io
import os
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._files import PathLike, free_name, replacing
from .._text import printable
from ..errors import LogError, StabilityWarning, warn
from ..report import StepReport
from . import format as fmt
from .read import LogReader


def check_writable(path: PathLike) -> None:
    name = printable(os.fspath(path))
    if name.endswith(".gz"):
        raise ValueError(f"cannot write the log '{name}': logs are plain text; gzip it afterwards")
    try:
        if os.path.isfile(path) or os.path.isdir(path) or not name:
            open(path, "ab").close()
        if os.path.isfile(path) or not os.path.exists(path):
            tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()
    except OSError as error:
        raise type(error)(f"cannot write the log '{name}': {error.strerror}") from None


class JsonLog:
    """Appends a line per report, unbuffered, so that the file is always fit to read.

    The file is opened at the first report: only then is it known whether the run is a resumed one.
    """

    def __init__(self, path: PathLike, options: Mapping[str, Any]) -> None:
        special = os.path.exists(path) and not os.path.isfile(path)
        self.path = Path(os.path.abspath(path) if special else os.path.realpath(path))
        self._header = fmt.encode_header(options)
        self._file: io.FileIO | None = None
        self._next: int | None = None  # The step that comes next in the file, once we own it.

    def write(self, report: StepReport, unlogged: int, resumed: bool) -> None:
        """Append a report. ``resumed`` says that a checkpoint was loaded since the last report."""
        notice, text = None, fmt.encode(report, unlogged)
        if resumed or self._file is None:
            self.close()
            first = report.step - unlogged
            if self._next != first and self.path.is_file() and self.path.stat().st_size:
                notice = self._rewind(first) if resumed else self._move_aside()
            self._file = io.FileIO(self.path, "ab")
        if self._next is None or notice:
            text = self._header + text if not os.fstat(self._file.fileno()).st_size else text
        self._append(self._file, text.encode())
        self._next = report.step + 1
        if notice:
            warn(notice)

    @staticmethod
    def _append(file: io.FileIO, data: bytes) -> None:
        done = 0
        try:
            while done < len(data):
                done += file.write(data[done:])
        except OSError:
            with contextlib.suppress(OSError):  # Half a line would spoil the lines after it.
                file.truncate(os.fstat(file.fileno()).st_size - done)
            raise

    def _move_aside(self) -> str:
        aside = free_name(self.path)
        self.path.rename(aside)
        return printable(f"the log {self.path} existed and was moved to {aside.name}")

    def _rewind(self, step: int) -> str | None:
        """Keep the steps before ``step``. If later ones exist, the whole old file is kept too."""
        aside, dropped = None, False
        try:
            with warnings.catch_warnings(), replacing(self.path) as kept:
                warnings.simplefilter("ignore", StabilityWarning)  # A cut last line is expected.
                kept.write(self._header.encode())
                for report, unlogged in LogReader(self.path):
                    dropped = dropped or report.step >= step
                    if not dropped:
                        kept.write(fmt.encode(report, unlogged).encode())
                if dropped:
                    aside = self.path.rename(free_name(self.path))
        except LogError as error:
            return f"{error}; {self._move_aside()}"
        if aside is None:
            return None
        return printable(
            f"the log {self.path} resumes at step {step}; "
            f"a copy with the later steps of the earlier attempt is in {aside.name}"
        )

    def close(self, create: bool = False) -> None:
        """Close the file. With ``create``, a run that took no step still writes a header."""
        if self._file is not None:
            self._file.close()
            self._file = None
        elif create and not self.path.exists():
            self.path.write_text(self._header)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_file": None}
