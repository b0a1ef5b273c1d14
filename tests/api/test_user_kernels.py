"""`nc.kernel`. Expected values come from the oracle, from NumPy's IEEE arithmetic and from Python's integers."""

import math
import operator
from fractions import Fraction

import numpy as np
import pytest

import narrowcast as nc
from tests import oracle
from tests.api.harness import HOST, LIBRARIES, STOCHASTIC, matrix, only, record
from tests.oracle.inputs import (
    USER_FORMATS,
    every_code,
    hard_values,
    normal,
    random_bytes,
    random_patterns,
    with_neighbours,
)

LONG = ("int16", "uint16", "int32", "uint32", "int64", "uint64")
EVERY_KIND = ("cpu", "cpu-haswell", "webgpu", "cuda", "cuda-portable", "model-sm_90")


def call(backend, function, *arguments, **keywords):
    keywords = {name: backend.translate(value) for name, value in keywords.items()}
    result = nc.kernel(function)(*map(backend.translate, arguments), **keywords, **backend.options)
    return tuple(map(backend.get, result)) if isinstance(result, tuple) else backend.get(result)


def check(backend, function, arguments, expected):
    actual = call(backend, function, *arguments)
    assert isinstance(actual, tuple) == isinstance(expected, tuple)
    for got, wanted in zip(actual, expected, strict=True) if isinstance(expected, tuple) else [(actual, expected)]:
        oracle.assert_same(got, np.asarray(wanted), arguments[0])


def float32(x):
    return oracle.cast(x, "float32")


def float_pairs(dtype):
    """Every pair of some hard values, then unrelated values, then close ones, whose differences cancel."""
    hard = with_neighbours(np.array([0, 1, 3, 2.0**-126, 2.0**-75, 2.0**64, 2.0**127, np.inf]), dtype)
    left, right = (grid.ravel() for grid in np.meshgrid(hard, hard))
    return (
        np.concatenate([left, random_patterns(3000, dtype, 1), normal(3001, dtype, seed=1)]),
        np.concatenate([right, random_patterns(3000, dtype, 2), normal(3001, dtype, seed=2)]),
    )


def integers(dtype, seed=0):
    """The numbers beside each power of two, and random ones of every length."""
    if dtype == "bool":
        return random_bytes(1001, seed) > 127
    limits, random = np.iinfo(dtype), np.random.default_rng(seed)
    edges = [sign * 2**power + step for power in range(65) for step in (-1, 0, 1) for sign in (1, -1)]
    lengths = random.integers(0, limits.bits, 1001).astype(dtype)
    spread = random.integers(limits.min, limits.max, 1001, dtype, endpoint=True) >> lengths
    edges = np.array([edge for edge in edges if limits.min <= edge <= limits.max], dtype)
    return random.permutation(np.concatenate([edges, spread])[:1001])


def multiply_add(a, b, factor):
    return (a * factor + b).to("e4m3")


def test_decode_multiply_add_and_encode(backend):
    a, b = (codes.ravel()[:-3].astype(np.uint8) for codes in np.mgrid[:256, :256])
    with np.errstate(all="ignore"):
        expected = oracle.encode(oracle.decode(a, "e4m3") * np.float32(0.3) + oracle.decode(b, "e5m2"), "e4m3")
    check(backend, lambda a, b, c: multiply_add(a.view("e4m3"), b.view("e5m2"), c).view("uint8"), (a, b, 0.3), expected)


@matrix(on=EVERY_KIND, source=("float32", "float64"), cover=("source",))
@np.errstate(all="ignore")
def test_float_operators(backend, source):
    def operators(a, b):
        comparisons = a < b, a <= b, a > b, a >= b, a == b, a != b
        return a + b, a - b, a * b, a / b, a * b + a, -a, abs(a), 0.1 - a, 3 / a, *comparisons

    a, b = float_pairs(source)
    if backend.name == "webgpu" and source == "float64":
        with pytest.raises(nc.BackendError, match="no float64 arithmetic"):
            call(backend, operators, a, b)
        return
    check(backend, operators, (a, b), operators(a, b))
    ties = a == b
    least = np.where(ties, np.where(np.signbit(a), a, b), np.minimum(a, b))
    most = np.where(ties, np.where(np.signbit(a), b, a), np.maximum(a, b))
    check(backend, lambda a, b: (a.minimum(b), a.maximum(b)), (a, b), (least, most))


