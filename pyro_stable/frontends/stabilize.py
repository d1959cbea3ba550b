"""Guards code without editing it: ``stabilize``, which ``pyro-stable run`` uses too."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, wraps
from pathlib import Path
from typing import Any

import pyro.optim
from pyro.infer import SVI
from typing_extensions import Unpack

from .._text import plural, printable
from ..logs.recorder import Recorder, recorder_of
from ..logs.sinks import SinkSet
from ..options import GuardOptions, log_targets, parse_options
from .pyro_optim import SessionClippedAdam
from .svi import StableSVI, install_guard

SUMMARIES_SHOWN = 10


@cache
def _stable_class(cls: Any) -> Any:
    """Return a guarded version of ``SVI`` or a subclass. The subclass's own methods come first."""
    return StableSVI if cls is SVI else type(cls.__name__, (cls, StableSVI), {})


def _rebind(old: object, new: object) -> None:
    """Replace an object in every module, since a module may have imported it by name."""
    for module in list(sys.modules.values()):
        namespace = getattr(module, "__dict__", {})
        for name in [name for name, value in list(namespace.items()) if value is old]:
            namespace[name] = new


class _Session:
    """One ``stabilize`` block. A script under ``pyro-stable run`` can open another inside it."""

    def __init__(self, options: dict[str, Any], outer: _Session | None) -> None:
        parse_options(options)
        self._log = [
            Path(target).absolute() if isinstance(target, (str, os.PathLike)) else target
            for target in log_targets(options.pop("log", None))
        ]
        SinkSet(self._log, 1, {}).check_writable()
        self.options: dict[str, Any] = {**outer.options, **options} if outer else options
        self._outer = outer
        self._runs: list[tuple[str, Recorder]] = []

    def add_run(self, recorder: Recorder, title: str, with_log: bool = True) -> None:
        """Add a run. The first logs to ``run.jsonl``, the second to ``run-2.jsonl``, and so on."""
        if self._outer:
            self._outer.add_run(recorder, title, with_log)
        number = len(self._runs) + 1
        for target in self._log if with_log else ():
            if isinstance(target, Path):
                if number > 1:
                    target = target.with_name(f"{target.stem}-{number}{target.suffix}")
                title += f", log {target.name}"
            recorder.sinks.add(target)
        self._runs.append((title, recorder))

    def close(self) -> None:
        runs = [(i, *run) for i, run in enumerate(self._runs, 1) if run[1].steps]
        parts: list[str] = []
        for i, title, recorder in runs:
            recorder.sinks.close(everything=False)
            if len(parts) < SUMMARIES_SHOWN:
                parts.append(f"pyro_stable, run {i}: {printable(title)}\n{recorder.summary()}")
        if len(runs) > len(parts):
            parts.append(f"pyro_stable: ... and {plural(len(runs) - len(parts), 'more run')}")
        text = "\n" + "\n\n".join(parts or ["pyro_stable: no step was guarded."])
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"  # A console may lack letters.
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


_sessions: list[_Session] = []  # The innermost one is last.


@contextmanager
def _patched_pyro() -> Iterator[None]:
    """Patch the class ``SVI`` itself, so that it does not matter how or when it was imported."""
    stock_init, stable_init, stock_adam = SVI.__init__, StableSVI.__init__, pyro.optim.ClippedAdam

    @wraps(stock_init)
    def svi_init(
        svi: Any, model: Any, guide: Any, optim: Any, loss: Any, *a: Any, **k: Any
    ) -> None:
        stock_init(svi, model, guide, optim, loss, *a, **k)
        if not isinstance(svi, StableSVI):
            svi.__class__ = _stable_class(svi.__class__)
            install_guard(svi, loss, defaults=_sessions[-1].options)
            name = getattr(model, "__name__", type(model).__name__)
            _sessions[-1].add_run(recorder_of(svi), f"SVI of {name}")

    @wraps(stable_init)
    def stable_svi_init(svi: Any, *args: Any, **kwargs: Any) -> None:
        stable_init(svi, *args, **kwargs)
        title = "StableSVI, with its own options and log"
        _sessions[-1].add_run(recorder_of(svi), title, with_log=False)

    @wraps(stock_adam)
    def clipped_adam(optim_args: Any) -> Any:
        if not _sessions:  # The name was imported inside the block and outlived it.
            return stock_adam(optim_args)
        return SessionClippedAdam(optim_args, _sessions[-1].add_run, **_sessions[-1].options)

    SVI.__init__, StableSVI.__init__ = svi_init, stable_svi_init  # type: ignore[method-assign, assignment]
    _rebind(stock_adam, clipped_adam)
    try:
        yield
    finally:
        SVI.__init__, StableSVI.__init__ = stock_init, stable_init  # type: ignore[method-assign]
        _rebind(clipped_adam, stock_adam)


@contextmanager
def stabilize(**options: Unpack[GuardOptions]) -> Iterator[None]:
    """Guard code that you do not edit.

    Inside the block every new ``SVI`` is a ``StableSVI``, and ``pyro.optim.ClippedAdam`` is ours.
    A summary of each run is printed when the block ends, also after an exception.

    Args:
        **options: The guard's options, which ``help(StableSVI)`` explains. A second ``SVI`` logs
            to ``run-2.jsonl`` if ``log`` is ``run.jsonl``, and so on. Options that the code
            gives to a guarded optimizer itself take precedence.

    Example:
        >>> with stabilize():  # doctest: +ELLIPSIS
        ...     svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({}), Trace_ELBO())
        ...     loss = svi.step(x, y)
        <BLANKLINE>
        pyro_stable, run 1: ...
    """
    session = _Session(dict(options), _sessions[-1] if _sessions else None)
    try:
        with nullcontext() if _sessions else _patched_pyro():
            _sessions.append(session)
            try:
                yield
            finally:
                _sessions.remove(session)
    finally:
        session.close()
