"""Shows users' names and numbers safely and briefly, as text and as HTML."""

from __future__ import annotations

import html
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

COLUMNS = 80
MIN_NAME_COLUMNS = 20  # A table is made wider rather than cut a name to less than this.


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
    while True:
        head = keep // 2
        tail = keep - head
        cut = f"{text[:head]}..{text[len(text) - tail :]}"
        if width(cut) <= columns:
            return cut
        keep -= 1  # Wide characters take two columns each.


def wrap(text: str, first: str = "", rest: str = "", columns: int = COLUMNS) -> list[str]:
    """Break text into lines that begin with ``first`` and ``rest``. Wide characters count twice."""
    longest = columns - max(len(first), len(rest))
    words = [shorten(word, longest) for word in text.split()]
    if not words:
        return [first]
    lines = [first + words[0]]
    for word in words[1:]:
        if width(lines[-1]) + 1 + width(word) > columns:
            lines.append(rest + word)
        else:
            lines[-1] += " " + word
    return lines


def text_table(rows: Iterable[Sequence[str]], widths: Sequence[int]) -> list[str]:
    """Align the name that begins each row to the left, and the other cells to the right."""
    name_width, *cell_widths = widths
    lines = []
    for name, *cells in rows:
        name = shorten(name, name_width)
        padding = " " * (name_width - width(name))
        lines.append(name + padding + "".join(map(str.rjust, cells, cell_widths)))
    return lines


def quote_names(names: Sequence[str], limit: int = 3) -> str:
    """List names in the form ``'a', 'b', 'c' and 5 more``."""
    shown = ", ".join(f"'{shorten(name, 60)}'" for name in names[:limit])
    if len(names) <= limit:
        return shown
    return f"{shown} and {len(names) - limit:,} more"


def format_index(index: Iterable[Any]) -> str:
    return f"[{', '.join(str(int(i)) for i in index)}]"


def quote_entry(name: str, index: Sequence[Any]) -> str:
    """Name one entry of a tensor, in the form ``'weight'[2, 7]``."""
    if not len(index):
        return quote_names([name])
    return quote_names([name]) + format_index(index)


def dotted(name: str) -> str:
    """Spell a parameter's name with dots. For some modules Pyro writes ``net$$$fc.weight``."""
    return name.replace("$$$", ".")


def name_of(model: object) -> str:
    return getattr(model, "__name__", type(model).__name__)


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
    line, _, _ = str(error).strip().partition("\n")
    return shorten(line, 300) or type(error).__name__


class TextWithHtml(str):
    """Text that a notebook displays as HTML."""

    _html: str

    def __new__(cls, plain: str, markup: str) -> TextWithHtml:
        self = super().__new__(cls, plain)
        self._html = markup
        return self

    def _repr_html_(self) -> str:
        return self._html

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return str, (str(self),)


def element(tag: str, text: str, style: str = "") -> str:
    attributes = f' style="{style}"' if style else ""
    return f"<{tag}{attributes}>{html.escape(printable(text))}</{tag}>"


def table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    """Return a table, or nothing if it has no rows. Columns after the text hold numbers."""

    def row(tag: str, cells: Sequence[str]) -> str:
        parts = []
        for column, cell in enumerate(cells):
            side = "left" if column < text_columns else "right"
            parts.append(element(tag, cell, f"text-align:{side}"))
        return f"<tr>{''.join(parts)}</tr>"

    body = "".join(row("td", cells) for cells in rows)
    if not body:
        return ""
    return f"<table><thead>{row('th', header)}</thead><tbody>{body}</tbody></table>"


def headline(text: str) -> str:
    return element("p", text, "font-weight:bold")


def paragraphs(texts: Iterable[str]) -> str:
    return "".join(element("p", text) for text in texts)


def block(*parts: str) -> str:
    """Join pieces of HTML. These classes stop a notebook from reading dollar signs as TeX."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


class Title(str):
    """The line that begins a result."""


# A title, a sentence, or a table whose first row is its header.
Part = str | list[list[str]]


class Displayed:
    """A result that lists its parts once. They print as text, and as HTML in a notebook."""

    def _parts(self) -> list[Part]:
        raise NotImplementedError

    def __repr__(self) -> str:
        lines: list[str] = []
        for part in self._parts():
            if isinstance(part, Title):
                lines.append(part)
            elif isinstance(part, str):
                lines += wrap(printable(part), "- ", "  ")
            elif len(part) > 1:
                names, *widths = (2 + max(map(width, cells)) for cells in zip(*part, strict=True))
                room = max(MIN_NAME_COLUMNS, COLUMNS - sum(widths))
                lines += text_table(part, [min(names, room), *widths])
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        pieces = []
        for part in self._parts():
            if isinstance(part, str):
                pieces.append(headline(part) if isinstance(part, Title) else element("p", part))
            else:
                pieces.append(table(part[0], part[1:]))
        return block(*pieces)
