"""Everything that a forward pass can change, and the way to take it back."""

from __future__ import annotations

import copy
from collections.abc import Callable, Container
from typing import Any, NamedTuple

from pyro.infer.autoguide import AutoGuide
from pyro.infer.util import torch_item
from torch import Tensor, nn

from .. import private
from ..diagnosis.classify import numerical_failure
from ..guard.engine import Surroundings
from ..guard.snapshots import Snapshot
from .attempt import Attempt
from .buffers import Buffers, Slot, write

UnsetGuides = list[tuple[AutoGuide, dict[str, Any]]]
"""Autoguides that have not run yet, each with its attributes."""


class Provisional(NamedTuple):
    """A parameter that a discarded run created, perhaps from a bad batch.

    The next ``pyro.param`` statement that brings an initial value creates it anew. One that
    brings none gets this tensor, since deleting the name would make that statement fail.
    """

    tensor: Tensor
    value: Tensor
    constraint: Any


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {k: copy.copy(v) if isinstance(v, (dict, set)) else v for k, v in vars(module).items()}


def _reset(guides: UnsetGuides) -> None:
    for guide, attributes in guides:
        vars(guide).clear()
        vars(guide).update(attributes)


class Scene(Surroundings):
    def __init__(self, elbo: Any) -> None:
        self.buffers = Buffers()
        self.params: dict[str, Tensor] = {}  # of all applied steps
        self.since: dict[str, int] = {}  # the step at which each late parameter appeared
        self.varied = False  # whether steps have differed in their parameters
        self.provisional: dict[str, Provisional] = {}
        self.attempt: Attempt | None = None  # the one that the guard is judging
        self.note = ""
        self.on_restore: Callable[[Snapshot], None] | None = None
        self._elbo = elbo
        self._discover = True
        self._unset_guides: UnsetGuides = []
        self._set_up_by_skip: tuple[UnsetGuides, list[str]] | None = None  # with their parameters

    def run(
        self, loss: Callable[..., Any], model: Any, guide: Any, args: Any, kwargs: Any
    ) -> Attempt:
        """Never raises what the loss raises: that is left in ``attempt.error``."""
        self.buffers.save()
        attempt = Attempt(
            self.params, self.buffers.watch_callers, self._request if self.provisional else None
        )
        try:
            with attempt:
                if self._discover:
                    self._inspect(model, guide)
                    with self.buffers.discovering():
                        result = loss(model, guide, *args, **kwargs)
                else:
                    result = loss(model, guide, *args, **kwargs)
            if isinstance(result, tuple):
                attempt.result = type(result)(map(torch_item, result))
                attempt.loss = tuple(map(float, attempt.result))
            else:
                attempt.result = torch_item(result)
                attempt.loss = float(attempt.result.real)
        except BaseException as error:
            attempt.error, attempt.failure = error, numerical_failure(error)
        if attempt.baselines:
            stored = set(private.store_tensors().values())
            for baseline in attempt.baselines:
                if baseline not in stored:  # or the store keeps one tensor more with every step
                    private.release(baseline)
        return attempt

    def _inspect(self, model: Any, guide: Any) -> None:
        owners = [getattr(fn, "__self__", fn) for fn in (model, guide)]
        modules = [m for owner in owners if isinstance(owner, nn.Module) for m in owner.modules()]
        for owner in owners:
            self.buffers.watch(owner)
        self._unset_guides = [
            (m, _attributes(m))
            for m in modules
            if isinstance(m, AutoGuide) and m.prototype_trace is None
        ]

    def _request(self, attempt: Attempt, name: str, has_initial_value: bool) -> None:
        held = self.provisional.get(name)
        if held is None or name in attempt.requested:
            return
        attempt.requested.add(name)
        stored = private.store_tensors().get(name)
        if not has_initial_value:
            if stored is None:
                private.put_in_store(name, held.tensor, held.constraint)
        elif self._untouched(name):
            private.take_from_store(name)

    def _untouched(self, name: str) -> bool:
        held = self.provisional[name]
        return private.store_tensors().get(name) is held.tensor and held.tensor.equal(held.value)

    def renew_guides(self) -> None:
        """Before a step: an autoguide that a skipped step set up is set up again."""
        if self._set_up_by_skip is not None:
            (guides, names), self._set_up_by_skip = self._set_up_by_skip, None
            if names and all(name in self.provisional and self._untouched(name) for name in names):
                _reset(guides)
                for name in names:
                    private.take_from_store(name)

    def commit(self, attempt: Attempt, step: int) -> None:
        if self.params and (attempt.met_new or len(attempt.params) != len(self.params)):
            self.varied = True
            self.since.update({name: step for name in attempt.params if name not in self.params})
        if attempt.met_new:
            self.params.update(attempt.params)
        if self.provisional:
            self.provisional = {
                n: p for n, p in self.provisional.items() if n not in attempt.params
            }
        self._discover = attempt.met_new and step > 0
        self._unset_guides = []

    def undo(self, attempt: Attempt, *, keep: Container[str] = (), forget: bool = False) -> None:
        """Take a run back. New parameters become provisional, except those named in ``keep``.

        With ``forget`` they also leave the store, and autoguides that the run set up are reset.
        """
        attempt.discard_grads()
        self.buffers.restore()
        store = private.store_tensors()
        for name, tensor in attempt.store_before.items():
            replaced = store.get(name) is not tensor
            if replaced and (name not in keep or name.startswith(private.BASELINE_PREFIX)):
                held = self.provisional.get(name)
                private.put_in_store(name, tensor, held and held.constraint)
        new = [name for name in store if name not in attempt.store_before]
        created = [name for name in new if name not in keep]
        poisoned = any(not store[name].isfinite().all() for name in created)
        # An autoguide keeps its parameters itself, and an error can leave it half set up.
        if forget or poisoned or (attempt.error is not None and not new):
            _reset(self._unset_guides)
            forget = forget or bool(self._unset_guides)
        if created and private.forget_compiled(self._elbo):
            forget = True
        for name in created:
            tensor, constraint = private.take_from_store(name)
            if name.startswith(private.BASELINE_PREFIX) or not tensor.isfinite().all():
                continue
            self.provisional[name] = Provisional(tensor, tensor.detach().clone(), constraint)
            if not forget:
                private.put_in_store(name, tensor, constraint)

    def slots(self, params: dict[str, Tensor] | None = None) -> dict[str, Slot]:
        """Module buffers, and the running baselines of ``TraceGraph_ELBO``."""
        store = private.store_tensors()
        baselines = {n: (store, n) for n in store if n.startswith(private.BASELINE_PREFIX)}
        met = self.attempt.params if self.attempt else {}
        return {**self.buffers.slots({**self.params, **met, **(params or {})}), **baselines}

    def undo_forward(self) -> None:
        assert self.attempt is not None
        self.undo(self.attempt)
        if self._unset_guides:
            new = private.store_tensors().keys() - self.attempt.store_before.keys()
            self._set_up_by_skip = self._unset_guides, list(new)

    def copy_buffers(self) -> dict[str, Tensor]:
        return {key: holder[name].detach().clone() for key, (holder, name) in self.slots().items()}

    def restore(self, snapshot: Snapshot) -> None:
        for key, slot in self.slots().items():
            if key in snapshot.buffers:
                write(slot, snapshot.buffers[key])
        if self.on_restore is not None:
            self.on_restore(snapshot)

    def blame(self) -> str:
        return self.note
