"""How packages reach those that are built on them, and that must not be imported unless torch is in use."""

from collections.abc import Callable
from typing import Any

torch_routing: Callable[[], Any]
"""Returns the module `_torch.routing`. The package's `__init__` sets it."""

calibrator_class: Callable[[], Any]
"""Returns `_quality.calibration.Calibrator`, or raises if its extra is missing. The package's `__init__` sets it."""
