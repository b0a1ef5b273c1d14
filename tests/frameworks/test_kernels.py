"""Users' kernels, while torch traces."""

import copy
import functools
import gc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import narrowcast as nc
from tests import oracle
from tests.api.harness import assert_same, only
from tests.api.test_process import run_script
from tests.frameworks.compiling import (
    DEVICES,
    HOST,
    Module,
    addresses,
    compile_counting,
    export_for_any_rows,
    torch,
    watch_addresses,
)
from tests.oracle.inputs import normal

pytestmark = pytest.mark.usefixtures("forget_compiled_code")
pytree = torch.utils._pytree
X, WEIGHT = normal((40, 64)), normal(64, seed=1)


def normalize(x, weight, width, epsilon):
    return x / ((x * x).sum() / width + epsilon).sqrt() * weight, x.max()


@nc.kernel
def norm(x, weight, width, scheme="nvfp4", *, epsilon=1e-5, **options):
    normalized, largest = normalize(x, weight, width, epsilon)
    return nc.quantize(normalized, scheme, **options), largest


def expected_norm(x, scheme="nvfp4", *, epsilon=1e-5, **options):
    normalized, largest = oracle.evaluate(normalize, x, WEIGHT, x.shape[-1], epsilon)
    return oracle.quantize(normalized, scheme, **options), largest


@nc.kernel
def with_a_branch(x):
    return x if x > 0 else -x


def layer(x, weight):
    return norm(x, weight, x.shape[-1], swizzled=True)


def times(factor):
    return nc.kernel(lambda x: x * factor)


