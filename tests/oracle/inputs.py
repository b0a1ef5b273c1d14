"""Inputs on which conversions go wrong, and formats that users might make. Arrays are shared, so they are read-only."""

from functools import cache

import numpy as np

from tests.oracle.blocks import Tiling, get_scheme, quantize
from tests.oracle.elements import cast
from tests.oracle.formats import float_format, get_format, int_format, values

USER_FORMATS = (
    float_format(1, 1, "finite"),
    float_format(1, 1, "ieee"),
    float_format(1, 2, "nan"),
    float_format(1, 6, "fnuz"),
    float_format(2, 2, "ieee"),
    float_format(3, 3, "nan"),
    float_format(3, 1, "fnuz"),
    float_format(6, 1, "ieee"),
    float_format(2, 5, "finite"),
    float_format(5, 2, "finite"),  # float16's layout, with numbers where that has infinity
    float_format(4, 3, "nan", 124),  # the least value is float32's least normal
    float_format(4, 3, "finite", -112),  # the top exponent is float32's
    float_format(2, 1, "ieee", -125),
    float_format(3, 2, "fnuz", 20),  # among float16's subnormals
    int_format(3),
    int_format(5, signed=False),
    int_format(8, fraction_bits=6),
    int_format(7, fraction_bits=126),
    int_format(6, fraction_bits=-122),
)


def _frozen(array):
    array.flags.writeable = False
    return array


