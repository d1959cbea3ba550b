"""These tests use the real libraries. ``make test-libraries`` installs them and runs the tests."""

import warnings

import pytest


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They advise on workers and GPUs, and we cause faults.
        yield
