"""`quantize` inside users' kernels gives the bytes of `quantize` of the same value."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import narrowcast as nc
from tests import oracle
from tests.api.harness import HOST, LIBRARIES, ROUNDINGS, STOCHASTIC, assert_same, matrix, only
from tests.api.kernel_functions import FUNCTIONS, arguments_for, evaluated, quantizing, rms_norm, silu_gate
from tests.api.layouts import lay_out
from tests.api.test_blocks import RULES, takes
from tests.api.test_quantize_options import EVERY_SCHEME, WITH_MANY_SCALES
from tests.oracle.inputs import hard_blocks, normal

EXAMPLES = Path(__file__).parents[2] / "examples"
SHAPES = {"regular": (32, 1024), "ragged": (2, 37, 203), "vector": (333,), "long": (3, 70_001)}


def check(backend, function, arguments, scheme, **options):
    expected = oracle.quantize(evaluated(function, *arguments), scheme, **options)
    backend.check_into_dirty_out(expected, quantizing(function), *arguments, scheme=scheme, **options)


@matrix(on=("cpu", "cuda"), scheme=EVERY_SCHEME, cover=("scheme",))
def test_each_scheme_after_a_norm(backend, scheme):
    check(backend, rms_norm, arguments_for(normal(SHAPES["ragged"], "bfloat16")), scheme)


@matrix(name=FUNCTIONS, scheme=EVERY_SCHEME, rule=RULES, shape=SHAPES, where=takes, thin=0.008)
def test_any_function_scheme_and_rule(backend, name, scheme, rule, shape):
    for x in (normal(SHAPES[shape], "float16", 3), hard_blocks(SHAPES[shape], scheme, "float16")):
        check(backend, FUNCTIONS[name], arguments_for(x), scheme, rule=rule)


@matrix(scheme=("mxfp4", "nvfp4", "fp8_group", "fp8_channel"), source=("float64", *oracle.WIDE[:3]), thin=0.25)
def test_hard_blocks_beside_a_reduction(backend, scheme, source):
    """With a reduction among the results, the blocks are encoded by the kernel that walks whole rows."""
    options = {"tensor_scale": 0.013} if scheme == "nvfp4" else {}
    kernel = nc.kernel(lambda x: (nc.quantize(x, scheme, **options), x.to("float32").max()))
    x = hard_blocks(SHAPES["regular"], scheme, source)
    expected = oracle.quantize(x, scheme, **options), evaluated(lambda x: x.to("float32").max(), x)
    backend.check_into_dirty_out(expected, kernel, x)


@matrix(
    name=("affine", "rms_norm"),
    scheme=WITH_MANY_SCALES,
    axis=(-1, -2),
    layout=("dense", "sliced", "transposed"),
    shape=("regular", "ragged"),
    thin=0.025,
)
def test_axis_swizzled_and_stochastic_rounding(backend, name, scheme, axis, layout, shape):
    x, *others = arguments_for(normal(SHAPES[shape], "float16"))
    options = {"axis": axis, "swizzled": True, "rounding": STOCHASTIC}
    kernel = nc.kernel(
        lambda *arrays, scheme, rounding: nc.quantize(
            FUNCTIONS[name](*arrays), scheme, axis=axis, swizzled=True, rounding=rounding
        )
    )
    expected = oracle.quantize(evaluated(FUNCTIONS[name], x, *others), scheme, **options)
    backend.check_into_dirty_out(expected, kernel, lay_out(x, layout), *others, scheme=scheme, rounding=STOCHASTIC)


@matrix(on=("cpu", "cuda"), rounding=ROUNDINGS[1:-1], thin=0.5)
def test_rounding_modes(backend, rounding):
    check(backend, rms_norm, arguments_for(normal(SHAPES["ragged"])), "mxfp4", rounding=rounding)


@matrix(
    name=("silu_gate", "rms_norm"),
    kind=("literal", "number", "array", "computed"),
    thin=0.6,
    cover=("kind",),
    on=("cpu", "cuda"),
)
def test_a_given_tensor_scale(backend, name, kind):
    @nc.kernel
    def kernel(*arrays, given):
        tensor_scale = {"literal": 0.003, "computed": given / 4}.get(kind, given)
        return nc.quantize(FUNCTIONS[name](*arrays), "nvfp4", tensor_scale=tensor_scale, swizzled=True)

    arguments = arguments_for(normal(SHAPES["regular"], "bfloat16"))
    for given in (0.013, 0.004):
        tensor_scale = {"literal": 0.003, "computed": given / 4}.get(kind, given)
        value = evaluated(FUNCTIONS[name], *arguments)
        expected = oracle.quantize(value, "nvfp4", tensor_scale=tensor_scale, swizzled=True)
        argument = np.array(given, np.float32) if kind == "array" else given
        backend.check_into_dirty_out(expected, kernel, *arguments, given=argument)


@only(*LIBRARIES)
def test_a_traced_tensor_scale_out_of_range_acts_as_nan(backend):
    for value in (0.0, -1.0, 2.0**-118, 2.0**118, np.inf, np.nan):
        q = backend.run(quantizing(abs), normal((2, 32)), scheme="nvfp4", tensor_scale=value)
        assert np.isnan(backend.call("dequantize", q)).all()


@matrix(on=("cpu", "cuda"), shape=("regular", "ragged"), cover=("shape",))
def test_a_tuple_of_arrays_and_quantizations(backend, shape):
    """As a training step has it: the residual, the norm's statistic, and operands for both matrix products."""

    def values(x, y, vector, column):
        residual = (x + y).to("float16")
        return residual, (residual * residual).sum(), rms_norm(residual, y, vector, column)

    @nc.kernel
    def kernel(*arrays):
        residual, squares, normed = values(*arrays)
        by_rows, by_columns = (nc.quantize(normed, "mxfp8", axis=axis, swizzled=True) for axis in (-1, -2))
        return by_rows, residual, by_columns, squares, nc.quantize(residual, "nvfp4")

    arguments = arguments_for(normal(SHAPES[shape], "float16"))
    residual, squares, normed = evaluated(values, *arguments)
    by_rows, by_columns = (oracle.quantize(normed, "mxfp8", axis=axis, swizzled=True) for axis in (-1, -2))
    expected = by_rows, residual, by_columns, squares, oracle.quantize(residual, "nvfp4")
    assert_same(backend.call(kernel, *arguments), expected)
    backend.check_into_dirty_out(expected, kernel, *arguments)


