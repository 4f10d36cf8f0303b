import pytest
from released.stored import unpack


@pytest.fixture
def among_fixtures(tmp_path, monkeypatch):
    """Work in a fresh copy of the fixtures."""
    unpack(tmp_path)
    monkeypatch.chdir(tmp_path)