def compiled_whole(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def test_one_compiled_graph_serves_every_number_of_rows():
    compiled, graphs = compile_counting(layer, dynamic=True)

    @settings(max_examples=4)
    @given(st.integers(2, 300))
    def check(rows):
        x = normal((rows, 64))
        assert_same(HOST.call(compiled, x, WEIGHT), expected_norm(x, swizzled=True))

    # 64 rows make the vector as long as each axis.
    for x in (X, normal((64, 64))):
        assert_same(HOST.call(compiled, x, WEIGHT), expected_norm(x, swizzled=True))
    check()
    assert len(graphs) == 1


@DEVICES
def test_inductor(backend):
    def work(x, weight):
        q, largest = layer(x, weight)
        return q, largest, nc.dequantize(q)

    compiled = torch.compile(work, fullgraph=True, dynamic=True)
    for x in (X, normal((131, 64))):
        q, largest = expected_norm(x, swizzled=True)
        assert_same(backend.call(compiled, x, WEIGHT), (q, largest, oracle.dequantize(q)))


def test_compiled_code_follows_its_arguments():
    compiled = compiled_whole(lambda x, weight, **options: norm(x, weight, 64, **options), dynamic=True)
    for options in (
        {"epsilon": 0.5},
        {"epsilon": 0.25},
        {"tensor_scale": np.array(0.25, np.float32)},
        {"scheme": "mxfp8", "rule": None},
        {"scheme": oracle.Scheme(oracle.int_format(3), (1, 8), "float16"), "rounding": "zero"},
        {"scheme": oracle.Scheme(oracle.int_format(4), (1, 8), "float16"), "rounding": "zero"},
    ):
        assert_same(HOST.call(compiled, X, WEIGHT, **options), expected_norm(X, **options))


def test_a_quantized_result_along_the_other_axis():
    kernel = nc.kernel(lambda weight, x: nc.quantize(x * weight, "mxfp8", axis=0))
    compiled = compiled_whole(lambda weight, x: kernel(weight, x), dynamic=True)
    assert_same(HOST.call(compiled, WEIGHT, X), oracle.quantize(X * WEIGHT, "mxfp8", axis=0))


def test_a_new_seed_compiles_nothing_new():
    kernel = nc.kernel(lambda x, format, rounding: x.to(format, rounding=rounding).view("uint8"))
    compiled, graphs = compile_counting(lambda x, seed: kernel(x, "e2m1", nc.Stochastic(seed, 3)), dynamic=True)
    for seeds in ([5, 6, 7], [np.array(8), np.array(9)]):
        graphs.clear()
        for seed in seeds:
            expected = oracle.encode(X, "e2m1", rounding=oracle.Stochastic(int(seed), 3))
            assert_same(HOST.call(compiled, X, seed), expected)
        assert len(graphs) == 1


def test_an_integer_keeps_the_type_that_it_has_in_eager_mode():
    kernel = nc.kernel(lambda x, number: x + number)
    compiled, graphs = compile_counting(lambda x, number: kernel(x, number), dynamic=True)
    ranges = {
        (5, 2**31 - 1): "int32",
        (2**31, 2**32 - 1): "uint32",
        (2**32, 2**63 - 1): "int64",
        (-5, -(2**31)): "int32",
        (-(2**31) - 1, -(2**63)): "int64",
        (2**63,): "uint64",
    }
    for numbers, dtype in ranges.items():
        for number in numbers:
            assert_same(HOST.call(compiled, np.zeros(3, np.uint8), number), np.full(3, number, dtype))
    assert len(graphs) == len(ranges)


def test_kernels_that_share_their_code_are_told_apart():
    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        def scale(self, x):
            return x * self.factor

    compiled = compiled_whole(lambda first, second, x: (first(x), second(x)))
    makers = (times, lambda factor: nc.kernel(Scaler(factor).scale), lambda factor: copy.deepcopy(times(factor)))
    for factor, make in enumerate((times, *makers), 2):
        # The last round's kernels are gone, so these may take their addresses.
        gc.collect()
        assert_same(HOST.call(functools.partial(compiled, make(factor), make(-factor)), X), (X * factor, X * -factor))


def test_formats_that_share_a_name_are_told_apart():
    def encoder(bits):
        format = nc.IntFormat(bits, name="mine")
        return nc.kernel(lambda x: x.to(format).view("uint8"))

    three, four, x = encoder(3), encoder(4), X * 5
    expected = tuple(oracle.encode(x, oracle.int_format(bits)) for bits in (3, 4))
    assert_same(HOST.call(compiled_whole(lambda x: (three(x), four(x))), x), expected)


def test_inductors_cache_on_disk_serves_the_same_kernel_and_no_other():
    for factor in (2, 3, 2):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        compiled = torch.compile(lambda kernel, x: kernel(x), fullgraph=True)
        assert_same(HOST.get(compiled(times(factor), HOST.put(X))), X * factor)
    assert torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"] == 1


@DEVICES
def test_inductor_hands_over_views_and_out_without_a_copy(backend, monkeypatch):
    def work(x, weight, out):
        return norm(x[:, 6:], weight, 64, swizzled=True, out=out)

    wide = normal((40, 70))
    x, weight = backend.put(wide), backend.put(WEIGHT)
    out = tuple(map(backend.translate, expected_norm(X, swizzled=True)))
    seen = watch_addresses(monkeypatch, type(norm), "_direct")
    results = torch.compile(work, fullgraph=True, dynamic=True)(x, weight, out)
    assert results[0] is out[0] and results[1] is out[1]
    assert_same(backend.fetch(out), expected_norm(wide[:, 6:], swizzled=True))
    assert seen == addresses([x[:, 6:], weight, out])


def test_out_may_be_a_clone_of_an_input():
    """Inductor drops the clone of a tensor that is not needed later, and then `out` is the input."""
    double = times(2)

    def work(x):
        doubled = double(x)
        return double(doubled, out=doubled.clone())

    assert_same(HOST.call(torch.compile(work, fullgraph=True), X), X * 4)


@DEVICES
@pytest.mark.parametrize("in_place", [False, True], ids=["new", "in place"])
def test_opcheck(backend, in_place):
    from torch.fx.experimental.proxy_tensor import make_fx

    x, weight = backend.put(X), backend.put(WEIGHT)
    graph = make_fx(lambda x, weight: pytree.tree_leaves(layer(x, weight)))(x, weight).graph
    (node,) = graph.find_nodes(op="call_function", target=torch.ops.narrowcast._kernel.default)
    operator, arguments = node.target, (*node.args[:2], [x, weight], *node.args[3:])
    if in_place:
        operator, arguments = torch.ops.narrowcast._kernel_into, (pytree.tree_leaves(layer(-x, weight)), *arguments)
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_runs_in_the_process_that_exported_it(strict):
    weight = HOST.put(WEIGHT)
    program = export_for_any_rows(lambda x: layer(x, weight), HOST.put(X), strict)
    for x in (normal((131, 64)), normal((64, 64))):
        assert_same(HOST.call(program, x), expected_norm(x, swizzled=True))


def test_in_another_process_an_exported_program_needs_its_kernel_traced_again(tmp_path):
    kernel = nc.kernel(lambda x: nc.quantize(x / x.max(), "mxfp4"))
    program = torch.export.export(Module(lambda x: nc.dequantize(kernel(x))), (torch.ones(2),))
    torch.export.save(program, tmp_path / "program.pt2")
    script = f"""
        import torch
        import narrowcast as nc
        import narrowcast.torch

        program, x = torch.export.load({str(tmp_path / "program.pt2")!r}).module(), torch.tensor([2.0, 4.0])
        try:
            program(x)
        except RuntimeError as error:
            print(error)
        kernel = nc.kernel(lambda x: nc.quantize(x / x.max(), "mxfp4"))
        torch.compile(kernel, fullgraph=True, backend="eager")(x)
        print(program(x).tolist())
    """
    assert run_script(script).endswith("export the model again in this process\n[0.5, 1.0]")


def test_an_eager_call_does_not_import_the_compiler():
    script = """
        import sys, torch
        import narrowcast as nc
        print(nc.kernel(lambda x: x + 1)(torch.ones(1)).item(), "torch._dynamo" in sys.modules)
    """
    assert run_script(script) == "2.0 False"


def test_a_subclass_and_a_dispatch_mode_go_through_the_operator():
    from torch.utils.flop_counter import FlopCounterMode

    class Marked(torch.Tensor):
        pass

    result = times(2)(HOST.put(X).as_subclass(Marked))
    assert type(result) is Marked
    assert_same(HOST.get(result), X * 2)
    with FlopCounterMode(display=False):
        result = times(2)(HOST.put(X))
    assert_same(HOST.get(result), X * 2)


def test_what_a_graph_cannot_hold_breaks_it():
    apply = nc.kernel(lambda x, function: function(x))

    compiled = torch.compile(lambda x: apply(x + 1, abs) * 2, backend="eager")
    for result in (HOST.call(compiled, X), compiled(X)):
        assert_same(result, np.abs(X + 1) * 2)
    for trace in (compiled_whole, lambda function: lambda x: torch.export.export(Module(function), (x,))):
        with pytest.raises(Exception, match="from a closure"):
            trace(lambda x: apply(x, abs))(HOST.put(X))


def test_to_define_a_kernel_breaks_the_graph():
    def double(x):
        return x * 2

    def work(x):
        return nc.kernel(double)(x + 1) - 1

    with pytest.raises(Exception, match="outside the compiled function"):
        compiled_whole(work)(HOST.put(X))
    compiled = torch.compile(work, backend="eager")
    # Each call makes a new kernel, until torch tires of compiling for them.
    for _ in range(torch._dynamo.config.recompile_limit + 2):
        assert_same(HOST.call(compiled, X), (X + 1) * 2 - 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, double: with_a_branch(x), "control flow"),
        (lambda x, double: norm(x, x[0, :5], 64), "must have equal shapes"),
        (lambda x, double: norm(x, x[0], 64, out=x), "out must be a tuple of 2"),
        (lambda x, double: double(x, out=x[:3].clone()), "the result's shape and dtype"),
        (lambda x, double: double(x.T, out=torch.empty_like(x.T)), "out must be contiguous"),
    ],
    ids=["function", "shapes", "tuple", "fit", "strides"],
)
def test_errors_reach_the_caller_of_compiled_code(call, message):
    for fullgraph in (True, False):
        with pytest.raises(Exception, match=message):
            torch.compile(call, backend="eager", dynamic=True, fullgraph=fullgraph)(HOST.put(X), times(2))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_derivative_is_refused(compiled):
    double, x = times(2), HOST.put(X)

    def run(function, x):
        return (torch.compile(function, backend="aot_eager") if compiled else function)(x)

    with pytest.raises(RuntimeError, match="does not require grad"):
        run(lambda x: double(x).sum(), x.clone().requires_grad_()).backward()
    for transform in (torch.func.grad(lambda x: double(x).sum()), lambda x: torch.func.jvp(double, (x,), (x,))):
        with pytest.raises(TypeError, match=r"cannot run under torch\.func"):
            run(transform, x)


