"""Stable SVI for Pyro: gradient reports, skipped bad steps, recovery and RNN detachment."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from . import _old_pickles

if TYPE_CHECKING:
    from . import rnn
    from .diagnosis.result import Diagnosis, Problem
    from .errors import CheckpointError, DivergenceError, LogError, StabilityWarning
    from .finding import Finding
    from .fitting.results import CheckResult, FitResult
    from .frontends.guarded import guarded
    from .frontends.pyro_optim import ClippedAdam
    from .frontends.stabilize import stabilize
    from .frontends.svi import StableSVI
    from .logs.plot import plot
    from .logs.read import read_log
    from .logs.sinks import TensorBoardSink
    from .options import Recovery
    from .report import GroupReport, StepReport

__version__ = "0.2.0"

__all__ = [
    "CheckResult",
    "CheckpointError",
    "ClippedAdam",
    "Diagnosis",
    "DivergenceError",
    "Finding",
    "FitResult",
    "GroupReport",
    "LogError",
    "Problem",
    "Recovery",
    "StabilityWarning",
    "StableSVI",
    "StepReport",
    "TensorBoardSink",
    "guarded",
    "plot",
    "read_log",
    "rnn",
    "stabilize",
]

# Names load on first use, so that reading a log does not import torch.
_MODULES = {
    "frontends.stabilize": ["stabilize"],
    "diagnosis.result": ["Diagnosis", "Problem"],
    "errors": ["CheckpointError", "DivergenceError", "LogError", "StabilityWarning"],
    "finding": ["Finding"],
    "fitting.results": ["CheckResult", "FitResult"],
    "options": ["Recovery"],
    "logs.plot": ["plot"],
    "logs.read": ["read_log"],
    "logs.sinks": ["TensorBoardSink"],
    "frontends.pyro_optim": ["ClippedAdam"],
    "frontends.guarded": ["guarded"],
    "report": ["GroupReport", "StepReport"],
    "frontends.svi": ["StableSVI"],
}
_old_pickles.register_old_modules()


def __getattr__(name: str) -> object:
    if name == "rnn":
        return importlib.import_module(".rnn", __name__)
    for module, names in _MODULES.items():
        if name in names:
            value = globals()[name] = getattr(importlib.import_module("." + module, __name__), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
