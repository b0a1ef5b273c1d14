"""Gradients pass straight through `round`, `fake_quantize` and a cast to a float dtype, and through nothing else."""

import pytest

import narrowcast as nc
from tests import oracle
from tests.api.harness import BACKENDS, only
from tests.oracle.inputs import normal

torch = pytest.importorskip("torch")
HOST = BACKENDS["cpu-torch"]
X, WEIGHTS = normal((4, 40), deviation=5), oracle.round(normal((4, 40), seed=1), "e5m2")
STRAIGHT = {
    "round": (lambda x: nc.round(x, "e2m1", scale=0.5), oracle.round(X, "e2m1", scale=0.5)),
    "cast": (lambda x: nc.cast(x, "bf16").float(), oracle.round(X, "bfloat16")),
    "cast_narrow": (lambda x: nc.cast(x, torch.float8_e5m2).float(), oracle.round(X, "e5m2")),
    "fake_quantize": (lambda x: nc.fake_quantize(x, "nvfp4"), oracle.dequantize(oracle.quantize(X, "nvfp4"))),
    "down the columns": (lambda x: nc.fake_quantize(x, "mxfp8", axis=0), oracle.fake_quantize(X, "mxfp8", axis=0)),
}


@only("cpu-torch", "cuda")
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", STRAIGHT)
def test_the_gradient_passes_straight_through(backend, name, compiled):
    call, expected = STRAIGHT[name]
    x = torch.nn.Parameter(backend.put(X))
    result = (torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call)(x)
    result.backward(backend.put(WEIGHTS))
    oracle.assert_same(backend.get(result.detach()), expected)
    oracle.assert_same(backend.get(x.grad), WEIGHTS)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["round", "cast"])
def test_functional_transforms_and_forward_mode(name):
    call, expected = STRAIGHT[name]
    x, weights = HOST.put(X), HOST.put(WEIGHTS)
    by_row = torch.func.vmap(torch.func.grad(lambda row: (call(row) ** 2).sum() / 2))(x)
    oracle.assert_same(HOST.get(by_row), expected)
    assert torch.equal(torch.func.jvp(call, (x,), (weights,))[1], weights)
    forward = torch.autograd.forward_ad
    with forward.dual_level():
        assert torch.equal(forward.unpack_dual(call(forward.make_dual(x, weights))).tangent, weights)


@only("cpu-torch", "cuda")
def test_a_compiled_backward_pass_quantizes_along_the_other_axis(backend):
    class Store(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return nc.dequantize(nc.quantize(x, "mxfp8"))

        @staticmethod
        def backward(ctx, gradient):
            return nc.dequantize(nc.quantize(gradient, "mxfp4", axis=0, swizzled=True)).T

    x = backend.put(X).requires_grad_()
    torch.compile(lambda x: Store.apply(x), fullgraph=True, backend="aot_eager")(x).backward(backend.put(WEIGHTS))
    oracle.assert_same(backend.get(x.grad), oracle.fake_quantize(WEIGHTS, "mxfp4", axis=0))


def test_second_derivatives():
    x = HOST.put(X).requires_grad_()
    (first,) = torch.autograd.grad((nc.round(x, "e4m3") ** 2).sum(), x, create_graph=True)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], torch.full_like(x, 2))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_other_results_are_detached(compiled):
    def work(x, scale):
        q = nc.quantize(x, "fp8_channel")
        decoded = nc.decode(nc.encode(x, "e4m3"), "e4m3", scale=scale)
        return nc.cast(x, "int8"), q.scales, nc.dequantize(q), decoded, nc.round(x.detach(), "e4m3", scale=scale)

    work = torch.compile(work, fullgraph=True, backend="aot_eager") if compiled else work
    results = work(HOST.put(X).requires_grad_(), torch.tensor(2.0, requires_grad=True))
    assert [result.requires_grad for result in results] == [False] * 5


def test_out_may_not_be_part_of_a_recorded_graph():
    weight = torch.nn.Parameter(HOST.put(X))
    with pytest.raises(ValueError, match="no_grad"):
        nc.round(HOST.put(X), "e4m3", out=weight)
    with pytest.raises(ValueError, match="no_grad"):
        nc.fake_quantize(weight, "mxfp8", out=HOST.put(X))
    loss = (weight**2).sum()
    with torch.no_grad():
        nc.round(weight, "e4m3", out=weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_first_call_in_inference_mode_leaves_no_trace():
    x = torch.ones(3, 11, 2)
    with torch.inference_mode():
        assert nc.round(x, "e4m3").is_inference()
    assert not nc.round(x, "e4m3").is_inference()
