import functools

import pytest

from tests.checkpoint.conftest import smollm2  # noqa: F401 (a fixture)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of one of `models.MODELS`. Tests share it, and must not change it."""
    from tests.gguf import models

    return functools.cache(lambda name: models.save(name, tmp_path_factory.mktemp("model")))
