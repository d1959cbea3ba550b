"""What the guarded Pyro optimizer and the guarded torch optimizer have in common."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..checkpoint.pickles import encode_pickled, resume_pickled, upgrade_attributes
from ..core.judging import StepInputs
from ..core.snapshots import SnapshotStore
from ..core.state import GuardState
from ..core.step import StepOutcome, guarded_step
from ..logs.recorder import ReportingMixin
from ..options import parse_options
from .publish import Publisher

# These are rebuilt after unpickling, except ``step``, which a scheduler patches in.
_NOT_PICKLED = ("_adapter", "_guard", "_recorder", "_publisher", "step")


class OptimizerWrapper(ReportingMixin):
    """A guard around the optimizer ``_inner``."""

    _adapter_class: Any

    def __init__(self, inner: Any, options: Mapping[str, Any]) -> None:
        self._inner, self._given = inner, dict(options)
        self._default_groups: dict[str, str] = {}  # For parameters that have no name to group by.
        self._set_up()
        self._recorder.sinks.check_writable()

    def _set_up(self) -> None:
        options = parse_options(self._given)
        self._adapter = self._adapter_class(self._inner)
        self._guard = GuardState(options, SnapshotStore(options.recovery), self._default_groups)
        self._publisher = Publisher("optim")
        self._start_recording(options)

    def _guarded_step(self, inputs: StepInputs) -> StepOutcome:
        outcome = guarded_step(self._guard, self._adapter, inputs)
        self._publisher.publish(outcome, self._guard, [self._recorder])
        return outcome

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in vars(self).items() if key not in _NOT_PICKLED}
        return {**state, "_pickled": encode_pickled(self._guard, self._recorder)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state if "_pickled" in state else upgrade_attributes(state))
        self._set_up()
        resume_pickled(vars(self).pop("_pickled"), self._guard, self._adapter, self._recorder)
