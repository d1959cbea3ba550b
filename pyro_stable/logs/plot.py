"""``plot``: reads logs and draws them."""

from __future__ import annotations

import importlib
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._files import PathLike, replacing
from .._text import shorten
from ..analysis.downsample import Curves
from ..render.plot import draw
from .read import LogReader, Selection

if TYPE_CHECKING:
    from matplotlib.figure import Figure
else:
    Figure = Any  # matplotlib is optional, and typing.get_type_hints must work without it.


def plot(
    logs: PathLike | Sequence[PathLike],
    output: PathLike | None = None,
    *,
    groups: str | Sequence[str] = (),
    start: int = 0,
    stop: int | None = None,
) -> Figure:
    """Draw the loss, and raw against effective norms for the whole gradient and for each group.

    Args:
        logs: The path of a log, or several paths to compare.
        output: A PNG, SVG or PDF file to write.
        groups: Names or globs. Of the groups that match, the eight with the largest raw norms are
            drawn. By default all groups match.
        start, stop: The first step to draw, and the first to leave out.

    Returns:
        The matplotlib figure.

    Example:
        >>> figure = plot("run.jsonl", "run.png", groups="w_*")
    """
    if output is not None and Path(output).suffix.lower() not in (".png", ".svg", ".pdf"):
        name = shorten(os.fspath(output), 200)
        raise ValueError(f"cannot write '{name}': use .png, .svg or .pdf")
    try:
        importlib.import_module("matplotlib")
    except ImportError as error:
        raise ImportError("plots need matplotlib: pip install matplotlib") from error
    paths = [logs] if isinstance(logs, (str, os.PathLike)) else list(logs)
    if not paths:
        raise ValueError("there is no log to plot")
    selection = Selection(start, stop, (groups,) if isinstance(groups, str) else tuple(groups))
    folder = os.path.commonpath([Path(path).absolute().parent for path in paths])
    runs = []
    for reader in map(LogReader, paths):
        curves = Curves(report for report, _, _ in selection.apply(reader) if report is not None)
        label = str(Path(reader.path).absolute().relative_to(folder))
        runs.append((label, curves, reader.options.get("skip_above")))
    figure = draw(runs)
    if output is not None:
        with replacing(output) as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # It is drawn as a box.
            figure.savefig(file, format=Path(output).suffix.lower()[1:], dpi=110)
    return figure
