"""Arrays of codes: which dtypes and shapes a packing allows, and how a kernel is to walk them."""

from typing import NamedTuple

from narrowcast._api.arguments import checked_length, one_of
from narrowcast._api.inputs import ArrayType
from narrowcast._arrays.library import Shape
from narrowcast._codecs.packing import PACKINGS
from narrowcast._kernels.buffers import Buffer
from narrowcast._spec.dtypes import PAIRED_FLOAT4, dtype_name
from narrowcast._spec.formats import E2M1, FORMATS, Format, built_in_name

_WORD_BYTES = 4
_BYTES, _WORDS = ("uint8", "int8"), ("uint32", "int32")


class Codes(NamedTuple):
    buffer: Buffer
    shape: Shape


def _buffer(name: str, shape: Shape, bits: int, packing: str | None, argument: str) -> Buffer:
    """`argument` is what the call names its packing."""
    if packing is None:
        return Buffer(name, bits)
    if one_of(argument, packing, PACKINGS, " or None") == "interleaved" and bits != 4:
        raise ValueError(f"{argument}='interleaved' is for 4-bit codes, not {bits}-bit ones")
    if not shape:
        raise ValueError(f"a 0-d array cannot be packed: give it an axis, or leave {argument} out")
    return Buffer(name, bits, packing, row_multiple=_WORD_BYTES if packing == "interleaved" else 1)


def result_codes(shape: Shape, bits: int, packing: str | None) -> Codes:
    """The codes of an array of `shape`. Their own shape counts bytes."""
    buffer = _buffer("result", shape, bits, packing, "packing")
    return Codes(buffer, shape if packing is None else (*shape[:-1], buffer.row_size(shape[-1])))


def _check_dtype(held: str, format: Format | int, packing: str | None) -> None:
    if isinstance(format, int):
        own, bits = None, format
        is_own_dtype = held in FORMATS and FORMATS[held].bits == bits
    else:
        own, bits = built_in_name(format), format.bits
        is_own_dtype = held == own
    if held in _BYTES or (held in _WORDS and packing is not None):
        return
    # A format's own dtype has one code to a byte.
    if is_own_dtype and (packing is None or bits == 8):
        return
    if packing:
        raise TypeError(f"packed codes must be uint8, int8, uint32 or int32, not {held}")
    raise TypeError(f"codes must be uint8 or int8{f', or {own}' if own else ''}, not {held}")


def source_codes(
    array: ArrayType, format: Format | int, packing: str | None, count: int | None, argument: str = "packing"
) -> Codes:
    """Check an array of codes of a format, or of so many bits. The result's shape counts values."""
    held, shape = dtype_name(array.dtype), array.shape
    bits = format if isinstance(format, int) else format.bits
    if held == PAIRED_FLOAT4 and format in (E2M1, 4):
        if packing not in (None, "lsb"):
            raise ValueError(f"{held} is always packed 'lsb', so {argument} cannot be {packing!r}")
        held, packing = "uint8", "lsb"
    _check_dtype(held, format, packing)
    if count is not None:
        count = checked_length("count", count)
    buffer = _buffer("source", shape, bits, packing, argument)
    if packing is None:
        if count is not None and shape[-1:] != (count,):
            raise ValueError(
                f"count={count} needs a {argument}: without one, an array of shape {shape} has one code to a byte"
            )
        return Codes(buffer, shape)
    row_size = shape[-1]
    if held in _WORDS:
        buffer, row_size = buffer._replace(row_multiple=_WORD_BYTES), row_size * _WORD_BYTES
    if row_size % buffer.row_multiple:
        raise ValueError(f"{argument}='interleaved' needs rows of whole 32-bit words, and these have {row_size} bytes")
    if count is None:
        count = row_size * 8 // bits
    elif buffer.row_size(count) != row_size:
        raise ValueError(f"count={count} packs to {buffer.row_size(count)} bytes a row, but the rows have {row_size}")
    return Codes(buffer, (*shape[:-1], count))
