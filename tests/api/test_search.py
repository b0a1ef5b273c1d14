"""`rule="best"` may screen its candidates by estimates. It must still choose as the exact sums do."""

import numpy as np

from tests import oracle
from tests.api.harness import matrix
from tests.api.layouts import lay_out
from tests.oracle import Scheme
from tests.oracle.inputs import grid, normal, tied_blocks

SCHEMES = (
    "nvfp4",
    "mxfp4",
    "mxint8",
    "int4_group",
    "fp8_group",
    Scheme("e2m1", (1, 16), "e4m3"),
    Scheme("e3m2", (1, 32), "bfloat16"),
    Scheme("e5m2", (1, 24), "float16"),
    Scheme("int4", (8, 16), "float16"),
)


def close_calls(scheme):
    """Blocks at and on both sides of a tie between two scales, at every distance from it."""
    tied = tied_blocks(scheme)
    random = np.random.default_rng(0)
    rows = oracle.get_scheme(scheme).block[0]
    distances = np.repeat(2.0 ** random.uniform(-24, -10, (len(tied) // rows, 1)), rows, axis=0)
    return np.concatenate([tied, tied * (1 + distances * random.normal(size=tied.shape))]).astype(np.float32)


def exact_ties(scheme):
    """Blocks of a few of the format's own values, or midpoints, which several scales store equally well."""
    record, random = oracle.get_scheme(scheme), np.random.default_rng(1)
    points = grid(record.element)
    points = points[points <= record.element.max]
    shape = (256 * record.block[0], record.block[1])
    values = random.choice(np.append(points, (points[:-1] + points[1:]) / 2), shape) * random.choice([-1, 1], shape)
    is_kept = random.random(shape) < 2.0 ** random.uniform(-7, 0, (shape[0], 1))
    constant = np.broadcast_to(values[:, :1], shape)
    return np.concatenate([values * is_kept, constant]).astype(np.float32)


@np.errstate(over="ignore", under="ignore")
def at_every_magnitude(blocks, scheme):
    """The blocks, each times a power of two from among the subnormals up to the largest."""
    rows = oracle.get_scheme(scheme).block[0]
    powers = np.repeat(np.arange(len(blocks) // rows) % 278 - 150, rows)[:, None]
    return np.ldexp(blocks, powers.astype(np.int32))


def hard_choices(scheme):
    """In rows of eight blocks, so that one step holds sure blocks beside unsure ones."""
    rows, columns = oracle.get_scheme(scheme).block
    moderate = np.concatenate([close_calls(scheme), exact_ties(scheme), normal((1200 * rows, columns))])
    blocks = np.concatenate([moderate, at_every_magnitude(moderate, scheme)]).reshape(-1, rows, columns)
    blocks = np.random.default_rng(2).permutation(blocks)
    return blocks.reshape(-1, 8, rows, columns).swapaxes(1, 2).reshape(-1, 8 * columns)


@matrix(scheme=SCHEMES, layout=("dense", "transposed"), thin=0.6)
def test_close_calls_ties_and_extreme_blocks(backend, scheme, layout):
    options = {"tensor_scale": 2.0**-6} if oracle.get_scheme(scheme).two_level else {}
    backend.check("quantize", lay_out(hard_choices(scheme), layout), scheme, rule="best", **options)


@matrix(on=("cpu", "cpu-haswell", "cuda"), source=("float32", "bfloat16"))
def test_extreme_tensor_scales(backend, source):
    # Without a tensor scale these are ties, and one that is a power of two keeps them so.
    blocks = np.concatenate([close_calls(SCHEMES[5]), exact_ties("nvfp4")]).reshape(-1, 128)
    for power in (-117, -100, -81, -79, -30, 0, 30, 79, 81, 117):
        for shift in (-14, -7, 0, 8):
            x = oracle.cast(np.ldexp(blocks.astype(np.float64), power + shift), source)
            backend.check("quantize", x, "nvfp4", rule="best", tensor_scale=2.0**power)
