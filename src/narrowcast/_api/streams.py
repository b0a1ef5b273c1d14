"""How an array of codes is laid out in bytes, given its packing."""

from typing import Any, NamedTuple

from narrowcast._api.arguments import checked_length, one_of
from narrowcast._arrays.library import Shape
from narrowcast._codecs.packing import PACKINGS
from narrowcast._kernels.tiles import Stream
from narrowcast._spec.dtypes import PAIRED_FLOAT4, dtype_name
from narrowcast._spec.formats import FORMATS, Format, built_in_name


def written_stream(shape: Shape, bits: int, packing: str | None, name: str = "packing") -> tuple[Stream, Shape]:
    """The stream of a result, and its shape in bytes if it is packed."""
    if packing is None:
        return Stream("result", bits), shape
    if one_of(name, packing, PACKINGS, " or None") == "interleaved" and bits != 4:
        raise ValueError(f"{name}='interleaved' is for 4-bit codes, not {bits}-bit ones")
    if not shape:
        raise ValueError(f"a 0-d array cannot be packed: give it an axis, or leave {name} out")
    stream = Stream("result", bits, packing, 4 if packing == "interleaved" else 1)
    return stream, (*shape[:-1], stream.row_size(shape[-1]))


class Codes(NamedTuple):
    stream: Stream
    shape: Shape
    """Counted in values."""


def read_codes(
    dtype: Any, shape: Shape, format: Format | int, packing: str | None, count: int | None, name: str = "packing"
) -> Codes:
    """Check an array of codes of a format, or of so many bits."""
    bits, held = format if isinstance(format, int) else format.bits, dtype_name(dtype)
    own = None if isinstance(format, int) else built_in_name(format)
    if held == PAIRED_FLOAT4 and (own == "float4_e2m1fn" or format == 4):
        if packing not in (None, "lsb"):
            raise ValueError(f"{held} is always packed 'lsb', so {name} cannot be {packing!r}")
        held, packing = "uint8", "lsb"
    typed = held == own or (own is None and isinstance(format, int) and held in FORMATS and FORMATS[held].bits == bits)
    words = held in ("uint32", "int32") and packing is not None
    if not (held in ("uint8", "int8") or words or (typed and (packing is None or bits == 8))):
        accepted = "uint8, int8, uint32 or int32" if packing else f"uint8 or int8{f', or {own}' if own else ''}"
        raise TypeError(f"{'packed ' if packing else ''}codes must be {accepted}, not {held}")
    if count is not None:
        count = checked_length("count", count)
    stream = written_stream(shape, bits, packing, name)[0]._replace(name="source")
    if packing is None:
        if count is not None and shape[-1:] != (count,):
            raise ValueError(
                f"count={count} needs a {name}: without one, an array of shape {shape} has one code to a byte"
            )
        return Codes(stream, shape)
    stream = stream._replace(row_multiple=4) if words else stream
    size = shape[-1] * (4 if words else 1)
    if size % stream.row_multiple:
        raise ValueError(f"{name}='interleaved' needs rows of whole 32-bit words, and these have {size} bytes")
    if count is not None and stream.row_size(count) != size:
        raise ValueError(f"count={count} packs to {stream.row_size(count)} bytes a row, but the rows have {size}")
    return Codes(stream, (*shape[:-1], size * 8 // bits if count is None else count))
