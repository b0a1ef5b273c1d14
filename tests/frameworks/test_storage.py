"""A tensor whose memory does not hold its values never reaches a kernel."""

import numpy as np
import pytest

import narrowcast as nc
from tests import oracle
from tests.api.harness import only
from tests.frameworks.calls import assert_all_right, call_all

torch = pytest.importorskip("torch")
add = nc.kernel(lambda a, b: a + b)
SHAPE = (4, 32)
ZEROS = np.zeros(SHAPE, np.float32)


def zero_tensor(shape, device, dtype=torch.float32):
    return torch._efficientzerotensor(shape, dtype=dtype, device=device)


@only("cpu-torch", "cuda")
def test_a_gradient_hook_behind_sgn_gets_zeros(backend):
    x = torch.ones(SHAPE, device=backend.device, requires_grad=True)
    seen = []
    x.register_hook(lambda gradient: seen.append((gradient._is_zerotensor(), nc.round(gradient, "e4m3"))))
    x.sgn().sum().backward()
    ((was_zero_tensor, rounded),) = seen
    assert was_zero_tensor
    oracle.assert_same(backend.get(rounded), ZEROS)


@only("cpu-torch", "cuda")
def test_a_zero_tensor_is_zeros_in_every_call(backend, tmp_path):
    # A view's address is its offset, and so is not null.
    zeros = zero_tensor((6, 32), backend.device)[2:]
    assert_all_right(backend, call_all(nc, zeros), ZEROS)
    ones = torch.ones(SHAPE, device=backend.device)
    oracle.assert_same(backend.get(add(ones, zeros)), ZEROS + 1)
    oracle.assert_same(backend.get(nc.round(zeros, "e4m3", out=ones)), ZEROS)
    oracle.assert_same(backend.get(nc.decode(zero_tensor(SHAPE, backend.device, torch.uint8), "e4m3")), ZEROS)
    nc.save_file({"zeros": zeros}, tmp_path / "zeros.safetensors")
    oracle.assert_same(nc.load_file(tmp_path / "zeros.safetensors")["zeros"], ZEROS)


@only("cpu-torch", "cuda")
def test_a_zero_tensor_as_a_scale_a_seed_or_out(backend):
    values = np.full(SHAPE, 2.25, np.float32)
    x, seed = backend.put(values), zero_tensor((), backend.device, torch.int64)
    assert nc.round(x, "e4m3", scale=zero_tensor((), backend.device)).isnan().all()
    rounded = nc.round(x, "e2m1", rounding=nc.Stochastic(seed))
    oracle.assert_same(backend.get(rounded), oracle.round(values, "e2m1", rounding=oracle.Stochastic(0)))
    with pytest.raises(ValueError, match="ZeroTensor"):
        nc.round(x, "e4m3", out=zero_tensor(SHAPE, backend.device))


def shrunk(tensor, size):
    tensor.untyped_storage().resize_(size)
    return tensor


def escaped(transform, tensor):
    kept = []
    transform(lambda inner: kept.append(inner) or inner.sum())(tensor)
    return kept[0]


class Wrapper(torch.Tensor):
    def __new__(cls, tensor):
        return cls._make_wrapper_subclass(cls, tensor.shape, dtype=tensor.dtype, device=tensor.device)

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        return NotImplemented


HOLLOW = {
    # what makes one from a float32 tensor, and its error
    "freed": (lambda x: shrunk(x, 0), "freed or resized"),
    "a byte short": (lambda x: shrunk(x, x.nbytes - 1), "freed or resized"),
    "short of its offset": (lambda x: shrunk(torch.stack([x, x])[1], x.nbytes), "freed or resized"),
    "short of its strides": (lambda x: shrunk(torch.stack([x, x], -1)[..., 1], x.nbytes), "freed or resized"),
    "a freed parameter": (lambda x: shrunk(torch.nn.Parameter(x), 0), "freed or resized"),
    "functional": (torch._to_functional_tensor, "no memory of its own"),
    "from grad": (lambda x: escaped(torch.func.grad, x).requires_grad_(False), "no memory of its own"),
    "from vmap": (lambda x: escaped(torch.vmap, x[None]), "no memory of its own"),
    "from functionalize": (lambda x: escaped(torch.func.functionalize, x), "no memory of its own"),
    "wrapper": (Wrapper, "no memory of its own|dispatch failed"),
    "sparse": (lambda x: x.to_sparse(), "sparse"),
}
# These have a shape, so they can be a call's input, and its result then has no values either.
SHAPES_ONLY = {
    "meta": (lambda x: x.to("meta"), "meta"),
    "fake": (lambda x: torch._subclasses.FakeTensorMode().from_tensor(x), "no memory of its own"),
}


