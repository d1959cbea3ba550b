"""Files that a released commit wrote still open, and their runs go on as they did then."""

import json
import pickle
import shutil

import dill
import pytest
import torch

from pyro_stable import Diagnosis, Recovery, read_log
from pyro_stable.checkpoint.schema import to_cpu_primitives
from pyro_stable.checkpoint.version_1 import upgrade_checkpoint
from pyro_stable.logs import format as fmt

from .helpers import ROOT, assert_same
from .stored_runs import LAST_STEP, SAVED_AT, Baselines, PyroLoop, SharedOptimizer, TorchLoop

pytestmark = pytest.mark.usefixtures("quiet")
FIXTURES = ROOT / "tests/fixtures"
OUTCOMES = json.loads((FIXTURES / "outcomes_v1.json").read_text())


def assert_goes_on_as_released(run):
    outcome = run.train(SAVED_AT, LAST_STEP).outcome()
    assert_same(outcome, OUTCOMES[type(run).__name__], 1e-4)  # another CPU may round differently


@pytest.mark.parametrize("build", [Baselines, SharedOptimizer])
def test_checkpoint(build):
    (run := build()).svi.load(FIXTURES / f"{build.__name__}_v1.pt")
    assert_goes_on_as_released(run)


@pytest.mark.parametrize("build", [Baselines, SharedOptimizer])
def test_nothing_is_lost_when_it_is_saved_again_in_the_current_format(build):
    if build is Baselines and torch.__version__ < "2.13":
        pytest.skip("an older torch adds keys of its own to the state of a scheduler")
    (run := build()).svi.load(path := FIXTURES / f"{build.__name__}_v1.pt")
    old, state = torch.load(path, weights_only=True), run.svi.state_dict()
    assert_same({**state, "monitors": None}, to_cpu_primitives(upgrade_checkpoint(old)))
    assert [fmt.encode(report) for report in run.svi.history] == old["journals"][0]["history"]
    (run := build()).svi.load_state_dict(state)
    assert_goes_on_as_released(run)


def test_log_is_continued(tmp_path):
    log = shutil.copy(FIXTURES / "Baselines_v1.jsonl", tmp_path / "run.jsonl")
    (run := Baselines(log=log)).svi.load(FIXTURES / "Baselines_v1.pt")
    assert_goes_on_as_released(run)
    assert list(read_log(log)) == run.svi.history


@pytest.mark.parametrize("build", [TorchLoop, PyroLoop])
@pytest.mark.parametrize("again", [False, True])
def test_pickled_optimizer(build, again):
    run, pickler = build(), dill if build is PyroLoop else pickle
    stored = pickler.loads((FIXTURES / f"{build.__name__}_v1.pickle").read_bytes())
    run.net, run.reporter = pickler.loads(pickler.dumps(stored)) if again else stored
    assert_goes_on_as_released(run)


def test_pickled_reports_diagnosis_and_settings():
    reports, diagnosis, recovery = pickle.loads((FIXTURES / "values_v1.pickle").read_bytes())
    assert [report.step for report in reports] == list(range(10))
    assert isinstance(diagnosis, Diagnosis) and diagnosis.problems[0].site == "y"
    assert recovery == Recovery(patience=5)
