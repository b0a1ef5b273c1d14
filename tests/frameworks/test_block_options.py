"""`axis`, `swizzled`, `out` and views, while torch traces."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import narrowcast as nc
from tests import oracle
from tests.api.harness import assert_same, only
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
X = normal((40, 70))


def with_options(library, x):
    swizzled = library.quantize(x, "mxfp8", axis=0, swizzled=True)
    return (
        swizzled,
        library.dequantize(swizzled),
        library.quantize(x, "nvfp4", swizzled=True),
        library.fake_quantize(x, "mxfp8", axis=-2),
    )


def dirty(backend, expected):
    """An `out` for this result, in which every byte is wrong."""
    out = backend.translate(expected)
    for leaf in pytree.tree_leaves(out):
        leaf.reshape(-1).view(torch.uint8).bitwise_not_()
    return out


def test_one_compiled_graph_serves_every_shape():
    compiled, graphs = compile_counting(lambda x: with_options(nc, x), dynamic=True)

    @settings(max_examples=4)
    @given(st.integers(129, 400), st.integers(65, 128))
    def check(rows, columns):
        x = normal((rows, columns))
        assert_same(HOST.call(compiled, x), with_options(oracle, x))

    check()
    assert len(graphs) == 1


@DEVICES
def test_inductor(backend):
    compiled = torch.compile(lambda x: with_options(nc, x), fullgraph=True, dynamic=True)
    for x in (X, normal((131, 38))):
        assert_same(backend.call(compiled, x), with_options(oracle, x))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    program, x = export_for_any_rows(lambda x: with_options(nc, x), HOST.put(X), strict), normal((131, 70))
    assert_same(HOST.call(program, x), with_options(oracle, x))


def test_fake_tensors_get_the_real_shapes():
    def describe(results):
        return pytree.tree_structure(results), [(leaf.shape, leaf.dtype) for leaf in pytree.tree_leaves(results)]

    with torch._subclasses.FakeTensorMode():
        fake = with_options(nc, torch.empty(X.shape))
    assert fake[0].shape == (70, 40)
    assert describe(fake) == describe(tuple(map(HOST.translate, with_options(oracle, X))))


@DEVICES
@pytest.mark.parametrize("name", ["quantize", "fake_quantize", "dequantize"])
@pytest.mark.parametrize("in_place", [False, True], ids=["new", "in place"])
def test_opcheck(backend, name, in_place):
    x, q = backend.put(X)[:, 2:], backend.translate(oracle.quantize(X[:, 2:], "nvfp4", axis=0, swizzled=True))
    arguments, options, out = {
        "quantize": ((x, "nvfp4"), {"axis": 0, "swizzled": True}, pytree.tree_leaves(q)),
        "fake_quantize": ((x, "nvfp4"), {"axis": -2}, [x.new_zeros(x.shape)]),
        "dequantize": (
            (q.data, q.scales, "nvfp4", q.shape, q.tensor_scale),
            {"swizzled": True},
            [x.new_zeros(q.shape)],
        ),
    }[name]
    if in_place:
        name, arguments = f"_{name}_into", (out, *arguments)
    outcome = torch.library.opcheck(getattr(torch.ops.narrowcast, name), arguments, options)
    assert set(outcome.values()) == {"SUCCESS"}


def test_compiled_and_exported_code_takes_and_makes_swizzled_scales():
    def work(q):
        again = nc.Quantized(
            q.data, q.scales, scheme="nvfp4", shape=q.shape, tensor_scale=q.tensor_scale, swizzled=True
        )
        return nc.dequantize(q), nc.dequantize(again), again

    q = oracle.quantize(X, "nvfp4", swizzled=True)
    compiled = torch.compile(work, fullgraph=True, dynamic=True, backend="aot_eager")
    for traced in (compiled, torch.export.export(Module(work), (dirty(HOST, q),)).module()):
        assert_same(HOST.call(traced, q), (oracle.dequantize(q), oracle.dequantize(q), q))


def test_compiled_code_tells_swizzled_scales_from_plain_ones():
    compiled = torch.compile(nc.dequantize, fullgraph=True, backend="eager")
    for swizzled in (False, True, False):
        q = oracle.quantize(X, "nvfp4", swizzled=swizzled)
        assert_same(HOST.call(compiled, q), oracle.dequantize(q))


@DEVICES
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_inductor_hands_over_views_and_out_without_a_copy(backend, dynamic, monkeypatch):
    from narrowcast._torch.operators import OPERATORS

    def work(x, q, values):
        filled = nc.quantize(x[:, 6:], "nvfp4", swizzled=True, out=q)
        return filled, nc.fake_quantize(x.T, "mxfp8", axis=0, out=values)

    expected = oracle.quantize(X[:, 6:], "nvfp4", swizzled=True), oracle.fake_quantize(X.T, "mxfp8", axis=0)
    x, q, values = backend.put(X), dirty(backend, expected[0]), dirty(backend, expected[1])
    seen = [watch_addresses(monkeypatch, OPERATORS[name], "direct") for name in ("quantize", "fake_quantize")]
    results = torch.compile(work, fullgraph=True, dynamic=dynamic)(x, q, values)
    assert results[0] is q and results[1] is values
    assert_same(backend.fetch(results), expected)
    assert seen == [addresses([x[:, 6:], q]), addresses([x, values])]


@pytest.mark.parametrize("compiler", ["eager", "aot_eager", "inductor"])
def test_out_may_hold_the_tensor_scale_that_is_given(compiler):
    def work(x, q):
        return nc.dequantize(nc.quantize(x, "nvfp4", tensor_scale=q.tensor_scale, out=q))

    q = HOST.translate(oracle.quantize(-X, "nvfp4", tensor_scale=0.25))
    expected = oracle.quantize(X, "nvfp4", tensor_scale=0.25)
    values = torch.compile(work, fullgraph=True, backend=compiler)(HOST.put(X), q)
    assert_same(HOST.fetch((q, values)), (expected, oracle.dequantize(expected)))


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiled_code_reads_out_before_and_after_it_is_filled(compiler):
    def work(x, q):
        before = nc.dequantize(q)
        nc.quantize(x, "mxfp4", out=q)
        nc.round(x, "e4m3", out=x)
        return before, nc.dequantize(q)

    old, new = oracle.quantize(-X, "mxfp4"), oracle.quantize(X, "mxfp4")
    x = HOST.put(X)
    results = torch.compile(work, fullgraph=True, backend=compiler)(x, HOST.translate(old))
    assert_same(HOST.fetch((*results, x)), (oracle.dequantize(old), oracle.dequantize(new), oracle.round(X, "e4m3")))


def test_out_may_be_a_clone_of_the_input():
    """Inductor drops the clone of a tensor that is not needed later, and then `out` is the input."""

    def work(x):
        rounded = nc.round(x, "e4m3")
        return nc.fake_quantize(rounded, "mxfp4", axis=0, out=rounded.clone())

    expected = oracle.fake_quantize(oracle.round(X, "e4m3"), "mxfp4", axis=0)
    assert_same(HOST.call(torch.compile(work, fullgraph=True), X), expected)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_fills_out(strict):
    def work(pair):
        return nc.dequantize(nc.quantize(pair[0], "nvfp4", axis=0, out=pair[1]))

    expected = oracle.quantize(X, "nvfp4", axis=0)
    program = torch.export.export(Module(work), ((HOST.put(-X), dirty(HOST, expected)),), strict=strict)
    for each in (program, program.run_decompositions()):
        q = dirty(HOST, expected)
        values = each.module()((HOST.put(X), q))
        assert_same(HOST.fetch((q, values)), (expected, oracle.dequantize(expected)))


def test_a_subclass_fills_a_quantized():
    class Marked(torch.Tensor):
        pass

    expected = oracle.quantize(X, "nvfp4", axis=0, swizzled=True)
    q = dirty(HOST, expected)
    assert nc.quantize(HOST.put(X).as_subclass(Marked), "nvfp4", axis=0, swizzled=True, out=q) is q
    assert_same(HOST.fetch(q), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "mxfp8"}, "the result's scheme"),
        ({"axis": 0}, "the result's shape"),
        ({"swizzled": True}, "must have swizzled="),
        ({"axis": 2}, "axis must be"),
        ({"swizzled": 1}, "True or False"),
    ],
    ids=str,
)
def test_a_wrong_out_or_option_is_refused_before_any_work(options, message):
    def work(x, q):
        return nc.quantize(x, **{"scheme": "mxfp4", **options}, out=q)

    kept = oracle.quantize(-X, "mxfp4")
    q = HOST.translate(kept)
    with pytest.raises(Exception, match=message):
        torch.compile(work, backend="eager", fullgraph=True)(HOST.put(X), q)
    with pytest.raises((TypeError, ValueError), match=message):
        torch.compile(work, backend="eager", dynamic=True)(HOST.put(X), q)
    with pytest.raises((TypeError, ValueError), match=message):
        torch.export.export(Module(lambda pair: work(*pair)), ((HOST.put(X), q),), strict=False)
    assert_same(HOST.fetch(q), kept)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_compiled_code_measures_moves_and_indexes_a_quantized(dynamic):
    def work(q):
        return q.nbytes, q.to(q.device)[1], nc.dequantize(q.to("cpu")[:, 8:24]), q.to("meta").data.is_meta

    x = normal((3, 40, 70))
    q = oracle.quantize(x, "mxfp4")
    size, *results, is_meta = torch.compile(work, fullgraph=True, dynamic=dynamic, backend="eager")(HOST.translate(q))
    assert size == q.data.nbytes + q.scales.nbytes and is_meta
    assert_same(HOST.fetch(tuple(results)), (oracle.quantize(x[1], "mxfp4"), oracle.dequantize(q)[:, 8:24]))


@pytest.mark.filterwarnings("ignore")
def test_vmap_takes_the_axis_of_each_sample():
    x = normal((3, 40, 70))
    for axis in (0, -2):
        result = HOST.call(torch.vmap(lambda matrix, axis=axis: nc.fake_quantize(matrix, "mxfp8", axis=axis)), x)
        assert_same(result, oracle.fake_quantize(x, "mxfp8", axis=-2))


@only("cuda")
def test_a_cuda_graph_fills_buffers_that_stay_in_place(backend):
    def work(x, q):
        return nc.dequantize(nc.quantize(x[:, 6:], "nvfp4", axis=0, swizzled=True, out=q))

    def expect(x):
        return oracle.quantize(x[:, 6:], "nvfp4", axis=0, swizzled=True)

    q = dirty(backend, expect(X))
    pytree.tree_map(torch._dynamo.mark_static_address, q)
    compiled = torch.compile(work, fullgraph=True, mode="reduce-overhead")
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    # It warms up, records, and then replays.
    for seed in range(4):
        x = normal(X.shape, seed=seed)
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(backend.fetch((compiled(backend.put(x), q), q)), (oracle.dequantize(expect(x)), expect(x)))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
