"""Stable SVI for Pyro: gradient reports, skipped bad steps, recovery and RNN detachment."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import rnn
    from .autopatch import stabilize
    from .diagnosis.result import Diagnosis, Problem
    from .errors import CheckpointError, DivergenceError, LogError, StabilityWarning
    from .guard.options import Recovery
    from .logs.plot import plot
    from .logs.read import read_log
    from .logs.sinks import TensorBoardSink
    from .optim.pyro_door import ClippedAdam
    from .optim.wrap import guarded
    from .report import GroupReport, StepReport
    from .svi import StableSVI

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "ClippedAdam",
    "Diagnosis",
    "DivergenceError",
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
_HOMES = {
    "autopatch": ["stabilize"],
    "diagnosis.result": ["Diagnosis", "Problem"],
    "errors": ["CheckpointError", "DivergenceError", "LogError", "StabilityWarning"],
    "guard.options": ["Recovery"],
    "logs.plot": ["plot"],
    "logs.read": ["read_log"],
    "logs.sinks": ["TensorBoardSink"],
    "optim.pyro_door": ["ClippedAdam"],
    "optim.wrap": ["guarded"],
    "report": ["GroupReport", "StepReport"],
    "svi": ["StableSVI"],
}


def __getattr__(name: str) -> object:
    if name == "rnn":
        return importlib.import_module(".rnn", __name__)
    for home, names in _HOMES.items():
        if name in names:
            value = globals()[name] = getattr(importlib.import_module("." + home, __name__), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
