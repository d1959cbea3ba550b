"""Opens the optimizers and ``Recovery`` objects that version 0.1.0 pickled.

Those pickles name modules and classes that no longer exist. Each old module is registered as an
empty one that hands out the current class, or a placeholder that only collects attributes.
"""

from __future__ import annotations

import importlib
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

# For each old module, its names, and where each is now. None asks for a placeholder.
_OLD_MODULES: dict[str, dict[str, str | None]] = {
    "autopatch": {
        "_EnlistingAdam": "frontends.pyro_optim:ClippedAdam",
        "stabilize": "frontends.stabilize:stabilize",
    },
    "guard": {},
    "guard.engine": {"Guard": None, "Surroundings": None},
    "guard.gradients": {"Gradients": None},
    "guard.journal": {"Journal": None},
    "guard.measure": {"Meter": None},
    "guard.options": {"Options": None, "Recovery": "options:Recovery"},
    "guard.policy": {"Counters": None, "Policy": None, "Verdict": None},
    "guard.snapshots": {"Snapshot": None},
    "logs.tally": {"GroupTotals": None, "Tally": None},
    "optim": {},
    "optim.batched": {
        "BatchedClippedAdam": "adapters.clipped_adam:BatchedClippedAdam",
        "_checked_optimizer": "adapters.clipped_adam:_checked_optimizer",
    },
    "optim.pyro_backend": {"PyroBackend": None},
    "optim.pyro_door": {
        "ClippedAdam": "frontends.pyro_optim:ClippedAdam",
        "GuardedPyroOptim": "frontends.pyro_optim:GuardedPyroOptim",
    },
    "optim.torch_door": {
        "GuardedOptimizer": "frontends.torch_optim:GuardedOptimizer",
        "TorchBackend": None,
    },
    "optim.wrap": {"guarded": "frontends.guarded:guarded"},
    "svi": {"StableSVI": "frontends.svi:StableSVI"},
    "scaling": {"Unscaler": "adapters.amp:Unscaler"},
}


class Placeholder:
    """Stands in for an old internal class, and takes whatever a pickle gives it."""

    def __new__(cls, *args: Any) -> Placeholder:
        return super().__new__(cls)


def _look_up(names: dict[str, str | None], name: str) -> Any:
    if name not in names:
        raise AttributeError(name)
    if (target := names[name]) is None:
        return Placeholder
    module, attribute = target.split(":")
    return getattr(importlib.import_module(f"{__package__}.{module}"), attribute)


def register_old_modules() -> None:
    for path, names in _OLD_MODULES.items():
        spec = ModuleSpec(f"{__package__}.{path}", None, is_package=False)
        sys.modules[spec.name] = module = module_from_spec(spec)
        vars(module).update(__getattr__=partial(_look_up, names), __path__=[])
