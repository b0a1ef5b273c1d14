"""The header reader agrees with the safetensors library on what is a file, and never fails in any other way."""

import io
import json
import math
import pickle
import zipfile

import numpy as np
import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st

import narrowcast as nc
from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.containers.reading import read_header, read_whole
from narrowcast._checkpoint.containers.safetensors import Safetensors
from narrowcast._checkpoint.containers.writing import file_checksum, writing
from tests.checkpoint.files import read_raw, write_raw

BITS = {"BOOL": 8, "U8": 8, "F8_E4M3": 8, "F4": 4, "F6_E2M3": 6, "BF16": 16, "F32": 32, "I64": 64}
KINDS = st.tuples(st.sampled_from(list(BITS)), st.lists(st.integers(0, 4), max_size=3)).filter(
    lambda kind: math.prod(kind[1]) * BITS[kind[0]] % 8 == 0
)
TENSORS = st.dictionaries(st.text(st.characters(max_codepoint=0xFFF), max_size=6), KINDS, max_size=5)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2**70) | st.integers(0, 40) | st.floats() | st.sampled_from(list(BITS)),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.safetensors"


def laid_out(tensors):
    header, position = {}, 0
    for name, (dtype, shape) in tensors.items():
        end = position + math.prod(shape) * BITS[dtype] // 8
        header[name], position = {"dtype": dtype, "shape": shape, "data_offsets": [position, end]}, end
    return header, np.random.default_rng(0).bytes(position)


def our_reading(path):
    try:
        entries = read_header(str(path)).entries
    except nc.CheckpointError as error:
        assert str(path) in str(error)
        return None
    return {e.name: {"dtype": e.dtype_label, "shape": list(e.shape), "data": read_whole(e).tobytes()} for e in entries}


def their_reading(path):
    try:
        return read_raw(path)
    except safetensors.SafetensorError:
        return None


@given(TENSORS)
def test_sound_files_read_as_the_library_reads_them(path, tensors):
    write_raw(path, *laid_out(tensors))
    assert our_reading(path) == read_raw(path)


@settings(max_examples=300)
@given(TENSORS.filter(bool), st.sampled_from(["dtype", "shape", "data_offsets", None]), JSON)
def test_any_value_in_any_field(path, tensors, key, value):
    header, data = laid_out(tensors)
    name = next(iter(header))
    header[name] = {**header[name], key: value} if key else value
    write_raw(path, header, data)
    assert our_reading(path) in (None, their_reading(path))


@settings(max_examples=300)
@given(TENSORS, st.data())
def test_any_changed_byte(path, tensors, data):
    content = bytearray(write_raw(path, *laid_out(tensors)).read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255) | st.integers(48, 57))
    path.write_bytes(content)
    assert our_reading(path) == their_reading(path)


def test_every_truncation_is_refused(path):
    content = write_raw(path, *laid_out({"a": ("F32", [2]), "b": ("U8", [3])})).read_bytes()
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(nc.CheckpointError, match="truncated"):
            read_header(str(path))


def u8(start, end):
    return {"dtype": "U8", "shape": [end - start], "data_offsets": [start, end]}


