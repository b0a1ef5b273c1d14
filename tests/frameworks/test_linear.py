"""`linear` as a torch operator: compiled, exported, traced and on meta tensors."""

import importlib

import numpy as np
import pytest

import narrowcast as nc
from narrowcast._api.quantized import arrays_of
from tests import oracle
from tests.api.harness import only
from tests.api.products import MANY_ROWS
from tests.frameworks.compiling import DEVICES, HOST, compile_counting, export_for_any_rows, torch
from tests.oracle.inputs import normal
from tests.oracle.weights import OWN_ELEMENTS, WITH_ZERO_POINTS, random_weight

importlib.import_module("narrowcast.torch")
pytestmark = pytest.mark.usefixtures("forget_compiled_code")

SHAPE = (24, 128)
WEIGHT, X, BIAS = random_weight("nvfp4", SHAPE), normal((4, 128)), normal(24, seed=2)
WEIGHTS = {
    "two_level": WEIGHT,
    "swizzled": random_weight("mxfp4", SHAPE, swizzled=True),
    "own": random_weight(OWN_ELEMENTS[8], SHAPE),
    "zero_points": random_weight(WITH_ZERO_POINTS[1], SHAPE),
}


def placed(backend):
    return [backend.translate(argument) for argument in (X, WEIGHT, BIAS)]


def assert_right(backend, result, x=X, weight=WEIGHT, bias=BIAS):
    oracle.assert_close(backend.get(result.detach()), oracle.linear(x, weight, bias))


def test_the_schema():
    """Saved programs hold it. It may gain arguments only at the end, and with defaults."""
    assert str(torch.ops.narrowcast.linear.default._schema) == (
        "narrowcast::linear(Tensor x, Tensor[] parts, str scheme, SymInt[] shape, bool swizzled, "
        "Tensor? bias=None, str? backend=None) -> Tensor"
    )


@DEVICES
@pytest.mark.parametrize("name", ["linear", "linear with bias", "_linear_into", "_linear_transposed"])
def test_opcheck(backend, name):
    x, q, bias = placed(backend)
    weight = list(arrays_of(q).values()), "nvfp4", SHAPE, False
    if name == "_linear_into":
        arguments = [x.new_empty(4, 24)], x, *weight, bias
    elif name == "_linear_transposed":
        arguments = backend.put(normal((4, 24))).requires_grad_(), *weight
    elif name == "linear":
        arguments = x.requires_grad_(), *weight
    else:
        arguments = x.requires_grad_(), *weight, bias.requires_grad_()
    outcome = torch.library.opcheck(getattr(torch.ops.narrowcast, name.split()[0]), arguments)
    assert set(outcome.values()) == {"SUCCESS"}


@DEVICES
@pytest.mark.parametrize("name", WEIGHTS)
def test_one_graph_serves_any_number_of_rows(backend, name):
    q, bias = backend.translate(WEIGHTS[name]), backend.put(BIAS)
    compiled, graphs = compile_counting(nc.linear, dynamic=True)
    for rows in (3, 4, 70, MANY_ROWS):
        x = normal((rows, 128))
        result = compiled(backend.put(x), q, bias)
        assert_right(backend, result, x, WEIGHTS[name])
        assert torch.equal(result, nc.linear(backend.put(x), q, bias))
    (graph,) = graphs
    assert len(graph.graph.find_nodes(op="call_function", target=torch.ops.narrowcast.linear.default)) == 1


@DEVICES
def test_inductor_compiles_both_passes_once(backend):
    def layer(x, bias):
        return nc.linear(x.transpose(0, 1), q, bias)

    _, q, bias = placed(backend)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for number, rows in enumerate((2, 150)):
        x, gradient = normal((rows, 3, 128)), normal((3, rows, 24), seed=1)
        inputs = backend.put(x).requires_grad_(), bias.requires_grad_()
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            result = compiled(*inputs)
        assert_right(backend, result, x.swapaxes(0, 1))
        for_x, for_bias = torch.autograd.grad(result, inputs, backend.put(gradient))
        assert_right(backend, for_x, gradient.swapaxes(0, 1), oracle.dequantize(WEIGHT).T, None)
        assert_right(backend, for_bias, np.ones(3 * rows, np.float32), gradient.reshape(-1, 24).T, None)


