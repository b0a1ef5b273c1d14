import importlib.util
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.checkpoint.conftest import converted, decoded, smollm2, source

__all__ = ["converted", "decoded", "smollm2", "source"]


def _call_auto_round(name, arguments, options):
    return getattr(importlib.import_module("tests.layouts.auto_round_peer"), name)(*arguments, **options)


@pytest.fixture(scope="package")
def auto_round():
    """Calls a function of auto_round_peer.py by its name."""
    if not importlib.util.find_spec("auto_round"):
        pytest.skip("auto-round is not installed")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield lambda name, *arguments, **options: process.submit(_call_auto_round, name, arguments, options).result()
