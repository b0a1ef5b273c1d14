"""The derivatives of `linear`. Each is a product too, and is held to the bound of `linear` itself."""

import gc
import weakref

import numpy as np
import pytest

import narrowcast as nc
from tests import oracle
from tests.api.harness import covering
from tests.api.products import DTYPES, MANY_ROWS, hot_columns
from tests.frameworks.compiling import DEVICES, HOST, torch
from tests.frameworks.test_linear import BIAS, SHAPE, WEIGHT, X, assert_right, placed
from tests.oracle.inputs import normal
from tests.oracle.weights import WITH_ZERO_POINTS, random_weight

GRADIENT, TRANSPOSE = normal((4, SHAPE[0]), seed=3), oracle.dequantize(WEIGHT).T


@pytest.fixture
def strips_of_20_rows(monkeypatch):
    """For 128 columns of float32."""
    for name in ("_STRIP_BYTES_ON_CPU", "_STRIP_BYTES_ON_GPU"):
        monkeypatch.setattr(f"narrowcast._torch.transposed_product.{name}", 20 * 128 * 4)


def gradient_for_x(backend, weight, gradient):
    x = backend.put(np.zeros((*gradient.shape[:-1], weight.shape[1]), gradient.dtype)).requires_grad_()
    nc.linear(x, backend.translate(weight)).backward(backend.put(gradient))
    return x.grad


def assert_right_gradients(backend, for_x, for_bias, gradient=GRADIENT):
    assert_right(backend, for_x, gradient, TRANSPOSE, None)
    rows = gradient.reshape(-1, SHAPE[0])
    ones = oracle.cast(np.ones(len(rows)), str(for_bias.dtype).removeprefix("torch."))
    assert_right(backend, for_bias, ones, rows.T, None)


@covering({"cpu-torch": 6, "cuda": 12}, leading=((), (4,), (2, 2), (MANY_ROWS,), (0,)), dtype=DTYPES, bias=DTYPES)
def test_x_and_bias_get_gradients(backend, leading, dtype, bias):
    x, bias, gradient = normal((*leading, 128), dtype), normal(24, bias), normal((*leading, 24), dtype, seed=3)
    inputs = backend.put(x).requires_grad_(), backend.put(bias).requires_grad_()
    result = nc.linear(inputs[0], backend.translate(WEIGHT), inputs[1])
    assert_right(backend, result, x, WEIGHT, bias)
    assert_right_gradients(backend, *torch.autograd.grad(result, inputs, backend.put(gradient)), gradient)


@DEVICES
def test_the_bias_alone_gets_one_and_the_weight_none(backend):
    x, q, bias = placed(backend)
    q.tensor_scale.requires_grad_()
    assert not nc.linear(x, q, bias).requires_grad
    nc.linear(x, q, bias.requires_grad_()).sum().backward()
    assert (bias.grad == len(x)).all() and q.tensor_scale.grad is None


@pytest.mark.usefixtures("strips_of_20_rows")
@covering(
    {"cpu-torch": 9, "cuda": 14},
    scheme=(
        "nvfp4",
        "fp8_block",
        "fp8_tensor",
        oracle.Scheme("e3m2", (3, 40), "float32"),
        oracle.Scheme("int8", (-1, 32), "bfloat16"),
        oracle.Scheme("int4", (1000, 64), "float16"),
        WITH_ZERO_POINTS[3],
    ),
    swizzled=(False, True),
    dtype=DTYPES,
)
def test_each_row_of_each_strip_takes_part(backend, scheme, swizzled, dtype):
    weight = random_weight(scheme, (301, 128), swizzled=swizzled and scheme != "fp8_tensor")
    (gradient,) = hot_columns(1, MANY_ROWS, 301, dtype)
    assert_right(backend, gradient_for_x(backend, weight, gradient), gradient, oracle.dequantize(weight).T, None)


@DEVICES
@pytest.mark.usefixtures("strips_of_20_rows")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_strips_are_summed_in_float32(backend, dtype):
    """After the first row, each strip adds less than half a step of a 16-bit sum."""
    values = np.full((8000, 128), 2.0**-14 if dtype == "bfloat16" else 2.0**-16, np.float32)
    values[0] = 1
    weight, gradient = oracle.quantize(values, "mxfp8"), oracle.cast(np.ones((4, 8000)), dtype)
    assert_right(backend, gradient_for_x(backend, weight, gradient), gradient, values.T, None)


