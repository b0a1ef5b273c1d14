"""A block-scaled array."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from narrowcast import _hooks
from narrowcast._api.arguments import adopt_beside, checked_length
from narrowcast._api.dispatch import is_compiling, is_watched
from narrowcast._api.quantized_indexing import index_parts
from narrowcast._api.scalars import ANY_SCALE, scale_bits
from narrowcast._arrays.adoption import adopt_view, adopter_of
from narrowcast._arrays.library import Array, Shape
from narrowcast._arrays.transfers import move
from narrowcast._spec.dtypes import dtype_name
from narrowcast._spec.parts import PART_NAMES, check_swizzled, parts_of
from narrowcast._spec.rounding import is_array
from narrowcast._spec.schemes import SCHEMES, Scheme, get_scheme
from narrowcast._spec.serialization import read_scheme, spell_scheme

PartTypes: TypeAlias = tuple[tuple[str, Any, Shape], ...]
"""The name, dtype and shape of each array of a Quantized."""


def part_types(arrays: Mapping[str, Array]) -> PartTypes:
    return tuple([(name, array.dtype, array.shape) for name, array in arrays.items()])


def check_parts(scheme: Scheme, shape: Shape, types: PartTypes, swizzled: bool = False) -> None:
    """Raise unless arrays like these hold all that a kernel will read."""
    wanted = {part.name: part for part in parts_of(scheme)}
    given = [name for name, _, _ in types]
    for name in PART_NAMES:
        if (name in given) != (name in wanted):
            raise ValueError(f"{name} must be {'given' if name in wanted else 'None'} for {scheme}")
    for name, dtype, found_shape in types:
        dtypes, part_shape = wanted[name].accepted_dtypes, wanted[name].shape(scheme, shape, swizzled)
        if dtype_name(dtype) not in dtypes:
            raise TypeError(f"{name} must be {' or '.join(dtypes)} for {scheme}, not {dtype_name(dtype)}")
        if tuple(found_shape) != part_shape:
            raise ValueError(
                f"{name} must have shape {part_shape} for an array of shape {shape} under {scheme}, "
                f"not {tuple(found_shape)}"
            )


def checked_shape(shape: Sequence[int]) -> Shape:
    if not isinstance(shape, tuple | list):
        raise TypeError(f"shape must be a tuple of integers, not {shape!r}")
    if not shape:
        raise ValueError("shape must have at least one axis")
    return tuple(checked_length("each length in shape", length) for length in shape)


class Quantized:
    """Packed codes with their scales, as `quantize` returns them. It also wraps, and checks, bytes made elsewhere.

    `data` holds the codes, packed "lsb" along the last axis. `scales` has one entry for each block. `tensor_scale` is
    a 0-d float32 array for a two-level scheme, else None. `shape` counts values. If `swizzled`, `scales` is flat, as
    `swizzle_scales` gives it.

    `zero_points` and `offsets` have one entry for each block, and `super_scales` and `super_offsets` one for each 256
    columns. Each is None unless the scheme has it.
    """

    # Pickles and torch's files record this name, so it must outlast any move of the class.
    __module__ = "narrowcast"

    data: Array
    scales: Array
    scheme: Scheme
    shape: Shape
    tensor_scale: Array
    # Only a scheme that has such a part stores it, so that `Quantized(**vars(q))` makes an ordinary `q` again.
    zero_points: Array = None
    offsets: Array = None
    super_scales: Array = None
    super_offsets: Array = None
    swizzled: bool = False

    def __init__(
        self,
        data: Array,
        scales: Array,
        *,
        scheme: Scheme | str,
        shape: Sequence[int],
        tensor_scale: Any = None,
        swizzled: bool = False,
        zero_points: Array = None,
        offsets: Array = None,
        super_scales: Array = None,
        super_offsets: Array = None,
    ) -> None:
        arrays = data, scales, tensor_scale, zero_points, offsets, super_scales, super_offsets
        _check_and_fill(self, scheme, shape, dict(zip(PART_NAMES, arrays, strict=True)), swizzled)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a Quantized does not change: make a new one with another {name}")

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"a Quantized does not change, and needs its {name}")

    def __repr__(self) -> str:
        text = f"{_scheme_name(self.scheme)} {self.shape}{', swizzled' if self.swizzled else ''}"
        # As a pytree it may hold anything, such as JAX's tracers, which have no device.
        if all(hasattr(array, "device") for array in arrays_of(self).values()) and self.data is not None:
            text += f", on {self.device}, {self.nbytes} bytes"
        return f"<Quantized {text}>"

    @property
    def nbytes(self) -> int:
        """The size of all its arrays."""
        # A tensor's own `nbytes` fails on lengths that torch is tracing.
        return sum([math.prod(array.shape) * array.dtype.itemsize for array in arrays_of(self).values()])

    @property
    def device(self) -> Any:
        """Where its arrays are, in their library's own terms."""
        return self.data.device

    def to(self, device: Any) -> "Quantized":
        """The same bytes on a device of its library. Arrays that are there already are not copied.

        CuPy arrays go to "cpu" as NumPy arrays.
        """
        arrays = {name: move(array, device) for name, array in arrays_of(self).items()}
        return (
            self if arrays["data"] is self.data else unchecked_quantized(self.scheme, self.shape, arrays, self.swizzled)
        )

    def __getitem__(self, index: Any) -> "Quantized":
        """A view, by integers and slices on any axis but the last. Rows are cut only between blocks."""
        arrays = index_parts(self.scheme, self.shape, arrays_of(self), self.swizzled, index)
        return unchecked_quantized(self.scheme, (*arrays["data"].shape[:-1], self.shape[-1]), arrays, self.swizzled)

    def __getstate__(self) -> dict[str, Any]:
        state = {**arrays_of(self), "scheme": spell_scheme(self.scheme), "shape": self.shape}
        return {**state, "swizzled": True} if self.swizzled else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        arrays = {name: state.get(name) for name in PART_NAMES}
        _check_and_fill(self, read_scheme(state["scheme"]), state["shape"], arrays, state.get("swizzled", False))