INTEGER_PAIRS = {
    ("int8", "uint8"): "int32",
    ("bool", "int16"): "int32",
    ("int32", "int32"): "int32",
    ("uint32", "uint16"): "uint32",
    ("uint32", "int32"): "int64",
    ("int64", "int64"): "int64",
    ("uint64", "uint8"): "uint64",
}


@matrix(on=EVERY_KIND, pair=INTEGER_PAIRS, thin=8)
def test_integer_operators_wrap_in_the_common_type(backend, pair):
    def operators(a, b):
        return a + b, a - b, a * b, -(a + b), abs(a - b), a & b, a | b, ~(a ^ b), 7 - a * b, a < b, a >= b, a == b

    a, b = integers(pair[0], 1), integers(pair[1], 2)
    left, right = a.astype(INTEGER_PAIRS[pair]), b.astype(INTEGER_PAIRS[pair])
    expected = (*operators(left, right), np.minimum(left, right), np.maximum(left, right))
    check(backend, lambda a, b: (*operators(a, b), a.minimum(b), a.maximum(b)), (a, b), expected)


@only(*EVERY_KIND)
@np.errstate(all="ignore")
def test_mixed_types_compute_in_float32(backend):
    half, brain, counts = random_patterns(1001, "f16"), random_patterns(1001, "bf16", 1), integers("int32")
    a, b, c = float32(half), float32(brain), float32(counts)
    expected = a + a, a * b, b + c, c / np.float32(3), c * np.float32(0.1), a < b, c > 0.5
    check(
        backend,
        lambda a, b, c: (a + a, a * b, b + c, c / 3, c * 0.1, a < b, c > 0.5),
        (half, brain, counts),
        expected,
    )


@only(*EVERY_KIND)
def test_logic_and_select(backend):
    def function(x, y, flags):
        inside = (x > -1) & (x < 1)
        mixed = ~inside | flags, True ^ flags, inside.select(flags, y > 0), inside == flags
        return *mixed, flags.select(x, y), inside.select(x, 0.1), flags.select(1, -1)

    x, y = normal(1001, "float16"), normal(1001, "float16", seed=1)
    flags = random_bytes(1001) % 3 * 64  # Any byte but zero is true.
    inside, true = (x > -1) & (x < 1), flags > 0
    mixed = ~inside | true, ~true, np.where(inside, true, y > 0), inside == true
    chosen = np.where(true, x, y), np.where(inside, float32(x), np.float32(0.1)), np.where(true, 1, -1).astype(np.int32)
    check(backend, function, (x, y, flags.view(bool)), mixed + chosen)


@matrix(on=EVERY_KIND, format=(*oracle.NARROW, *USER_FORMATS[:7]), thin=1)
def test_equality_by_value_and_by_code(backend, format):
    def function(a, b, format):
        a, b = a.view(format), b.view(format)
        return a == b, a != b, a.view("uint8") == b.view("uint8")

    a, b = (codes.astype(np.uint8) for codes in np.mgrid[:256, :256])
    equal = oracle.codes_equal(a, b, format)
    check(backend, function, (a, b, format), (equal, ~equal, oracle.codes_equal(a, b, format, bitwise=True)))


def test_equal_formats_are_compared_without_decoding():
    a, b = (every_code(name) for name in ("e4m3", "e5m2"))
    equal = nc.kernel(operator.eq)
    assert "f32" not in equal.ir(a, a) and "f32" in equal.ir(a, b)
    oracle.assert_same(equal(a, b), oracle.values(a) == oracle.values(b))


