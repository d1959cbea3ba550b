"""What can be tried of other devices on a CPU. tests/cuda has the rest."""

import math

import pyro
import torch

from pyro_stable import ClippedAdam
from pyro_stable.core import norms
from tests.support.models import NAN, T, dictated, feed


def test_guard_follows_its_parameters_and_not_the_default_device(quiet):
    grads = [torch.randn(10_000) for _ in range(25)] + [torch.full((10_000,), NAN)] * 4
    pyro.param("w", torch.zeros(10_000))
    with torch.device("meta"):
        feed(svi := dictated(ClippedAdam({})), *grads)
        assert svi.counts["rollbacks"] == 1
        svi.load_state_dict(svi.state_dict())


def test_nan_wins_where_the_largest_magnitude_drops_it(monkeypatch, quiet):
    monkeypatch.setattr(norms, "POOL_LIMIT", 0)
    monkeypatch.setattr(norms, "_cpu_max_abs", lambda t: float(t.nan_to_num().abs().max()))
    report = feed(dictated(), T([0.0, NAN]))
    assert not report.applied
    assert math.isnan(report.raw_norm)
