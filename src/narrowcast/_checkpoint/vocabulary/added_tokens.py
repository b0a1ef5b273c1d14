"""The tokens that a folder adds to its base vocabulary, which up to three files list."""

import re
import warnings

from narrowcast._checkpoint.disk.user_input import shortened
from narrowcast._checkpoint.vocabulary.documents import Document, read_document
from narrowcast._checkpoint.vocabulary.records import SPACE_MARK, AddedToken, TokenType, Vocabulary
from narrowcast._errors import CheckpointError

# Many folders do not mark such tokens as special. llama.cpp's converter makes them control tokens all the same.
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>")
_ADDED_SCORE = -1000.0


def listed_tokens(tokenizer: Document, settings: Document) -> list[AddedToken]:
    """Those of tokenizer.json and tokenizer_config.json. The oldest folders have only added_tokens.json."""
    tokens = [_token(entry, entry.require("id", int)) for entry in tokenizer.children("added_tokens")]
    by_id = settings.child("added_tokens_decoder")
    for key in by_id.fields:
        if not re.fullmatch("[0-9]{1,10}", key):
            raise by_id.fault(key, "must be a token's id")
        tokens.append(_token(by_id.child(key), int(key)))
    if tokens:
        return tokens
    by_text = read_document(settings.file.with_name("added_tokens.json"))
    return [AddedToken(by_text.require(text, int), text, special=False) for text in by_text.fields]


def check_agreement(vocabulary: Vocabulary, tokens: list[AddedToken], place: str) -> None:
    """Beside a tokenizer.json, transformers moves a token whose id is taken, and llama.cpp's converter does not."""
    texts: dict[int, str] = {}
    for token in tokens:
        if 0 <= token.id < len(vocabulary.tokens) and vocabulary.types[token.id] != TokenType.UNUSED:
            texts.setdefault(token.id, vocabulary.tokens[token.id])
        other = texts.setdefault(token.id, token.text)
        if other != token.text:
            raise CheckpointError(
                f"{place} gives the id {token.id} to both {shortened(other)!r} and {shortened(token.text)!r}. "
                "Make the vocabulary and the added tokens of tokenizer.json and tokenizer_config.json agree"
            )


def add_tokens(vocabulary: Vocabulary, tokens: list[AddedToken], place: str) -> None:
    for token in tokens:
        if token.id < 0 or not token.text:
            raise CheckpointError(f"{place} adds an empty token, or one with a negative id: {token.id}")
        # The model cannot read a token that has no row. Gemma 3's text models list the token for images in this way.
        if token.id >= len(vocabulary.tokens):
            continue
        is_control = token.special or _LOOKS_SPECIAL.fullmatch(token.text)
        vocabulary.tokens[token.id] = token.text
        vocabulary.types[token.id] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
        vocabulary.scores[token.id] = _ADDED_SCORE
    inexact = sorted({token.text for token in tokens if token.depends_on_neighbours})
    if inexact:
        warnings.warn(
            f"GGUF has no lstrip, rstrip or single_word, so llama.cpp may tokenize the text beside these tokens "
            f"differently: {shortened(', '.join(map(repr, inexact)))}",
            stacklevel=1,
        )


def unmark_spaces(vocabulary: Vocabulary) -> None:
    """llama.cpp looks for user-defined tokens, such as Gemma's runs of spaces, before it marks the spaces of a text."""
    for token_id, token_type in enumerate(vocabulary.types):
        if token_type == TokenType.USER_DEFINED:
            vocabulary.tokens[token_id] = vocabulary.tokens[token_id].replace(SPACE_MARK, " ")


def _token(entry: Document, token_id: int) -> AddedToken:
    return AddedToken(
        token_id,
        entry.require("content", str),
        special=bool(entry.get("special", bool)),
        depends_on_neighbours=any(entry.get(option, bool) for option in ("lstrip", "rstrip", "single_word")),
    )
