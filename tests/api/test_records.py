"""Subclasses of the format and scheme records, and equal records that have different names."""

import dataclasses
import pickle

import numpy as np
import pytest

import narrowcast as nc
from tests import oracle
from tests.oracle.inputs import normal

X = normal((2, 32))


class Posit(nc.Format):
    pass


class Float(nc.FloatFormat):
    pass


class Integer(nc.IntFormat):
    pass


@dataclasses.dataclass(frozen=True, init=False)
class Labelled(nc.FloatFormat):
    label: str = "mine"


class Blocks(nc.Scheme):
    def __init__(self, columns):
        super().__init__("e4m3", (1, columns), "e8m0")


class Symmetric(nc.IntFormat):
    def __init__(self):
        super().__init__(4)
        object.__setattr__(self, "min", -7.0)


class Unfinished(nc.FloatFormat):
    def __init__(self):
        pass


class EqualByWidth(nc.FloatFormat):
    def __eq__(self, other):
        return self.bits == other.bits

    def __hash__(self):
        return self.bits


@dataclasses.dataclass(frozen=True)
class Unchecked(nc.Scheme):
    """The decorator writes an __init__ that checks nothing."""


MISLEADING = {
    "no codec": Posit("e4m3", 8, 64.0, -64.0),
    "Format is only": dataclasses.replace(nc.get_format("e8m0"), bits=4),
    "min=-7.0": Symmetric(),
    "defines __eq__": EqualByWidth(4, 3, specials="nan"),
}


@pytest.mark.parametrize("message", MISLEADING)
def test_a_format_that_would_mislead_is_refused(message):
    format = MISLEADING[message]
    for call in (
        lambda: nc.get_format(format),
        lambda: nc.round(X, format),
        lambda: nc.decode([1], format),
        lambda: nc.Scheme(format, (1, 32), "e8m0"),
        lambda: nc.Scheme("e4m3", (1, 32), format),
        lambda: nc.kernel(lambda x, format: x.to(format).view("uint8"))(X, format),
        lambda: nc.emit("cuda", formats=[format]),
    ):
        with pytest.raises(TypeError, match=message):
            call()


def test_a_format_with_no_fields_is_refused():
    with pytest.raises(TypeError, match="must call its base class's __init__"):
        nc.get_format(Unfinished())


def test_a_scheme_that_would_mislead_is_refused():
    e4m3, e8m0 = nc.get_format("e4m3"), nc.get_format("e8m0")
    with pytest.raises(ValueError, match="two_level needs e4m3"):
        nc.quantize(X, Unchecked(e4m3, (1, 32), e8m0, True))
    with pytest.raises(TypeError, match="element='e4m3'"):
        nc.quantize(X, Unchecked("e4m3", (1, 32), e8m0, False))


@pytest.mark.parametrize(
    ("format", "same"),
    [(Float(4, 3, specials="nan"), "e4m3"), (Labelled(3, 2, specials="finite"), "e3m2"), (Integer(4), "int4")],
)
def test_a_plain_subclass_of_a_format_works(format, same):
    assert nc.get_format(format) is format
    oracle.assert_same(nc.round(X, format), oracle.round(X, same))
    q = nc.quantize(X, nc.Scheme(format, (1, 32), "e8m0"))
    oracle.assert_same(q.data, oracle.quantize(X, oracle.Scheme(same, (1, 32), "e8m0")).data)


def test_a_plain_subclass_of_scheme_works():
    q = nc.quantize(X, Blocks(32))
    assert type(q.scheme) is Blocks
    oracle.assert_same(nc.dequantize(q), oracle.dequantize(oracle.quantize(X, "mxfp8")))


def test_subclasses_through_torchs_operators():
    torch = pytest.importorskip("torch")
    with pytest.raises(TypeError, match="no codec"):
        torch.vmap(lambda row: nc.round(row, MISLEADING["no codec"]))(torch.from_numpy(X))
    format, scheme = Float(4, 3, specials="nan"), Blocks(32)
    compiled = torch.compile(
        lambda x: (nc.round(x, format), nc.fake_quantize(x, scheme)), fullgraph=True, backend="eager"
    )
    rounded, scaled = compiled(torch.from_numpy(X))
    oracle.assert_same(rounded.numpy(), oracle.round(X, "e4m3"))
    oracle.assert_same(scaled.numpy(), oracle.dequantize(oracle.quantize(X, "mxfp8")))


NAMES = ("first", "second", "a,b=%2C", "first")


def named(name):
    return nc.FloatFormat(3, 3, specials="finite", name=name)


def named_scheme(name):
    return nc.Scheme(named(name), (1, 16), nc.FloatFormat(4, 3, specials="nan", name=f"{name} scale"))


def assert_named(scheme, name):
    assert (scheme.element.name, scheme.scale.name) == (name, f"{name} scale")


def test_equal_schemes_keep_their_names(tmp_path):
    for name in NAMES:
        q = nc.quantize(X, named_scheme(name))
        assert_named(q.scheme, name)
        assert_named(pickle.loads(pickle.dumps(q)).scheme, name)
        nc.save_file({"q": q}, tmp_path / "q.safetensors")
        assert nc.load_file(tmp_path / "q.safetensors")["q"].scheme.element.name == name


def test_a_renamed_format_and_the_built_in_one_keep_their_names():
    renamed = nc.Scheme(nc.FloatFormat(4, 3, specials="nan", name="mine"), (1, 32), "e8m0")
    for scheme, name in ((renamed, "mine"), (nc.get_scheme("mxfp8"), "float8_e4m3fn"), (renamed, "mine")):
        assert nc.quantize(X, scheme).scheme.element.name == name


def test_equal_formats_keep_their_names_in_errors():
    for name in NAMES:
        for call, arguments in ((nc.encode, [[1e9]]), (nc.round, [[1e9]]), (nc.transcode, [[0x7E], "e4m3"])):
            with pytest.raises(nc.RangeError, match=f"overflows {name},"):
                call(*arguments, named(name), overflow="raise")


def test_a_kernel_sees_each_name():
    add_length = nc.kernel(lambda x, format: x + len(format.name))
    for name in NAMES:
        assert add_length(np.float32([0]), named(name)) == len(name)


def test_equal_schemes_keep_their_names_in_torch():
    torch = pytest.importorskip("torch")
    compiled = torch.compile(lambda x, scheme: nc.quantize(x, scheme), fullgraph=True, backend="eager")
    for name in NAMES:
        q = compiled(torch.from_numpy(X), named_scheme(name))
        assert_named(q.scheme, name)
        assert_named(torch.utils._pytree.tree_map(torch.clone, q).scheme, name)
