"""Holds back Pyro's warnings of NaN until it is known whether their step is skipped."""

from __future__ import annotations

import warnings
from typing import Any

_PYROS_TEXTS = ("Encountered NaN", "Encountered +inf", "Encountered -inf")


class HeldNanWarnings:
    """A context manager, and ``warnings.showwarning`` inside it. What is held is shown at the end.

    ``warnings.catch_warnings`` would make Python forget which other warnings it has shown.
    """

    def __init__(self) -> None:
        self._held: list[tuple[Any, ...]] | None = []
        self._show = warnings.showwarning

    def __enter__(self) -> HeldNanWarnings:
        warnings.showwarning = self
        return self

    def __call__(self, message: Any, *args: Any, **kwargs: Any) -> None:
        if self._held is not None and not kwargs and str(message).startswith(_PYROS_TEXTS):
            self._held.append((message, *args))
        else:
            self._show(message, *args, **kwargs)

    def __bool__(self) -> bool:
        return bool(self._held)

    def keep(self, count: int) -> None:
        self._held = (self._held or [])[:count]

    def __exit__(self, *_: object) -> None:
        if warnings.showwarning is self:
            warnings.showwarning = self._show
        held, self._held = self._held, None
        for warning in held or ():
            self._show(*warning)
