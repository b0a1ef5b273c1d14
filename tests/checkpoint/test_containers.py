"""A second container needs nothing but a class and a place in the table."""

import json
from typing import ClassVar

import numpy as np
import pytest

import narrowcast as nc
from narrowcast._checkpoint.containers.base import Container, Entry, Header, NewFile
from narrowcast._checkpoint.containers.table import CONTAINERS
from tests.checkpoint import files
from tests.checkpoint.files import assert_same, weights

SIGNATURE = b"TOY "
TOY_DTYPES = {"single": np.float32, "byte": np.uint8, "fp8": files.E4M3}
TENSORS = {"a.weight": weights(8, 32, dtype=np.float32), "a.bias": weights(8, dtype=np.float32)}


class Toy(Container):
    """The signature, one line of JSON that lists the entries, and then their bytes in that order."""

    name = "toy"
    suffix = ".toy"
    dtype_labels: ClassVar = {np.dtype(dtype).name: label for label, dtype in TOY_DTYPES.items()}

    def recognises(self, start, file_size):
        return start.startswith(SIGNATURE)

    def read_header(self, file, version):
        line = file.readline()
        listed, metadata = json.loads(line.removeprefix(SIGNATURE))
        entries, offset = [], len(line)
        for name, label, shape in listed:
            dtype = np.dtype(TOY_DTYPES[label]).name
            entries.append(Entry(name, dtype, tuple(shape), version.path, offset, version, self))
            offset += entries[-1].nbytes
        if offset != version.status.size:
            raise nc.CheckpointError(f"{version.path} is a damaged toy")
        return Header(version.path, entries, metadata, version)

    def lay_out(self, entries, metadata):
        header = header_line([(e.name, self.dtype_labels[e.dtype], e.shape) for e in entries], metadata)
        offsets, size = {}, len(header)
        for entry in entries:
            offsets[entry.name] = size
            size += entry.nbytes
        return NewFile(header, offsets, size)


def header_line(listed, metadata):
    return SIGNATURE + json.dumps([listed, metadata]).encode() + b"\n"


def write_toy(path, tensors):
    labels = {np.dtype(dtype): label for label, dtype in TOY_DTYPES.items()}
    header = header_line([(name, labels[array.dtype], array.shape) for name, array in tensors.items()], {})
    path.write_bytes(header + b"".join(array.tobytes() for array in tensors.values()))
    return path


def read_toy(path):
    with path.open("rb") as file:
        listed, _ = json.loads(file.readline().removeprefix(SIGNATURE))
        tensors = {name: np.empty(shape, TOY_DTYPES[label]) for name, label, shape in listed}
        for array in tensors.values():
            file.readinto(array.reshape(-1).view(np.uint8))
        assert not file.read()
    return tensors


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_same(actual[name], expected[name])


@pytest.fixture(autouse=True)
def registered():
    CONTAINERS.insert(0, Toy())
    yield
    CONTAINERS.pop(0)


@pytest.fixture
def toy(tmp_path):
    return write_toy(tmp_path / "wide.toy", TENSORS)


@pytest.fixture
def twin(tmp_path):
    files.save_file(TENSORS, tmp_path / "wide.safetensors")
    return tmp_path / "wide.safetensors"


@pytest.mark.parametrize("to", ["bf16", "nvfp4", "int4_group"])
def test_it_converts_as_its_safetensors_twin_does(toy, twin, converted, to):
    options = {"block": (1, 32)} if to == "int4_group" else {}
    assert_same_tensors(files.read(converted(toy, to, **options)), files.read(converted(twin, to, **options)))


@pytest.mark.parametrize("layout", ["compressed-tensors", "narrowcast"])
def test_converting_to_it_and_back(tmp_path, twin, converted, decoded, layout):
    expected = converted(twin, "nvfp4", layout=layout)
    nc.convert(twin, tmp_path / "narrow.toy", to="nvfp4", layout=layout)
    assert_same_tensors(read_toy(tmp_path / "narrow.toy"), files.read(expected))
    assert_same_tensors(decoded(tmp_path / "narrow.toy"), decoded(expected))


def test_it_is_recognised_by_its_bytes_whatever_its_name(tmp_path, toy, twin):
    renamed = toy.rename(tmp_path / "renamed.safetensors")
    assert nc.inspect(renamed)["tensors"] == nc.inspect(twin)["tensors"]
    assert nc.compare(renamed, twin)["tensors"] == {"a.bias": 0, "a.weight": 0}
    assert_same_tensors(nc.load_file(renamed), TENSORS)


def test_save_file_goes_by_the_suffix(tmp_path):
    nc.save_file(TENSORS, tmp_path / "saved.toy")
    assert_same_tensors(read_toy(tmp_path / "saved.toy"), TENSORS)
    with pytest.raises(TypeError, match="toy cannot hold bfloat16"):
        nc.save_file({"a": weights(2)}, tmp_path / "saved.toy")


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_dtype_that_it_lacks_is_refused_before_anything_is_written(tmp_path, twin, dry_run):
    with pytest.raises(nc.CheckpointError, match="toy cannot hold bfloat16"):
        nc.convert(twin, tmp_path / "out.toy", to="bf16", dry_run=dry_run)
    assert list(tmp_path.iterdir()) == [twin]


def test_messages_use_its_own_names_for_dtypes(tmp_path):
    tensors = {"a.weight_packed": np.ones((2, 2), np.float32), "a.weight_scale": np.ones((2, 1), np.float32)}
    (fault,) = nc.inspect(write_toy(tmp_path / "odd.toy", tensors))["faults"]
    assert "is single, and packed weights must be byte" in fault
