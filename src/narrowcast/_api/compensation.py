"""Launching the kernel of error-compensated rounding. Calibration supplies the linear algebra around it."""

from narrowcast._api.plans import cached, prepare
from narrowcast._arrays.library import Library
from narrowcast._backends.base import Run
from narrowcast._backends.selection import select_backend
from narrowcast._kernels.blocks.compensation import RoundPanel
from narrowcast._spec.schemes import Scheme


@cached
def plan_panel(library: Library, scheme: Scheme, rows: int) -> Run:
    """For a weight of so many rows. `RoundPanel` lists the operands."""
    backend = select_backend(None, library.device)
    return prepare(backend, library, backend.schedule.round_panel(RoundPanel(scheme), rows))
