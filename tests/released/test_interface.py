"""Programs that were written for the release keep working."""

import pytest
from released import program
from released.stored import recorded


@pytest.mark.usefixtures("among_fixtures")
@pytest.mark.parametrize("part", program.PARTS)
def test_a_released_program_runs_and_finds_every_key_and_default(part):
    found = part()
    for source, keys in recorded()["interface"][part.__name__].items():
        assert set(keys) - set(found[source]) == set(), f"missing from {source}"
