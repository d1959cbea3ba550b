"""The models that step times are measured on. Each builder returns ``(model, guide, args)``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal
from torch import Tensor, nn

from examples.dmm import data
from examples.dmm.networks import DMM
from examples.dmm.stepwise import Stepwise

Workload = tuple[Callable[..., Any], Callable[..., Any], tuple[Any, ...]]


def scalar(device: str = "cpu") -> Workload:
    def model(y: Tensor) -> None:
        z = pyro.sample("z", dist.Normal(y.new_zeros(()), 1.0))
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(z, 1.0), obs=y)

    return model, AutoNormal(model), (torch.randn(16, device=device),)


def sites(device: str = "cpu") -> Workload:
    def model(y: Tensor) -> None:
        for i, row in enumerate(y):
            z = pyro.sample(f"z_{i}", dist.Normal(torch.zeros_like(row), 1.0).to_event(1))
            pyro.sample(f"y_{i}", dist.Normal(z, 1.0).to_event(1), obs=row)

    return model, AutoNormal(model), (torch.randn(50, 8, device=device),)


def mlp(layers: int, width: int, rows: int, device: str = "cpu") -> Workload:
    net = nn.Sequential(*(m for _ in range(layers) for m in (nn.Linear(width, width), nn.Tanh())))
    net.to(device)

    def model(x: Tensor, y: Tensor) -> None:
        pyro.module("net", net)
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(net(x), 1.0).to_event(1), obs=y)

    return model, lambda x, y: None, tuple(torch.randn(2, rows, width, device=device))


def dmm(device: str = "cpu") -> Workload:
    form = Stepwise(DMM().to(device))
    batch = data.batch(data.generate((20, 1, 1), (25, 100))["train"])
    return form.model, form.guide, tuple(x.to(device) for x in batch)


WORKLOADS: dict[str, Callable[[str], Workload]] = {
    "One scalar latent": scalar,
    "50 sites of 8": sites,
    "MLP, 100 layers of 16": lambda device: mlp(100, 16, 16, device),
    "MLP, 4 layers of 1024": lambda device: mlp(4, 1024, 32, device),
    "DMM, stepwise": dmm,
}
