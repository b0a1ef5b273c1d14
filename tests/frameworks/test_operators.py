"""The torch operators, and the ways in which torch traces a call."""

import io

import numpy as np
import pytest

import narrowcast as nc
from tests import oracle
from tests.api.harness import assert_same
from tests.api.test_process import run_script
from tests.frameworks.calls import CALLS, assert_all_right, call_all
from tests.frameworks.compiling import DEVICES, HOST, Module, compile_counting, torch
from tests.oracle.inputs import normal

pytestmark = pytest.mark.usefixtures("forget_compiled_code")


@DEVICES
@pytest.mark.parametrize("name", CALLS)
def test_opcheck(backend, name):
    import narrowcast.torch  # noqa: F401

    x, codes = backend.put(normal((6, 40))).requires_grad_(), backend.put(oracle.encode(normal((6, 40)), "e4m3"))
    scale, seed = backend.put(np.array(0.5, np.float32)).requires_grad_(), backend.put(np.array(7))
    q = nc.quantize(x, "nvfp4")
    arguments, options = {
        "cast": ((x, "bf16"), {"rounding": "zero"}),
        "encode": ((x.detach().T, "e3m2"), {"packing": "lsb", "scale_number": 2.0, "seed": seed, "offset": 3}),
        "decode": ((codes, "e2m1"), {"packing": "lsb", "count": 79, "scale": scale}),
        "transcode": ((codes, "e4m3", "e5m2"), {}),
        "round": ((x, "e4m3"), {"scale": scale, "seed_number": -1}),
        "codes_equal": ((codes, codes, "e4m3"), {"bitwise": True}),
        "pack": ((codes, 3), {}),
        "unpack": ((codes, 4, "interleaved"), {}),
        "quantize": ((x, "nvfp4"), {"tensor_scale": scale}),
        "dequantize": ((q.data, q.scales, "nvfp4", q.shape, q.tensor_scale), {"dtype": "bf16"}),
        "fake_quantize": ((x, "mxfp4"), {}),
        "swizzle_scales": ((codes,), {}),
        "unswizzle_scales": ((nc.swizzle_scales(codes), (6, 40)), {}),
    }[name]
    outcome = torch.library.opcheck(getattr(torch.ops.narrowcast, name), arguments, options)
    assert set(outcome.values()) == {"SUCCESS"}


def test_one_compiled_graph_serves_every_shape():
    compiled, graphs = compile_counting(lambda x: call_all(nc, x), dynamic=True)
    for shape in ((40, 70), (131, 37)):
        assert_all_right(HOST, compiled(HOST.put(normal(shape))), normal(shape))
    assert len(graphs) == 1


@DEVICES
def test_inductor(backend):
    # Nothing but our operators, so that no C++ or Triton is built.
    compiled = torch.compile(lambda x: call_all(nc, x), fullgraph=True, dynamic=True)
    for shape in ((40, 70), (131, 37)):
        assert_all_right(backend, compiled(backend.put(normal(shape))), normal(shape))


def test_the_first_call_of_a_process_may_be_compiled():
    script = """
        import narrowcast as nc
        import torch
        restore = torch.compile(lambda x: nc.dequantize(nc.quantize(x, "mxfp4")), fullgraph=True, backend="eager")
        print(restore(torch.tensor([6, 2.4, -0.7])).tolist())
    """
    assert run_script(script) == "[6.0, 2.0, -0.5]"


def test_another_thread_may_import_while_torch_compiles():
    script = """
        import itertools, sys, threading
        import narrowcast as nc
        import torch

        def keep_importing():
            for count in itertools.count():
                sys.modules[f"imported_{count % 3000}"] = sys
                if count % 3000 == 2999:
                    for index in range(3000):
                        del sys.modules[f"imported_{index}"]

        def compile_and_call():
            torch.compiler.reset()
            return torch.compile(lambda x: nc.round(x, "e2m1"), fullgraph=True, backend="eager")(torch.tensor([2.4]))

        # Imports come first, since torch itself goes through sys.modules while it loads.
        compile_and_call()
        sys.setswitchinterval(1e-5)
        threading.Thread(target=keep_importing, daemon=True).start()
        print([compile_and_call().item() for _ in range(3)])
    """
    assert run_script(script) == "[2.0, 2.0, 2.0]"


