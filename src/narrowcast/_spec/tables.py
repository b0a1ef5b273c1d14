"""Element formats whose codes index a table of values. They exist only inside schemes."""

from collections.abc import Iterable

import numpy as np

from narrowcast._spec.formats import TableFormat

TABLES: dict[str, TableFormat] = {}


def _table(name: str, numbers: Iterable[float]) -> TableFormat:
    values = tuple(float(np.float32(number)) for number in numbers)
    TABLES[name] = TableFormat(name, (len(values) - 1).bit_length(), max(values), min(values), values)
    return TABLES[name]


_NF4_NEGATIVE = (-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036)
_NF4_POSITIVE = (0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1)
NF4 = _table("nf4_table", (*_NF4_NEGATIVE, 0, *_NF4_POSITIVE))
"""bitsandbytes' quantiles of a normal distribution."""

_FP4_TWELFTHS = (0, 0.0625, 8, 12, 4, 6, 2, 3)
BITSANDBYTES_FP4 = _table("fp4_table", [sign * twelfths / 12 for sign in (1, -1) for twelfths in _FP4_TWELFTHS])
"""Despite its name, it is not E2M1."""

IQ4 = _table("iq4_table", (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
"""That of ggml's IQ4_NL and IQ4_XS."""
