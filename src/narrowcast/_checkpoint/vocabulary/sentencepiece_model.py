"""Reading SentencePiece's tokenizer.model, which is one protocol buffer."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from narrowcast._checkpoint.vocabulary.documents import check_file
from narrowcast._checkpoint.vocabulary.records import TokenType, Vocabulary
from narrowcast._errors import CheckpointError

# Wire types, which say how long a field is.
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5

# A field's tag is its number and its wire type. These are the fields of the model:
_PIECE = (1, _SIZED)
_TRAINER = (2, _SIZED)
_NORMALIZER = (3, _SIZED)
# of a piece:
_TEXT = (1, _SIZED)
_SCORE = (2, _FIXED32)
_TYPE = (3, _VARINT)
# of the trainer:
_ALGORITHM = (3, _VARINT)
_SPACE_IS_SUFFIX = (24, _VARINT)
# and of the normalizer:
_CHARACTER_MAP = (2, _SIZED)
_ADD_DUMMY_PREFIX = (3, _VARINT)
_REMOVE_EXTRA_SPACES = (4, _VARINT)
_ESCAPE_SPACES = (5, _VARINT)

_BPE = 2
_TYPES = frozenset(TokenType)
# Eight times Gemma 3's count. Without a limit, each five bytes of a file could take a hundred in memory.
_MOST_PIECES = 2**21

_Tag = tuple[int, int]


@dataclass(frozen=True)
class SentencePieceModel:
    vocabulary: Vocabulary
    adds_space_prefix: bool
    # Something that it does and llama.cpp's SentencePiece tokenizer does not, in words.
    unsupported_feature: str | None


def read_model(path: Path) -> SentencePieceModel:
    check_file(path)
    try:
        return _model(path.read_bytes())
    except ValueError as error:
        raise CheckpointError(f"{path} is damaged, or is not a SentencePiece model: {error}") from None


def _model(data: bytes) -> SentencePieceModel:
    vocabulary = Vocabulary([], [], [])
    settings: dict[_Tag, dict[_Tag, bytes]] = {}
    for tag, content in _fields(data):
        if tag == _PIECE:
            _append_piece(vocabulary, dict(_fields(content)))
        elif tag in (_TRAINER, _NORMALIZER):
            settings.setdefault(tag, {}).update(_fields(content))
    # The settings follow the pieces, so this catches a file that was cut between two fields.
    if not vocabulary.tokens or len(settings) < 2:
        raise ValueError("it lacks its pieces or its settings")
    trainer, normalizer = settings[_TRAINER], settings[_NORMALIZER]
    adds_space_prefix = bool(_integer(normalizer, _ADD_DUMMY_PREFIX, default=1))
    return SentencePieceModel(vocabulary, adds_space_prefix, _unsupported_feature(trainer, normalizer))


def _append_piece(vocabulary: Vocabulary, piece: dict[_Tag, bytes]) -> None:
    index = len(vocabulary.tokens)
    if index == _MOST_PIECES:
        raise ValueError(f"it has more than {_MOST_PIECES:,} pieces, which is the limit")
    text = piece.get(_TEXT)
    token_type = _integer(piece, _TYPE, default=TokenType.NORMAL)
    if not text or token_type not in _TYPES:
        raise ValueError(f"piece {index} has no text, or an unknown type")
    (score,) = struct.unpack("<f", piece.get(_SCORE, bytes(4)))
    vocabulary.tokens.append(text.decode())
    vocabulary.types.append(token_type)
    vocabulary.scores.append(score)


def _unsupported_feature(trainer: dict[_Tag, bytes], normalizer: dict[_Tag, bytes]) -> str | None:
    if _integer(trainer, _ALGORITHM, default=1) != _BPE:
        return "an algorithm other than BPE"
    if _integer(trainer, _SPACE_IS_SUFFIX, default=0) or not _integer(normalizer, _ESCAPE_SPACES, default=1):
        return "spaces that are not marked at the start of a word"
    if normalizer.get(_CHARACTER_MAP):
        return "a normalizer that replaces characters"
    if _integer(normalizer, _REMOVE_EXTRA_SPACES, default=1):
        return "a normalizer that removes repeated spaces"
    return None


def _integer(message: dict[_Tag, bytes], tag: _Tag, default: int) -> int:
    return _varint(message[tag], 0)[0] if tag in message else default


def _fields(data: bytes) -> Iterator[tuple[_Tag, bytes]]:
    """The tag and the bytes of each field of a message."""
    end = 0
    while end < len(data):
        key, start = _varint(data, end)
        number, wire_type = divmod(key, 8)
        if wire_type == _SIZED:
            size, start = _varint(data, start)
            end = start + size
        elif wire_type == _FIXED32:
            end = start + 4
        elif wire_type == _FIXED64:
            end = start + 8
        elif wire_type == _VARINT:
            _, end = _varint(data, start)
        else:
            raise ValueError(f"a field has the unknown wire type {wire_type}")
        if end > len(data):
            raise ValueError("a field is cut short")
        yield (number, wire_type), data[start:end]


def _varint(data: bytes, position: int) -> tuple[int, int]:
    """A number and the position after it. Each byte gives seven bits, lowest first, and says whether more follow."""
    value = shift = 0
    for byte in data[position : position + 10]:
        value |= (byte & 0x7F) << shift
        shift += 7
        position += 1
        if byte < 0x80:
            return value, position
    raise ValueError("a number is cut short, or is too long")