@only("cuda")
@pytest.mark.parametrize("rows", [1, MANY_ROWS])
def test_compiled_code_replays_as_a_cuda_graph(backend, rows):
    _, q, bias = placed(backend)
    compiled = torch.compile(lambda x: nc.linear(x, q, bias), fullgraph=True, mode="reduce-overhead")
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    # It warms up, records, and then replays.
    for seed in range(4):
        x = normal((rows, 128), "bfloat16", seed=seed)
        torch.compiler.cudagraph_mark_step_begin()
        assert_right(backend, compiled(backend.put(x)), x)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


@DEVICES
def test_the_weight_may_be_made_and_sliced_in_the_graph(backend):
    def layer(x, data, scales, tensor_scale):
        return nc.linear(x, nc.Quantized(data, scales, scheme="nvfp4", shape=SHAPE, tensor_scale=tensor_scale)[3:9])

    x, q, _ = placed(backend)
    result = torch.compile(layer, fullgraph=True, backend="aot_eager")(x, *arrays_of(q).values())
    assert_right(backend, result, X, oracle.dequantize(WEIGHT)[3:9], None)


@DEVICES
def test_out_in_compiled_code(backend):
    x, q, bias = placed(backend)
    out = x.new_full((4, 24), torch.nan)
    assert torch.compile(nc.linear, fullgraph=True, backend="aot_eager")(x, q, bias, out=out) is out
    assert_right(backend, out)


@DEVICES
@pytest.mark.parametrize(("name", "strict"), [("two_level", True), ("swizzled", False), ("zero_points", False)])
def test_an_exported_program_takes_any_number_of_rows(backend, name, strict):
    q, bias = backend.translate(WEIGHTS[name]), backend.put(BIAS)
    program = export_for_any_rows(lambda x: nc.linear(x, q, bias), backend.put(X), strict)
    for rows in (3, MANY_ROWS):
        x = normal((rows, 128))
        assert_right(backend, program(backend.put(x)), x, WEIGHTS[name])


def test_an_exported_program_takes_a_weight_and_passes_gradients():
    class Layer(torch.nn.Module):
        def forward(self, x, q):
            return nc.linear(x, q)

    x, q, _ = placed(HOST)
    other, gradient = random_weight("nvfp4", SHAPE, seed=1), normal((4, 24))
    result = torch.export.export(Layer(), (x, q)).module()(x.requires_grad_(), HOST.translate(other))
    assert_right(HOST, result, X, other, None)
    result.backward(HOST.put(gradient))
    assert_right(HOST, x.grad, gradient, oracle.dequantize(other).T, None)


def test_meta_tensors_give_shapes_in_both_passes():
    x = torch.empty(2, 3, 128, dtype=torch.bfloat16, device="meta", requires_grad=True)
    result = nc.linear(x, HOST.translate(WEIGHT).to("meta"))
    assert (result.shape, result.dtype, result.is_meta) == ((2, 3, 24), torch.bfloat16, True)
    result.sum().backward()
    assert (x.grad.shape, x.grad.dtype) == (x.shape, x.dtype)


@pytest.mark.parametrize("how", ["eager", "with a gradient", "under vmap", "compiled"])
def test_a_meta_weight_beside_a_real_x_is_refused(how):
    x, q, _ = placed(HOST)
    call = {"under vmap": torch.vmap(nc.linear, (0, None)), "compiled": torch.compile(nc.linear, backend="eager")}
    with pytest.raises((TypeError, ValueError), match="weight"):
        call.get(how, nc.linear)(x.requires_grad_(how == "with a gradient"), q.to("meta"))


