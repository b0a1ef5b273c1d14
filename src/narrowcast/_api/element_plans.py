"""The checks and the kernel description of each element call."""

from typing import Any

from narrowcast._api import arguments
from narrowcast._api.arguments import checked_overflow, checked_rounding, named_format
from narrowcast._api.plans import ElementPlan, planner
from narrowcast._api.results import Result
from narrowcast._api.streams import read_codes, written_stream
from narrowcast._arrays.library import Library, Shape
from narrowcast._codecs.packing import PACKINGS
from narrowcast._kernels.elements import Compare, Convert, Repack
from narrowcast._kernels.operands import Scalar, ValueType
from narrowcast._kernels.tiles import Stream
from narrowcast._spec.formats import FLOAT64, Format, FormatLike
from narrowcast._spec.numbers import checked_integer


def _convert(
    source: Stream, type: ValueType, result: Stream, format: Format, rounding: Any, overflow: Any, **rest: Any
) -> Convert:
    mode, seed = checked_rounding(rounding, format)
    return Convert(source, type, result, format, mode, checked_overflow(overflow, format), seed=seed, **rest)


def _values(dtype: Any) -> tuple[Stream, ValueType]:
    type = arguments.value_type(dtype)
    return Stream("source", type.bits), type


def _bytes(library: Library, shape: Shape) -> Result:
    return Result(library, shape, library.dtype("uint8"))


@planner
def plan_cast(
    library: Library, held: Any, shape: Shape, dtype: FormatLike, rounding: Any, overflow: Any, backend: Any
) -> ElementPlan:
    format = named_format("dtype", dtype)
    work = _convert(*_values(held), Stream("result", format.bits), format, rounding, overflow)
    return ElementPlan(work, shape, Result(library, shape, arguments.result_dtype(library, format)), backend)


@planner
def plan_encode(
    library: Library,
    held: Any,
    shape: Shape,
    format: FormatLike,
    packing: Any,
    scale: Scalar | None,
    rounding: Any,
    overflow: Any,
    backend: Any,
) -> ElementPlan:
    format = named_format("format", format, wide=False)
    result, result_shape = written_stream(shape, format.bits, packing)
    work = _convert(*_values(held), result, format, rounding, overflow, scale=scale)
    return ElementPlan(work, shape, _bytes(library, result_shape), backend)


@planner
def plan_decode(
    library: Library,
    held: Any,
    shape: Shape,
    format: FormatLike,
    dtype: FormatLike,
    packing: Any,
    count: Any,
    scale: Scalar | None,
    overflow: Any,
    backend: Any,
) -> ElementPlan:
    format, wide = named_format("format", format, wide=False), named_format("dtype", dtype, wide=True)
    source, shape = read_codes(held, tuple(shape), format, packing, count)
    source_scale = scale and scale._replace(name="source_scale")
    work = _convert(source, format, Stream("result", wide.bits), wide, None, overflow, source_scale=source_scale)
    return ElementPlan(work, shape, Result(library, shape, arguments.result_dtype(library, wide)), backend)


@planner
def plan_transcode(
    library: Library,
    held: Any,
    shape: Shape,
    source: FormatLike,
    target: FormatLike,
    source_packing: Any,
    count: Any,
    source_scale: Scalar | None,
    packing: Any,
    scale: Scalar | None,
    rounding: Any,
    overflow: Any,
    backend: Any,
) -> ElementPlan:
    source, target = named_format("source", source, wide=False), named_format("target", target, wide=False)
    stream, shape = read_codes(held, tuple(shape), source, source_packing, count, "source_packing")
    result, result_shape = written_stream(shape, target.bits, packing)
    work = _convert(stream, source, result, target, rounding, overflow, source_scale=source_scale, scale=scale)
    return ElementPlan(work, shape, _bytes(library, result_shape), backend)


def own_format(type: ValueType) -> Format:
    """The format of a result that keeps its input's dtype. Bools and long integers count as float64."""
    return type if isinstance(type, Format) else FLOAT64


@planner
def plan_round(
    library: Library,
    held: Any,
    shape: Shape,
    format: FormatLike,
    scale: Scalar | None,
    rounding: Any,
    overflow: Any,
    backend: Any,
) -> ElementPlan:
    source, type = _values(held)
    own = own_format(type)
    work = _convert(
        source,
        type,
        Stream("result", own.bits),
        named_format("format", format),
        rounding,
        overflow,
        scale=scale,
        back_to=own,
    )
    return ElementPlan(work, shape, Result(library, shape, arguments.result_dtype(library, own)), backend)


@planner
def plan_codes_equal(
    library: Library,
    held: tuple[Any, Any],
    shapes: tuple[Shape, Shape],
    format: FormatLike,
    packing: Any,
    count: Any,
    bitwise: Any,
    backend: Any,
) -> ElementPlan:
    format = named_format("format", format, wide=False)
    left, right = (
        read_codes(dtype, tuple(shape), format, packing, count) for dtype, shape in zip(held, shapes, strict=True)
    )
    if left.shape != right.shape:
        raise ValueError(f"a and b must have equal shapes, not {tuple(shapes[0])} and {tuple(shapes[1])}")
    work = Compare(left.stream._replace(name="left"), right.stream._replace(name="right"), None if bitwise else format)
    return ElementPlan(work, left.shape, Result(library, left.shape, library.dtype("bool")), backend)


@planner
def plan_pack(library: Library, held: Any, shape: Shape, bits: Any, packing: Any, backend: Any) -> ElementPlan:
    bits = checked_integer("bits", bits, 1, 8)
    source, shape = read_codes(held, tuple(shape), bits, None, None)
    result, result_shape = written_stream(shape, bits, arguments.one_of("packing", packing, PACKINGS))
    return ElementPlan(Repack(source, result), shape, _bytes(library, result_shape), backend)


@planner
def plan_unpack(
    library: Library, held: Any, shape: Shape, bits: Any, packing: Any, count: Any, backend: Any
) -> ElementPlan:
    bits = checked_integer("bits", bits, 1, 8)
    source, shape = read_codes(held, tuple(shape), bits, arguments.one_of("packing", packing, PACKINGS), count)
    return ElementPlan(Repack(source, Stream("result", bits)), shape, _bytes(library, shape), backend)
