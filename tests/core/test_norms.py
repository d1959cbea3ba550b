"""Norms and clipping, against values worked out by hand."""

import math

import pyro
import pytest
import torch
from pyro import optim
from pytest import approx

from pyro_stable import ClippedAdam, StableSVI
from pyro_stable.core import norms
from tests.support.assertions import assert_same, params
from tests.support.models import INF, NAN, T, dictated, feed


@pytest.fixture(
    params=["tiny", "pooled", "one by one", "as on a GPU", "without private names"], autouse=True
)
def norm_path(request, monkeypatch):
    """Run each test on every way in which norms are computed."""
    if request.param != "tiny":
        monkeypatch.setattr(norms, "TINY_LIMIT", 0)
    if request.param not in ("tiny", "pooled"):
        monkeypatch.setattr(norms, "POOL_LIMIT", 0 if request.param == "one by one" else 2)
    if request.param == "as on a GPU":  # This runs those branches. tests/cuda uses a real one.
        monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
        monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    if request.param == "without private names":
        for name in ("_fused_adam_", "_foreach_copy_", "_foreach_mul_", "_foreach_addcmul_"):
            monkeypatch.delattr(torch, name)
        monkeypatch.delattr(torch._C._nn, "flatten_dense_tensors")


@pytest.mark.parametrize("make", [ClippedAdam, optim.ClippedAdam, optim.DCTAdam])
def test_norms_before_and_after_the_clamp(make):
    grads = {"net$$$a.weight": [30.0, -40.0], "net$$$a.bias": [10.0, 0.0], "b": [3.0, 4.0]}
    report = feed(dictated(make({"lr": 0.5, "clip_norm": 10.0})), grads)
    expected = (math.sqrt(2600), math.sqrt(300), 0.5, 40, 0.5 * math.sqrt(3))
    assert report.groups["net.a"] == approx(expected)
    assert report.groups["b"] == approx((5, 5, 0, 4, 0.5 * math.sqrt(2)))
    assert (report.raw_norm, report.effective_norm) == approx((math.sqrt(2625), math.sqrt(325)))
    assert (report.step, report.applied, report.reason, report.lr_scale) == (0, True, None, 1)


def test_clip_norm_limits_entries_not_the_norm():
    report = feed(dictated(ClippedAdam({"weight_decay": 5.0})), torch.full((10_000,), 50.0))
    assert report.groups["w"][:4] == approx((5000, 1000, 1, 50))


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")  # in Pyro 1.9.1's own DCTAdam
def test_dct_adam_clips_a_copy():
    pyro.param("w", torch.zeros(3))._pyro_subsample = {-1: T([0, 1])}
    report = feed(dictated(optim.DCTAdam({"subsample_aware": True})), [30.0, 40.0, 0.0])
    assert report.effective_norm == approx(math.sqrt(200))


def test_clipping_in_a_step_hook_is_measured():
    feed(svi := dictated(optim.SGD({"lr": 0.1})), 4.0)
    ((param, entry),) = svi.optim.optim_objs.items()
    entry.register_step_pre_hook(lambda *_: param.grad.data.div_(2) and None)
    assert feed(svi, 4.0).groups["w"][:2] == (4, 2)


def test_global_clip_keeps_the_direction():
    report = feed(dictated(optim.SGD({"lr": 1.0}), clip_global_norm=1), {"a": 30.0, "b": 40.0})
    assert (report.raw_norm, report.effective_norm) == approx((50, 1))
    assert_same(params(), {"a": T(-0.6), "b": T(-0.8)}, 1e-6)


def test_global_clip_comes_before_the_clamp():
    report = feed(dictated(ClippedAdam({"clip_norm": 3.5}), clip_global_norm=5), [30.0, 40.0])
    assert report.groups["w"][:3] == approx((50, math.hypot(3, 3.5), 0.5))


def test_shared_gradient_buffer_is_scaled_once():
    def loss(*_):
        a, b = pyro.param("a", torch.zeros(2)), pyro.param("b", torch.zeros(2))
        return ((a.unsqueeze(0) + b.unsqueeze(0)) * T([[3.0, 4.0]])).sum()

    svi = StableSVI(None, None, optim.SGD({"lr": 1.0}), loss, clip_global_norm=math.sqrt(2))
    svi.step()
    svi.step()
    assert svi.last.raw_norm == approx(5 * math.sqrt(2))
    assert_same(params(), {"a": T([-1.2, -1.6]), "b": T([-1.2, -1.6])}, 1e-6)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        (torch.float32, 1e30),
        (torch.float32, 1e-30),
        (torch.float64, 1e200),
        (torch.float64, 1e-200),
        (torch.float16, 15_000.0),
        (torch.complex64, 1.0),
    ],
)
def test_norms_neither_overflow_nor_vanish(dtype, size):
    grad = T([3 * size, -4 * size], dtype=dtype)
    report = feed(dictated(optim.SGD({"lr": 0.0})), grad)
    exact = approx((5 * size, 5 * size, 0, 4 * size), rel=1e-3, abs=0)
    assert report.applied
    assert report.groups["w"][:4] == exact


def test_global_clip_of_a_huge_gradient():
    assert feed(dictated(clip_global_norm=1e-9), [3e37, 4e37]).effective_norm == approx(
        1e-9, rel=1e-6, abs=0
    )


def test_long_float32_vector_is_accurate():
    grad = torch.randn(3_000_001) + 1
    assert feed(dictated(), grad).raw_norm == approx(grad.double().norm().item(), rel=1e-6)


def test_sparse_duplicates_are_summed_first():
    table = torch.nn.Embedding(3, 1, sparse=True)
    svi = StableSVI(
        None, None, optim.SGD({"lr": 1.0}), lambda *_: pyro.module("t", table)(T([1, 1])).sum()
    )
    svi.step()
    assert svi.last.groups["t.weight"][:4] == (2, 2, 0, 2)


def test_two_transfers_however_many_tensors(monkeypatch):
    transfers, to_host = [], norms._to_host
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    monkeypatch.setattr(norms, "_to_host", lambda x: transfers.append(x) or to_host(x))
    grads = {f"p{i}": 20 * torch.randn(9000) for i in range(9)}
    feed(dictated(ClippedAdam({}), clip_global_norm=5000), grads, grads, grads)
    assert len(transfers) == 2 * 3


def test_nan_is_not_hidden_by_inf(quiet):
    report = feed(dictated(groups=1), {"a.x": INF, "a.y": NAN, "b": 2.0})
    assert math.isnan(report.raw_norm)
    assert math.isnan(report.groups["a"].max_abs)
    assert report.groups["b"] == (2, 0, 0, 2, 0)
    assert report.effective_norm == 0
