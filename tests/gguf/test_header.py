"""The parser, on sound, damaged and hostile files. These are put together here, from the format's description."""

import contextlib
import struct
import time

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import narrowcast as nc
from narrowcast._checkpoint.containers.reading import read_header
from tests.checkpoint.test_limits import MB, run_capped
from tests.gguf import files

UINT8, UINT32, STRING, ARRAY = 0, 4, 8, 9
F32, Q4_0, NVFP4 = 0, 2, 40


def string(data):
    return struct.pack("<Q", len(data)) + data


def key(name, kind, data):
    return string(name) + struct.pack("<I", kind) + data


def array(kind, count, data=b""):
    return struct.pack("<IQ", kind, count) + data


def tensor(name, lengths=(8,), type=F32, offset=0):
    return string(name) + struct.pack(f"<I{len(lengths)}QIQ", len(lengths), *lengths, type, offset)


def content(keys=(), tensors=(), data=bytes(256), version=3, counts=None):
    header = (
        b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(tensors), len(keys)))) + b"".join([*keys, *tensors])
    )
    return header + bytes(-len(header) % 32) + data


def alignment(value):
    return key(b"general.alignment", UINT32, struct.pack("<I", value))


DAMAGED = {
    "empty": (b"", "runs past the end"),
    "other bytes": (b"\xff" * 100, "does not start with GGUF"),
    "version 1": (content(version=1), "version 1, and only"),
    "version 4": (content(version=4), "version 4, and only"),
    "big-endian": (content(version=3 << 24), "big-endian"),
    "tensor count": (content(counts=(2**63, 0)), "claims 9223372036854775808 tensors"),
    "key count": (content(counts=(0, 2**40)), "1099511627776 keys"),
    "key length": (content([struct.pack("<Q", 2**62)]), "a name of 4611686018427387904 bytes"),
    "string length": (content([key(b"a", STRING, struct.pack("<Q", 2**64 - 1))]), "runs past the end"),
    "later string": (content([key(b"a", ARRAY, array(STRING, 2, string(b"a") + b"\xff" * 8))]), "runs past the end"),
    "array length": (content([key(b"a", ARRAY, array(UINT32, 2**62))]), "runs past the end"),
    "value type": (content([key(b"a", 13, b"")]), "unknown type 13"),
    "key twice": (content([key(b"a", UINT8, b"1")] * 2), "the key a twice"),
    "key bytes": (content([key(b"a\xff", UINT8, b"1")]), r"a\\xff is not UTF-8"),
    "name bytes": (content([], [tensor(b"\xc0")]), "is not UTF-8"),
    "alignment 0": (content([alignment(0)]), "power of two"),
    "alignment 48": (content([alignment(48)]), "power of two"),
    "alignment text": (content([key(b"general.alignment", STRING, string(b"32"))]), "power of two"),
    "axes": (content([], [string(b"a") + b"\xff" * 4]), "claims 4294967295 axes"),
    "shape": (content([], [tensor(b"a", (2**62, 0, 2**62))]), "impossible shape"),
    "type": (content([], [tensor(b"a", type=31)]), "type number 31"),
    "width": (content([], [tensor(b"a", (16, 2), Q4_0)]), "no whole blocks of Q4_0"),
    "offset": (content([], [tensor(b"a", offset=2**64 - 32)]), "past the end"),
    "truncated": (content([], [tensor(b"a")], bytes(31)), "runs 1 bytes past the end"),
    "unaligned": (content([], [tensor(b"a", offset=4)]), "multiple of the alignment, 32"),
    "overlap": (content([], [tensor(b"a", (16,)), tensor(b"b", offset=32)]), "b overlaps tensor a"),
    "name twice": (content([], [tensor(b"a"), tensor(b"a", offset=32)]), "a is listed twice"),
    "tensor scale": (
        content([], [tensor(b"a.weight", (64,), NVFP4), tensor(b"a.scale", offset=64)]),
        "one F32 for each",
    ),
}


@pytest.mark.parametrize("kind", DAMAGED)
def test_a_damaged_file_is_named(tmp_path, kind):
    data, message = DAMAGED[kind]
    (tmp_path / "a.gguf").write_bytes(data)
    with pytest.raises(nc.CheckpointError, match=rf"a\.gguf.*{message}"):
        nc.convert(tmp_path / "a.gguf", tmp_path / "b.gguf", to="q8_0")


HOSTILE = {
    "deep": (lambda: key(b"a", ARRAY, array(ARRAY, 1) * 8 * MB), "8 levels"),
    "arrays": (lambda: key(b"a", ARRAY, array(ARRAY, 8 * MB, array(UINT8, 0) * 8 * MB)), "100,000 in all"),
    "strings": (lambda: key(b"a", ARRAY, array(STRING, 9 * MB, string(b"ab") * 9 * MB)), "4,000,000 strings"),
    "long": (lambda: key(b"a", STRING, string(bytes(101 * MB))), "limit of 100 MB"),
    "most strings": (
        lambda: key(b"a", ARRAY, array(STRING, 4 * MB, string(b"ab") * (4 * MB - 1))) + b"\xff" * 8,
        "past",
    ),
}


@pytest.mark.parametrize("kind", HOSTILE)
def test_a_hostile_file_is_refused_quickly_in_one_line(tmp_path, kind):
    make, message = HOSTILE[kind]
    (tmp_path / "a.gguf").write_bytes(content([make()]))
    status, errors, peak, seconds = run_capped(1500 * MB, "inspect", tmp_path / "a.gguf")
    (tmp_path / "a.gguf").unlink()
    assert status == 1 and errors.count("\n") == 1 and message in errors
    assert peak < 500 * MB and seconds < 8


