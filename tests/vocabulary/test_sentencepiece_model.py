"""Our reader of tokenizer.model, beside Google's protobuf."""

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from narrowcast._checkpoint.vocabulary.sentencepiece_model import read_model
from narrowcast._errors import CheckpointError

PIECES = st.builds(
    ModelProto.SentencePiece,
    piece=st.text(min_size=1) | st.just("long" * 50),
    score=st.none() | st.floats(width=32, allow_nan=False),
    type=st.none() | st.integers(1, 6),
)
MODELS = st.builds(
    ModelProto,
    pieces=st.lists(PIECES, min_size=1, max_size=6),
    trainer_spec=st.fixed_dictionaries({"pad_id": st.integers(-1, 3), "input": st.lists(st.text(), max_size=2)}),
    normalizer_spec=st.fixed_dictionaries({"name": st.text(), "add_dummy_prefix": st.none() | st.booleans()}),
)


def read(data, folder):
    (folder / "tokenizer.model").write_bytes(data)
    return read_model(folder / "tokenizer.model")


def assert_same(ours, theirs):
    assert ours.vocabulary.tokens == [piece.piece for piece in theirs.pieces]
    assert ours.vocabulary.types == [piece.type for piece in theirs.pieces]
    assert ours.vocabulary.scores == pytest.approx([piece.score for piece in theirs.pieces], 0, 0, nan_ok=True)
    assert ours.adds_space_prefix == theirs.normalizer_spec.add_dummy_prefix


@given(model=MODELS)
def test_reads_what_protobuf_writes(model, tmp_path):
    assert_same(read(model.SerializeToString(), tmp_path), model)


@given(model=MODELS, data=st.data())
def test_a_file_that_is_cut_short_is_refused(model, data, tmp_path):
    whole = model.SerializeToString()
    with pytest.raises(CheckpointError, match="is damaged"):
        read(whole[: data.draw(st.integers(0, len(whole) - 1))], tmp_path)


@settings(max_examples=300)
@given(model=MODELS, patch=st.binary(min_size=1, max_size=3), data=st.data())
def test_damage_is_refused_or_read_as_protobuf_reads_it(model, patch, data, tmp_path):
    damaged = bytearray(model.SerializeToString())
    start = data.draw(st.integers(0, len(damaged) - 1))
    damaged[start : start + len(patch)] = patch
    try:
        ours = read(damaged, tmp_path)
        theirs = ModelProto.FromString(bytes(damaged))
    except (CheckpointError, DecodeError):  # protobuf also looks inside the fields that we pass over
        return
    assert_same(ours, theirs)


@pytest.mark.parametrize(
    "data",
    [b"\x0a" + b"\xff" * 9 + b"\x01", b"\xff" * 10**6, b"version https://git-lfs.github.com/spec/v1\n", b"IQ== 0\n"],
    ids=["huge length", "endless number", "Git LFS pointer", "tiktoken"],
)
def test_other_files_are_refused(data, tmp_path):
    with pytest.raises(CheckpointError, match="not a SentencePiece model"):
        read(data, tmp_path)
