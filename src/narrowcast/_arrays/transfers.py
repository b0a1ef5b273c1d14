"""Moving arrays to another device, or from NumPy to another library.

Each library's adapter has `find_device`, which reads what a user calls a device, and `move` and `from_numpy`, which
take its result. They copy no array that is in place already. The device need not be one that has a back end.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from narrowcast._arrays.adoption import adapter_name
from narrowcast._arrays.library import Array

LIBRARIES = ("numpy", "torch", "cupy", "jax")


def _adapter(library: str) -> Any:
    return importlib.import_module(f"narrowcast._arrays.{library}")


def move(array: Array, device: Any) -> Array:
    adapter: Any
    if hasattr(array, "is_cuda"):
        # An import statement, because `torch.compile` cannot read `importlib`.
        from narrowcast._arrays import torch as adapter
    else:
        adapter = _adapter(adapter_name(type(array)) or "numpy")
    return adapter.move(array, adapter.find_device(device))


def importer(library: str, device: Any) -> Callable[[Array], Array]:
    """A function that hands a NumPy array, whose dtype may be tagged, to a library. None is its default device."""
    try:
        importlib.import_module(library)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"library={library!r} needs that package: install it ({error})", name=library
        ) from None
    adapter = _adapter(library)
    return functools.partial(adapter.from_numpy, device=None if device is None else adapter.find_device(device))
