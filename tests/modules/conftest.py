import pytest

import narrowcast as nc
from tests.checkpoint.conftest import converted as converted
from tests.checkpoint.conftest import smollm2 as smollm2
from tests.frameworks.conftest import forget_compiled_code as forget_compiled_code


@pytest.fixture(autouse=True)
def one_thread():
    """A model makes thousands of small calls. Beside other test processes, each would wait for a thread's core."""
    torch = pytest.importorskip("torch")
    ours, torchs = nc.get_num_threads(), torch.get_num_threads()
    nc.set_num_threads(1)
    torch.set_num_threads(1)
    yield
    nc.set_num_threads(ours)
    torch.set_num_threads(torchs)
