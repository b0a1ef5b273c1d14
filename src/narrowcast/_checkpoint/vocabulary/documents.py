"""Typed access to a tokenizer's JSON files, so that a wrong field gets an error that names it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from narrowcast._checkpoint.disk.json_documents import read_object
from narrowcast._checkpoint.disk.user_input import shortened
from narrowcast._errors import CheckpointError

# Gemma 3's tokenizer.json has 33 MB.
LARGEST_FILE = 128_000_000

_KINDS = {str: "a string", bool: "true or false", int: "an integer", list: "a list", dict: "an object"}

T = TypeVar("T")


@dataclass(frozen=True)
class Document:
    """A JSON object. A field that is null counts as absent."""

    fields: dict[str, Any]
    file: Path
    # The way to this object from the top of the file, such as "model.".
    prefix: str = ""

    def get(self, key: str, kind: type[T]) -> T | None:
        return None if self.fields.get(key) is None else self.require(key, kind)

    def require(self, key: str, kind: type[T]) -> T:
        value = self.fields.get(key)
        # Not isinstance, to which `true` is an integer.
        if type(value) is not kind:
            raise self.fault(key, f"must be {_KINDS[kind]}, not {shortened(repr(value))}")
        return value

    def child(self, key: str) -> "Document":
        """The object under `key`, or an empty one."""
        return Document(self.get(key, dict) or {}, self.file, f"{self.prefix}{key}.")

    def children(self, key: str) -> list["Document"]:
        """The objects that are listed under `key`."""
        items = self.get(key, list) or []
        if not all(isinstance(item, dict) for item in items):
            raise self.fault(key, "must be a list of objects")
        return [Document(item, self.file, f"{self.prefix}{key}[{index}].") for index, item in enumerate(items)]

    def steps(self, key: str, list_key: str) -> list["Document"]:
        """A stage of tokenizer.json's pipeline is absent, one step, or a Sequence that lists them under `list_key`."""
        stage = self.child(key)
        return stage._flattened(list_key) if stage.fields else []

    def _flattened(self, list_key: str) -> list["Document"]:
        if self.require("type", str) != "Sequence":
            return [self]
        return [step for child in self.children(list_key) for step in child._flattened(list_key)]

    def has(self, **expected: object) -> bool:
        return all(self.fields.get(key) == value for key, value in expected.items())

    def fault(self, key: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.file}: {shortened(self.prefix + key)} {problem}")


def is_present(path: Path) -> bool:
    """A broken link counts. It is a download that failed, and to pass over it would give another tokenizer."""
    return path.exists() or path.is_symlink()


def read_document(path: Path) -> Document:
    """The file's object, or an empty one if there is no such file."""
    return Document(read_object(path, LARGEST_FILE) if is_present(path) else {}, path)


def check_file(path: Path) -> None:
    """Call this before reading a file that is not JSON."""
    if not path.is_file():
        raise CheckpointError(f"{path} must be a file, and is a folder, a pipe, a device or a broken link")
    size = path.stat().st_size
    if size > LARGEST_FILE:
        raise CheckpointError(f"{path} has {size} bytes, and the limit for it is {LARGEST_FILE // 10**6} MB")