def values_of(source):
    """Hard values of any type. Floats lie at and beside the integers' ties and limits."""
    if source not in oracle.FORMATS:
        return integers(source)
    if oracle.get_format(source).bits <= 16:
        return every_code(source)[:4096] if source != "bfloat16" else every_code(source)[:8192]
    steps = np.add.outer(2.0 ** np.arange(-2, 66), [-1.5, -1, -0.5, 0, 0.5, 1.5]).ravel()
    return np.concatenate([with_neighbours(np.append(steps, np.inf), source), hard_values(source, "e4m3")[:2000]])


def to_integer(x, dtype, rounding):
    def one(number, bits):
        if isinstance(number, float) and not math.isfinite(number):
            return 0 if math.isnan(number) else limits.max if number > 0 else limits.min
        size, sign = abs(Fraction(number)), -1 if number < 0 else 1
        if rounding is STOCHASTIC:
            rounded = sign * math.floor(Fraction(math.floor(size * 2**16) + bits, 2**16))
        elif rounding == "nearest_away":
            rounded = sign * math.floor(size + Fraction(1, 2))
        else:
            rounded = {"nearest": round, "zero": math.trunc, "up": math.ceil, "down": math.floor}[rounding](sign * size)
        return min(max(rounded, limits.min), limits.max)

    limits, numbers = np.iinfo(dtype), x if x.dtype.name in LONG else oracle.values(x)
    return np.array(list(map(one, numbers.tolist(), oracle.random_bits(STOCHASTIC, x.size).tolist())), dtype)


SOURCES = ("bool", *LONG, "int8", "uint8", "int4", "float8_e5m2", "float8_e8m0fnu", "float4_e2m1fn", *oracle.WIDE)


@matrix(on=EVERY_KIND, source=SOURCES, thin=2)
def test_any_type_to_each_kind_of_type(backend, source):
    formats = ("float8_e4m3fn", "float8_e8m0fnu", "int8", "uint8", "int4", "uint2", USER_FORMATS[-3])

    def function(x):
        codes = (x.to(record(format)).view("uint8") for format in formats)
        return x.to(bool), *codes, *(x.to(name) for name in (*oracle.WIDE, *LONG))

    x = values_of(source)
    expected = (
        oracle.values(x) != 0,
        *(oracle.encode(x, format) for format in formats),
        *(oracle.cast(x, name) for name in oracle.WIDE),
        *(to_integer(x, name, "nearest") for name in LONG),
    )
    check(backend, function, (x,), expected)


@matrix(on=EVERY_KIND, source=("float32", "float64"), rounding=(*oracle.ROUNDINGS[1:], STOCHASTIC), thin=3)
def test_rounding_modes(backend, source, rounding):
    def function(x, rounding):
        narrow = (
            x.to("e5m2", rounding=rounding, overflow="nonfinite"),
            x.to("f16", rounding=rounding, overflow="saturate"),
        )
        return *narrow, *(x.to(name, rounding=rounding) for name in ("uint16", "int32", "int64"))

    x = values_of(source)
    expected = (
        oracle.cast(x, "e5m2", rounding=rounding, overflow="nonfinite"),
        oracle.cast(x, "f16", rounding=rounding, overflow="saturate"),
        *(to_integer(x, name, rounding) for name in ("uint16", "int32", "int64")),
    )
    check(backend, function, (x, rounding), expected)


@only(*LIBRARIES)
def test_numbers_scalars_and_seeds_are_read_at_each_call(backend):
    traces = []

    @nc.kernel
    def function(gain, x, shift, *, flip, rounding):
        traces.append(x)
        return ((-x if flip else x) * gain + shift).to("e4m3", rounding=rounding).view("uint8")

    x = normal((3, 77))
    for gain, shift, seed in ((0.1, 3, 1), (-7.0, -100, 2)):
        stochastic = nc.Stochastic(backend.put(np.array(seed)), 9)
        arguments = gain, backend.put(x), backend.put(np.array(shift, np.int8))
        result = function(*arguments, flip=True, rounding=stochastic, **backend.options)
        exact = -x * np.float32(gain) + np.float32(shift)
        oracle.assert_same(backend.get(result), oracle.encode(exact, "e4m3", rounding=oracle.Stochastic(seed, 9)))
    assert len(traces) == 1


