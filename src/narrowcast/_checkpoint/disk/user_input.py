"""Paths that a user gives, and text from a user's files."""

import os
from pathlib import Path
from typing import TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]

_LONGEST_QUOTE = 200


def checked_path(name: str, path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} must be a str or a path, not {type(path).__name__}")
    return Path(path)


def shortened(text: str) -> str:
    """Text from a user's file, cut to fit in a message."""
    half = _LONGEST_QUOTE // 2
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:half]}...{text[-half:]}"
