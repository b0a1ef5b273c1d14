import os

import pytest

# JAX would take three quarters of the GPU's memory when it starts.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture
def forget_compiled_code():
    pytest.importorskip("torch").compiler.reset()
