import functools
import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Keep calibrations out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QARL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def public_data():
    """The folder of public problem sets."""
    folder = os.environ.get("QARL_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("QARL_DATA does not name the folder of public problem sets")
    return Path(folder)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Gives the folder of a tiny random model of a family. Tests share it, so copy it before changing it."""
    import tiny

    @functools.cache
    def folder(family="llama", **changes):
        return tiny.save(tmp_path_factory.mktemp(family), family, **changes)

    return folder


def pytest_generate_tests(metafunc):
    if "kernels" in metafunc.fixturenames:
        import backends

        metafunc.parametrize("kernels", backends.NAMES, indirect=True)


@pytest.fixture
def kernels(request):
    """Each backend in turn."""
    import backends

    return backends.make(request.param)
