"""Finding the modules that a model runs, and keeping their buffers safe.

Buffers are not in the param store, and a trace does not lead to its modules.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parameter import is_lazy

from .. import private
from ..errors import is_library

Slot = tuple[dict[str, Any], str]  # a module's dict of buffers, and a key in it


def _is_plain(buffer: Tensor | None) -> bool:
    return buffer is not None and not is_lazy(buffer) and buffer.layout is torch.strided


def write(slot: Slot, value: Tensor) -> None:
    """In place where possible: other code may hold the buffer."""
    holder, name = slot
    buffer = holder[name]
    if buffer.shape != value.shape:
        holder[name] = value.to(buffer.device, copy=True)
    elif not torch.equal(buffer, value.to(buffer)):  # a constant may be an unwritable view
        buffer.data.copy_(value)


class Buffers:
    def __init__(self) -> None:
        self._modules: dict[int, nn.Module] = {}  # those that have buffers
        self._visited: dict[int, nn.Module] = {}  # during one run
        self._saved: list[tuple[Slot, Tensor | None, Tensor | None]] = []

    def watch(self, root: object) -> None:
        if isinstance(root, nn.Module) and id(root) not in self._visited:
            for module in root.modules():
                self._visited[id(module)] = module
                self._add(module)

    def _add(self, module: nn.Module) -> None:
        if id(module) not in self._modules and private.own_buffers(module):
            self._modules[id(module)] = module
            self._save(module)

    def watch_callers(self) -> None:
        """At a new parameter: the Pyro frames that are registering it hold its module."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and is_library(frame):
            for value in list(frame.f_locals.values()):
                self.watch(value)
            frame = frame.f_back

    @contextmanager
    def discovering(self) -> Iterator[None]:
        """Watch every module that is called. This slows those calls, so it is not always on."""
        with register_module_forward_pre_hook(lambda module, _: self.watch(module)):
            yield

    def _save(self, module: nn.Module) -> None:
        holder = private.own_buffers(module)
        for name, buffer in holder.items():
            copy = buffer.detach().clone() if buffer is not None and _is_plain(buffer) else None
            self._saved.append(((holder, name), buffer, copy))

    def save(self) -> None:
        self._saved = []
        for module in self._modules.values():
            self._save(module)
        if self._visited:  # a module may have registered a buffer while it ran
            visited, self._visited = self._visited, {}
            for module in visited.values():
                self._add(module)

    def restore(self) -> None:
        for slot, buffer, copy in self._saved:
            slot[0][slot[1]] = buffer
            if copy is not None:
                write(slot, copy)

    def slots(self, params: Mapping[str, Tensor]) -> dict[str, Slot]:
        """By keys that are the same in another process: a parameter's name, or class and order."""
        names = {id(param): name for name, param in params.items()}
        nameless: Counter[str] = Counter()
        slots: dict[str, Slot] = {}
        for module in self._modules.values():
            own = (names.get(id(param)) for param in private.own_parameters(module).values())
            if (label := next(filter(None, own), None)) is None:
                kind = type(module).__name__
                nameless[kind] += 1
                label = f"{kind}#{nameless[kind]}"
            holder = private.own_buffers(module)
            for name, buffer in holder.items():
                if _is_plain(buffer):
                    key = f"{label}/{name}"
                    while key in slots:  # tied weights
                        key += "'"
                    slots[key] = holder, name
        return slots
