"""Diagnoses a step by running it up to three times and undoing each run."""

from __future__ import annotations

import copy
import math
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer import ELBO
from pyro.poutine.util import prune_subsample_sites

from .._pyro_compat import store_tensors
from .._text import dotted, plural, quote_names
from ..errors import is_library
from ..forward.modules import owners_of, restoring_attributes
from ..forward.rng import random_state, set_random_state
from ..forward.run import ForwardPass
from ..forward.tracker import ModelTracker
from ..options import Options
from ..report import total_loss
from .attribution import folded, gradient_by_site
from .origins import Line, Origin, Origins, describe, is_nonfinite
from .result import Diagnosis, Problem
from .sites import SiteRecorder, broadcasts, first_invalid_site


def _uncompiled(loss_and_grads: Any) -> Any:
    """Return the loss on a copy of its ELBO, and without the JIT, which hides sites and lines."""
    elbo = getattr(loss_and_grads, "__self__", None)
    if not isinstance(elbo, ELBO):
        return loss_and_grads
    elbo = copy.copy(elbo)
    elbo.__class__ = next(c for c in type(elbo).__mro__ if not c.__name__.startswith("Jit"))
    return getattr(elbo, loss_and_grads.__name__)


def _raised_at(error: BaseException) -> Line | None:
    frames = [
        (f, number) for f, number in traceback.walk_tb(error.__traceback__) if not is_library(f)
    ]
    return Line(frames[-1][0].f_code.co_filename, frames[-1][1]) if frames else None


def _nonfinite(text: str, origin: Origin | None, line: Line | None, **more: Any) -> Problem:
    place = (origin and origin.line) or line
    return Problem(
        "nonfinite",
        text + describe(origin),
        operation=origin.operation if origin else None,
        location=str(place) if place else None,
        **more,
    )


class Diagnoser:
    def __init__(
        self,
        tracker: ModelTracker,
        options: Options,
        model: Any,
        guide: Any,
        args: Any,
        kwargs: Any,
    ) -> None:
        self._options = options
        self._tracker, self._call = tracker, (model, guide, args, kwargs)

    @contextmanager
    def _trial(self, loss: Callable[..., Any]) -> Iterator[ForwardPass]:
        """Run a pass that starts without gradients, and undo it when the block ends."""
        streams = random_state()
        existing = {*store_tensors().values(), *self._tracker.params.values()}
        grads = [(param, param.grad) for param in existing]
        for param in existing:
            param.grad = None
        modules = [*owners_of(*self._call[:2]), *self._tracker.buffers.all_modules]
        with warnings.catch_warnings(), torch.enable_grad(), restoring_attributes(modules):
            warnings.simplefilter("ignore")
            forward = self._tracker.run(self._options, loss, *self._call)
            try:
                if forward.error is not None and not isinstance(forward.error, Exception):
                    raise forward.error
                yield forward
            finally:
                self._tracker.undo(forward, forget=True)
                for param, grad in grads:
                    param.grad = grad
                set_random_state(streams)

    def run(self, loss_and_grads: Any, group_of: Callable[[str], str]) -> Diagnosis:
        with self._trial(_uncompiled(loss_and_grads)) as plain:
            if plain.fatal_error is not None:
                raise plain.fatal_error
            line = _raised_at(plain.error) if plain.error else None
            bad = any(is_nonfinite(param.grad) for param in plain.params.values())
            unused = tuple(dotted(name) for name, p in plain.params.items() if p.grad is None)
        problems = []
        if bad or not math.isfinite(total_loss(plain.loss)):
            problems += self._trace_nonfinite(
                _uncompiled(loss_and_grads), plain.numerical_error_text, line
            )
        shares, found = self._trace_sites(group_of)
        problems += found
        if unused and plain.numerical_error_text is None:
            text = (
                f"No gradient reaches {quote_names(unused, 8)}. A parameter gets none if it is "
                "unused or detached, or is a non-contiguous nn.Parameter, of which the store keeps "
                "a copy."
            )
            problems.append(Problem("no_gradient", text, params=unused))
        return Diagnosis(plain.loss, problems, shares)

    def _trace_nonfinite(self, loss: Any, failure: str | None, line: Line | None) -> list[Problem]:
        """Find where NaN or inf arises. Validation is off, so the pass continues past the fault."""
        origins, recorder = Origins(), SiteRecorder()

        def watched(*args: Any, **kwargs: Any) -> Any:
            with recorder, origins.watching():
                return loss(*args, **kwargs)

        with pyro.validation_enabled(False), self._trial(watched) as forward:
            latest = origins.latest
            grads = {dotted(n): p.grad for n, p in forward.params.items() if is_nonfinite(p.grad)}
            origin = next(filter(None, map(origins.of, grads.values())), None)
            with torch.no_grad():
                site = first_invalid_site(recorder, origins)
        problems = [site] if site else []
        if failure is not None:
            if site is None:
                where = f" at {line.quoted()}" if line else ""
                problems.append(_nonfinite(f"The step failed{where}: {failure}", latest, line))
        elif grads:
            text = f"The gradient of {quote_names(list(grads))} is not finite."
            problems.append(_nonfinite(text, origin, None, params=tuple(grads)))
        return problems or [_nonfinite("The loss is not finite.", latest, None)]

    def _trace_sites(
        self, group_of: Callable[[str], str]
    ) -> tuple[dict[str, dict[str, float]], list[Problem]]:
        """Examine one joint sample, without the dimensions that enumeration or particles add."""
        traces: list[poutine.Trace] = []

        def sample(model: Any, guide: Any, /, *args: Any, **kwargs: Any) -> float:
            guide_trace = poutine.trace(guide).get_trace(*args, **kwargs)
            replayed = poutine.replay(model, trace=guide_trace)
            model_trace = poutine.trace(replayed).get_trace(*args, **kwargs)
            traces.extend(map(prune_subsample_sites, (model_trace, guide_trace)))
            return 0.0

        with pyro.validation_enabled(False), self._trial(sample) as forward:
            if forward.error is not None:  # It fails, or only a custom loss can run it.
                return {}, []
            found = dict(broadcasts(traces[0]))
            try:
                shares = gradient_by_site(traces[0], traces[1], forward.params, group_of)
            except (ValueError, RuntimeError):
                shares = {}
        alike: dict[str, list[str]] = {}
        for name, label in folded(found).items():
            alike.setdefault(label, []).append(name)
        problems = []
        for label, (first, *others) in alike.items():
            more = f" and {plural(len(others), 'other')} like it ({label})" if others else ""
            text = f"At site {quote_names([first])}{more}: {found[first]}"
            problems.append(Problem("broadcast", text, site=first))
        return shares, problems
