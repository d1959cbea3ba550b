"""Guarding code that is not ours to edit: ``stabilize`` and ``pyro-stable run``."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyro.optim
from pyro.infer import SVI

from .guard.journal import Journal
from .guard.options import GuardOptions, parse_options
from .logs.sinks import Outlets, targets
from .optim.pyro_door import ClippedAdam
from .svi import StableSVI
from .text import plural, printable

if TYPE_CHECKING:
    from typing_extensions import Unpack

SUMMARIES_SHOWN = 10


@cache
def _stable_class(cls: Any) -> Any:
    """For a library's subclass of ``SVI``, its own methods come first and reach ours by super()."""
    return StableSVI if cls is SVI else type(cls.__name__, (cls, StableSVI), {})


def _rebind(old: object, new: object) -> None:
    """Also where ``from pyro.optim import ClippedAdam`` has run already."""
    for module in list(sys.modules.values()):
        namespace = getattr(module, "__dict__", {})
        for name in [name for name, value in list(namespace.items()) if value is old]:
            namespace[name] = new


class _EnlistingAdam(ClippedAdam):
    """Joins the session only if something other than an ``SVI`` steps it, as ``SVGD`` does."""

    _enlist: Callable[[Journal, str], None] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        if self._enlist is not None:
            self._enlist(self._journal, "ClippedAdam outside an SVI")
            self._enlist = None
        super().__call__(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_enlist": None}


class _Session:
    def __init__(self, options: dict[str, Any]) -> None:
        parse_options(options)
        self._log = [
            Path(target).absolute() if isinstance(target, (str, os.PathLike)) else target
            for target in targets(options.pop("log", None))
        ]
        Outlets(self._log, 1, {})  # a bad path is an error now, not at the first SVI
        self._options = options
        self._runs: list[tuple[str, Journal]] = []
        self.active = True

    def enlist(self, journal: Journal, title: str) -> None:
        """The first run logs to ``run.jsonl``, the second to ``run-2.jsonl``, and so on."""
        number = len(self._runs) + 1
        for target in self._log:
            if isinstance(target, Path):
                if number > 1:
                    target = target.with_name(f"{target.stem}-{number}{target.suffix}")
                title += f", log {target.name}"
            journal.outlets.add(target)
        self._runs.append((title, journal))

    def svi_init(self, stock: Callable[..., None]) -> Callable[..., None]:
        # The class itself is patched, so it does not matter how or when a script imported it.
        @wraps(stock)
        def init(
            svi: Any, model: Any, guide: Any, optim: Any, loss: Any, *a: Any, **k: Any
        ) -> None:
            stock(svi, model, guide, optim, loss, *a, **k)
            if not isinstance(svi, StableSVI):
                svi.__class__ = _stable_class(svi.__class__)
                svi._install_guard(loss, self._options)
                name = getattr(model, "__name__", type(model).__name__)
                self.enlist(svi._journal, f"SVI of {name}")

        return init

    def stable_svi_init(self, original: Callable[..., None]) -> Callable[..., None]:
        @wraps(original)
        def init(svi: Any, *args: Any, **kwargs: Any) -> None:
            original(svi, *args, **kwargs)
            self._runs.append(("StableSVI, with its own options and log", svi._journal))

        return init

    def clipped_adam(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(stock)
        def build(optim_args: Any) -> Any:
            if not self.active:  # a name that was bound inside the block and outlived it
                return stock(optim_args)
            optim = _EnlistingAdam(optim_args, **self._options)
            optim._enlist = self.enlist
            return optim

        return build

    def close(self) -> None:
        self.active = False
        runs = [(i, *run) for i, run in enumerate(self._runs, 1) if run[1].steps]
        parts: list[str] = []
        for i, title, journal in runs:
            journal.outlets.close(everything=False)
            if len(parts) < SUMMARIES_SHOWN:
                parts.append(f"pyro_stable, run {i}: {printable(title)}\n{journal.summary()}")
        if len(runs) > len(parts):
            parts.append(f"pyro_stable: ... and {plural(len(runs) - len(parts), 'more run')}")
        sys.stdout.flush()
        print("\n" + "\n\n".join(parts or ["pyro_stable: no step was guarded."]), flush=True)


_sessions: list[_Session] = []


@contextmanager
def stabilize(**options: Unpack[GuardOptions]) -> Iterator[None]:
    """In this block every new ``SVI`` is a ``StableSVI``, and Pyro's ``ClippedAdam`` is ours.

    A summary of each is printed on the way out, also after an exception.
    """
    if _sessions:
        raise RuntimeError("stabilize() is active already, perhaps through `pyro-stable run`")
    session = _Session(dict(options))
    stock_init, stock_adam = SVI.__init__, pyro.optim.ClippedAdam
    stable_init = StableSVI.__init__
    our_adam = session.clipped_adam(stock_adam)
    _sessions.append(session)
    SVI.__init__ = session.svi_init(stock_init)  # type: ignore[method-assign]
    StableSVI.__init__ = session.stable_svi_init(stable_init)  # type: ignore[method-assign]
    _rebind(stock_adam, our_adam)
    try:
        yield
    finally:
        SVI.__init__ = stock_init  # type: ignore[method-assign]
        StableSVI.__init__ = stable_init  # type: ignore[method-assign]
        _rebind(our_adam, stock_adam)
        _sessions.clear()
        session.close()
