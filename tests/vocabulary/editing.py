"""Changing a tokenizer's files, and converting them."""

import contextlib
import json

from narrowcast._checkpoint.vocabulary.to_gguf import tokenizer_metadata
from tests.vocabulary.tokenizers import VOCABULARY_SIZE


@contextlib.contextmanager
def edited(path):
    document = json.loads(path.read_bytes())
    yield document
    path.write_text(json.dumps(document))


def update(path, **fields):
    with edited(path) as document:
        document.update(fields)


def converted(folder, **config):
    return tokenizer_metadata(folder, config, VOCABULARY_SIZE)
