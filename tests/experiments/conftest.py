import pytest

from experiments import jobs, measure


@pytest.fixture
def empty(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "RESULTS", tmp_path / "results")
    for module in (jobs, measure):
        monkeypatch.setattr(module, "WORK", tmp_path / "work")
