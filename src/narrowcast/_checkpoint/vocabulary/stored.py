"""Typed access to the `tokenizer.*` keys of a GGUF file, whoever wrote it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from narrowcast._checkpoint.vocabulary.records import Value
from narrowcast._errors import CheckpointError


@dataclass(frozen=True)
class StoredKeys:
    metadata: Mapping[str, Value]

    def text(self, key: str, default: str | None = None) -> str:
        value = self.metadata.get(key, default)
        if not isinstance(value, str):
            raise self._fault(key, "a string")
        return value

    def flag(self, key: str, default: bool) -> bool:
        value = self.metadata.get(key, default)
        if not isinstance(value, bool | np.bool_):
            raise self._fault(key, "true or false")
        return bool(value)

    def texts(self, key: str) -> list[str]:
        value = self.metadata.get(key)
        if not isinstance(value, list) or not set(map(type, value)) <= {str}:
            raise self._fault(key, "an array of strings")
        return value

    def numbers(self, key: str, count: int, default: float) -> list[Any]:
        """One for each of `count` tokens."""
        value = self.metadata.get(key, np.full(count, default))
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "iuf" or len(value) < count:
            raise self._fault(key, f"an array with a number for each of the {count} tokens")
        return list(value[:count].tolist())

    def token_id(self, key: str, count: int) -> int | None:
        """Like llama.cpp, this passes over an id that no token has. Some writers use 2**32 - 1 for none."""
        value = self.metadata.get(key)
        if value is None:
            return None
        if not isinstance(value, np.integer):
            raise self._fault(key, "an integer")
        return int(value) if 0 <= int(value) < count else None

    def _fault(self, key: str, expected: str) -> CheckpointError:
        if key not in self.metadata:
            return CheckpointError(f"the GGUF file has no {key}, so its tokenizer cannot be rebuilt")
        return CheckpointError(f"the GGUF file's {key} must be {expected}")
