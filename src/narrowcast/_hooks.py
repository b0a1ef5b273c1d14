"""How `_api` reaches `_torch`, which is built on it, and which must not be imported unless torch is in use."""

from collections.abc import Callable
from typing import Any

torch_routing: Callable[[], Any]
"""Returns the module `_torch.routing`. The package's `__init__` sets it."""
