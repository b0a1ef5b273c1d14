"""Turn a kernel's report of its first bad element into a RangeError."""

import math
import struct

import numpy as np

from narrowcast._api.plans import ElementPlan
from narrowcast._api.results import Result
from narrowcast._api.scalars import Scalars
from narrowcast._arrays.library import Array
from narrowcast._arrays.numpy import NUMPY
from narrowcast._errors import RangeError
from narrowcast._kernels.elements import Convert
from narrowcast._kernels.operands import Scalar
from narrowcast._kernels.tiles import Stream
from narrowcast._spec.formats import FLOAT64


def run_checked(plan: ElementPlan, source: Array, result: Array, scalars: Scalars) -> None:
    library, work = plan.result.library, plan.work
    assert isinstance(work, Convert)
    if not plan.launch:
        return
    if library.address(source) == library.address(result):
        # The error quotes the input, which the kernel is about to replace.
        source = library.copy(source)
    # One 64-bit word. JAX has no such dtype unless it is asked to.
    report = library.full((2,), 0, library.dtype("int32"))
    plan.run((source, result, *scalars.arrays, report), scalars.numbers)
    if not (complement := int.from_bytes(library.read(report, 0, 8), "little")):
        return
    flat_index = ~complement & plan.launch.tiling.index.mask
    scale_bits = _scale_bits(work, scalars)
    value = _value_at(plan, work, source, flat_index, scale_bits.get("source_scale"))
    index = tuple(int(position) for position in np.unravel_index(flat_index, plan.shape))
    if any(not 0 < bits < 0x7F800000 for bits in scale_bits.values()):
        cause = "became NaN, because its scale is not positive and finite"
    elif math.isnan(value):
        cause = "is NaN"
    else:
        scaled = f"divided by {struct.unpack('<f', struct.pack('<I', scale_bits['scale']))[0]:g} " if work.scale else ""
        limits = f"{work.format.min:g} to {work.format.max:g}"
        cause = f"({value!r}) {scaled}overflows {work.format.name}, whose range is {limits}"
    raise RangeError(f"the value at index {index} {cause}", index, value)


def _scale_bits(work: Convert, scalars: Scalars) -> dict[str, int]:
    arrays, numbers = iter(scalars.arrays), iter(scalars.numbers)
    return {
        scale.name: int.from_bytes(scalars.library.read(next(arrays), 0, 4), "little")
        if scale.in_memory
        else next(numbers)
        for scale in (work.source_scale, work.scale)
        if scale
    }


def _value_at(plan: ElementPlan, work: Convert, source: Array, flat_index: int, scale_bits: int | None) -> float:
    """Fetch the eight codes around the element, since eight always fill whole bytes, and decode them on the host."""
    stream, columns = work.source, plan.shape[-1] if plan.shape else 1
    row, column = divmod(flat_index, columns)
    start, pitch = column // 8 * stream.stored_bits, stream.row_size(columns)
    fetched = plan.result.library.read(source, row * pitch + start, min(stream.stored_bits, pitch - start))
    scale = None if scale_bits is None else Scalar("source_scale", in_memory=True)
    decoding = Convert(stream, work.source_type, Stream("result", 64), FLOAT64, "nearest", "nonfinite", scale)
    values = np.empty(8)
    arrays = [np.frombuffer(fetched.ljust(stream.stored_bits, b"\0"), np.uint8), values]
    ElementPlan(decoding, (8,), Result(NUMPY, (8,), values.dtype), None).run(
        [*arrays, *[np.array(scale_bits or 0, np.uint32)] * bool(scale)], ()
    )
    return float(values[column % 8])
