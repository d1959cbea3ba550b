"""Which group each parameter is reported under."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from .options import GroupSpec

DEFAULT_DEPTH = 2
OTHER = "other"


def dotted(name: str) -> str:
    """Pyro writes ``net$$$fc.weight`` for some modules and ``net.fc.weight`` for others."""
    return name.replace("$$$", ".")


def _globs(patterns: str | Iterable[str]) -> Iterable[str]:
    return [patterns] if isinstance(patterns, str) else patterns


def _matches(name: str, glob: str) -> bool:
    return dotted(name) == dotted(glob) or fnmatchcase(dotted(name), dotted(glob))


def group_of(name: str, spec: GroupSpec | None) -> str:
    if isinstance(spec, str):
        return dotted(name)
    if isinstance(spec, Mapping):
        hits = (g for g, globs in spec.items() if any(_matches(name, x) for x in _globs(globs)))
        return next(hits, OTHER)
    if callable(spec):
        group = spec(dotted(name))
        if group is not None and not isinstance(group, str):
            raise TypeError(f"the groups function must return a string; got {group!r} for {name!r}")
        return OTHER if group is None else group
    return ".".join(dotted(name).split(".")[: spec or DEFAULT_DEPTH])


def idle_patterns(spec: GroupSpec | None, names: Iterable[str]) -> list[str]:
    """The globs that match no parameter."""
    if not isinstance(spec, Mapping):
        return []
    names = list(names)
    globs = [glob for patterns in spec.values() for glob in _globs(patterns)]
    return [glob for glob in globs if not any(_matches(name, glob) for name in names)]