@DEVICES
@pytest.mark.parametrize(("largest", "deviation"), [(2.0**22, 2.0**-12), (2.0**-22, 2.0**13)])
def test_float16_gradients_through_weights_outside_its_range(backend, largest, deviation):
    weight, gradient = random_weight("nvfp4", SHAPE, largest=largest), normal((4, 24), "float16", deviation)
    for_x = gradient_for_x(backend, weight, gradient)
    assert_right(backend, for_x, gradient, oracle.dequantize(weight).T, None)
    assert for_x.isfinite().all()


@DEVICES
@pytest.mark.parametrize("shape", [(0, 128), (24, 0)], ids=str)
def test_an_empty_weight_gives_a_gradient_of_zeros(backend, shape):
    for_x = gradient_for_x(backend, random_weight("nvfp4", shape), normal((4, shape[0])))
    oracle.assert_same(backend.get(for_x), np.zeros((4, shape[1]), np.float32))


@DEVICES
def test_only_the_packed_weight_is_saved(backend):
    def save(tensor):
        saved.append(tensor.data_ptr())
        return tensor

    saved, (x, q, bias) = [], placed(backend)
    activations = x.requires_grad_() * 2
    with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        result = nc.linear(activations, q, bias.requires_grad_())
    assert saved == [q.data.data_ptr(), q.scales.data_ptr(), q.tensor_scale.data_ptr()]
    storage = weakref.ref(activations.untyped_storage())
    del activations
    gc.collect()
    assert storage() is None and result.requires_grad


@DEVICES
@pytest.mark.usefixtures("strips_of_20_rows")
@pytest.mark.parametrize(("scheme", "swizzled"), [("nvfp4", True), ("fp8_block", True), ("fp8_tensor", False)])
def test_no_more_than_a_strip_is_decoded_at_once(backend, scheme, swizzled, monkeypatch):
    def dequantize(strip, **options):
        heights.append(strip.shape[0])
        return nc.dequantize(strip, **options)

    heights = []
    monkeypatch.setattr("narrowcast._torch.transposed_product.dequantize", dequantize)
    gradient_for_x(backend, random_weight(scheme, (301, 128), swizzled=swizzled), normal((MANY_ROWS, 301)))
    assert (max(heights), sum(heights)) == (20, 301)


def test_a_weight_that_changes_before_the_backward_pass_is_noticed():
    x, q, _ = placed(HOST)
    result = nc.linear(x.requires_grad_(), q)
    nc.quantize(torch.ones(SHAPE), "nvfp4", out=q)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@DEVICES
@pytest.mark.parametrize("rows", [4, MANY_ROWS])
def test_the_result_may_be_changed_in_place(backend, rows):
    """As LoRA adds to it. torch would forbid that if it were a view."""
    x, gradient = backend.put(normal((rows, 128))).requires_grad_(), normal((rows, 24))
    nc.linear(x, backend.translate(WEIGHT)).mul_(2).backward(backend.put(gradient))
    assert_right(backend, x.grad, 2 * gradient, TRANSPOSE, None)


@DEVICES
@pytest.mark.parametrize("through", ["call", "operator"])
def test_second_derivatives(backend, through):
    x, q, bias = placed(backend)
    gradient, direction = backend.put(GRADIENT).requires_grad_(), normal(X.shape, seed=4)
    inputs = x.requires_grad_(), bias.requires_grad_()
    if through == "call":
        result = nc.linear(x, q, bias)
    else:
        result = torch.ops.narrowcast.linear(x, [q.data, q.scales, q.tensor_scale], "nvfp4", SHAPE, False, bias)
    first = torch.autograd.grad(result, inputs, gradient, create_graph=True)
    assert_right_gradients(backend, *first)
    (second,) = torch.autograd.grad(first, gradient, (backend.put(direction), backend.put(BIAS)))
    assert_right(backend, second, direction)


@DEVICES
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(backend, is_reentrant):
    from torch.utils.checkpoint import checkpoint

    x, q, bias = placed(backend)
    inputs = x.requires_grad_(), bias.requires_grad_()
    result = checkpoint(lambda x, bias: nc.linear(x, q, bias), *inputs, use_reentrant=is_reentrant)
    result.backward(backend.put(GRADIENT))
    assert_right_gradients(backend, x.grad, bias.grad)


@DEVICES
def test_autocast_does_not_reach_the_backward_pass(backend):
    with torch.autocast(backend.device, torch.bfloat16):
        assert_right(backend, gradient_for_x(backend, WEIGHT, GRADIENT), GRADIENT, TRANSPOSE, None)