def _scheme_name(scheme: Scheme) -> str:
    return next((name for name, named in SCHEMES.items() if named == scheme), repr(scheme))


def _fill(q: Quantized, scheme: Scheme, shape: Shape, arrays: Mapping[str, Array], swizzled: bool) -> None:
    # torch 2.11 can compile this, but not a write to `vars(q)`, nor a frozen dataclass with its own `__init__`.
    store = object.__setattr__
    store(q, "scheme", scheme)
    store(q, "shape", shape)
    store(q, "tensor_scale", None)
    if swizzled:
        store(q, "swizzled", True)
    for name, array in arrays.items():
        store(q, name, array)


def _check_and_fill(
    q: Quantized, scheme: Scheme | str, shape: Sequence[int], given: dict[str, Any], swizzled: Any
) -> None:
    """`given` has None for a part that is absent, and may have a number for the tensor scale."""
    if is_compiling() or _is_watched(given["data"]):
        scheme, shape, arrays = _hooks.torch_routing().traced_parts(scheme, shape, given, swizzled)
        _fill(q, scheme, shape, arrays, swizzled)
        return
    scheme, shape = get_scheme(scheme), checked_shape(shape)
    for name in ("data", "scales"):
        if not hasattr(given[name], "dtype"):
            raise TypeError(f"{name} must be an array, not {type(given[name]).__name__}")
    library, _, _ = adopt_view(given["data"])
    arrays = {name: array for name, array in given.items() if array is not None}
    if (number := given["tensor_scale"]) is not None and not is_array(number):
        scale_bits("tensor_scale", number, ANY_SCALE)
        arrays["tensor_scale"] = library.deliver(library.full((), float(number), library.dtype("float32")))
    for name, array in arrays.items():
        if name != "data":
            adopt_beside(name, array, library, "data")
    check_parts(scheme, shape, part_types(arrays), check_swizzled(scheme, swizzled))
    _fill(q, scheme, shape, arrays, swizzled)


def unchecked_quantized(scheme: Scheme, shape: Shape, arrays: Mapping[str, Array], swizzled: bool = False) -> Quantized:
    """A Quantized from each part's array. It skips the constructor's checks, which `dequantize` makes in any case."""
    q = object.__new__(Quantized)
    _fill(q, scheme, shape, arrays, swizzled)
    return q


def arrays_of(q: Quantized) -> dict[str, Array]:
    """The array of each part that `q` has, in the order of `PART_NAMES`."""
    arrays = {}
    for name in PART_NAMES:
        if (array := getattr(q, name)) is not None:
            arrays[name] = array
    return arrays


def introduce(kind: type) -> None:
    """Make Quantized known to the library of this kind of array, as the first call on one does."""
    adopter_of(kind)
    is_watched[kind]


def _is_watched(array: Array) -> bool:
    test = is_watched[type(array)]
    return test is not None and test(array)


is_watched[Quantized] = lambda q: _is_watched(q.data)
