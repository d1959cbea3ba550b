"""``StableSVI``: Pyro's ``SVI``, with every step guarded."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from pyro.infer import SVI, ReweightedWakeSleep
from pyro.optim import PyroOptim

from .checkpoint import format as checkpoint_format
from .checkpoint.keeper import Keeper
from .diagnosis.examine import Examination
from .diagnosis.result import Diagnosis
from .distributed import Ranks
from .errors import CheckpointError, DivergenceError
from .files import PathLike
from .forward.attempt import Attempt
from .forward.scene import Scene
from .guard.engine import Guard
from .guard.journal import Door
from .guard.options import GuardOptions, adopt_options, parse_options
from .optim.pyro_backend import PyroBackend
from .optim.pyro_door import GuardedPyroOptim
from .report import total_loss
from .scaling import Unscaler, scaled_loss_and_grads
from .text import first_line, printable

if TYPE_CHECKING:
    from typing_extensions import Unpack


class StableSVI(Door, SVI):
    """A drop-in for ``pyro.infer.SVI`` that reports on every step, skips bad ones and recovers.

    The positional arguments are ``SVI``'s. ``scaler`` is a ``torch.amp.GradScaler``;
    ``distributed`` is ``True`` or a process group to average gradients over. The other options are
    the same on every door: see ``docs/api.md``.
    """

    _unscaler: Unscaler | None = None
    _scaled_loss: Callable[..., Any] | None = None
    _ranks: Ranks | None = None

    def __init__(
        self,
        model: Callable[..., Any],
        guide: Callable[..., Any],
        optim: PyroOptim,
        loss: Any,
        loss_and_grads: Callable[..., Any] | None = None,
        num_samples: int = 0,
        num_steps: int = 0,
        *,
        num_chains: int = 1,
        scaler: torch.amp.GradScaler | None = None,
        distributed: bool | torch.distributed.ProcessGroup = False,
        **options: Unpack[GuardOptions],
    ) -> None:
        if isinstance(optim, torch.optim.Optimizer):
            raise ValueError(
                "StableSVI takes a PyroOptim such as pyro.optim.Adam({'lr': 1e-3}), not the torch "
                f"optimizer {type(optim).__name__}; in a torch loop, use guarded(optimizer)"
            )
        super().__init__(
            model, guide, optim, loss, loss_and_grads, num_samples, num_steps, num_chains=num_chains
        )
        self._install_guard(loss, options)
        self._unscaler = Unscaler.around(scaler)
        if self._unscaler:
            self._scaled_loss = scaled_loss_and_grads(loss, loss_and_grads, scaler)
            self._keeper.scaler = scaler
        if distributed is not False:
            self._ranks = Ranks(distributed, self._scene)
            for journal in self._guard.journals if self._ranks.rank else ():
                journal.outlets.sinks.clear()

    def _install_guard(self, loss: Any, options: Mapping[str, Any]) -> None:
        parsed = parse_options(options)
        if isinstance(self.optim, GuardedPyroOptim):
            parsed = parse_options(adopt_options(options, self.optim._given))
        self._scene = Scene(loss)
        self._guard = Guard(
            parsed, PyroBackend(self.optim), [self._open_journal(parsed)], self._scene
        )
        self._keeper = Keeper(self._scene, self._guard)
        # What step() returns when there is no loss; it takes the shape of the last real one.
        self._no_loss: Any = (math.nan,) * 2 if isinstance(loss, ReweightedWakeSleep) else math.nan
        self._attach_optimizer()

    def _attach_optimizer(self) -> None:
        """A guarded optimizer is stepped from within, so that the step is judged only once."""
        optim = self._attached = self.optim
        self._guard.journals[1:] = []
        if isinstance(optim, GuardedPyroOptim):
            self._guard.journals.append(optim._journal)
            optim = optim._inner
        self._backend = PyroBackend(optim)
        self._guard.use(self._backend)

    def _compute(self, args: Any, kwargs: Any) -> Attempt:
        self._scene.renew_guides()

        def run() -> Attempt:
            loss = self._scaled_loss or self.loss_and_grads
            return self._scene.run(loss, self.model, self.guide, args, kwargs)

        return self._keeper.rehearse(run) if self._keeper.waiting else run()

    def step(self, /, *args: Any, **kwargs: Any) -> Any:
        """Take a step, or skip it. Returns the loss as computed, or NaN if there is none."""
        if self.optim is not self._attached:
            self._attach_optimizer()
        if self._ranks is None:
            attempt = self._compute(args, kwargs)
        else:
            attempt = self._ranks.agree(lambda: self._compute(args, kwargs))
        try:
            if attempt.error is not None and attempt.failure is None:
                raise attempt.error
            return self._conclude(attempt)
        except BaseException as error:
            attempt.discard_grads()
            if isinstance(error, DivergenceError) and error is not attempt.error:
                self._explain(error, attempt.error, args, kwargs)
            raise
        finally:
            attempt.error = self._scene.attempt = None  # a kept error pins the forward tensors

    def _conclude(self, attempt: Attempt) -> Any:
        scene, guard = self._scene, self._guard
        scene.attempt = attempt
        if attempt.failure is not None:
            # Parameters that the run did not reach are reported too, so that no group goes missing.
            named = {**self._keeper.waiting_values(), **scene.params, **attempt.params}
            guard.step(named, loss=self._no_loss, error=attempt.failure)
            return self._no_loss
        if type(attempt.loss) is tuple:
            self._no_loss = (math.nan,) * len(attempt.loss)
        scaled = self._unscaler is not None and self._unscale(self._unscaler, attempt)
        report = guard.step(attempt.params, loss=attempt.loss, scaled=scaled)
        if report.applied:
            attempt.zero_grads(in_place=self._backend.familiar)
            scene.commit(attempt, report.step)
        return attempt.result

    @staticmethod
    def _unscale(unscaler: Unscaler, attempt: Attempt) -> bool:
        torch.clear_autocast_cache()  # or a loop inside one autocast block would use old weights
        if not unscaler.unscale(list(attempt.params.values())):
            return False
        handled, scaler = unscaler.handles_overflow(), unscaler.scaler
        # No scale mends a loss that is not finite, so that does not drive the scale to 0.
        hold = not handled and not math.isfinite(total_loss(attempt.loss))
        scaler.update(scaler.get_scale() if hold else None)
        return handled

    def _explain(
        self, error: DivergenceError, original: BaseException | None, args: Any, kwargs: Any
    ) -> None:
        error.original = error.__cause__ = original
        self._scene.attempt = None
        try:
            error.diagnosis = self.diagnose(*args, **kwargs)
            lines = [f"- {problem}" for problem in error.diagnosis.problems]
        except Exception as failure:
            lines = [f"- (it failed with {type(failure).__name__}: {first_line(failure)})"]
        if lines:
            error.args = ("\n".join([error.args[0], "Diagnosis of this batch:", *lines]),)

    def _settle(self, args: Any, kwargs: Any) -> None:
        """Let a checkpoint that waits for the model's first run take effect, without a step."""
        if self._keeper.unproven:
            with torch.enable_grad():
                self._keeper.settle(lambda: self._compute(args, kwargs))

    def evaluate_loss(self, /, *args: Any, **kwargs: Any) -> Any:
        self._settle(args, kwargs)
        return super().evaluate_loss(*args, **kwargs)

    def diagnose(self, /, *args: Any, **kwargs: Any) -> Diagnosis:
        """Examine a step, leaving parameters, buffers, optimizer and random streams as they are."""
        self._settle(args, kwargs)
        examination = Examination(self._scene, self.model, self.guide, args, kwargs)
        return examination.run(self.loss_and_grads, self._guard.group_of)

    def rollback(self) -> None:
        """Go back to the newer snapshot (called again, the older) and lower the rate a while."""
        self._guard.rollback()

    def state_dict(self) -> dict[str, Any]:
        """A copy of parameters, buffers, and the state of optimizer, guard and random streams."""
        return self._keeper.dump()

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """Resume. What does not exist yet is filled in by the next ``step`` or ``evaluate_loss``.

        With ``strict=False``, the model may have more or fewer parameters than the checkpoint.
        """
        if self.optim is not self._attached:
            self._attach_optimizer()
        self._keeper.load(state, strict)

    def save(self, path: PathLike) -> None:
        """Write a checkpoint. The previous file stays whole until the new one is."""
        checkpoint_format.write(self.state_dict(), path)

    def load(self, path: PathLike, *, strict: bool = True) -> None:
        """``load_state_dict``, from a file that ``save`` wrote."""
        state = checkpoint_format.read(path)
        try:
            self.load_state_dict(state, strict=strict)
        except CheckpointError as error:
            raise CheckpointError(f"{printable(os.fspath(path))}: {error}") from error.__cause__
