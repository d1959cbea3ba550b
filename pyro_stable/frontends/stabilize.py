"""Guards code without editing it: ``stabilize``, which ``pyro-stable run`` uses too."""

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

from .._text import plural, printable
from ..logs.recorder import Recorder, recorder_of
from ..logs.sinks import SinkSet
from ..options import GuardOptions, log_targets, parse_options
from .pyro_optim import ClippedAdam
from .svi import StableSVI, install_guard

if TYPE_CHECKING:
    from typing_extensions import Unpack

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


class _SessionClippedAdam(ClippedAdam):
    """Counts as a run of its own only if something other than an ``SVI``, such as SVGD, uses it."""

    _add_run: Callable[[Recorder, str], None] | None = None

    def __init__(self, optim_args: Any, add_run: Any, **options: Any) -> None:
        super().__init__(optim_args, **options)
        self._add_run = add_run

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        if self._add_run is not None:
            self._add_run(self._recorder, "ClippedAdam outside an SVI")
            self._add_run = None
        super().__call__(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_add_run": None}


class _Session:
    def __init__(self, options: dict[str, Any]) -> None:
        parse_options(options)
        self._log = [
            Path(target).absolute() if isinstance(target, (str, os.PathLike)) else target
            for target in log_targets(options.pop("log", None))
        ]
        SinkSet(self._log, 1, {}).check_writable()
        self._options = options
        self._runs: list[tuple[str, Recorder]] = []
        self.active = True

    def add_run(self, recorder: Recorder, title: str) -> None:
        """Add a run. The first logs to ``run.jsonl``, the second to ``run-2.jsonl``, and so on."""
        number = len(self._runs) + 1
        for target in self._log:
            if isinstance(target, Path):
                if number > 1:
                    target = target.with_name(f"{target.stem}-{number}{target.suffix}")
                title += f", log {target.name}"
            recorder.sinks.add(target)
        self._runs.append((title, recorder))

    def svi_init(self, stock: Callable[..., None]) -> Callable[..., None]:
        # The class itself is patched, so it does not matter how or when a script imported it.
        @wraps(stock)
        def init(
            svi: Any, model: Any, guide: Any, optim: Any, loss: Any, *a: Any, **k: Any
        ) -> None:
            stock(svi, model, guide, optim, loss, *a, **k)
            if not isinstance(svi, StableSVI):
                svi.__class__ = _stable_class(svi.__class__)
                install_guard(svi, loss, self._options)
                name = getattr(model, "__name__", type(model).__name__)
                self.add_run(recorder_of(svi), f"SVI of {name}")

        return init

    def stable_svi_init(self, original: Callable[..., None]) -> Callable[..., None]:
        @wraps(original)
        def init(svi: Any, *args: Any, **kwargs: Any) -> None:
            original(svi, *args, **kwargs)
            self._runs.append(("StableSVI, with its own options and log", recorder_of(svi)))

        return init

    def clipped_adam(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(stock)
        def build(optim_args: Any) -> Any:
            if not self.active:  # The name was imported inside the block and outlived it.
                return stock(optim_args)
            return _SessionClippedAdam(optim_args, self.add_run, **self._options)

        return build

    def close(self) -> None:
        self.active = False
        runs = [(i, *run) for i, run in enumerate(self._runs, 1) if run[1].steps]
        parts: list[str] = []
        for i, title, recorder in runs:
            recorder.sinks.close(everything=False)
            if len(parts) < SUMMARIES_SHOWN:
                parts.append(f"pyro_stable, run {i}: {printable(title)}\n{recorder.summary()}")
        if len(runs) > len(parts):
            parts.append(f"pyro_stable: ... and {plural(len(runs) - len(parts), 'more run')}")
        sys.stdout.flush()
        print("\n" + "\n\n".join(parts or ["pyro_stable: no step was guarded."]), flush=True)


_sessions: list[_Session] = []


@contextmanager
def stabilize(**options: Unpack[GuardOptions]) -> Iterator[None]:
    """Guard code that you do not edit.

    Inside the block every new ``SVI`` is a ``StableSVI``, and ``pyro.optim.ClippedAdam`` is ours.
    A summary of each run is printed when the block ends, also after an exception.

    Args:
        **options: The guard's options, which ``help(StableSVI)`` explains. A second ``SVI`` logs
            to ``run-2.jsonl`` if ``log`` is ``run.jsonl``, and so on.

    Example:
        >>> with stabilize():  # doctest: +ELLIPSIS
        ...     svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({}), Trace_ELBO())
        ...     loss = svi.step(x, y)
        <BLANKLINE>
        pyro_stable, run 1: ...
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
