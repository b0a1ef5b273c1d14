"""What the calls need of an array library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from narrowcast._backends.base import Team
from narrowcast._backends.device import HOST, META, Device

Array: TypeAlias = Any
"""A NumPy, torch, CuPy or JAX array."""
Shape: TypeAlias = tuple[int, ...]
QuickClaim: TypeAlias = Callable[[Sequence[Any], Sequence[Any]], bool]
"""Takes arrays to write, and a call's inputs, of which some may not be arrays. See `Library.quick_claim`."""


class Strip(NamedTuple):
    """Some rows of a weight, decoded."""

    rows: slice
    values: Array
    lift: float
    """How many times too large they are. It is 1 unless the library `multiplies_quickly`."""


def decline(outs: Sequence[Any], inputs: Sequence[Any]) -> bool:
    """The `QuickClaim` that leaves everything to the full checks."""
    return False


class Library(ABC):
    """One library on one device. There is one instance for each, so it can be part of a cache key."""

    name: str
    device: Device = HOST
    converts_results = False
    """Whether `deliver` has anything to do."""
    has_slices = True
    """Whether a slice of an array is a view, through which it can be written."""

    def __repr__(self) -> str:
        return f"{self.name} array on {self.device}"

    @property
    def holds_values(self) -> bool:
        return self.device != META

    @abstractmethod
    def address(self, array: Array) -> int: ...

    def stream(self) -> int | None:
        return None

    def team(self) -> Team | None:
        return None

    @abstractmethod
    def dtype(self, name: str) -> Any:
        """The dtype with one value to an element, or None if the library has none that is usable."""

    @abstractmethod
    def allocator(self, shape: Shape, dtype: Any) -> Callable[[], Array]:
        """A function that makes an uninitialised array."""

    @abstractmethod
    def full(self, shape: Shape, value: float, dtype: Any) -> Array:
        """Filled on the device, with no wait."""

    @abstractmethod
    def copy(self, array: Array) -> Array:
        """A contiguous one."""

    def padded(self, array: Array, shape: Shape) -> Array:
        """A new array of `shape`, with zeros after the end of each axis."""
        padded = self.full(shape, 0, array.dtype)
        padded[tuple(map(slice, array.shape))] = array
        return padded

    @abstractmethod
    def permute(self, array: Array, axes: Shape) -> Array: ...

    def multiplies_quickly(self, dtype: Any) -> bool:
        """Whether `multiply` is at its quickest in this 16-bit dtype. It always takes float32."""
        return False

    @abstractmethod
    def multiply(self, x: Array, strips: Iterable[Strip], bias: Array | None, out: Array) -> Array | None:
        """Fill the matrix `out` with `x @ weight.T + bias`. Without `has_slices`, return a new matrix instead."""

    @abstractmethod
    def read(self, array: Array, start: int, size: int) -> bytes:
        """Bytes of a contiguous array, after waiting for the stream."""

    @abstractmethod
    def claim(self, out: Array) -> None:
        """Raise ValueError unless `out` is contiguous and writable, and note that it is about to be written."""

    @abstractmethod
    def byte_strides(self, array: Array) -> Shape: ...

    def overlaps(self, out: Array, array: Array) -> bool:
        """Whether a contiguous `out` meets the span of another array of this library."""
        if 0 in array.shape or 0 in out.shape:
            return False
        reaches = [(length - 1) * stride for length, stride in zip(array.shape, self.byte_strides(array), strict=True)]
        start, out_start = self.address(array), self.address(out)
        first = start + sum(min(reach, 0) for reach in reaches)
        last = start + sum(max(reach, 0) for reach in reaches)
        return bool(first < out_start + out.nbytes and out_start < last + array.itemsize)

    def claim_all(self, outs: Sequence[Array], inputs: Sequence[Array]) -> None:
        """`claim` each of `outs`, and raise ValueError if one overlaps another, or an input."""
        for position, out in enumerate(outs):
            self.claim(out)
            if any(self.overlaps(out, other) for other in (*inputs, *outs[:position])):
                raise ValueError("the arrays of out must not overlap an input, or each other")

    def quick_claim(self, models: Sequence[Array]) -> QuickClaim:
        """A shortcut for later calls, given arrays that have passed every check as a call's `out`.

        It claims arrays that are just like them and overlap nothing, and returns True. In any doubt it returns False,
        and the full checks then name the fault, if there is one.
        """
        return decline

    def from_host(self, array: np.ndarray[Any, Any]) -> Array:
        """A host array as one that this library, if it is on the host, can take the address of."""
        return array

    def to_host(self, array: Array) -> Array:
        """The array's values, in an array on the host whose memory holds just them."""
        return array

    def deliver(self, result: Array) -> Array:
        """A finished result, as the caller's kind of array."""
        return result


Adopted: TypeAlias = tuple[Library, Array, Shape | None]
"""An array whose address can be taken, with its strides in bytes unless it is contiguous."""
Adopter: TypeAlias = Callable[[Any], Adopted]
