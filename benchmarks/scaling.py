"""Whether the guard's cost follows the work of a step, and not the size of all that exists."""

from __future__ import annotations

import argparse
import itertools
import os
import tempfile
from collections.abc import Callable
from functools import partial

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from torch import nn

from pyro_stable import StableSVI

from .step_time import ADAM, Contestant, race
from .workloads import Workload

ROWS = 2000


def per_datum_parameters() -> Workload:
    """Each step uses one of 2,000 parameters."""
    y, rows = torch.randn(ROWS), itertools.cycle(range(ROWS))

    def model(y: torch.Tensor) -> None:
        loc = pyro.param(f"loc_{(row := next(rows))}", torch.zeros(()))
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(loc, 1.0)), 1.0), obs=y[row])

    def guide(_: torch.Tensor) -> None:
        pyro.sample("z", dist.Normal(pyro.param("z_loc", torch.zeros(())), 1.0))

    return model, guide, (y,)


def constant_buffer() -> Workload:
    """A small network holds 100 MB of data in a buffer."""
    net = nn.Linear(8, 1)
    net.register_buffer("table", table := torch.randn(25_000_000 // 8, 8))

    def model(y: torch.Tensor) -> None:
        pyro.sample("y", dist.Normal(pyro.module("net", net)(table[:16]), 1.0).to_event(2), obs=y)

    return model, lambda _: None, (torch.randn(16, 1),)


def time_ratio(build: Callable[[], Workload], seconds: float) -> float:
    """Return the ratio of total times, since much of the cost comes on a few of the steps."""
    contestants = list(map(partial(Contestant, build, optim=ADAM), (SVI, StableSVI)))
    for contestant in contestants:
        contestant.turn(ROWS)
    stock, ours = race(contestants, seconds)
    return sum(ours) / sum(stock)


def checkpoint_sizes(groups: int = 1000, steps: int = 120) -> tuple[int, int]:
    """Return the bytes of our checkpoint, and of Pyro's files for the parameters and optimizer."""

    def model() -> None:
        values = torch.stack([pyro.param(f"w{i}", torch.ones(())) for i in range(groups)])
        pyro.factor("f", -(values - torch.randn(groups)).square().sum())

    pyro.clear_param_store()
    svi = StableSVI(model, lambda: None, ADAM({}), Trace_ELBO())
    for _ in range(steps):
        svi.step()
    with tempfile.TemporaryDirectory() as folder:
        paths = [os.path.join(folder, name) for name in ("ours", "params", "optim")]
        for save, path in zip(
            (svi.save, pyro.get_param_store().save, svi.optim.save), paths, strict=True
        ):
            save(path)
        ours, *stock = map(os.path.getsize, paths)
    return ours, sum(stock)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10)
    args = parser.parse_args()
    torch.set_num_threads(1)
    for build in (per_datum_parameters, constant_buffer):
        print(
            f"{build.__doc__} Time against stock: {time_ratio(build, args.seconds):.2f}", flush=True
        )
    ours, stock = checkpoint_sizes()
    print(f"A checkpoint of 1,000 groups: {ours / 1e6:.1f} MB, {ours / stock:.1f} times stock")


if __name__ == "__main__":
    main()
