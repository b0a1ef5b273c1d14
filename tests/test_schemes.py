"""Scheme records."""

import pickle

import pytest

import narrowcast as nc
from tests import oracle


def fields(scheme):
    element = scheme.element
    return element.bits, element.max, element.min, scheme.block, scheme.scale.name, scheme.two_level


def test_the_named_schemes():
    assert {name: fields(scheme) for name, scheme in nc.SCHEMES.items()} == {
        name: fields(scheme) for name, scheme in (oracle.SCHEMES | oracle.FITTED).items()
    }
    for name, scheme in nc.SCHEMES.items():
        assert nc.get_scheme(name) is nc.get_scheme(name.upper()) is nc.get_scheme(scheme) is scheme


def test_records_are_frozen_and_equal_by_their_fields():
    mine = nc.Scheme("float4_e2m1fn", [1, 16], nc.get_format("e4m3"), two_level=True)
    assert {mine} == {nc.get_scheme("nvfp4")} == {pickle.loads(pickle.dumps(mine))}
    assert mine != nc.Scheme("e2m1", (1, 16), "e4m3")
    with pytest.raises(AttributeError):
        mine.block = (1, 32)


@pytest.mark.parametrize(
    ("words", "element", "block", "scale"),
    [
        *(("element", element, (1, 32), "e8m0") for element in ("float16", "uint4", "e8m0")),
        *(("scale", "e4m3", (1, 32), scale) for scale in ("e5m2", "float64", "int8", "float8_e4m3")),
        *(("block", "e4m3", block, "e8m0") for block in (32, (32,), (1, 2, 3), (0, 32), (1, 0), (1, -2), (1, 32.0))),
        ("whole bytes", "e2m1", (32, 1), "e8m0"),
        ("whole bytes", "e3m2", (1, 6), "e8m0"),
    ],
)
def test_bad_fields(words, element, block, scale):
    with pytest.raises((TypeError, ValueError), match=words):
        nc.Scheme(element, block, scale)


def test_two_level_needs_e4m3_scales():
    with pytest.raises(ValueError, match="two_level"):
        nc.Scheme("e2m1", (1, 16), "e8m0", two_level=True)


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"mxfp4.*nvfp4"):
        nc.get_scheme("fp4")
