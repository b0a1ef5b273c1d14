"""`overflow="raise"`: a kernel's report of its first bad element becomes a RangeError."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from narrowcast._api.element_plans import ElementPlan
from narrowcast._api.inputs import ArrayType
from narrowcast._api.results import Result
from narrowcast._arrays.library import Array
from narrowcast._arrays.numpy import NUMPY
from narrowcast._backends.base import Operands
from narrowcast._codecs.scales import INFINITY
from narrowcast._errors import RangeError
from narrowcast._kernels.buffers import Buffer
from narrowcast._kernels.elementwise.convert import Convert
from narrowcast._kernels.operands import Scalar
from narrowcast._spec.formats import FLOAT64
from narrowcast._spec.numbers import float32_value


class RaisingPlan(ElementPlan):
    work: Convert

    def __init__(self, work: Convert, inputs: Mapping[str, ArrayType], *others: Any) -> None:
        super().__init__(work, inputs, *others)
        self._is_view = inputs["source"].strides is not None
        if self.launch:
            self._index_mask = self.launch.tiling.index.mask
            self._run_kernel, self.run = self.run, self._run_and_check

    def _run_and_check(self, operands: Operands) -> None:
        library, source = self.result.library, operands["source"]
        if self._in_place and library.address(source) == library.address(operands["result"]):
            # The error quotes the input, which the kernel is about to replace.
            source = library.copy(source)
        # One 64-bit word. JAX has no such dtype unless it is asked to.
        report = library.full((2,), 0, library.dtype("int32"))
        operands = {**operands, "source": source, "report": report}
        self._run_kernel(operands)
        if complement := int.from_bytes(library.read(report, 0, 8), "little"):
            operands["source"] = library.copy(source) if self._is_view else source
            raise self._error(~complement & self._index_mask, operands)

    def _error(self, flat_index: int, operands: Operands) -> RangeError:
        format = self.work.format
        factor_bits, divisor_bits = (self._bits(scale, operands) for scale in (self.work.source_scale, self.work.scale))
        value = self._value_at(operands["source"], flat_index, factor_bits)
        index = tuple(int(position) for position in np.unravel_index(flat_index, self.shape))
        if any(bits is not None and not 0 < bits < INFINITY for bits in (factor_bits, divisor_bits)):
            cause = "became NaN, because its scale is not positive and finite"
        elif math.isnan(value):
            cause = "is NaN"
        else:
            scaled = "" if divisor_bits is None else f"divided by {float32_value(divisor_bits):g} "
            cause = f"({value!r}) {scaled}overflows {format.name}, whose range is {format.min:g} to {format.max:g}"
        return RangeError(f"the value at index {index} {cause}", index, value)

    def _bits(self, scale: Scalar | None, operands: Operands) -> int | None:
        if scale is None:
            return None
        if scale.in_memory:
            return int.from_bytes(self.result.library.read(operands[scale.name], 0, 4), "little")
        return int(operands[scale.name])

    def _value_at(self, source: Array, flat_index: int, factor_bits: int | None) -> float:
        """Fetch the eight codes around the element, since eight fill whole bytes, and decode them on the host."""
        buffer = self.work.source
        columns = self.shape[-1] if self.shape else 1
        row, column = divmod(flat_index, columns)
        size, row_size = buffer.stored_bits, buffer.row_size(columns)
        start = column // 8 * size
        fetched = self.result.library.read(source, row * row_size + start, min(size, row_size - start))
        operands: dict[str, Any] = {"source": np.frombuffer(fetched.ljust(size, b"\0"), np.uint8)}
        factor = None
        if factor_bits is not None:
            # In memory, so that a bad one acts as NaN.
            factor = Scalar("factor", in_memory=True)
            operands["factor"] = np.array(factor_bits, np.uint32)
        decoding = Convert(buffer, self.work.source_type, Buffer("result", 64), FLOAT64, "nearest", "nonfinite", factor)
        plan = ElementPlan(decoding, {}, (8,), Result(NUMPY, (8,), np.dtype(np.float64)), None)
        return float(plan.execute(operands, None, None)[column % 8])
