"""The Quantized that a call returns: a new one, or the caller's `out`."""

from typing import Any

from narrowcast._api.arguments import adopt_beside
from narrowcast._api.quantized import Quantized, arrays_of, check_parts, part_types, unchecked_quantized
from narrowcast._api.results import result_of
from narrowcast._arrays.library import Library, Shape
from narrowcast._kernels.blocks.quantize import Quantize
from narrowcast._spec.formats import get_format
from narrowcast._spec.parts import parts_of
from narrowcast._spec.rounding import is_array
from narrowcast._spec.schemes import Scheme


def check_quantized_fit(out: Any, scheme: Scheme, shape: Shape, swizzled: bool) -> None:
    if not isinstance(out, Quantized):
        raise TypeError(f"out must be a Quantized, not {type(out).__name__}")
    if out.scheme is not scheme and out.scheme != scheme:
        raise ValueError(f"out must have the result's scheme, {scheme}, not {out.scheme}")
    if out.shape != shape:
        raise ValueError(f"out must have the result's shape, {shape}, not {out.shape}")
    if out.swizzled != swizzled:
        raise ValueError(f"out must have swizzled={swizzled}, as the call has, not {out.swizzled}")


class QuantizedResult:
    def __init__(self, library: Library, work: Quantize, shape: Shape) -> None:
        self._library, self._scheme, self._shape = library, work.scheme, shape
        self._swizzled = work.swizzled is not None
        self._buffers = [(part.name, work.buffer_of(part.name)) for part in parts_of(work.scheme)]
        self._allocators = []
        for part in parts_of(work.scheme):
            result = result_of(library, part.shape(work.scheme, shape, self._swizzled), get_format(part.dtype))
            self._allocators.append((work.buffer_of(part.name), result.allocate))
        self._checked_types: Any = None

    def allocate(self, operands: dict[str, Any]) -> None:
        for buffer, allocate in self._allocators:
            operands[buffer] = allocate()

    def deliver(self, operands: dict[str, Any]) -> Quantized:
        deliver, arrays = self._library.deliver, {}
        for name, buffer in self._buffers:
            arrays[name] = deliver(operands[buffer])
        return unchecked_quantized(self._scheme, self._shape, arrays, self._swizzled)

    def take(self, out: Any, operands: dict[str, Any], inputs: list[Any], tensor_scale: Any = None) -> None:
        """Check `out`, and put its arrays among the operands. `inputs` are as the caller gave them."""
        library = self._library
        check_quantized_fit(out, self._scheme, self._shape, self._swizzled)
        arrays = arrays_of(out)
        for name, array in arrays.items():
            adopt_beside(f"out.{name}", array, library, "the input")
        # Checked again, because torch lets a tensor's shape change in place.
        if (types := part_types(arrays)) != self._checked_types:
            check_parts(self._scheme, self._shape, types, self._swizzled)
            self._checked_types = types
        others = [given for given in inputs if is_array(given)]
        # To quantize again with the same tensor scale is natural, and the kernel writes the value that it read.
        if tensor_scale is not out.tensor_scale and is_array(tensor_scale):
            others.append(tensor_scale)
        library.claim_all(list(arrays.values()), others)
        for name, buffer in self._buffers:
            operands[buffer] = arrays[name]
