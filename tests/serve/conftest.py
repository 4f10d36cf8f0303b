import pytest
from serve.servers import serving

import qarl


@pytest.fixture(scope="package")
def served(tiny_model):
    with serving(tiny_model()) as served:
        yield served


@pytest.fixture(scope="package")
def policy(tiny_model):
    return qarl.load(tiny_model(), calibration="none")