def test_an_autograd_function_gives_a_kernel_a_derivative():
    double = times(2)

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return double(x)

        @staticmethod
        def backward(ctx, gradient):
            return double(gradient)

    x = HOST.put(X).requires_grad_()
    compiled_whole(lambda x: Double.apply(x))(x).backward(HOST.put(-X))
    assert_same(HOST.get(x.grad), X * -2)


@pytest.mark.filterwarnings("ignore")
def test_torchscript_and_vmap_are_refused():
    double, x = times(2), HOST.put(X)
    for trace in (lambda function: torch.jit.trace(function, x), lambda function: torch.vmap(function)(x)):
        with pytest.raises(TypeError, match="call it outside"):
            trace(lambda x: double(x))


@only("cuda")
def test_compiled_code_replays_as_a_cuda_graph(backend):
    def work(x, weight, seed):
        return norm(x, weight, x.shape[-1], swizzled=True, rounding=nc.Stochastic(seed))

    compiled = torch.compile(work, fullgraph=True, mode="reduce-overhead")
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    # It warms up, records, and then replays.
    for seed in range(4):
        x = normal(X.shape, seed=seed)
        torch.compiler.cudagraph_mark_step_begin()
        expected = expected_norm(x, swizzled=True, rounding=oracle.Stochastic(seed))
        assert_same(backend.call(compiled, x, WEIGHT, np.array(seed)), expected)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
