"""Writes reference.md from the docstrings. Run ``make reference`` after changing one."""

from __future__ import annotations

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyro_stable

PAGE = Path(__file__).with_name("reference.md")
_OPENING = "# Reference\n\nThis page is generated from the docstrings, which `help()` shows too.\n"
_SECTION = re.compile(r"^(Args|Keyword Args|Attributes|Returns|Raises|Example):\n", re.MULTILINE)


def _markdown(docstring: str) -> Iterator[str]:
    opening, *sections = _SECTION.split(docstring.replace("``", "`"))
    yield opening.strip()
    for title, text in zip(sections[::2], map(textwrap.dedent, sections[1::2]), strict=True):
        if title == "Example":
            yield f"```pycon\n{text.strip()}\n```"
        elif title == "Returns":
            yield f"**Returns:** {' '.join(text.split())}"
        else:
            items = (item.partition(": ") for item in re.split(r"\n(?=\S)", text.strip()))
            rows = [f"| `{name}` | {' '.join(meaning.split())} |" for name, _, meaning in items]
            yield "\n".join([f"| {title} | |", "|---|---|", *rows])


def _signature(value: Any) -> str:
    """Return the parameters without their annotations, or nothing for a result or an error."""
    is_built_by_users = "Args:" in (inspect.getdoc(value) or "")
    if not (inspect.isfunction(value) or (inspect.isclass(value) and is_built_by_users)):
        return ""
    parameters = (p for p in inspect.signature(value).parameters.values() if p.name != "self")
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def _members(cls: type) -> dict[str, Any]:
    own = (base for base in reversed(cls.__mro__) if base.__module__.startswith("pyro_stable"))
    members = {name: value for base in own for name, value in vars(base).items()}
    return {
        name: value
        for name, value in members.items()
        if not name.startswith("_")
        and type(value).__name__ in ("function", "_overridable_property")
        if value.__doc__
    }


def _describe(name: str, value: Any, level: int) -> Iterator[str]:
    yield f"{'#' * level} `{name}`"
    if signature := _signature(value):
        yield f"`{name.rpartition('.')[2]}{signature}`"
    yield from _markdown(inspect.getdoc(value) or "")


def render() -> str:
    names = {name: getattr(pyro_stable, name) for name in pyro_stable.__all__ if name != "rnn"}
    names.update(
        {f"rnn.{name}": getattr(pyro_stable.rnn, name) for name in pyro_stable.rnn.__all__}
    )
    first = ["StableSVI", "ClippedAdam", "guarded", "stabilize", "Recovery"]
    parts, described = [_OPENING.strip()], set()
    for name in [*first, *(name for name in names if name not in first)]:
        parts += _describe(name, names[name], 2)
        for member, value in _members(names[name]).items() if inspect.isclass(names[name]) else ():
            if value not in described:  # The entry points share their methods for reports.
                described.add(value)
                parts += _describe(f"{name}.{member}", value, 3)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
