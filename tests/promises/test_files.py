"""Pickles and checkpoints that the releases wrote. What they must hold comes from the oracle."""

import pickle

import numpy as np
import pytest

import narrowcast as nc
from tests import oracle
from tests.promises import each_release, samples
from tests.promises.python_interface import fields
from tests.promises.test_python import run_python


def unpickled(release, name):
    return pickle.loads((release / f"{name}.pickle").read_bytes())


def assert_same_records(loaded, made_today):
    assert loaded == made_today
    for name, record in made_today.items():
        assert hash(loaded[name]) == hash(record)
        assert fields(loaded[name]) == fields(record)


def assert_holds(q, expected, to_numpy=np.asarray):
    """A Quantized has the parts of the oracle's, and decodes as it does."""
    assert type(q) is nc.Quantized
    assert q.shape == expected.shape
    oracle.assert_same(to_numpy(q.data), expected.data)
    oracle.assert_same(to_numpy(q.scales), expected.scales)
    if expected.tensor_scale is None:
        assert q.tensor_scale is None
    else:
        oracle.assert_same(to_numpy(q.tensor_scale), expected.tensor_scale)
    oracle.assert_same(to_numpy(nc.dequantize(q)), oracle.dequantize(expected))


def assert_are_the_quantized_samples(loaded, to_numpy=np.asarray):
    assert {name: q.scheme for name, q in loaded.items()} == samples.schemes(nc)
    for name, scheme in samples.schemes(nc).items():
        assert fields(loaded[name].scheme.element) == fields(scheme.element)
    for name, expected in samples.quantized(oracle).items():
        assert_holds(loaded[name], expected, to_numpy)


@each_release
def test_pickled_formats(release):
    loaded = unpickled(release, "formats")
    assert_same_records(loaded, samples.formats(nc))
    for name, format in samples.formats(oracle).items():
        oracle.assert_same(nc.round(samples.VALUES, loaded[name]), oracle.round(samples.VALUES, format))


@each_release
def test_pickled_schemes(release):
    loaded = unpickled(release, "schemes")
    assert_same_records(loaded, samples.schemes(nc))
    assert_are_the_quantized_samples({name: nc.quantize(samples.VALUES, scheme) for name, scheme in loaded.items()})


@each_release
def test_pickled_quantized(release):
    loaded = unpickled(release, "quantized")
    assert_are_the_quantized_samples(loaded)
    # 0.1.0 did not store the name that a user gave to a scale format.
    stored_name = "float8_e4m3fn" if release.name == "0.1.0" else "my scale, 100%"
    assert loaded["own scale"].scheme.scale.name == stored_name


@each_release
def test_pickled_stochastic(release):
    loaded = unpickled(release, "stochastic")
    assert loaded == samples.stochastic(nc)
    expected = oracle.round(samples.VALUES, "e2m1", rounding=samples.stochastic(oracle))
    oracle.assert_same(nc.round(samples.VALUES, "e2m1", rounding=loaded), expected)


@each_release
def test_pickled_errors(release):
    loaded = unpickled(release, "errors")
    assert [type(error) for error in loaded] == [nc.RangeError, nc.CheckpointError, nc.BackendError]
    assert [str(error) for error in loaded] == ["too large", "damaged", "not installed"]
    assert (loaded[0].index, loaded[0].value) == ((1, 2), 500.0)


@each_release
def test_pickles_load_before_narrowcast_is_imported(release):
    script = """if True:
        import pathlib, pickle, sys
        print(len([pickle.loads(path.read_bytes()) for path in pathlib.Path(sys.argv[1]).glob("*.pickle")]))
    """
    assert run_python(script, release) == "5"


@each_release
def test_a_file_from_save_file(release):
    loaded = nc.load_file(release / "saved.safetensors")
    oracle.assert_same(loaded.pop("float32"), samples.VALUES)
    oracle.assert_same(loaded.pop("e2m1"), oracle.cast(samples.VALUES, "e2m1"))
    assert_are_the_quantized_samples(loaded)


@each_release
@pytest.mark.parametrize("name", samples.CONVERSIONS)
def test_an_output_of_convert(release, name, tmp_path):
    scheme, rule = samples.CONVERSIONS[name]
    expected = oracle.quantize(samples.WEIGHT, scheme, rule=rule)
    file = release / name if name.endswith(".safetensors") else release / name / "model.safetensors"
    assert_holds(nc.load_file(file)[samples.WEIGHT_NAME], expected)

    nc.convert(release / name, tmp_path / "decoded", to="float32")
    (decoded,) = (tmp_path / "decoded").glob("*.safetensors")
    oracle.assert_same(nc.load_file(decoded)[samples.WEIGHT_NAME], oracle.dequantize(expected))
