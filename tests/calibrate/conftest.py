import functools

import pytest
from calibrate.outliers import save_with_outliers


@pytest.fixture(scope="session")
def outlier_model(tmp_path_factory):
    @functools.cache
    def folder(family="qwen2", **changes):
        return save_with_outliers(tmp_path_factory.mktemp(family), family, **changes)

    return folder