def test_compiled_code_follows_its_numbers_and_records():
    def work(x, format, scale, seed):
        return nc.round(x, format, scale=scale, rounding=nc.Stochastic(seed, 3))

    compiled, x = torch.compile(work, fullgraph=True, dynamic=True, backend="aot_eager"), normal(64)
    for bits, scale, seed in ((3, 0.3, 5), (3, 0.7, 5), (4, 0.7, 6), (4, np.array(2, np.float32), np.array(9))):
        expected = oracle.round(
            x, oracle.int_format(bits), scale=float(scale), rounding=oracle.Stochastic(int(seed), 3)
        )
        result = compiled(HOST.put(x), nc.IntFormat(bits), HOST.translate(scale), HOST.translate(seed))
        oracle.assert_same(HOST.get(result), expected)


def test_a_new_seed_compiles_nothing_new():
    compiled, graphs = compile_counting(
        lambda x, seed: nc.encode(x, "e2m1", rounding=nc.Stochastic(seed)), dynamic=True
    )
    for seed in range(5, 9):
        expected = oracle.encode(normal(64), "e2m1", rounding=oracle.Stochastic(seed))
        oracle.assert_same(HOST.get(compiled(HOST.put(normal(64)), seed)), expected)
    assert len(graphs) == 1


def test_compiled_code_takes_and_makes_a_quantized():
    def work(q, out):
        again = nc.Quantized(q.data, q.scales, scheme="nvfp4", shape=q.shape, tensor_scale=0.5)
        return nc.dequantize(q, dtype=torch.float16, out=out), nc.dequantize(again)

    q, out = oracle.quantize(normal((3, 37)), "nvfp4"), torch.empty(3, 37, dtype=torch.float16)
    same, again = torch.compile(work, fullgraph=True, dynamic=True, backend="aot_eager")(HOST.translate(q), out)
    assert same is out
    oracle.assert_same(HOST.get(out), oracle.dequantize(q, dtype="float16"))
    oracle.assert_same(HOST.get(again), oracle.dequantize(q._replace(tensor_scale=np.array(0.5, np.float32))))


def test_a_length_may_depend_on_the_data():
    def work(x):
        return nc.dequantize(nc.quantize(x[x[:, 0] > 0], "mxfp4"))

    x = normal((9, 64))
    result = torch.export.export(Module(work), (HOST.put(x),)).module()(HOST.put(-x))
    oracle.assert_same(HOST.get(result), oracle.dequantize(oracle.quantize(-x[x[:, 0] < 0], "mxfp4")))


def test_numpy_arrays_in_compiled_code_run_outside_the_graph():
    x = normal(64)
    result = torch.compile(lambda x: nc.round(x * 2, "e4m3") + 1, backend="eager")(x)
    oracle.assert_same(result, oracle.round(x * 2, "e4m3") + 1)


