"""The Quantized that a call returns: a new one, or the caller's `out`."""

from operator import attrgetter
from typing import Any

from narrowcast._api.arguments import adopt_beside
from narrowcast._api.quantized import Quantized, arrays_of, check_parts, part_types, unchecked_quantized
from narrowcast._api.results import result_of
from narrowcast._arrays.library import Library, QuickClaim, Shape, decline
from narrowcast._kernels.blocks.quantize import Quantize
from narrowcast._spec.formats import get_format
from narrowcast._spec.parts import parts_of
from narrowcast._spec.rounding import is_array
from narrowcast._spec.schemes import Scheme

_new, _store = object.__new__, object.__setattr__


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
        parts = parts_of(work.scheme)
        self._buffers = [work.buffer_of(part.name) for part in parts]
        self._arrays_of = attrgetter(*(part.name for part in parts))
        self._allocators = []
        for part, buffer in zip(parts, self._buffers, strict=True):
            result = result_of(library, part.shape(work.scheme, shape, self._swizzled), get_format(part.dtype))
            self._allocators.append((part.name, buffer, result.allocate))
        self._attributes = vars(unchecked_quantized(work.scheme, shape, {}, self._swizzled))
        self._checked_types: Any = None
        self._quick_claim: QuickClaim = decline

    def allocate(self, operands: dict[str, Any]) -> Quantized:
        """A new one, whose arrays are put among the operands."""
        # All at once, since to set each attribute past `Quantized.__setattr__` would take as long as a launch.
        attributes = self._attributes.copy()
        for name, buffer, allocate in self._allocators:
            attributes[name] = operands[buffer] = allocate()
        q: Quantized = _new(Quantized)
        _store(q, "__dict__", attributes)
        return q

    def deliver(self, q: Quantized) -> Quantized:
        """What `allocate` returned, once it is written, as the caller's kind of arrays."""
        if not self._library.converts_results:
            return q
        arrays = {name: self._library.deliver(array) for name, array in arrays_of(q).items()}
        return unchecked_quantized(self._scheme, self._shape, arrays, self._swizzled)

    def take(self, out: Any, operands: dict[str, Any], inputs: list[Any], tensor_scale: Any = None) -> None:
        """Check `out`, and put its arrays among the operands. `inputs` are as the caller gave them."""
        check_quantized_fit(out, self._scheme, self._shape, self._swizzled)
        # To quantize again with the same tensor scale is natural, and the kernel writes the value that it read.
        if tensor_scale is not None and tensor_scale is not out.tensor_scale:
            inputs = [*inputs, tensor_scale]
        arrays = self._arrays_of(out)
        if not self._quick_claim(arrays, inputs):
            self._check_and_claim(out, inputs)
        for position, buffer in enumerate(self._buffers):
            operands[buffer] = arrays[position]

    def _check_and_claim(self, out: Quantized, inputs: list[Any]) -> None:
        library, arrays = self._library, arrays_of(out)
        for name, array in arrays.items():
            adopt_beside(f"out.{name}", array, library, "the input")
        # Checked again, because torch lets a tensor's shape change in place.
        if (types := part_types(arrays)) != self._checked_types:
            check_parts(self._scheme, self._shape, types, self._swizzled)
            self._checked_types = types
        library.claim_all(list(arrays.values()), [given for given in inputs if is_array(given)])
        self._quick_claim = library.quick_claim(list(arrays.values()))
