"""Paths and globs that a user gives, and text from a user's files."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]

_LONGEST_QUOTE = 200


def checked_path(name: str, path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} must be a str or a path, not {type(path).__name__}")
    return Path(path)


def checked_globs(name: str, globs: str | Iterable[str]) -> tuple[str, ...]:
    result = tuple(globs) if isinstance(globs, Iterable) and not isinstance(globs, str) else (globs,)
    if not all(isinstance(glob, str) for glob in result):
        raise TypeError(f"{name} must be a glob or a list of globs, not {globs!r}")
    return result


def shortened(text: str) -> str:
    """Text from a user's file, cut to fit in a message."""
    half = _LONGEST_QUOTE // 2
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:half]}...{text[-half:]}"