def test_errors_reach_the_caller_of_compiled_code():
    checked = torch.compile(lambda x: nc.encode(x, "e3m2", overflow="raise"), fullgraph=True, backend="aot_eager")
    with pytest.raises(nc.RangeError) as caught:
        checked(torch.tensor([1.0, 30.0]))
    assert caught.value.index == (1,)
    with pytest.raises(Exception, match="unknown format"):
        torch.compile(lambda x: nc.encode(x, "e9m9"), backend="eager")(torch.ones(4))


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_batch(strict):
    example, batch = HOST.put(normal((40, 37))), {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(Module(lambda x: call_all(nc, x)), (example,), dynamic_shapes=[batch], strict=strict)
    saved = io.BytesIO()
    torch.export.save(program, saved)
    x = normal((131, 37))
    assert_all_right(HOST, torch.export.load(saved).module()(HOST.put(x)), x)


def test_an_exported_program_takes_a_quantized():
    first, second = (oracle.quantize(normal((3, 37), seed=seed), "mxfp6_e3m2") for seed in (1, 2))
    program = torch.export.export(Module(nc.dequantize), (HOST.translate(first),))
    oracle.assert_same(HOST.get(program.module()(HOST.translate(second))), oracle.dequantize(second))


@pytest.mark.parametrize("name", CALLS)
def test_meta_tensors_get_the_real_shapes(name):
    def describe(tree):
        return [(leaf.shape, leaf.dtype) for leaf in torch.utils._pytree.tree_leaves(tree)]

    for shape in ((5, 37), (0, 8)):
        result = CALLS[name](nc, torch.empty(shape, device="meta"))
        assert all(leaf.is_meta for leaf in torch.utils._pytree.tree_leaves(result))
        assert describe(result) == describe(CALLS[name](nc, torch.ones(shape)))


def test_a_meta_tensor_takes_its_scales_and_seed_from_the_host():
    x, scale, rounding = torch.empty(2, 32, device="meta"), torch.tensor(2.0), nc.Stochastic(torch.tensor(5))
    assert nc.encode(x, "e4m3", scale=scale, rounding=rounding).is_meta
    assert nc.quantize(x, "nvfp4", tensor_scale=scale).data.is_meta


def test_meta_tensors_are_checked():
    x = torch.empty(4, device="meta")
    with pytest.raises(ValueError, match="interleaved"):
        nc.encode(x, "e4m3", packing="interleaved")
    with pytest.raises(ValueError, match="scale must be"):
        nc.encode(torch.ones(4), "e4m3", scale=x[0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", ["make_fx", "jit"])
def test_tracers_that_run_on_real_tensors_record_the_call(tracer):
    from torch.fx.experimental.proxy_tensor import make_fx

    def work(x):
        return nc.encode(x, "e4m3")

    traced = make_fx(work)(torch.ones(8)) if tracer == "make_fx" else torch.jit.trace(work, torch.ones(8))
    oracle.assert_same(HOST.get(traced(HOST.put(normal(8)))), oracle.encode(normal(8), "e4m3"))


def test_a_subclass_goes_through_the_operator():
    class Marked(torch.Tensor):
        pass

    x = normal((3, 37))
    marked = HOST.put(x).as_subclass(Marked)
    assert type(nc.encode(x=marked, format="e4m3")) is Marked
    assert_same(HOST.fetch(nc.quantize(marked, "mxfp4")), oracle.quantize(x, "mxfp4"))
    with pytest.raises(TypeError, match="takes x, format, packing"):
        nc.encode(marked, "e4m3", pack="lsb")
    with pytest.raises(ValueError, match="scales must have shape"):
        nc.Quantized(nc.encode(marked, "e4m3"), nc.encode(marked, "e8m0"), scheme="mxfp8", shape=x.shape)


@pytest.mark.filterwarnings("ignore")
def test_what_cannot_work_says_what_to_do():
    from torch._subclasses import FakeTensorMode

    x = torch.eye(4)
    nested = torch.nested.nested_tensor([x, x[1:]], layout=torch.jagged)
    for tensor in (x.to_sparse(), x.to_sparse_csr().requires_grad_(), nested):
        with pytest.raises(TypeError, match="to_dense"):
            nc.round(tensor, "e4m3")
    with FakeTensorMode():
        elsewhere, scale = torch.empty(4, device="mps"), torch.empty(())
    with pytest.raises(nc.BackendError, match=r"mps .* call \.cpu\(\)"):
        nc.round(elsewhere, "e4m3")
    with pytest.raises(TypeError, match="plain tensor"):
        nc.round(x, "e4m3", scale=scale)