@only("cpu-torch", "cuda")
@pytest.mark.parametrize("kind", HOLLOW)
def test_an_input_without_memory_is_refused(backend, kind):
    make, message = HOLLOW[kind]
    for call in (nc.round, nc.encode):
        with pytest.raises((TypeError, ValueError), match=message):
            call(make(torch.ones(SHAPE, device=backend.device)), "e4m3")


@only("cpu-torch", "cuda")
@pytest.mark.parametrize("kind", HOLLOW | SHAPES_ONLY)
def test_any_other_argument_without_memory_is_refused(backend, kind, tmp_path):
    make, message = (HOLLOW | SHAPES_ONLY)[kind]
    x = torch.ones(SHAPE, device=backend.device)
    q = nc.quantize(x, "fp8_channel")
    for model, call in (
        (x, lambda out: nc.round(x, "e4m3", out=out)),
        (x[0, 0], lambda scale: nc.encode(x, "e4m3", scale=scale)),
        (x[0, 0], lambda scale: nc.quantize(x, "nvfp4", tensor_scale=scale)),
        (q.scales, lambda scales: nc.Quantized(q.data, scales, scheme=q.scheme, shape=SHAPE)),
        (x, lambda other: add(x, other)),
        (x, lambda saved: nc.save_file({"x": saved}, tmp_path / "x.safetensors")),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call(make(model.clone()))


@only("cpu-torch", "cuda")
def test_a_part_that_is_freed_later_is_refused(backend):
    q = nc.quantize(torch.ones(SHAPE, device=backend.device), "nvfp4")
    shrunk(q.scales, 0)
    with pytest.raises(ValueError, match="freed or resized"):
        nc.dequantize(q)


def test_freed_tensors_are_refused_on_the_way_through_the_operator():
    class Subclass(torch.Tensor):
        pass

    with pytest.raises(ValueError, match="freed or resized"):
        nc.round(shrunk(torch.ones(SHAPE).as_subclass(Subclass), 0), "e4m3")
    with pytest.raises(ValueError, match="freed or resized"):
        nc.round(torch.ones(SHAPE).as_subclass(Subclass), "e4m3", out=shrunk(torch.ones(SHAPE), 0))


@only("cpu-torch", "cuda")
def test_views_that_need_little_storage_are_taken(backend):
    one = torch.ones(1, device=backend.device)
    oracle.assert_same(backend.get(nc.round(one.expand(SHAPE), "e4m3")), ZEROS + 1)
    assert nc.round(shrunk(one.repeat(8)[8:], 0), "e4m3").shape == (0,)


@only("cpu-torch", "cuda")
def test_a_lazy_negation_is_applied_or_refused(backend):
    x = torch.ones(SHAPE, device=backend.device)
    oracle.assert_same(backend.get(add(x._neg_view(), x[0, 0]._neg_view())), ZEROS - 2)
    with pytest.raises(ValueError, match="out must"):
        nc.round(x, "e4m3", out=x.clone()._neg_view())


def test_a_deleted_jax_array_is_refused():
    jnp = pytest.importorskip("jax.numpy")
    x, deleted = jnp.ones(4), jnp.ones(())
    deleted.delete()
    for call in (
        lambda: nc.round(deleted, "e4m3"),
        lambda: nc.round(x, "e4m3", scale=deleted),
        lambda: add(x, deleted),
    ):
        with pytest.raises(RuntimeError, match="deleted"):
            call()
