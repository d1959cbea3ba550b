"""Writes files so that a failure never leaves half of one or loses the old one."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of ``path`` only once it is whole and on disk."""
    if os.path.exists(path) and not os.path.isfile(path):  # A device or pipe cannot be replaced.
        with open(path, "wb") as file:
            yield file
        return
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    except OSError as error:
        if error.filename == str(partial):
            error.filename = os.fspath(path)
        raise
    finally:
        if partial.exists():
            partial.unlink()


def free_name(path: Path) -> Path:
    """Return ``run.1.jsonl`` for ``run.jsonl``, or the first higher number that is not taken."""
    names = (path.with_name(f"{path.stem}.{n}{path.suffix}") for n in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))
