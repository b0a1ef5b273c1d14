"""A Quantized as a pytree, and in a pickle."""

import copy
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

import narrowcast as nc
from tests import oracle
from tests.api import harness
from tests.api.harness import BACKENDS, assert_same, only
from tests.api.test_process import run_script
from tests.oracle.inputs import normal

torch = pytest.importorskip("torch")
pytree = torch.utils._pytree
HOST = BACKENDS["cpu-torch"]

NAMES = st.text(min_size=1, max_size=8) | st.just("int,4,'\"")
ELEMENTS = st.builds(
    nc.FloatFormat,
    st.integers(2, 4),
    st.integers(1, 3),
    specials=st.sampled_from(["ieee", "nan", "fnuz", "finite"]),
    bias=st.integers(-9, 9),
    name=NAMES,
) | st.builds(nc.IntFormat, st.integers(2, 8), fraction_bits=st.integers(-9, 9), name=NAMES)
BLOCKS = st.sampled_from([None, (1, 32), (-1, 8), (3, -1)])
SCALES = st.sampled_from(["e8m0", "f16", "bf16", "f32", nc.FloatFormat(4, 3, specials="nan", name="mine, too")])
SCHEMES = st.builds(nc.Scheme, ELEMENTS, BLOCKS, SCALES) | st.sampled_from(list(nc.SCHEMES.values()))


@given(SCHEMES, st.lists(st.integers(0, 40), min_size=1, max_size=3), st.booleans())
def test_any_scheme_and_shape_survive_a_tree_and_a_pickle(scheme, shape, swizzled):
    swizzled = swizzled and scheme.block is not None
    q = nc.quantize(torch.empty(shape, device="meta"), scheme, swizzled=swizzled)
    leaves, tree = pytree.tree_flatten(q)
    further = [getattr(q, name) for name in oracle.FURTHER_PARTS]
    assert len(leaves) == 2 + sum(part is not None for part in further)
    assert pytree.tree_structure(pytree.tree_map(lambda leaf: 0, q)) == tree
    from_text = pytree.treespec_loads(pytree.treespec_dumps(tree))
    for again in (pytree.tree_unflatten(leaves, from_text), pickle.loads(pickle.dumps(q))):
        assert (again.scheme, again.scheme.element.name, again.shape) == (scheme, scheme.element.name, tuple(shape))
        assert again.swizzled is swizzled


def test_mapping_over_the_leaves_may_add_a_batch():
    x = normal((2, 3, 37))
    stacked = pytree.tree_map(lambda *leaves: torch.stack(leaves), *(nc.quantize(HOST.put(m), "mxfp4") for m in x))
    assert_same(HOST.fetch(stacked), oracle.quantize(x, "mxfp4"))


@only("cpu", "cpu-torch", "cuda", "cuda-cupy")
def test_pickles_and_copies_keep_the_bytes(backend):
    expected = oracle.quantize(normal((3, 37)), "nvfp4")
    q = backend.translate(expected)
    for again in (pickle.loads(pickle.dumps(q)), copy.deepcopy(q)):
        assert_same(backend.fetch(again), expected)


def test_a_pickle_names_no_private_module():
    assert b"narrowcast._" not in pickle.dumps(nc.quantize([1.0], "nvfp4"))


def test_a_pickle_is_checked_as_it_loads():
    pickled = pickle.dumps(harness.HOST.run("quantize", normal((3, 64)), "mxfp4"))
    with pytest.raises(ValueError, match="scales must have shape"):
        pickle.loads(pickled.replace(b"1,32,", b"1,16,"))


def test_a_new_process_loads_what_torch_saved(tmp_path):
    torch.save({"weight": nc.quantize(torch.tensor([6, 2.4, -0.7]), "mxfp4")}, tmp_path / "saved.pt")
    script = f"""
        import narrowcast.torch
        import torch
        q = torch.load({str(tmp_path / "saved.pt")!r}, weights_only=True)["weight"]
        print(narrowcast.dequantize(q).tolist(), torch.ops.narrowcast.dequantize)
    """
    assert run_script(script) == "[6.0, 2.0, -0.5] narrowcast.dequantize"


def test_no_framework_is_imported_unless_the_caller_did():
    script = """
        import sys
        import narrowcast as nc
        nc.dequantize(nc.quantize([1.0], "mxfp4"))
        print(sorted({"torch", "cupy", "jax", "wgpu", "cuda"} & set(sys.modules)))
    """
    assert run_script(script) == "[]"