@only("cpu", "webgpu", "cuda")
def test_results_that_depend_on_no_array(backend):
    x = np.zeros((2, 35), np.float32)
    expected = [
        np.full(x.shape, *fill) for fill in ((0.1, "f4"), (0.1, "f8"), (-(2**40), "i8"), (2, "i4"), (True, "?"))
    ]
    check(backend, lambda x, a, b: (a, a.to("float64"), b, 2, True), (x, 0.1, -(2**40)), tuple(expected))


@pytest.mark.parametrize(
    ("source", "number", "dtype"),
    [
        ("float64", 0.1, "float64"),
        ("float32", np.float64(0.1), "float32"),
        ("float32", 2**40 + 1, "float32"),
        ("uint32", 5, "uint32"),
        ("uint32", -5, "int64"),
        ("int32", 2**31, "int64"),
        ("int32", 2**40, "int64"),
        ("uint64", 2**63, "uint64"),
    ],
)
def test_a_number_suits_the_other_operand(source, number, dtype):
    x = np.arange(100, dtype=source)
    expected = x.astype(dtype) + np.array(number).astype(dtype)
    check(HOST, lambda x, given: (x + given, number + x), (x, number), (expected, expected))


@only(*LIBRARIES)
def test_every_shape_into_out_writes_no_more(backend):
    kernel = nc.kernel(lambda a, b: (a + b, a < b))
    for shape in [(), (0,), (2, 0, 3), (3, 5, 7), *((length,) for length in (*range(1, 70), 127, 128, 129, 8193))]:
        a, b = normal(shape, "float16"), normal(shape, seed=1)
        expected = np.asarray(a + b), np.asarray(a < b)
        outs, buffers = zip(*(backend.put_in_buffer(np.zeros_like(each), 256, 256) for each in expected), strict=True)
        results = kernel(backend.put(a), backend.put(b), out=outs, **backend.options)
        for result, out, buffer, wanted in zip(results, outs, map(backend.get, buffers), expected, strict=True):
            assert result is out and (buffer[:256] == 0xA5).all() and (buffer[-256:] == 0xA5).all()
            oracle.assert_same(backend.get(out), wanted)


def test_strided_inputs_threads_and_kernels_inside_kernels():
    double = nc.kernel(lambda x: x + x)
    x, row = normal((700, 500)).T, normal(700, seed=1)
    kernel = nc.kernel(lambda x, y, dtype: (double(x) * y).to(dtype))
    oracle.assert_same(kernel(x, np.broadcast_to(row, x.shape), np.dtype("f2")), oracle.cast(2 * x * row, "f16"))


@only("cpu", "webgpu", "cuda")
def test_ir_and_source(backend):
    kernel, x = nc.kernel(multiply_add), backend.put(normal(64))
    assert kernel.__name__ == "multiply_add"
    lowered = kernel.ir(x, x, 0.5, **backend.options)
    assert "load(" in lowered and "store(" in lowered and " cast(" not in lowered
    marker = {"cpu": "fmul <", "webgpu": "multiply_f32(", "cuda": "__global__"}[backend.name]
    assert marker in kernel.source(x, x, 0.5, **backend.options)


def test_every_operation_compiles_for_cuda():
    pytest.importorskip("cuda.bindings")
    from narrowcast._backends.cuda.compiler import compile_source, kernel_source
    from tests.backends.recording import cuda_schedule, lowered_kernels

    @nc.kernel
    def function(code, double, long, short, flag, gain):
        floats = abs(code * gain - double).minimum(short / 3), (code + long).to("e4m3"), double.to("int16")
        return *floats, flag.select(-long * short, 5).maximum(code.to("int64")), (code == code) & (double <= long)

    arrays = [np.zeros(64, dtype) for dtype in (oracle.get_format("e4m3").dtype, "f8", "i8", "i2", "?")]
    (kernel,) = lowered_kernels(cuda_schedule("sm_90"), lambda: function(*arrays, 0.5))
    assembly = compile_source(kernel_source(kernel), "sm_90", "PTX").decode()
    assert "cvt.rn.f16x2.e4m3x2" in assembly and "cvt.rn.satfinite.e4m3x2.f32" in assembly and "fma." not in assembly