@only("cpu", "cuda", "model-sm_90")
def test_a_single_row_whose_sum_is_kept_for_a_later_launch(backend):
    check(backend, rms_norm, arguments_for(normal(128)), "nvfp4")


@only("cpu", "webgpu", "cuda")
def test_integers_and_narrow_values_are_quantized_by_value(backend):
    kernel = nc.kernel(lambda x: (nc.quantize(x.to("e5m2"), "mxfp4"), nc.quantize(x.to("int32") * 3, "int8_channel")))
    x = normal((5, 70), deviation=100)
    expected = oracle.quantize(oracle.cast(x, "e5m2"), "mxfp4"), oracle.quantize(np.rint(x) * 3 + 0, "int8_channel")
    assert_same(backend.call(kernel, x), expected)


@matrix(on=LIBRARIES, scheme=("nvfp4", "fp8_channel", "fp8_tensor"))
def test_empty_arrays(backend, scheme):
    for shape in [(0,), (0, 32), (3, 0)]:
        check(backend, lambda x: x / x.sum(), [normal(shape)], scheme)


def test_a_norm_and_its_quantization_are_one_kernel():
    arguments = arguments_for(normal((64, 4096), "bfloat16"))
    for function in (rms_norm, silu_gate):
        for scheme, options in [("mxfp8", {}), ("fp8_channel", {}), ("nvfp4", {"tensor_scale": 0.01})]:
            kernel = quantizing(function)
            plan, _ = kernel._bind(arguments, {"scheme": scheme, "swizzled": True, **options}, None)
            assert len(plan.launches) == 1


