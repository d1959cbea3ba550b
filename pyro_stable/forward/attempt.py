"""One run of the loss: the parameters that it met, and how it ended."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from .. import private
from ..report import Loss


class Attempt(Messenger):
    """Stands where ``SVI`` has ``poutine.trace(param_only=True)``."""

    def __init__(
        self,
        known: dict[str, Tensor],
        on_new: Callable[[], None],
        on_request: Callable[[Attempt, str, bool], None] | None,
    ) -> None:
        self.params: dict[str, Tensor] = {}
        self.baselines: list[Tensor] = []
        self.gradless: list[Tensor] = []  # had no gradient before this run
        self.store_before = private.store_tensors().copy()
        self.requested: set[str] = set()
        self.met_new = False
        self.result: Any = None
        self.loss: Loss = float("nan")
        self.error: BaseException | None = None
        self.failure: str | None = None  # says what went wrong, if the error is a numerical one
        self._met: set[Tensor] = set()
        self._known, self._on_new, self._on_request = known, on_new, on_request

    def _process_message(self, msg: Any) -> None:
        if self._on_request is not None and msg["type"] == "param":
            self._on_request(self, msg["name"], len(msg["args"]) > 1)

    def _postprocess_message(self, msg: Any) -> None:
        if msg["type"] != "param":
            return
        name, param = msg["name"], msg["value"]
        if unconstrained := getattr(param, "unconstrained", None):
            param = unconstrained()
        if self.params.get(name) is param or param in self._met:  # tied weights have two names
            return
        self._met.add(param)
        if self._known.get(name) is not param:
            if name.startswith(private.BASELINE_PREFIX):
                self.baselines.append(param)
                return
            self.met_new = True
            self._on_new()
        self.params[name] = param
        if param.grad is None:
            self.gradless.append(param)

    def zero_grads(self, in_place: bool = False) -> None:
        """Pyro leaves zeros, not ``None``: an unused parameter goes on moving on its momentum.

        In place is faster, but only right for buffers that an earlier call of this method made.
        """
        if in_place and not self.met_new and not self.gradless:
            private.foreach("zero_", [g for p in self.params.values() if (g := p.grad) is not None])
            return
        for param in self.params.values():
            if param.grad is not None:
                param.grad = torch.zeros_like(param.grad)

    def discard_grads(self) -> None:
        self.zero_grads()
        for param in self.gradless:
            param.grad = None
