"""Peak memory with and without recovery, and memory over a long run with faults (Linux)."""

from __future__ import annotations

import argparse
import math
import multiprocessing
import os
import random
import warnings
from pathlib import Path

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO

from pyro_stable import ClippedAdam, Recovery, StableSVI

from .resident import resident_mb
from .workloads import mlp


def peak(kind: str) -> float:
    """MB at the peak of 35 steps, above what the process held with the model built."""
    torch.set_num_threads(1)
    pyro.optim.ClippedAdam({})([torch.zeros(1, requires_grad=True)])  # torch's lazy imports
    model, guide, args = mlp(4, 2048, 32)
    if kind == "stock":
        svi = SVI(model, guide, pyro.optim.ClippedAdam({}), Trace_ELBO())
    else:
        recovery = Recovery() if kind == "recovery" else None
        svi = StableSVI(model, guide, ClippedAdam({}), Trace_ELBO(), recovery=recovery)
    start = resident_mb("VmRSS")
    for _ in range(35):
        svi.step(*args)
    return resident_mb("VmHWM") - start


def long_run(steps: int) -> None:
    def model(y: torch.Tensor) -> None:
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(z, 1.0), obs=y)

    def guide(y: torch.Tensor) -> None:
        pyro.sample("z", dist.Normal(pyro.param("loc", torch.tensor(0.0)), 0.5))

    svi = StableSVI(model, guide, ClippedAdam({"lr": 0.01}), Trace_ELBO(), log=Path(os.devnull))
    rng = random.Random(0)
    for step in range(1, steps + 1):
        burst = step % 1000 < 45 and step > 1000
        value = math.nan if burst else rng.choices([1.0, math.nan, 1e9], [90, 5, 5])[0]
        svi.step(torch.tensor(value))
        if step % (steps // 5) == 0:
            counts = svi.counts
            print(
                f"step {step:>7,}: {resident_mb('VmRSS'):.1f} MB, {counts['skipped']:,} skips, "
                f"{counts['rollbacks']} rollbacks",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "131072"  # freed tensors go straight back to the system
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        peaks = {kind: pool.apply(peak, (kind,)) for kind in ("stock", "no recovery", "recovery")}
    size = 4 * 2048 * 2049 * 4 / 2**20
    for kind, mb in peaks.items():
        ratios = f"{mb / size:.1f} times the parameters, {mb / peaks['stock']:.2f} times stock"
        print(f"{kind}: peak {mb:.0f} MB, {ratios}")
    long_run(args.steps)


if __name__ == "__main__":
    main()
