"""Builds small pieces of HTML. Every text that goes in is escaped, so users' names stay text."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence

from ._text import printable


def element(tag: str, text: str, style: str = "") -> str:
    attributes = f' style="{style}"' if style else ""
    return f"<{tag}{attributes}>{html.escape(printable(text))}</{tag}>"


def table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    """Return a table, or nothing if it has no rows. Columns after the text hold numbers."""

    def row(tag: str, cells: Sequence[str]) -> str:
        sides = ("left" if i < text_columns else "right" for i in range(len(cells)))
        parts = (
            element(tag, x, f"text-align:{side}") for x, side in zip(cells, sides, strict=True)
        )
        return f"<tr>{''.join(parts)}</tr>"

    body = "".join(row("td", cells) for cells in rows)
    return body and f"<table><thead>{row('th', header)}</thead><tbody>{body}</tbody></table>"


def paragraphs(texts: Iterable[str]) -> str:
    return "".join(element("p", text) for text in texts)


def block(*parts: str) -> str:
    """Join pieces of HTML. These classes stop a notebook from reading dollar signs as TeX."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
