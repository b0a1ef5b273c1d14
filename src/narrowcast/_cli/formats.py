"""narrowcast formats."""

from collections.abc import Mapping

import click
import numpy as np

from narrowcast._cli.output import print_table, say
from narrowcast._spec.formats import (
    ALIASES,
    E8M0,
    FORMATS,
    FloatFormat,
    Format,
    get_format,
    is_narrow,
    least_positive,
)
from narrowcast._spec.parts import parts_of
from narrowcast._spec.schemes import Scheme


@click.command()
@click.argument("name", required=False)
def formats(name: str | None) -> None:
    """List the formats and schemes, one scheme, or one format's codes."""
    from narrowcast._checkpoint.gguf.mixes import MIXES
    from narrowcast._checkpoint.tensors.scheme_names import CHECKPOINT_SCHEMES

    if name and (scheme := CHECKPOINT_SCHEMES.get(name.lower())):
        _print_schemes({name.lower(): scheme})
        return
    chosen = list(FORMATS.values()) if name is None else [get_format(name)]
    headings = ("Format", "Aliases", "Specials", "Bits", "Exponent", "Mantissa", "Bias", "Least > 0", "Min", "Max")
    print_table(headings, map(_limits, chosen), text_columns=3)
    if name is None:
        say()
        _print_schemes(CHECKPOINT_SCHEMES)
        say()
        say(f"A .gguf file takes: {', '.join(MIXES)}")
    elif is_narrow(chosen[0]):
        say()
        _print_codes(chosen[0])


def _limits(format: Format) -> tuple[object, ...]:
    specials, *fields = _fields(format)
    limits = (f"{value:.6g}" for value in (least_positive(format), format.min, format.max))
    return format.name, ", ".join(ALIASES[format.name]), specials, format.bits, *fields, *limits


def _fields(format: Format) -> tuple[object, ...]:
    """The specials, the exponent bits, the mantissa bits and the bias. Integers have none."""
    if isinstance(format, FloatFormat):
        return format.specials, format.exponent_bits, format.mantissa_bits, format.bias
    if format == E8M0:
        return "nan", 8, 0, 127
    return "", "", "", ""


def _block_text(scheme: Scheme) -> str:
    if scheme.block is None:
        return "tensor"
    rows, columns = scheme.block
    return "row" if scheme.block == (1, -1) else f"{rows}x{columns}"


def _scale_text(scheme: Scheme) -> str:
    formats = {part.name: part.format.name for part in parts_of(scheme)}
    levels = [formats[name] for name in ("scales", "tensor_scale", "super_scales") if name in formats]
    further = [name.replace("_", " ") for name in ("zero_points", "offsets") if name in formats]
    return ", ".join([" x ".join(levels), *further])


def _print_schemes(schemes: Mapping[str, Scheme]) -> None:
    from narrowcast._checkpoint.convert.encodings import layouts_for

    rows = (
        (
            name,
            scheme.element.name,
            _block_text(scheme),
            _scale_text(scheme),
            ", ".join(layouts_for(scheme)),
        )
        for name, scheme in schemes.items()
    )
    print_table(("Scheme", "Element", "Block", "Scale", "Layouts"), rows, text_columns=5)


def _print_codes(format: Format) -> None:
    from narrowcast._api.elements import decode

    values = decode(np.arange(2**format.bits, dtype=np.uint8), format, dtype="float64").tolist()
    rows = ((f"0x{code:02X}", f"{code:0{format.bits}b}", repr(value)) for code, value in enumerate(values))
    print_table(("Code", "Bits", "Value"), rows, text_columns=2)