X = normal((4, 64))


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda x: nc.quantize(x, "mxfp9"), ValueError, "unknown scheme"),
        (lambda x: nc.quantize(x, "mxfp4", rule="amax"), ValueError, "rule must be"),
        (lambda x: nc.quantize(x, "mxfp4", axis=2), ValueError, "axis must be"),
        (lambda x: nc.quantize(x, "mxfp4", axis=x), TypeError, "axis must be"),
        (lambda x: nc.quantize(x, "fp8_tensor", swizzled=True), ValueError, "a single one"),
        (lambda x: nc.quantize(x, "mxfp4", tensor_scale=1), ValueError, "two-level"),
        (lambda x: nc.quantize(x, "nvfp4", tensor_scale=-1), ValueError, "tensor_scale must be"),
        (lambda x: nc.quantize(x, "nvfp4", tensor_scale=x), ValueError, "one value"),
        (lambda x: nc.quantize(x, "nvfp4", tensor_scale=x.max()), ValueError, "one value"),
        (lambda x: nc.quantize(x, "nvfp4", tensor_scale=np.array(1, np.float32)), TypeError, "as an argument"),
        (lambda x: nc.quantize(x, "mxfp4", rounding=nc.Stochastic(1)), TypeError, "as an argument"),
        (lambda x: nc.quantize(x, "mxfp4", backend="cpu"), TypeError, "pass them to the kernel"),
        (lambda x: nc.quantize(x, "mxfp4", out=nc.quantize(X, "mxfp4")), TypeError, "pass them to the kernel"),
        (lambda x: nc.quantize(x.sum(), "mxfp8"), ValueError, "one entry for each row"),
        (lambda x: nc.quantize(x, "mxfp4").scales, AttributeError, "can only be returned"),
        (lambda x: x + nc.quantize(x, "mxfp4"), TypeError, "can only be returned"),
        (lambda x: nc.quantize(x, "mxfp4") * 2, TypeError, "can only be returned"),
        (lambda x: nc.dequantize(nc.quantize(x, "mxfp4")), TypeError, "kernel"),
        (lambda x: nc.fake_quantize(x, "mxfp4"), TypeError, "kernel"),
        (lambda x: nc.quantize(X, "mxfp4"), TypeError, "must return"),
    ],
)
def test_mistakes_in_the_function(function, kind, message):
    with pytest.raises(kind, match=message):
        nc.kernel(function)(X)


def test_a_stochastically_rounded_value_is_quantized_along_rows_only():
    def rounded_twice(axis):
        return nc.kernel(lambda x, seed: nc.quantize(x.to("e5m2", rounding=seed), "mxfp4", rounding=seed, axis=axis))

    expected = oracle.quantize(oracle.cast(X, "e5m2", rounding=STOCHASTIC), "mxfp4", rounding=STOCHASTIC)
    assert_same(HOST.call(rounded_twice(-1), X, STOCHASTIC), expected)
    with pytest.raises(ValueError, match="only be quantized with axis=-1"):
        HOST.run(rounded_twice(-2), X, STOCHASTIC)


def test_a_wrong_out_is_refused_before_any_result_is_written():
    kernel = nc.kernel(lambda x: (-x, nc.quantize(x, "mxfp8"), nc.quantize(x + x, "mxfp8")))
    values, q = np.zeros_like(X), nc.quantize(np.zeros_like(X), "mxfp8")
    within_values = nc.Quantized(
        values.view(np.uint8)[0].reshape(4, 64), q.scales.copy(), scheme="mxfp8", shape=X.shape
    )
    for last, kind, message in [
        (q, ValueError, "overlap"),
        (within_values, ValueError, "overlap"),
        (values.copy(), TypeError, "out must be a Quantized"),
        (nc.quantize(X, "mxfp4"), ValueError, "scheme"),
        (nc.quantize(X[:2], "mxfp8"), ValueError, "shape"),
        (nc.quantize(X, "mxfp8", swizzled=True), ValueError, "swizzled"),
    ]:
        with pytest.raises(kind, match=message):
            kernel(X, out=(values, q, last))
    assert not (values.any() or q.data.any() or q.scales.any())


@pytest.mark.parametrize("name", ["rms_norm_quantize", "silu_gate_quantize"])
def test_an_example_loses_no_more_than_its_formats_do(name):
    errors = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]()
    assert len(errors) == 3
    for scheme, error in errors.items():
        # Normal values lose about 2.7% in E4M3, and 9.5% in NVFP4.
        assert error < (0.1 if scheme == "nvfp4" else 0.04)


@only("cpu", "cpu-torch", "cuda", "cuda-cupy")
def test_the_examples_give_the_oracles_bytes(backend):
    norm, gate = (
        runpy.run_path(str(EXAMPLES / f"{name}.py"))[name] for name in ("rms_norm_quantize", "silu_gate_quantize")
    )
    x, y, weight, column = arguments_for(normal((9, 512), "float16"))
    normed = evaluated(lambda x, weight: x * (1 / ((x * x).sum() / 512 + 1e-6).sqrt()) * weight, x, weight)
    expected = oracle.quantize(normed, "nvfp4", tensor_scale=0.003, swizzled=True)
    assert_same(backend.call(norm, x, weight, 512, "nvfp4", 0.003, swizzled=True), expected)
    expected = oracle.quantize(evaluated(silu_gate, x, y, weight, column), "fp8_group")
    assert_same(backend.call(gate, lay_out(x, "sliced_aligned"), lay_out(y, "sliced_aligned"), "fp8_group"), expected)