def test_a_dispatch_mode_sees_one_operator_in_each_pass():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            if operator.namespace == "narrowcast":
                seen.append(operator.name())
            return operator(*arguments, **options or {})

    seen, (x, q, bias) = [], placed(HOST)
    with Recorder():
        result = nc.linear(x.requires_grad_(), q, bias)
        result.sum().backward()
    assert seen == ["narrowcast::linear", "narrowcast::_linear_transposed"]
    assert_right(HOST, result)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
def test_torchscript_traces_it():
    x, q, bias = placed(HOST)
    traced = torch.jit.trace(lambda x: nc.linear(x, q, bias), torch.zeros_like(x))
    assert_right(HOST, traced(x))


@pytest.mark.parametrize("compiles", [False, True])
def test_mistakes_are_named_when_torch_watches(compiles):
    def linear(*arguments, **options):
        # After an error, torch would not compile the function again.
        torch.compiler.reset()
        return (torch.compile(nc.linear, backend="eager") if compiles else nc.linear)(*arguments, **options)

    x, q, bias = placed(HOST)
    x.requires_grad_()
    with pytest.raises(TypeError, match="weight must be a Quantized"):
        linear(x, nc.dequantize(q))
    with pytest.raises((TypeError, ValueError), match="bias"):
        linear(x, q, BIAS)
    with pytest.raises(ValueError, match="gradient"):
        linear(x, q, out=torch.empty(4, 24))
    with pytest.raises(ValueError, match="gradient"):
        linear(x.detach(), q, bias.requires_grad_(), out=torch.empty(4, 24))
    # The compiler wraps what a shape function raises.
    with pytest.raises(RuntimeError if compiles else ValueError, match=r"x must have shape \(\.\.\., 128\)"):
        linear(x[:, :100], q)


@DEVICES
@pytest.mark.parametrize("rows", [4, MANY_ROWS])
@pytest.mark.parametrize("how", ["eager", "with a gradient", "compiled"])
def test_autocast_changes_neither_the_dtype_nor_the_bytes(backend, how, rows):
    x, (_, q, bias) = normal((rows, 128)), placed(backend)
    linear = torch.compile(nc.linear, fullgraph=True, backend="aot_eager") if how == "compiled" else nc.linear
    with torch.autocast(backend.device, torch.bfloat16):
        result = linear(backend.put(x).requires_grad_(how == "with a gradient"), q, bias)
    assert_right(backend, result, x)
    assert torch.equal(result, nc.linear(backend.put(x), q, bias))


@DEVICES
@pytest.mark.parametrize("rows", [4, MANY_ROWS])
def test_inference_mode_and_then_training(backend, rows):
    """Nothing that the first call leaves in a plan may be an inference tensor."""
    x, (_, q, bias) = normal((rows, 1, 128)), placed(backend)
    bias = torch.nn.Parameter(bias)
    with torch.inference_mode():
        for linear in (nc.linear, torch.compile(nc.linear, fullgraph=True, backend="aot_eager")):
            result = linear(backend.put(x), q, bias)
            assert not result.requires_grad
            assert_right(backend, result, x)
    result = nc.linear(backend.put(x), q, bias)
    result.sum().backward()
    assert_right(backend, result, x)
    assert (bias.grad == rows).all()


@DEVICES
@pytest.mark.parametrize("rows", [4, MANY_ROWS])
def test_parameters_are_taken_with_out_under_no_grad(backend, rows):
    x, (_, q, bias) = normal((rows, 128)), placed(backend)
    out = bias.new_empty(rows, 24)
    with torch.no_grad():
        assert nc.linear(torch.nn.Parameter(backend.put(x)), q, torch.nn.Parameter(bias), out=out) is out
    assert not out.requires_grad
    assert_right(backend, out, x)