X = np.ones(4, np.float32)


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda x: x if x > 0 else -x, TypeError, r"control flow.*\.select"),
        (lambda x: 0 < x < 1, TypeError, "control flow"),
        (lambda x: max(x, 0), TypeError, r"\.maximum"),
        (lambda x: [x for _ in range(x)], TypeError, "no Python value"),
        (lambda x: sum(x), TypeError, "no Python value"),
        (lambda x: x[0], TypeError, "cannot be indexed"),
        (lambda x: math.sqrt(x), TypeError, "no Python value"),
        (lambda x: np.where(x > 0, x, 0), TypeError, "another library"),
        (lambda x: X * x, TypeError, "as an argument"),
        (lambda x: x > 0 & x, TypeError, "brackets"),
        (lambda x: x.select(1, 2), TypeError, "needs a bool"),
        (lambda x: x.view("e4m3"), TypeError, "one size"),
        (lambda x: x.to("uint64") + -1, TypeError, "no integer type"),
        (lambda x: x + 2**64, ValueError, "64 bits"),
        (lambda x: x.to("float"), ValueError, "unknown format.*bool"),
        (lambda x: x.to("e4m3", rounding="odd"), ValueError, "rounding must be"),
        (lambda x: x.to("e4m3", rounding=nc.Stochastic(1)), TypeError, "as an argument"),
        (lambda x: x.to("e4m3", overflow="raise"), ValueError, "overflow must be"),
        (lambda x: x.to("int32", overflow="nonfinite"), ValueError, "overflow must be"),
        (lambda x: x.to(nc.IntFormat(3)), TypeError, r"view\('uint8'\)"),
        (lambda x: None, TypeError, "must return"),
        (lambda out: out, TypeError, "rename"),
    ],
)
def test_mistakes_in_the_function(function, kind, message):
    with pytest.raises(kind, match=message):
        nc.kernel(function)(X)


@pytest.mark.parametrize(
    ("arguments", "options", "kind", "message"),
    [
        ((X, X[:3]), {}, ValueError, "equal shapes"),
        ((X, X.astype(complex)), {}, TypeError, "complex"),
        ((X, [1, 2]), {}, TypeError, "make it an array"),
        ((1.0, 2.0), {}, TypeError, "at least one"),
        ((X, 1), {"out": X.copy()}, TypeError, "tuple of 2"),
        ((X, 1), {"out": (X.copy(), X)}, ValueError, "overlap"),
        ((X, 1), {"out": (X.copy(),) * 2}, ValueError, "overlap"),
        ((X, 1), {"out": (X.copy(), np.ones(4))}, ValueError, "shape and dtype"),
        ((X, 1), {"backend": "cuda"}, nc.BackendError, "on the host"),
    ],
)
def test_mistakes_in_the_call(arguments, options, kind, message):
    with pytest.raises(kind, match=message):
        nc.kernel(lambda a, b: (a + b, a - b))(*arguments, **options)


@only("webgpu")
def test_more_arrays_than_webgpu_binds(backend):
    from narrowcast._backends.webgpu.backend import _device

    most = _device().limits["max-storage-buffers-per-shader-stage"] - 1
    if most > 100:
        pytest.skip("this device has no limit within reach")
    check(backend, lambda *arrays: sum(arrays), [X] * (most - 1), X * (most - 1))
    with pytest.raises(nc.BackendError, match=f"{most} arrays at most"):
        call(backend, lambda *arrays: sum(arrays), *[X] * most)


@only("cpu-torch", "cuda")
def test_torch_arrays(backend):
    x, kernel = backend.put(X).requires_grad_(), nc.kernel(operator.add)
    assert not kernel(x, x).requires_grad
    with pytest.raises(TypeError, match="argument 2 must be a torch array"):
        kernel(x, X)
    with pytest.raises(TypeError, match=r"view\('uint8'\)"):
        nc.kernel(lambda x: x.to("e2m1"))(x)
