"""llama.cpp's own programs, which judge our GGUF files."""

import shutil

import pytest


def tool(name: str) -> str:
    """The path of one of llama.cpp's programs. The test is skipped if that is not on PATH."""
    path = shutil.which(name)
    if path is None:
        pytest.skip("llama.cpp is not installed")
    return path