def test_what_is_odd_but_sound_is_kept(tmp_path):
    keys = [
        key(b"bytes", ARRAY, array(STRING, 2, string(b"\xff\xfe") + string(b"\xed\xa0\x80\0"))),
        key(b"nested", ARRAY, array(ARRAY, 2, array(UINT8, 1, b"x") + array(STRING, 1, string(b"y")))),
        key(b"empty", ARRAY, array(UINT32, 0)),
        key(b"no words", ARRAY, array(STRING, 0)),
    ]
    tensors = [
        tensor(b"a.weight", (32, 2), offset=64),
        tensor(b"scalar", ()),
        tensor(b"none.weight", (32, 0), offset=32),
    ]
    (tmp_path / "a.gguf").write_bytes(content(keys, tensors, bytes(320), version=2))
    nc.convert(tmp_path / "a.gguf", tmp_path / "b.gguf", to="q8_0")
    assert b"".join(keys) in (tmp_path / "b.gguf").read_bytes()
    shapes = {name: value.shape for name, value in nc.load_file(tmp_path / "b.gguf").items()}
    assert shapes == {"scalar": (), "none.weight": (0, 32), "a.weight": (2, 32)}


def test_a_large_vocabulary_is_read_quickly(tmp_path):
    words = [f"▁word{number}" for number in range(780_000)]
    data = array(STRING, len(words), b"".join(string(word.encode()) for word in words))
    (tmp_path / "a.gguf").write_bytes(content([key(b"words", ARRAY, data)]))
    started = time.process_time()
    header = read_header(str(tmp_path / "a.gguf"))
    assert time.process_time() - started < 2
    assert header.values["words"] == words


_KINDS = gguf.GGUFValueType
_SCALARS = {
    _KINDS.STRING: st.text(min_size=1, max_size=20),
    _KINDS.BOOL: st.booleans(),
    _KINDS.INT8: st.integers(-128, 127),
    _KINDS.UINT16: st.integers(0, 2**16 - 1),
    _KINDS.INT64: st.integers(-(2**63), 2**63 - 1),
    _KINDS.UINT64: st.integers(0, 2**64 - 1),
    _KINDS.FLOAT32: st.floats(width=32, allow_nan=False),
    _KINDS.FLOAT64: st.floats(allow_nan=False),
}
_VALUES = st.one_of(
    *(st.tuples(values, st.just(kind)) for kind, values in _SCALARS.items()),
    *(
        st.tuples(st.lists(values, min_size=1), st.just(_KINDS.ARRAY), st.just(kind))
        for kind, values in _SCALARS.items()
    ),
)
_NAMES = st.text(min_size=1, max_size=12)


@given(
    values=st.dictionaries(_NAMES, _VALUES, max_size=6),
    shapes=st.dictionaries(_NAMES, st.lists(st.integers(1, 5), min_size=1, max_size=4), max_size=4),
    read_bytes=st.integers(1, 64),
)
def test_what_the_gguf_package_writes_is_read(tmp_path_factory, values, shapes, read_bytes):
    tensors = {name: np.random.default_rng(shape).random(shape, np.float32) for name, shape in shapes.items()}
    listed = [(name, *value) for name, value in values.items()]
    path = files.write(tmp_path_factory.getbasetemp() / "sound.gguf", tensors, values=listed)
    with pytest.MonkeyPatch.context() as patch:
        # Every string then lies across the end of what has been read, for some size.
        patch.setattr("narrowcast._checkpoint.containers.gguf_values._READ_BYTES", read_bytes)
        found = read_header(str(path)).values
    for name, (value, *_) in values.items():
        assert (found[name].tolist() if isinstance(found[name], np.ndarray) else found[name]) == value
    np.testing.assert_equal(nc.load_file(path), tensors)


_SOUND = content(
    [
        alignment(32),
        key(b"words", ARRAY, array(STRING, 2, string(b"a") + string(b"bc"))),
        key(b"split.count", UINT8, b"\1"),
    ],
    [
        tensor(b"a.weight", (64, 2), NVFP4),
        tensor(b"a.scale", (1,), offset=96),
        tensor(b"b.weight", (32, 2), offset=128),
    ],
    b"\x3c" * 384,
)


@settings(max_examples=400)
@given(
    changes=st.lists(
        st.tuples(st.integers(4, len(_SOUND) - 384), st.sampled_from([0, 1, 2, 8, 9, 32, 255])), max_size=3
    ),
    length=st.one_of(st.none(), st.integers(0, len(_SOUND))),
)
def test_any_damage_ends_in_a_result_or_a_checkpoint_error(tmp_path_factory, changes, length):
    data = bytearray(_SOUND)
    for position, byte in changes:
        data[position] = byte
    path = tmp_path_factory.getbasetemp() / "damaged.gguf"
    path.write_bytes(data[:length])
    summary = nc.inspect(path)
    assert summary["bytes"] <= len(data[:length])
    assert changes or length is not None or not summary["faults"]
    with contextlib.suppress(nc.CheckpointError):
        nc.load_file(path)
    with contextlib.suppress(nc.CheckpointError):
        nc.convert(path, path.with_name("out.gguf"), to="q4_k_m", dry_run=True)
