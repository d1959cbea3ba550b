"""Any ``PyroOptim``, as the guard sees it."""

from __future__ import annotations

from typing import Any

import pyro
from pyro.optim import HorovodOptimizer, PyroLRScheduler, PyroOptim
from torch import Tensor

from .. import private
from ..guard.backend import Rule, rule_for
from .batched import BatchedClippedAdam


def torch_optimizer(entry: Any) -> Any:
    """An entry of ``optim_objs`` is an optimizer, or a scheduler around one."""
    return getattr(entry, "optimizer", entry)


def entry_state(entry: Any) -> dict[str, Any]:
    """An entry's state, laid out as in Pyro's own checkpoints."""
    if hasattr(entry, "optimizer"):
        return {"scheduler": entry.state_dict(), "optimizer": entry.optimizer.state_dict()}
    return entry.state_dict()


def load_entry(entry: Any, state: dict[str, Any]) -> None:
    if hasattr(entry, "optimizer"):
        entry.load_state_dict(state["scheduler"])
        state = state["optimizer"]
    optimizer = torch_optimizer(entry)
    built = dict(optimizer.param_groups[0])
    optimizer.load_state_dict(state)
    for key, value in built.items():  # settings newer than the checkpoint
        optimizer.param_groups[0].setdefault(key, value)


class PyroBackend:
    def __init__(self, optim: PyroOptim) -> None:
        if isinstance(optim, HorovodOptimizer):
            raise ValueError(
                "HorovodOptimizer cannot be guarded: a skip on one rank would hang the others; "
                "use StableSVI(..., distributed=True)"
            )
        self.optim = optim
        self.familiar = False  # whether all rules of the last step were
        self.arguments: tuple[tuple[Any, ...], dict[str, Any]] = ((), {})
        # A subclass with a __call__ of its own also makes its own entries.
        self._plain = type(optim).__call__ in (PyroOptim.__call__, PyroLRScheduler.__call__)
        self._clip_args: dict[Tensor, dict[str, Any]] = {}
        self._prepared: dict[Tensor, tuple[str, Any, Any]] = {}

    @property
    def entries(self) -> dict[Tensor, Any]:
        return getattr(self.optim, "optim_objs", {})

    def _prepare(self, name: str, param: Tensor) -> Any:
        """Build a parameter's entry without giving it to the optimizer yet."""
        if param not in self._prepared:
            entry, clip = private.new_optimizer(self.optim, param, name)
            name = pyro.get_param_store().param_name(param) or name  # tied weights have two
            if (state := private.waiting_states(self.optim).get(name)) is not None:
                load_entry(entry, state)
            self._prepared[param] = name, entry, clip
        return self._prepared[param][1]

    def _install(self) -> None:
        for param, (name, entry, clip) in self._prepared.items():
            self.entries[param], self.optim.grad_clip[param] = entry, clip
            private.waiting_states(self.optim).pop(name, None)
            if isinstance(self.optim, BatchedClippedAdam):
                self.optim.names[param] = name
        self._prepared = {}

    def _rule(self, name: str, param: Tensor) -> Rule:
        optimizer = torch_optimizer(self.entries.get(param) or self._prepare(name, param))
        clip_args = self.optim.pt_clip_args
        if callable(clip_args):
            if param not in self._clip_args:
                self._clip_args[param] = private.clip_args(self.optim, param, name)
            clip_args = self._clip_args[param]
        return rule_for(optimizer, optimizer.param_groups[0], clip_args)

    def _rule_if_known(self, name: str, param: Tensor) -> Rule:
        try:
            return self._rule(name, param)._replace(familiar=False)
        except (AttributeError, TypeError, RuntimeError):  # nothing like a PyroOptim inside
            return Rule()

    def rules(self, names: list[str], params: list[Tensor]) -> list[Rule]:
        if self._plain:
            self._prepared = {}
        rules = list(map(self._rule if self._plain else self._rule_if_known, names, params))
        self.familiar = all(rule.familiar for rule in rules)
        return rules

    def update(self, params: list[Tensor], peaks: list[float]) -> None:
        if self._plain and self._prepared:
            self._install()
        if isinstance(self.optim, BatchedClippedAdam):
            self.optim.update(params, peaks)
        else:
            self.optim(params, *self.arguments[0], **self.arguments[1])

    def state(self, param: Tensor) -> dict[str, Any] | None:
        entry = self.entries.get(param) or self._prepared.get(param, (None, None))[1]
        return getattr(torch_optimizer(entry), "state", {}).get(param)

    def set_state(self, param: Tensor, state: dict[str, Any] | None) -> None:
        states = getattr(torch_optimizer(self.entries.get(param)), "state", {})
        if state is None:
            states.pop(param, None)
        else:
            states[param] = state

    def settings(self, params: list[Tensor]) -> list[dict[str, Any]]:
        entries = (self.entries.get(p) or self._prepared.get(p, (None, None))[1] for p in params)
        optimizers = (torch_optimizer(entry) for entry in entries)
        return [group for each in optimizers for group in getattr(each, "param_groups", ())]

    def dump(self, param: Tensor) -> dict[str, Any] | None:
        """For a checkpoint: the kind of optimizer, its settings and its state."""
        if (entry := self.entries.get(param)) is None:
            return None
        return {"kind": _kind(entry), "state": entry_state(entry)}

    def kind(self, name: str, param: Tensor) -> str:
        self._prepared = {}
        return _kind(self.entries.get(param) or self._prepare(name, param))

    def load(self, name: str, param: Tensor, dumped: dict[str, Any] | None) -> None:
        self._prepared = {}
        if dumped is None:
            self.entries.pop(param, None)
            return
        if param not in self.entries:
            self._prepare(name, param)
            self._install()
        load_entry(self.entries[param], dumped["state"])


def _kind(entry: Any) -> str:
    name = type(torch_optimizer(entry)).__name__
    return f"{type(entry).__name__} over {name}" if hasattr(entry, "optimizer") else name
