"""Data-parallel steps: every rank ends with the same gradient, and so with the same verdict."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import private
from .forward.attempt import Attempt
from .forward.scene import Scene
from .guard.measure import careful_norm
from .report import total_loss
from .text import first_line, some

if dist.is_available():
    # torch imports this at its first optimizer, and its default arguments then hold on to the
    # process group. The group's threads outlive destroy_process_group() and can abort the process
    # as it exits. Imported now, before there is a group, it holds nothing.
    import torch.distributed.nn

# One row of the status table for each rank. It is exchanged by SUM, which unlike MAX keeps NaN,
# and each rank fills its own row alone, so the whole numbers in it stay exact.
CODE, UNSYNCED, SIGNATURE, LOSS, NORM = range(5)
FINE, NUMERICAL, FATAL = range(3)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


class Ranks:
    def __init__(self, group: Any, scene: Scene) -> None:
        if group is not True and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"distributed must be True, False or a process group; got {group!r}")
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                "distributed=True needs torch.distributed.init_process_group(...) first; "
                "start the script with torchrun"
            )
        self._group = None if group is True else group
        self.rank, self._size = dist.get_rank(self._group), dist.get_world_size(self._group)
        on_gpu = dist.get_backend(self._group) == "nccl"
        self._device = torch.device("cuda" if on_gpu else "cpu")
        self._scene = scene
        self._synced: dict[str, Tensor] = {}

    def _gather(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self._size
        dist.all_gather_object(values, value, self._group)
        return values

    def _mean(self, flat: Tensor) -> Tensor:
        flat = flat.to(self._device) / self._size  # dividing first keeps the sum finite
        dist.all_reduce(flat, group=self._group)
        return flat

    def agree(self, run: Callable[[], Attempt]) -> Attempt:
        """Run here, then leave the mean gradient and loss, or a shared failure, in the attempt."""
        attempt = run()
        while True:
            table = self._exchange(attempt)
            if any(row[CODE] for row in table):
                self._share_failure(attempt, table)
                return attempt
            if not any(row[UNSYNCED] for row in table):
                break
            if self._sync_new(attempt):  # this rank's gradient was taken at other values
                self._scene.undo(attempt, keep=attempt.params)
                attempt = run()
        self._average(attempt, alike=len({row[SIGNATURE] for row in table}) == 1)
        losses = [row[LOSS] for row in table]
        if isinstance(attempt.loss, tuple):
            attempt.loss = tuple(
                self._mean(torch.tensor(attempt.loss, dtype=torch.float64)).tolist()
            )
            attempt.result = type(attempt.result)(attempt.loss)
        else:
            attempt.result = attempt.loss = sum(losses) / self._size
        faulty = [i for i, row in enumerate(table) if not math.isfinite(row[LOSS] + row[NORM])]
        largest = max(range(self._size), key=lambda i: table[i][NORM])
        self._scene.note = f"from {_ranks(faulty)}: " if faulty else f"most on rank {largest}: "
        return attempt

    def _exchange(self, attempt: Attempt) -> list[list[float]]:
        """Every rank joins this, whatever has happened to it: a missing one would hang the rest."""
        table = torch.zeros(self._size, 5, dtype=torch.float64)
        row, grads = table[self.rank], self._grads(attempt)
        if attempt.error is None and any(g.layout is not torch.strided for g in grads.values()):
            attempt.error = ValueError("distributed=True cannot average sparse gradients")
        if attempt.error is not None:
            row[CODE] = FATAL if attempt.failure is None else NUMERICAL
        else:
            row[UNSYNCED] = any(self._synced.get(n) is not p for n, p in attempt.params.items())
            names = repr((sorted(attempt.params), list(grads))).encode()
            row[SIGNATURE] = int.from_bytes(hashlib.sha256(names).digest()[:6], "big")
            row[LOSS] = total_loss(attempt.loss)
            row[NORM] = careful_norm(self._flat(list(grads.values()))) if grads else 0.0
        table = table.to(self._device)
        dist.all_reduce(table, group=self._group)
        return table.tolist()

    @staticmethod
    def _grads(attempt: Attempt) -> dict[str, Tensor]:
        """In the order of their names: the order in which a run meets them can differ by rank."""
        return {n: p.grad for n, p in sorted(attempt.params.items()) if p.grad is not None}

    def _flat(self, tensors: list[Tensor]) -> Tensor:
        tensors = [_real(tensor.detach()).to(self._device) for tensor in tensors]
        wide = any(tensor.dtype is torch.float64 for tensor in tensors)
        return private.flatten([t.to(torch.float64 if wide else torch.float32) for t in tensors])

    @staticmethod
    def _unflatten(flat: Tensor, tensors: list[Tensor]) -> None:
        targets = [_real(tensor.data) for tensor in tensors]
        for target, part in zip(targets, flat.split([t.numel() for t in targets]), strict=True):
            target.copy_(part.view(target.shape))

    def _share_failure(self, attempt: Attempt, table: list[list[float]]) -> None:
        error = attempt.error
        said = self._gather(
            error and (attempt.failure or f"{type(error).__name__}: {first_line(error)}")
        )
        worst = max(row[CODE] for row in table)
        ranks = [i for i, row in enumerate(table) if row[CODE] == worst]
        if worst == NUMERICAL:
            attempt.failure, self._scene.note = said[ranks[0]], f"from {_ranks(ranks)}: "
            attempt.loss = math.nan
        elif self.rank not in ranks:
            attempt.failure = None
            attempt.error = RuntimeError(f"rank {ranks[0]} failed with {said[ranks[0]]}")

    def _sync_new(self, attempt: Attempt) -> bool:
        """Give new parameters rank 0's values. Returns whether that changed any here."""
        # After a skip, one rank may have created a parameter anew while another kept its own.
        unsynced = [n for n, p in attempt.params.items() if self._synced.get(n) is not p]
        names = sorted(set().union(*self._gather(unsynced)))
        new = {name: attempt.params[name] for name in names if name in attempt.params}
        specs = self._gather({name: f"{tuple(p.shape)} {p.dtype}" for name, p in new.items()})
        for name in names:
            if len({spec.get(name) for spec in specs}) > 1:
                attempt.discard_grads()
                found = (f"{spec.get(name, 'absent')} on rank {i}" for i, spec in enumerate(specs))
                raise RuntimeError(
                    f"the ranks disagree on the new parameter {some([name])}: {', '.join(found)}. "
                    "Every rank must create it in the same step, with the same shape and dtype"
                )
        params = list(new.values())
        own = self._flat(params)
        shared = own.clone()
        dist.broadcast(
            shared, dist.get_global_rank(self._group, 0) if self._group else 0, self._group
        )
        changed = not torch.equal(own, shared)  # now: `own` may be a view of the parameter
        self._unflatten(shared, params)
        self._synced.update(new)
        for name in new:  # or the second run would create them anew
            self._scene.provisional.pop(name, None)
        return changed

    def _average(self, attempt: Attempt, alike: bool) -> None:
        if not alike:  # a parameter that some rank did not use gets a zero gradient from it
            met = self._gather((list(attempt.params), list(self._grads(attempt))))
            for name in {name for names, _ in met for name in names}:
                param = attempt.params.setdefault(name, self._synced[name])
                if param.grad is None and any(name in with_grad for _, with_grad in met):
                    attempt.gradless.append(param)
                    param.grad = torch.zeros_like(param)
        params = [attempt.params[name] for name in self._grads(attempt)]
        if params:
            flat = self._mean(self._flat([p.grad for p in params if p.grad is not None]))
            grads = [torch.empty_like(param) for param in params]  # the old ones may share memory
            self._unflatten(flat, grads)
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad


def _ranks(ranks: list[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in ranks[:4]) + ", ..." * (len(ranks) > 4)
