"""Fixtures that run one test on every back end. tests/api/harness.py holds the back ends themselves."""

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.api.harness")

from tests.api.harness import BACKENDS  # noqa: E402 (must follow the registration)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Each back end in turn, with its environment in force. `matrix` and `only` choose among them."""
    chosen = BACKENDS[request.param]
    if chosen.absence:
        pytest.skip(chosen.absence)
    with chosen.selected():
        yield chosen


@pytest.fixture
def small_strips(monkeypatch):
    """With many rows of `x`, `linear` then decodes even a small weight in several strips."""
    monkeypatch.setattr("narrowcast._api.linear_strips._STRIP_BYTES", {"cpu": 2**15, "cuda": 2**15})
