"""The CPU time of ``fit`` against 2,000 stock steps and against NUTS, on real posteriors.

``--posteriors`` is a Python file with ``MODELS``, the names of some posteriors, and ``load(name)``.
That returns an object with a ``model`` that takes no arguments, and with ``score(guide).error``,
the largest error of a mean in reference sds. Without it, two generated regressions are used.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import math
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from pyro.infer.autoguide import AutoMultivariateNormal, AutoNormal

from pyro_stable import StableSVI


class Case(NamedTuple):
    name: str
    model: Callable[[], None]
    error: Callable[[Any], float]


def generated(offset: float) -> Case:
    """A regression with a known noise. The offset of its input correlates the two weights."""
    pyro.set_rng_seed(0)
    design = torch.stack([torch.ones(100), offset + torch.randn(100)], 1)
    y = design @ torch.tensor([3.0, 0.5]) + torch.randn(100)
    covariance = (design.double().T @ design.double() + torch.eye(2) / 100).inverse()
    mean, sd = covariance @ (y @ design).double(), covariance.diag().sqrt()

    def model() -> None:
        w = pyro.sample("w", dist.Normal(torch.zeros(2), 10.0).to_event(1))
        pyro.sample("y", dist.Normal(design @ w, 1.0).to_event(1), obs=y)

    def error(guide: Any) -> float:
        return float(((guide.median()["w"] - mean) / sd).abs().max())

    return Case(f"regression, offset {offset:g}", model, error)


def from_file(path: Path) -> Iterator[Case]:
    sys.path.insert(0, str(path.parent))
    module = importlib.import_module(path.stem)
    for name in module.MODELS:
        posterior = module.load(name)
        yield Case(name, posterior.model, partial(_error_of, posterior))


def _error_of(posterior: Any, guide: Any) -> float:
    return float(posterior.score(guide).error)


def seconds(run: Callable[[], object]) -> float:
    """Return the CPU time of a run from a fresh start, or NaN if it ends in a numerical error."""
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    start = time.process_time()
    try:
        run()
    except (ValueError, RuntimeError):
        return math.nan
    return time.process_time() - start


def svi_of(kind: Any, case: Case, family: Any) -> Any:
    return kind(case.model, family(case.model), pyro.optim.ClippedAdam({"lr": 0.01}), Trace_ELBO())


def time_fit(case: Case, family: Any) -> tuple[float, str]:
    svi, results = svi_of(StableSVI, case, family), []
    took = seconds(lambda: results.append(svi.fit(progress=False)))
    if not results:
        return math.inf, "gave up"
    status = "" if results[0].converged else ", not converged"
    return took, f"{took:.2f} s, {case.error(svi.guide):.2f} sd{status}"


def time_stock(case: Case) -> tuple[float, str]:
    svi = svi_of(SVI, case, AutoNormal)
    took = seconds(lambda: [svi.step() for _ in range(2000)])
    return took, "raised" if math.isnan(took) else f"{took:.1f} s, {case.error(svi.guide):.2f} sd"


def time_nuts(case: Case, cap: float) -> tuple[float, str]:
    end = time.process_time() + cap

    def stop_at_cap(*_: object) -> None:
        if time.process_time() > end:
            raise TimeoutError

    def run() -> None:
        with contextlib.suppress(TimeoutError):
            MCMC(NUTS(case.model), 500, 500, hook_fn=stop_at_cap, disable_progbar=True).run()

    took = min(seconds(run), cap)
    return took, "raised" if math.isnan(took) else f"{'over ' * (took == cap)}{took:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--posteriors", type=Path)
    parser.add_argument("--nuts-cap", type=float, default=20, help="CPU seconds")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    time_fit(generated(0), AutoNormal)  # torch imports some of its modules on their first use.
    print("| Posterior | `fit`, `AutoNormal` | `fit`, full rank | 2,000 stock steps | NUTS |")
    print("|---|---|---|---|---|")
    rows = []
    for case in from_file(args.posteriors) if args.posteriors else map(generated, (0, 30)):
        runs = [time_fit(case, AutoNormal), time_fit(case, AutoMultivariateNormal)]
        runs += [time_stock(case), time_nuts(case, args.nuts_cap)]
        print(f"| {case.name} | {' | '.join(cell for _, cell in runs)} |", flush=True)
        rows.append([took for took, _ in runs])
    for name, column in ("2,000 stock steps", 2), ("NUTS", 3):
        usable = [row for row in rows if not math.isnan(row[column])]
        ratios = (statistics.median(row[column] / row[i] for row in usable) for i in (0, 1))
        print(f"{name} over fit, at the median: " + " and ".join(f"{x:.1f}" for x in ratios))


if __name__ == "__main__":
    main()