@DEVICES
def test_func_grad_and_per_sample_gradients(backend):
    def loss(x, bias, gradient):
        return (nc.linear(x, q, bias) * gradient).sum()

    (x, q, bias), gradient = placed(backend), backend.put(GRADIENT)
    gradients = torch.func.grad(loss, (0, 1))
    assert_right_gradients(backend, *gradients(x, bias, gradient))
    for_x, for_bias = torch.vmap(gradients, (0, None, 0))(x, bias, gradient)
    assert_right(backend, for_x, GRADIENT, TRANSPOSE, None)
    oracle.assert_same(backend.get(for_bias), GRADIENT)


@DEVICES
def test_forward_mode(backend):
    from torch.autograd import forward_ad

    x, q, bias = placed(backend)
    along_x, along_bias = normal(X.shape, seed=4), normal(24, seed=5)
    tangents = backend.put(along_x), backend.put(along_bias)
    result, tangent = torch.func.jvp(lambda x, bias: nc.linear(x, q, bias), (x, bias), tangents)
    assert_right(backend, result)
    assert_right(backend, tangent, along_x, WEIGHT, along_bias)
    with forward_ad.dual_level():
        from_x = nc.linear(forward_ad.make_dual(x, tangents[0]), q, bias)
        assert_right(backend, forward_ad.unpack_dual(from_x).tangent, along_x, WEIGHT, None)
        from_bias = nc.linear(x, q, forward_ad.make_dual(bias, tangents[1]))
        assert_right(backend, forward_ad.unpack_dual(from_bias).tangent, np.zeros_like(X), WEIGHT, along_bias)


@DEVICES
def test_jacobians_and_the_hessian(backend):
    x, q, _ = placed(backend)
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        found = jacobian(lambda x: nc.linear(x, q))(x[0])
        assert_right(backend, found, np.eye(24, dtype=np.float32), TRANSPOSE, None)
    found = torch.autograd.functional.jacobian(lambda x: nc.linear(x, q), x[0], vectorize=True)
    assert_right(backend, found, np.eye(24, dtype=np.float32), TRANSPOSE, None)
    hessian = torch.func.hessian(lambda x: nc.linear(x, q).square().sum() / 2)(x[0])
    assert_right(backend, hessian, TRANSPOSE, TRANSPOSE, None)


@DEVICES
@pytest.mark.filterwarnings("error:There is a performance drop")
def test_vmap_over_each_argument(backend):
    x, q, bias = placed(backend)
    assert_right(backend, torch.vmap(nc.linear, (1, None, None))(x.T, q, bias))

    biases = normal((2, 24), seed=5)
    for result, each in zip(torch.vmap(nc.linear, (None, None, 0))(x, q, backend.put(biases)), biases, strict=True):
        assert_right(backend, result, X, WEIGHT, each)

    def expert(x, data, scales):
        return nc.linear(x, nc.Quantized(data, scales, scheme="mxfp4", shape=SHAPE))

    experts = random_weight("mxfp4", (4, *SHAPE))
    results = torch.vmap(expert)(x, backend.put(experts.data), backend.put(experts.scales))
    for result, row, values in zip(results, X, oracle.dequantize(experts), strict=True):
        assert_right(backend, result, row, values, None)


def test_vmap_does_not_take_a_batch_of_scalars_for_a_row():
    x, q, _ = placed(HOST)
    with pytest.raises(ValueError, match="x must have shape"):
        torch.vmap(nc.linear, (0, None))(x[0], q)


@pytest.mark.usefixtures("forget_compiled_code")
def test_transforms_inside_compiled_code():
    def layer(x):
        return nc.linear(x, q)

    x, q, bias = placed(HOST)
    batched = torch.compile(torch.vmap(lambda x: nc.linear(x, q, bias)), fullgraph=True, backend="aot_eager")
    assert_right(HOST, batched(x))
    gradient = HOST.put(GRADIENT)
    gradients = torch.func.grad(lambda x, bias: (nc.linear(x, q, bias) * gradient).sum(), (0, 1))
    assert_right_gradients(HOST, *torch.compile(gradients, fullgraph=True, backend="aot_eager")(x, bias))
    jvp = torch.compile(lambda x: torch.func.jvp(layer, (x,), (x.clone(),)), fullgraph=True, backend="aot_eager")
    _, tangent = jvp(x)
    assert_right(HOST, tangent, X, WEIGHT, None)
