import pytest
from episodes import agents

import qarl


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    return agents.save(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="session")
def policy(agent):
    return qarl.load(agent, calibration="none")
