"""Finds the modules that a model runs, and backs up their buffers.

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

from .._torch_compat import own_buffers, own_parameters
from ..errors import is_library

Slot = tuple[dict[str, Any], str]  # A module's dict of buffers, and a key in it.


def _is_plain(buffer: Tensor | None) -> bool:
    return buffer is not None and not is_lazy(buffer) and buffer.layout is torch.strided


def write_buffer(slot: Slot, value: Tensor) -> None:
    """Give a buffer this value, in place if possible, since other code may hold the tensor."""
    holder, name = slot
    buffer = holder[name]
    if buffer.shape != value.shape:
        holder[name] = value.to(buffer.device, copy=True)
    elif not torch.equal(buffer, value.to(buffer)):  # A constant may be a read-only view.
        buffer.data.copy_(value)


class BufferBackup:
    def __init__(self) -> None:
        self._modules: dict[int, nn.Module] = {}  # Only those that have buffers.
        self._visited: dict[int, nn.Module] = {}  # All that this pass has shown.
        self._saved: list[tuple[Slot, Tensor | None, Tensor | None]] = []

    def watch(self, root: object) -> None:
        if isinstance(root, nn.Module) and id(root) not in self._visited:
            for module in root.modules():
                self._visited[id(module)] = module
                self._add(module)

    def _add(self, module: nn.Module) -> None:
        if id(module) not in self._modules and own_buffers(module):
            self._modules[id(module)] = module
            self._save(module)

    def watch_callers(self) -> None:
        """Find the module of a new parameter among the local variables of Pyro's frames."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and is_library(frame):
            for value in list(frame.f_locals.values()):
                self.watch(value)
            frame = frame.f_back

    @contextmanager
    def watching_all_modules(self, roots: list[object]) -> Iterator[None]:
        """Watch ``roots`` and every module that is called. It slows each call, so use it rarely."""
        for root in roots:
            self.watch(root)
        with register_module_forward_pre_hook(lambda module, _: self.watch(module)):
            yield

    def _save(self, module: nn.Module) -> None:
        holder = own_buffers(module)
        for name, buffer in holder.items():
            copy = buffer.detach().clone() if buffer is not None and _is_plain(buffer) else None
            self._saved.append(((holder, name), buffer, copy))

    def save(self) -> None:
        self._saved = []
        for module in self._modules.values():
            self._save(module)
        if self._visited:  # A module may have registered a buffer while it ran.
            visited, self._visited = self._visited, {}
            for module in visited.values():
                self._add(module)

    def restore(self) -> None:
        for slot, buffer, copy in self._saved:
            slot[0][slot[1]] = buffer
            if copy is not None:
                write_buffer(slot, copy)

    def slots(self, params: Mapping[str, Tensor]) -> dict[str, Slot]:
        """Return the buffers under keys that are the same in another process.

        A key starts with the name of one of the module's parameters, or else with its class and a
        serial number.
        """
        names = {id(param): name for name, param in params.items()}
        nameless: Counter[str] = Counter()
        slots: dict[str, Slot] = {}
        for module in self._modules.values():
            own = (names.get(id(param)) for param in own_parameters(module).values())
            if (label := next(filter(None, own), None)) is None:
                kind = type(module).__name__
                nameless[kind] += 1
                label = f"{kind}#{nameless[kind]}"
            holder = own_buffers(module)
            for name, buffer in holder.items():
                if _is_plain(buffer):
                    key = f"{label}/{name}"
                    while key in slots:  # Modules with tied weights get the same label.
                        key += "'"
                    slots[key] = holder, name
        return slots
