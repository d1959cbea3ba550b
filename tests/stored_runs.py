"""The programs that wrote the files in ``fixtures/``. They use public names only.

To write the files of a release, run this script with that release first on ``PYTHONPATH``:

    python tests/stored_runs.py FOLDER

The files named ``*_v1*`` were written by commit c4085b6. Do not write them again with a later one.
"""

import json
import math
import pickle
import sys
import warnings
from pathlib import Path

import dill
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO, TraceGraph_ELBO
from torch import nn

from pyro_stable import ClippedAdam, DivergenceError, Recovery, StableSVI, guarded

SAVED_AT, LAST_STEP = 26, 40
# One streak rolls back before the save. The next one uses both of the saved snapshots.
BAD_STEPS = {3, 12, 13, 14, *range(27, 36)}


def batch(step):
    x = torch.linspace(-1, 1, 6)[:, None] + math.sin(step)
    return x, 2 * x[:, 0] + (math.nan if step in BAD_STEPS else 0.0)


class Run:
    def __init__(self, **options):
        pyro.clear_param_store()
        pyro.set_rng_seed(0)
        self.net = nn.Sequential(nn.Linear(1, 2, bias=False), nn.BatchNorm1d(2), nn.Linear(2, 1))
        self.build(recovery=Recovery(snapshot_every=4), **options)

    def model(self, x, y):
        loc = pyro.module("net", self.net)(x)[:, 0] + pyro.sample("k", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(loc, 1.0).to_event(1), obs=y)

    def guide(self, x, y):
        baseline = {"baseline": {"use_decaying_avg_baseline": True}}
        pyro.sample("k", dist.Bernoulli(logits=pyro.param("q", torch.tensor(0.0))), infer=baseline)

    def train(self, start, stop):
        for step in range(start, stop):
            self.step(*batch(step))
        return self

    def outcome(self):
        reports = self.reporter.history
        return {
            "net": {name: value.tolist() for name, value in self.net.state_dict().items()},
            "reports": [[r.step, r.reason, r.rolled_back, r.lr_scale] for r in reports],
            "norms": [r.raw_norm for r in reports if r.applied],
            "counts": dict(self.reporter.counts),
        }


class Baselines(Run):
    """Buffers, the baselines of TraceGraph_ELBO, a scheduler, two snapshots and a log."""

    def build(self, **options):
        settings = {"optimizer": torch.optim.Adam, "optim_args": {"lr": 0.05}, "gamma": 0.98}
        optim = pyro.optim.ExponentialLR(settings)
        self.svi = StableSVI(self.model, self.guide, optim, TraceGraph_ELBO(), **options)
        self.reporter = self.svi

    def step(self, x, y):
        self.svi.step(x, y)
        self.svi.optim.step()


class SharedOptimizer(Run):
    """A loss scaler, and a guarded optimizer that a second StableSVI also steps."""

    def build(self, **options):
        self.reporter = optim = ClippedAdam({"lr": 0.05, "lrd": 0.99}, **options)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=64.0, growth_interval=7)
        self.svi = StableSVI(self.model, self.guide, optim, Trace_ELBO(), scaler=self.scaler)
        self.other = StableSVI(self.other_model, lambda: None, optim, Trace_ELBO())

    def other_model(self):
        pyro.factor("f", -(pyro.param("other", torch.tensor(1.0)) ** 2))

    def step(self, x, y):
        self.svi.step(x, y)
        if self.svi.counts["steps"] < 6:
            self.other.step()

    def outcome(self):
        return {**super().outcome(), "scale": self.scaler.get_scale()}


class TorchLoop(Run):
    """A guarded torch optimizer, pickled whole with its network."""

    def build(self, **options):
        self.reporter = guarded(torch.optim.Adam(self.net.parameters(), 0.05), self.net, **options)
        self.net.eval()

    def step(self, x, y):
        self.reporter.zero_grad()
        (self.net(x)[:, 0] - y).square().sum().backward()
        self.reporter.step()


class PyroLoop(Run):
    """Our ClippedAdam under a stock SVI, pickled whole with dill as CellBender does."""

    def build(self, **options):
        self.reporter = ClippedAdam({"lr": 0.05}, **options)
        self.net.eval()

    def loss(self, model, guide, x, y):
        return (pyro.module("net", self.net)(x)[:, 0] - y).square().sum()

    def step(self, x, y):
        SVI(None, None, self.reporter, self.loss).step(x, y)


def main(folder):
    warnings.simplefilter("ignore")
    outcomes = {}
    for build in (Baselines, SharedOptimizer, TorchLoop, PyroLoop):
        name = build.__name__
        log = {"log": folder / "Baselines_v1.jsonl"} if build is Baselines else {}
        run = build(**log).train(0, SAVED_AT)
        if hasattr(run, "svi"):
            run.svi.save(folder / f"{name}_v1.pt")
        else:
            dumps = dill.dumps if build is PyroLoop else pickle.dumps
            (folder / f"{name}_v1.pickle").write_bytes(dumps((run.net, run.reporter)))
        outcomes[name] = run.train(SAVED_AT, LAST_STEP).outcome()
    (folder / "outcomes_v1.json").write_text(json.dumps(outcomes) + "\n")
    run = Baselines()
    try:
        for _ in range(10):
            run.step(*batch(3))
    except DivergenceError as error:
        values = error.reports, error.diagnosis, Recovery(patience=5)
        # The diagnosis names this file, and a path does not belong in a fixture.
        data = pickle.dumps(values).replace(__file__.encode(), b"_" * len(__file__.encode()))
        (folder / "values_v1.pickle").write_bytes(data)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
