"""The shortcuts that keep the guard cheap give the same results. Times are in the benchmarks."""

import math
from functools import wraps

import pyro
import pytest
import torch
from pyro import optim
from pyro.infer import SVI

from pyro_stable import Recovery, StableSVI
from pyro_stable.adapters import pyro_optim

from .helpers import NAN, assert_same, dictated, everything, feed, params

pytestmark = pytest.mark.usefixtures("quiet")


def gradients(dtype=torch.float32):
    sizes = {"a": (), "b": (7,), "c": (33, 5), "d": (9001,), "e": (3,)}
    return {name: 20 * torch.randn(size, dtype=dtype) for name, size in sizes.items()}


@pytest.fixture
def joint_steps(monkeypatch):
    calls, step = [], pyro_optim.step_jointly
    monkeypatch.setattr(pyro_optim, "step_jointly", lambda x: calls.append(x) or step(x))
    return calls


SCHEDULE = {"optimizer": torch.optim.Adam, "optim_args": {"lr": 0.1}, "gamma": 0.9}
OPTIMIZERS = [
    lambda: optim.Adam({"lr": 0.1}),
    lambda: optim.Adam({"lr": 0.1, "amsgrad": True, "weight_decay": 0.3, "maximize": True}),
    lambda: optim.Adam(lambda name: {"lr": 0.1 if name < "c" else 0.03, "foreach": name == "e"}),
    lambda: optim.Adam({"lr": torch.tensor(0.1)}, {"clip_norm": 3.0}),
    lambda: optim.AdamW({"lr": 0.1, "weight_decay": 0.5}),
    lambda: optim.SGD({"lr": 0.1, "momentum": 0.9, "dampening": 0.2}),
    lambda: optim.RMSprop({"centered": True, "momentum": 0.5}),
    lambda: optim.Adamax({}),
    lambda: optim.ClippedAdam({"lr": 0.1, "lrd": 0.9}),
    lambda: optim.ExponentialLR(dict(SCHEDULE)),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("make", OPTIMIZERS)
def test_joint_step_is_bit_identical(make, dtype, joint_steps):
    steps = [gradients(dtype) for _ in range(12)]
    for late in steps[:3]:  # This parameter then has a step count of its own.
        del late["b"]

    def run(cls):
        pyro.clear_param_store()
        svi = dictated(make(), cls)
        for grads in steps:
            svi.step(grads)
            getattr(svi.optim, "step", bool)()
        return everything(svi)

    assert_same(run(StableSVI), run(SVI))
    assert len(joint_steps) == 10


@pytest.mark.parametrize("how", ["hook", "global hook", "patch"])
def test_hooks_and_patches_still_run(how, joint_steps):
    feed(svi := dictated(), gradients())
    entry, calls = svi.optim.optim_objs[pyro.param("b").unconstrained()], []
    if how == "patch":
        entry.step = lambda: calls.append(entry)
    module = torch.optim.Optimizer.__module__
    register = {
        "hook": entry.register_step_post_hook,
        "global hook": __import__(module, fromlist=["_"]).register_optimizer_step_post_hook,
    }.get(how)
    handle = register and register(lambda optimizer, *_: calls.append(optimizer))
    try:
        feed(svi, gradients(), gradients())
    finally:
        handle and handle.remove()
    assert calls.count(entry) == 2 and not joint_steps


def test_profiler_and_a_patch_of_the_class_still_see_the_step(monkeypatch):
    feed(svi := dictated(optim.Adam({})), gradients(), gradients())
    with torch.autograd.profiler.profile() as profile:
        feed(svi, gradients())
    assert "Optimizer.step#Adam.step" in {event.name for event in profile.function_events}
    calls, step = [], torch.optim.Adam.step
    monkeypatch.setattr(torch.optim.Adam, "step", wraps(step)(lambda x: calls.append(step(x))))
    feed(svi, gradients())
    assert len(calls) == 1


def test_snapshots_share_what_has_not_moved_and_roll_back_all_the_same():
    svi = dictated(recovery=Recovery(snapshot_every=2))
    feed(svi, *({f"w{i}": 1.0} for i in (0, 1, 2, 3, 4, 0)))
    expected = everything(svi)
    feed(svi, {"w1": 1.0}, {"w2": 1.0})
    older, newer = svi._StableSVI__parts.guard.snapshots.snapshots
    assert newer.params["w3"] is older.params["w3"] and newer.params["w0"] != older.params["w0"]
    svi.rollback()
    assert_same(everything(svi), expected)


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize("size", [1000, 1_100_000])
def test_large_model_keeps_rounded_moments_in_one_snapshot(size, on_host):
    svi = dictated(recovery=Recovery(snapshot_every=2, on_host=on_host))
    states = []
    for _ in range(5):
        feed(svi, {"w": torch.randn(size), "small": torch.randn(3)})
        states.append(everything(svi))
    kept = [s["states"]["w"] for s in svi.state_dict()["guard"]["snapshots"]]
    is_large = size > 1_000_000
    assert (kept[0] is None) == is_large == (kept[1]["exp_avg"].dtype is torch.bfloat16)
    svi.rollback()
    assert_same(params(), states[3][0])
    assert_same(everything(svi)[1]["small"], states[3][1]["small"])
    assert_same(everything(svi)[1]["w"], states[3][1]["w"], 0.005 * is_large)
    svi.rollback()
    assert_same(params(), states[1][0])
    report = feed(svi, {"w": torch.full((size,), NAN)}, {"w": torch.randn(size)})
    assert report.applied and math.isfinite(report.groups["w"].param_norm)
