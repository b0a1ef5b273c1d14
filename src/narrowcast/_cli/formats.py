"""narrowcast formats."""

from collections.abc import Mapping

import click
import numpy as np

from narrowcast._cli.output import print_table, say
from narrowcast._spec.formats import (
    ALIASES,
    FORMATS,
    FloatFormat,
    Format,
    get_format,
    is_narrow,
    least_positive,
)
from narrowcast._spec.schemes import Scheme


@click.command()
@click.argument("name", required=False)
def formats(name: str | None) -> None:
    """List the formats and schemes, one scheme, or one format's codes."""
    from narrowcast._checkpoint.tensors.scheme_names import TARGET_SCHEMES

    if name and (scheme := TARGET_SCHEMES.get(name.lower())):
        _print_schemes({name.lower(): scheme})
        return
    chosen = list(FORMATS.values()) if name is None else [get_format(name)]
    headings = ("Format", "Aliases", "Specials", "Bits", "Exponent", "Mantissa", "Bias", "Least > 0", "Min", "Max")
    print_table(headings, map(_limits, chosen), text_columns=3)
    if name is None:
        say()
        _print_schemes(TARGET_SCHEMES)
    elif is_narrow(chosen[0]):
        say()
        _print_codes(chosen[0])


def _limits(format: Format) -> tuple[object, ...]:
    specials, *fields = (
        (format.specials, format.exponent_bits, format.mantissa_bits, format.bias)
        if isinstance(format, FloatFormat)
        else ("nan", 8, 0, 127)
        if format.min > 0
        else ("", "", "", "")
    )
    limits = (f"{value:.6g}" for value in (least_positive(format), format.min, format.max))
    return format.name, ", ".join(ALIASES[format.name]), specials, format.bits, *fields, *limits


def _print_schemes(schemes: Mapping[str, Scheme]) -> None:
    from narrowcast._checkpoint.convert.encodings import layouts_for

    rows = (
        (
            name,
            scheme.element.name,
            {None: "tensor", (1, -1): "row"}.get(scheme.block) or "x".join(map(str, scheme.block or ())),
            scheme.scale.name + " x float32" * scheme.two_level,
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
