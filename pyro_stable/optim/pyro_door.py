"""A ``PyroOptim`` that guards itself, for loops that someone else wrote."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import pyro
from pyro.optim import PyroOptim
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .. import private
from ..guard.engine import Guard
from ..guard.journal import Door
from ..guard.options import GuardOptions, parse_options
from .batched import BatchedClippedAdam
from .pyro_backend import PyroBackend

if TYPE_CHECKING:
    from typing_extensions import Unpack

_OWN = {"_inner", "_given", "_journal", "_guard", "_backend", "_unnamed", "_serial"}


class GuardedPyroOptim(Door, PyroOptim):
    """Every attribute that is not the guard's is the wrapped optimizer's, ``step`` included."""

    def __init__(self, optim: PyroOptim, **options: Unpack[GuardOptions]) -> None:
        parsed = parse_options(options)
        self._inner, self._given = optim, dict(options)
        self._backend = PyroBackend(optim)
        self._guard = Guard(parsed, self._backend, [self._open_journal(parsed)])
        self._unnamed: Any = None
        self._serial = 0

    def __getattr__(self, name: str) -> Any:
        if name in _OWN or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OWN or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self._inner, name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_unnamed": None}

    def __call__(self, params: Iterable[Tensor], *args: Any, **kwargs: Any) -> None:
        name_of = pyro.get_param_store().param_name
        named: dict[str, Tensor] = {}
        for param in params:
            name = name_of(param)
            if name is None or named.get(name, param) is not param:
                name = self._invent_name(param)
            if not name.startswith(private.BASELINE_PREFIX):
                named[name] = param
        self._backend.arguments = args, kwargs
        try:
            self._guard.step(named)
        except BaseException:
            pyro.infer.util.zero_grads(named.values())  # the caller will not get that far
            raise

    def _invent_name(self, param: Tensor) -> str:
        if self._unnamed is None:
            self._unnamed = WeakTensorKeyDictionary()
        if param not in self._unnamed:
            self._unnamed[param] = f"unnamed.{self._serial}"
            self._serial += 1
        return self._unnamed[param]

    def get_state(self) -> dict[str, Any]:
        return self._inner.get_state()

    def set_state(self, state_dict: dict[str, Any]) -> None:
        self._inner.set_state(state_dict)


class ClippedAdam(GuardedPyroOptim):
    """Pyro's ``ClippedAdam``, batched and guarded.

    ``optim_args`` is a dict, or a function of a parameter's name that returns one, as in Pyro.
    Its ``clip_norm`` clamps each entry of the gradient, as in Pyro; it does not limit a norm.
    """

    def __init__(
        self,
        optim_args: dict[str, Any] | Callable[..., dict[str, Any]],
        **options: Unpack[GuardOptions],
    ) -> None:
        super().__init__(BatchedClippedAdam(optim_args), **options)