@pytest.mark.parametrize(
    ("header", "size", "message"),
    [
        ({"a": u8(0, 4), "b": u8(2, 6)}, 6, "tensor b overlaps tensor a"),
        ({"a": u8(0, 4), "b": u8(4, 12)}, 8, "tensor b runs 4 bytes past the end"),
        ({"a": u8(0, 4), "b": u8(6, 8)}, 8, "tensor b follows 2 bytes"),
        ({"a": u8(0, 4)}, 8, "last 4 bytes"),
        ({"a": {**u8(0, 4), "dtype": "F32"}}, 4, "tensor a is F32"),
        ({"a": {**u8(0, 4), "dtype": "F3"}}, 4, "unknown dtype F3"),
        ({"a": {**u8(0, 0), "shape": [0, 2**50, 2**50]}}, 0, "tensor a"),
        ({"__metadata__": {"a": 1}}, 0, "only strings"),
        (b'{"a":1,"a":2}', 0, "a appears twice"),
        (b"[" * 100_000, 0, "damaged"),
        (b"[]", 0, "no JSON object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faults_are_named(path, header, size, message):
    with pytest.raises(nc.CheckpointError, match=message):
        read_header(str(write_raw(path, header, bytes(size))))


def test_a_header_over_the_limit_is_refused_unread(path):
    with path.open("wb") as file:
        file.write((100_000_001).to_bytes(8, "little"))
        file.truncate(200_000_000)
    with pytest.raises(nc.CheckpointError, match="limit is 100 MB"):
        read_header(str(path))


def test_a_git_lfs_pointer_is_named(path):
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 269060552\n")
    with pytest.raises(nc.CheckpointError, match="Git LFS pointer"):
        read_header(str(path))


def saved_by_torch(**options):
    torch, file = pytest.importorskip("torch"), io.BytesIO()
    torch.save({"weight": torch.ones(4)}, file, **options)
    return file.getvalue()


def saved_by_onnx():
    onnx = pytest.importorskip("onnx")
    return onnx.helper.make_model(onnx.helper.make_graph([], "graph", [], [])).SerializeToString()


def saved_with(save):
    save(file := io.BytesIO(), np.ones(4))
    return file.getvalue()


def save_zip(file, array):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("model.safetensors", array.tobytes())


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("pytorch_model.bin", saved_by_torch, "PyTorch checkpoint.*torch.load"),
        ("renamed.safetensors", saved_by_torch, "PyTorch checkpoint"),
        ("old.bin", lambda: saved_by_torch(_use_new_zipfile_serialization=False), "PyTorch checkpoint"),
        ("new.bin", lambda: saved_by_torch(_use_new_zipfile_serialization=False, pickle_protocol=4), "PyTorch"),
        ("last.ckpt", saved_by_torch, "PyTorch checkpoint"),
        ("a.pkl", lambda: pickle.dumps({"a": np.ones(4)}), "Python pickle"),
        ("ggml-model.bin", lambda: b"tjgg\3\0\0\0" + bytes(16), "GGML file"),
        ("a.onnx", saved_by_onnx, "ONNX model"),
        ("a.npy", lambda: saved_with(np.save), r"NumPy \.npy file.*numpy.load"),
        ("a.npz", lambda: saved_with(np.savez), r"NumPy \.npz archive"),
        ("b.npz", lambda: saved_with(np.savez_compressed), r"NumPy \.npz archive"),
        ("a.zip", lambda: saved_with(save_zip), "zip archive"),
        ("tf_model.h5", lambda: b"\x89HDF\r\n\x1a\n" + bytes(88), "HDF5 file"),
        ("flax_model.msgpack", lambda: b"\x81\xa6params\x80", "Flax msgpack file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_format_is_named(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content())
    for call in (nc.load_file, lambda path: nc.convert(path, tmp_path / "out", to="bf16")):
        with pytest.raises(nc.CheckpointError, match=f"{name} is an? {words}"):
            call(tmp_path / name)


def test_a_sound_file_is_read_whatever_its_name_and_first_bytes(tmp_path):
    length = int.from_bytes(b"\x80\x02c", "little")  # How a pickle starts.
    path = write_raw(tmp_path / "a.pt", json.dumps({"a": u8(0, 1)}).encode().ljust(length), b"\7")
    assert nc.load_file(path)["a"].tolist() == [7]
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(nc.CheckpointError, match="truncated"):
        nc.load_file(path)


@given(st.dictionaries(st.text(), st.text(), max_size=3), st.text(), st.booleans(), st.sampled_from([None, 0, "\t"]))
def test_any_spelling_of_the_json_is_read(path, metadata, name, escaped, indent):
    header = {name: {**u8(0, 1), "extra": {"a": [{}, "}"]}}, "__metadata__": metadata}
    found = read_header(str(write_raw(path, json.dumps(header, ensure_ascii=escaped, indent=indent).encode(), b"0")))
    assert ([entry.name for entry in found.entries], found.metadata) == ([name], metadata)


@pytest.mark.parametrize(("start", "length"), [(0, 5), (4, 1), (-1, 1)])
def test_nothing_is_written_outside_an_entry(path, start, length):
    entries = [Entry(name, "uint8", (4,)) for name in "abc"]
    with writing(path, Safetensors(), entries, {}) as writer, pytest.raises(ValueError, match="tensor b has 4 bytes"):
        writer.write(entries[1], np.ones(length, np.uint8), start)
    assert [fields["data"] for fields in read_raw(path).values()] == [bytes(4)] * 3


@given(TENSORS, st.randoms())
def test_pieces_written_in_any_order_make_a_sound_file(path, tensors, random):
    dtypes = {label: dtype for dtype, label in Safetensors.dtype_labels.items()}
    entries = [Entry(name, dtypes[label], tuple(shape)) for name, (label, shape) in tensors.items()]
    data = {entry.name: random.randbytes(entry.nbytes) for entry in entries}
    pieces = [(entry, start) for entry in entries for start in range(0, entry.nbytes, 11)]
    random.shuffle(pieces)
    with writing(path, Safetensors(), entries, {"b": "1", "a": "2"}) as writer:
        for entry, start in pieces:
            writer.write(entry, np.frombuffer(data[entry.name][start : start + 11], np.uint8), start)
    assert {name: fields["data"] for name, fields in read_raw(path).items()} == data
    assert writer.finish() == file_checksum(path)
    assert all(entry.offset % max(entry.bits // 8, 1) == 0 for entry in read_header(str(path)).entries)
