"""``StableSVI``: Pyro's ``SVI``, with every step guarded."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from pyro.infer import SVI, ReweightedWakeSleep
from pyro.optim import PyroOptim

from .._files import PathLike
from .._text import first_line, printable
from ..adapters.amp import Unscaler, scaled_loss_and_grads
from ..adapters.pyro_optim import PyroOptimAdapter
from ..checkpoint.file import read_checkpoint, write_checkpoint
from ..checkpoint.restore import Checkpointer, RunParts
from ..core.judging import StepInputs
from ..core.snapshots import SnapshotStore
from ..core.state import GuardState
from ..core.step import guarded_step, roll_back_by_hand
from ..diagnosis.examine import Diagnoser
from ..diagnosis.result import Diagnosis
from ..errors import CheckpointError, DivergenceError
from ..forward.distributed import GradientSync
from ..forward.model_state import PyroModelState
from ..forward.rng import random_state, set_random_state
from ..forward.run import ForwardPass
from ..logs.recorder import ReportingMixin
from ..options import GuardOptions, merge_options, parse_options
from ..report import total_loss
from .publish import Publisher
from .pyro_optim import unwrap
from .svi_state import SVIModelState

if TYPE_CHECKING:
    from typing_extensions import Unpack


class StableSVI(ReportingMixin, SVI):
    """A drop-in for ``pyro.infer.SVI`` that reports on every step, skips bad ones and recovers.

    On a healthy run with one of Pyro's optimizers, it is bit-identical to ``SVI``.

    Args:
        model, guide, optim, loss, loss_and_grads, num_samples, num_steps, num_chains: As for
            ``SVI``. If ``optim`` is guarded itself, its options are used and a step is judged once.
        scaler: A ``torch.amp.GradScaler``. Each step then scales the loss, unscales the gradients
            and updates the scaler.
        distributed: ``True`` or a process group, to average gradients and losses over the ranks.

    Keyword Args:
        skip_above: Never apply a gradient with a larger raw norm. A number, or ``{group: number}``.
        spike_factor: A raw norm this many times the typical one is a spike. The default is 1000,
            and ``None`` turns the rule off.
        strict: Never apply a suspect step: a spike, inf entries that the optimizer would clamp, or
            a loss that is not finite. By default they are applied from the third in a row.
        max_consecutive_skips: Raise ``DivergenceError`` after this many skips in a row, or after
            10 at most if no step has been applied yet. The default is 50; ``None`` never gives up.
        clip_global_norm: Rescale all gradients together to at most this norm.
        groups: How parameters are grouped in reports: by the first parts of their dotted names (a
            number; the default is 2), each alone (``"param"``), by ``{group: glob or globs}``, or
            by a function from name to group.
        recovery: A ``Recovery`` that says when to roll back, or ``None`` to skip steps only.
        log: A path, a ``logging.Logger``, a ``TensorBoardSink``, a function of a ``StepReport``,
            or a list of these.
        log_every: Log only every nth step, each step with a fault or a rollback, and the last.

    Example:
        >>> svi = StableSVI(model, guide, ClippedAdam({"lr": 0.01}), Trace_ELBO())
        >>> loss = svi.step(x, y)
        >>> loss = svi.step(x, y / 0)
        >>> svi.last.applied, svi.counts["skipped"]
        (False, 1)
    """

    _run: RunParts
    _unscaler: Unscaler | None = None
    _scaled_loss: Callable[..., Any] | None = None
    _sync: GradientSync | None = None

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
        self._unscaler = Unscaler.if_enabled(scaler)
        if self._unscaler:
            self._scaled_loss = scaled_loss_and_grads(loss, loss_and_grads, scaler)
            self._run = self._run._replace(scaler=scaler)
        if distributed is not False:
            self._sync = GradientSync(distributed, self._run.model)
            for recorder in self._run.recorders if self._sync.rank else ():
                recorder.sinks.remove_all()  # Only rank 0 logs.

    def _install_guard(self, loss: Any, given: Mapping[str, Any]) -> None:
        inner, optimizers_options, recorders = unwrap(self.optim)
        parse_options(given)
        options = parse_options(merge_options(given, optimizers_options))
        self._start_recording(options)
        self._recorder.sinks.check_writable()
        guard = GuardState(options, SnapshotStore(options.recovery))
        adapter, recorders = PyroOptimAdapter(inner), [self._recorder, *recorders]
        self._run = RunParts(PyroModelState(loss), guard, adapter, recorders, scaler=None)
        self._known_optim = self.optim
        self._checkpointer, self._publisher = Checkpointer(), Publisher("svi")
        # A step without a loss returns this. It keeps the shape of the last real loss.
        self._no_loss: Any = (math.nan,) * 2 if isinstance(loss, ReweightedWakeSleep) else math.nan

    def _follow_optimizer(self) -> None:
        """Switch over if the user replaced ``self.optim``."""
        if self.optim is not self._known_optim:
            inner, _, recorders = unwrap(self.optim)
            adapter, recorders = PyroOptimAdapter(inner), [self._recorder, *recorders]
            self._run = self._run._replace(adapter=adapter, recorders=recorders)
            self._run.guard.snapshots.clear()  # They hold the state of the old optimizer.
            self._known_optim = self.optim

    def step(self, /, *args: Any, **kwargs: Any) -> Any:
        """Compute the loss and its gradient, then update the parameters or skip the step.

        Args:
            *args, **kwargs: Passed to the model and the guide.

        Returns:
            The loss as computed, or NaN if a numerical error left none. ``last`` has the report.

        Raises:
            DivergenceError: If too many steps in a row were unusable.
        """
        self._follow_optimizer()
        run_pass = partial(self._run_pass, args, kwargs)
        forward = self._sync.average(run_pass) if self._sync else run_pass()
        model, guard, adapter, recorders, _ = self._run
        model_state = SVIModelState(model, self._checkpointer, forward)
        try:
            if forward.fatal_error is not None:
                raise forward.fatal_error
            inputs = self._step_inputs(forward)
            outcome = guarded_step(guard, adapter, inputs, model_state)
            self._publisher.publish(outcome, guard, recorders)
            return self._no_loss if inputs.forward_error else forward.result
        except BaseException as error:
            forward.discard_grads()
            if isinstance(error, DivergenceError) and error is not forward.error:
                self._add_diagnosis(error, forward.error, args, kwargs)
            raise
        finally:
            # The pass's error refers to this frame, and that cycle would keep its tensors alive.
            del forward, model_state

    def _run_pass(self, args: Any, kwargs: Any) -> ForwardPass:
        """Run the forward and backward pass, with the values of a loaded checkpoint in place."""
        model, loss = self._run.model, self._scaled_loss or self.loss_and_grads
        model.reset_skipped_guides()
        run_pass = partial(model.run, loss, self.model, self.guide, args, kwargs)
        if self._checkpointer.has_pending_values:
            return self._checkpointer.run_and_restore(self._run, run_pass)
        return run_pass()

    def _step_inputs(self, forward: ForwardPass) -> StepInputs:
        params, prefix = forward.params, forward.detail_prefix
        if forward.numerical_error_text is not None:
            # Report the parameters that the pass did not reach too, so that no group goes missing.
            params = {**self._checkpointer.pending_values(), **self._run.model.params, **params}
            return StepInputs(params, self._no_loss, forward.numerical_error_text, False, prefix)
        if isinstance(forward.loss, tuple):
            self._no_loss = (math.nan,) * len(forward.loss)
        scaler_handles_overflow = self._unscaler is not None and self._unscaler.unscale_and_update(
            list(params.values()), total_loss(forward.loss)
        )
        return StepInputs(params, forward.loss, None, scaler_handles_overflow, prefix)

    def _add_diagnosis(
        self, error: DivergenceError, original: BaseException | None, args: Any, kwargs: Any
    ) -> None:
        error.original = error.__cause__ = original
        try:
            error.diagnosis = self.diagnose(*args, **kwargs)
            lines = [f"- {problem}" for problem in error.diagnosis.problems]
        except Exception as failure:
            lines = [f"- (it failed with {type(failure).__name__}: {first_line(failure)})"]
        if lines:
            error.args = ("\n".join([error.args[0], "Diagnosis of this batch:", *lines]),)

    @torch.enable_grad()
    def _restore_without_step(self, args: Any, kwargs: Any) -> None:
        """After ``load``, run the model to create its parameters and fill them. Update nothing."""
        if self._checkpointer.needs_validation:
            streams = random_state()
            forward = self._run_pass(args, kwargs)
            self._run.model.undo(forward)
            set_random_state(streams)
            if forward.fatal_error is not None:
                raise forward.fatal_error

    def evaluate_loss(self, /, *args: Any, **kwargs: Any) -> Any:
        """Compute the loss without a step, as ``SVI.evaluate_loss`` does.

        Args:
            *args, **kwargs: Passed to the model and the guide.

        Returns:
            The loss. After ``load``, it is that of the loaded parameters.
        """
        self._restore_without_step(args, kwargs)
        return super().evaluate_loss(*args, **kwargs)

    def diagnose(self, /, *args: Any, **kwargs: Any) -> Diagnosis:
        """Find out what is wrong with a step, without taking it.

        The step is run up to three times. Parameters, buffers, the optimizer and the random
        streams are left as they were.

        Args:
            *args, **kwargs: Passed to the model and the guide.

        Returns:
            The problems found, and the share of each site in each group's gradient.

        Example:
            >>> svi.diagnose(x, y / 0).problems[0].site
            'y'
        """
        self._restore_without_step(args, kwargs)
        diagnoser = Diagnoser(self._run.model, self.model, self.guide, args, kwargs)
        return diagnoser.run(self.loss_and_grads, self._run.guard.group_of)

    def rollback(self) -> None:
        """Go back to the newer snapshot, and shorten the next updates as after any rollback.

        A second call before the next applied step goes back to the older snapshot.

        Raises:
            RuntimeError: If there is no snapshot, because ``recovery`` is ``None`` or no step has
                been applied.

        Example:
            >>> loss = svi.step(x, y)
            >>> svi.rollback()
        """
        model, guard, adapter, _, _ = self._run
        roll_back_by_hand(guard, adapter, SVIModelState(model, self._checkpointer))

    def state_dict(self) -> dict[str, Any]:
        """Copy everything that is needed to resume this run exactly.

        Returns:
            Parameters, buffers, and the state of the optimizer, the guard and the random streams,
            as CPU tensors and plain data.

        Example:
            >>> best = svi.state_dict()
            >>> loss = svi.step(x, y)
            >>> svi.load_state_dict(best)
        """
        return self._checkpointer.save(self._run)

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """Resume from the result of ``state_dict``.

        Parameters that do not exist yet are filled in by the next ``step`` or ``evaluate_loss``.

        Args:
            state: What ``state_dict`` returned.
            strict: If false, the model may have more or fewer parameters than ``state``.

        Raises:
            CheckpointError: If ``state`` is damaged or does not fit. Nothing is changed then.
        """
        self._follow_optimizer()
        self._checkpointer.load(self._run, state, strict)

    def save(self, path: PathLike) -> None:
        """Write ``state_dict()`` to a file.

        Args:
            path: The file. An existing one is replaced only once the new one is whole.

        Example:
            >>> svi.save("checkpoint.pt")
            >>> svi.load("checkpoint.pt")
        """
        write_checkpoint(self.state_dict(), path)

    def load(self, path: PathLike, *, strict: bool = True) -> None:
        """Resume from a file, as ``load_state_dict`` does.

        Args:
            path: A file that ``save`` wrote.
            strict: If false, the model may have more or fewer parameters than the file.

        Raises:
            CheckpointError: If the file is damaged or does not fit. Nothing is changed then.
        """
        state = read_checkpoint(path)
        try:
            self.load_state_dict(state, strict=strict)
        except CheckpointError as error:
            raise CheckpointError(f"{printable(os.fspath(path))}: {error}") from error.__cause__


def install_guard(svi: StableSVI, loss: Any, options: Mapping[str, Any]) -> None:
    """Finish an ``SVI`` whose class ``stabilize`` has changed to ``StableSVI``."""
    svi._install_guard(loss, options)
