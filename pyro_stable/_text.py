"""Shows users' names and numbers safely and briefly."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any


def printable(text: str) -> str:
    """Spell out escape codes, line breaks and whatever else a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def width(text: str) -> int:
    """Return the number of terminal columns that printable text takes."""
    return len(text) + sum(unicodedata.east_asian_width(c) in "WF" for c in text)


def shorten(text: str, columns: int) -> str:
    """Make text printable and fit it into ``columns`` by cutting out its middle."""
    text = printable(text)
    if width(text) <= columns:
        return text
    keep = min(columns, len(text)) - 2
    while width(cut := f"{text[: keep // 2]}..{text[len(text) - (keep + 1) // 2 :]}") > columns:
        keep -= 1
    return cut


def wrap(text: str, first: str = "", rest: str = "", columns: int = 80) -> list[str]:
    """Break text into indented lines, counting wide characters as two columns."""
    lines, line, empty = [], first, True
    for word in text.split():
        word = shorten(word, columns - max(len(first), len(rest)))
        if not empty and width(line) + 1 + width(word) > columns:
            lines.append(line)
            line, empty = rest, True
        line += word if empty else " " + word
        empty = False
    return [*lines, line]


def quote_names(names: Sequence[str], limit: int = 3) -> str:
    """List names in the form ``'a', 'b', 'c' and 5 more``."""
    shown = ", ".join(f"'{shorten(name, 60)}'" for name in names[:limit])
    return shown + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def format_index(index: Iterable[Any]) -> str:
    return f"[{', '.join(str(int(i)) for i in index)}]"


def quote_entry(name: str, index: Sequence[Any]) -> str:
    """Name one entry of a tensor, in the form ``'weight'[2, 7]``."""
    return quote_names([name]) + (format_index(index) if len(index) else "")


def dotted(name: str) -> str:
    """Spell a parameter's name with dots. For some modules Pyro writes ``net$$$fc.weight``."""
    return name.replace("$$$", ".")


def name_of(model: object) -> str:
    return getattr(model, "__name__", type(model).__name__)


def is_scale(name: str) -> bool:
    """Return whether a name looks like that of a guide's scale."""
    return bool(re.search("scale|sigma|std|cov_", name, re.IGNORECASE)) and ".locs." not in name


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def number(value: float | None) -> str:
    """Format a number with about three significant digits, in at most ten columns."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"


def loss_text(value: float) -> str:
    """Format a loss with enough digits to tell it from one that is close."""
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.5g}"


def first_line(error: BaseException) -> str:
    return shorten(str(error).strip().partition("\n")[0], 300) or type(error).__name__
