import pytest

from tests.vocabulary.tokenizers import write_tokenizer


@pytest.fixture
def folder_of(tmp_path):
    """Writes a family's tiny tokenizer, and returns its folder."""
    return lambda family: write_tokenizer(family, tmp_path / family)
