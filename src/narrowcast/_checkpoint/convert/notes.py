"""Putting Python's warnings into the report."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

# The warning filters belong to the whole process, and two threads would restore each other's.
_LOCK = threading.Lock()


@contextmanager
def warnings_into(notes: list[str]) -> Iterator[None]:
    with _LOCK, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    notes += (str(warning.message) for warning in caught if warning.category is UserWarning)
