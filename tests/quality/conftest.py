import functools

import pytest

from tests.checkpoint.conftest import converted, decoded, smollm2  # noqa: F401

pytest.importorskip("torch")
pytest.importorskip("transformers")


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a tiny model, by its name. Tests must not change it."""
    from tests.quality import models

    return functools.cache(lambda name: models.save(name, tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """About 20,000 characters of prose and code."""
    import argparse
    import inspect

    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(inspect.getsource(argparse)[:20_000], encoding="utf-8")
    return path