def random_bytes(shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def random_patterns(count, dtype, seed=0):
    """Values of every magnitude, NaNs included."""
    dtype = get_format(dtype).dtype
    return random_bytes(count * dtype.itemsize, seed).view(dtype)


def normal(shape, dtype="float32", deviation=1.0, seed=0):
    return cast(np.random.default_rng(seed).normal(0, deviation, shape), dtype)


@cache
def every_code(dtype):
    """Every bit pattern of a type of 16 bits or less, dirty high bits included, shuffled so that lanes differ."""
    dtype = get_format(dtype).dtype
    return _frozen(np.random.default_rng(1).permutation(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype))


def grid(format):
    """The magnitudes of a format in order, from zero to two steps past the largest. For float32, a sample in pairs."""
    format = get_format(format)
    if format.bits > 16:
        edges = [0, 1, 2**23 - 1, 2**23, 0x3F7FFFFF, 0x3F800000, 0x7F7FFFFE]
        low = np.concatenate([edges, np.random.default_rng(2).integers(0, 0x7F7FFFFE, 2000)]).astype(np.uint32)
        magnitudes = values(np.concatenate([low, low + 1]).view(np.float32))
    else:
        magnitudes = np.abs(format.table[np.isfinite(format.table)])
    magnitudes = np.unique(np.append(magnitudes, 0))
    for _ in range(2):
        top = magnitudes[-1]
        if format.is_integer:
            step = 2.0**-format.fraction_bits
        else:
            step = 2.0 ** (max(np.frexp(top)[1] - 1, 1 - format.bias) - min(format.mantissa_bits, 23))
        magnitudes = np.append(magnitudes, top + step)
    return magnitudes


def with_neighbours(x, dtype):
    """`x` rounded to a wide `dtype`, with the values one step to either side, in both signs."""
    x = cast(x, dtype).reshape(-1)
    bits = x.view(f"u{x.itemsize}")
    bits = np.concatenate([bits - 1, bits, bits + 1])
    return np.concatenate([bits, bits ^ bits.dtype.type(1 << (8 * x.itemsize - 1))]).view(x.dtype)


@cache
def hard_values(dtype, format):
    """Every value of a 16-bit or narrower `dtype`. Of a wider one, those at and beside each boundary of `format`."""
    source = get_format(dtype)
    if source.bits <= 16:
        return every_code(dtype)
    random = np.random.default_rng(3)
    points = grid(format)
    ties = (points[:-1] + points[1:]) / 2
    boundaries = np.concatenate([points, ties])
    # One far bit, in each position, must be enough to break a tie.
    places = random.integers(8, source.mantissa_bits + 1, 4000)
    nudged = random.choice(boundaries, 4000) * (1 + random.choice([-1, 1], 4000) * 2.0**-places)
    gaps = random.integers(0, len(ties), 4000)
    between = points[gaps] + random.random(4000) * np.diff(points)[gaps]
    powers = np.ldexp(1.0, np.arange(1 - source.bias - source.mantissa_bits, source.bias + 1))
    inexact = np.concatenate([nudged, between]) * random.choice([-1, 1], 8000)
    parts = [
        with_neighbours(np.concatenate([boundaries, powers, [np.inf]]), dtype),
        cast(np.append(inexact, [np.nan, -np.nan]), dtype),
        random_patterns(4000, dtype),
    ]
    return _frozen(random.permutation(np.concatenate(parts)))


@np.errstate(all="ignore")
def hard_blocks(shape, scheme, dtype, *, moderate=False, seed=0):
    """An array whose blocks are by turns ordinary, full of ties, zero, subnormal, huge, NaN and infinite.

    `moderate` keeps the finite magnitudes close together, as a two-level or float16 scale needs to be exercised.
    """
    random = np.random.default_rng(seed)
    source, element, tiling = get_format(dtype), get_scheme(scheme).element, Tiling(scheme, shape)
    count = int(np.prod(tiling.scales_shape))
    highest = min(source.bias, 128)
    lowest = max(1 - source.bias - source.mantissa_bits, -152)
    kind = (np.arange(count) + seed) % 16
    power = random.integers(-9, 6, count)
    if not moderate:
        power = np.select(
            [kind == 1, kind == 2, kind == 3, kind >= 12],
            [
                lowest + random.integers(0, source.mantissa_bits + 12, count),
                highest - random.integers(0, 3, count),
                random.choice([-127, -126, -117] if highest > 15 else [-15, -14], count) + random.integers(0, 9, count),
                random.integers(lowest, highest, count),
            ],
            power,
        )

    # The largest magnitude of each block sits on or beside the thresholds of the scale rules, or anywhere.
    top = 2 * np.frexp(element.max)[0]
    thresholds = np.array([1, top, 2 - 2.0 ** -(element.mantissa_bits + 1), 2])
    step = 2.0 ** -min(source.mantissa_bits, 23)
    significand = random.choice(thresholds, count) + step * random.integers(-1, 2, count)
    significand = np.where(random.random(count) < 0.5, 1 + random.random(count), significand)
    significand = np.where(np.isin(kind, (4, 5, 15)), top, np.minimum(significand, 2 - step))

    points = grid(element)
    points = points[points <= element.max] / element.max
    ties = random.choice(np.append(points, (points[:-1] + points[1:]) / 2), shape)
    ties = ties * (1 + step * random.integers(-1, 2, shape))
    kinds = tiling.spread(kind)
    share = np.abs(random.normal(0, 0.35, shape))
    share = np.where(np.isin(kinds, (4, 5, 15)), ties, share)
    share = np.where(np.isin(kinds, (6, 14)), 2.0 ** random.uniform(lowest - power.max(initial=0), 0, shape), share)

    order = random.random(shape)
    marked = order == tiling.spread(tiling.cut(order).max(axis=(1, 2)))
    x = np.where(marked, 1, np.minimum(share, 1)) * tiling.spread(np.ldexp(significand, power))
    x = np.where((kinds == 7) | ((kinds == 8) & ~marked), 0, x)
    x = np.where(marked & (kinds == 9), np.nan, np.where(marked & (kinds == 10), np.inf, x))
    return cast(x * random.choice([-1, 1], shape), dtype)


@cache
def tied_blocks(scheme, count=150):
    """A column of float32 blocks on which the two best scales are so close that the order of summation decides.

    Each is found by bisecting between two random blocks that share their largest value and prefer different scales.
    """
    random = np.random.default_rng(4)
    rows, columns = get_scheme(scheme).block
    start, end = random.uniform(-1, 1, (2, count, rows * columns))
    start[:, 0] = end[:, 0] = 1
    amax = random.uniform(1, 2, (count, 1))
    if get_scheme(scheme).scale.kind == "e8m0":  # only here does the next power of two compete
        amax = random.uniform(1.7, 1.95, (count, 1))

    def blend(part):
        return (amax * (start + part * (end - start))).astype(np.float32)

    def choice(part):
        return values(quantize(blend(part).reshape(-1, columns), scheme, rule="best").scales)

    low = np.zeros((count, 1))
    first = choice(low)
    for halvings in range(1, 27):
        low = np.where(choice(low + 2.0**-halvings) == first, low + 2.0**-halvings, low)
    return _frozen(random.permuted(np.tile(blend(low), (8, 1)), axis=1).reshape(-1, columns))


@cache
def exp_arguments(dtype):
    """Specials, the edges of the range, those with subnormal results, and where the power of two changes."""
    limits, random = np.finfo(dtype), np.random.default_rng(5)
    vanishes, subnormal, overflows = np.log(np.float64([limits.smallest_subnormal, limits.tiny, limits.max]))
    steps = np.arange(2 * limits.maxexp + 2 * limits.nmant + 8) * np.log(2) / 2
    edges = np.concatenate([steps, np.arange(800), [vanishes, subnormal, overflows, limits.max, np.inf]])
    parts = [
        with_neighbours(edges, dtype),
        cast(random.uniform(vanishes - 2, overflows + 1, 3000), dtype),
        cast(random.uniform(vanishes - 2, subnormal, 1000), dtype),
        cast(random.normal(size=1000) * 2.0 ** random.uniform(-60, 0, 1000), dtype),
        random_patterns(1001, dtype),
    ]
    return _frozen(random.permutation(np.concatenate(parts)))
