"""A model's folder as a list of names, so that files can be chosen before any is read or downloaded."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, Self

from narrowcast._checkpoint.disk.json_documents import LARGEST_CONFIG, read_object
from narrowcast._checkpoint.disk.stamps import Stamp, stamp
from narrowcast._errors import CheckpointError


@dataclass(frozen=True)
class Folder:
    """A folder on this machine. Names are relative to it, with forward slashes. Hidden folders are passed over."""

    path: Path
    stamps: list[Stamp] = field(default_factory=list, compare=False, kw_only=True)
    """The version of each document that was read. Inner folders add to the same list."""

    def __str__(self) -> str:
        return str(self.path)

    def top_files(self) -> set[str]:
        """Everything at the top level but folders: broken links too, so that they are reported and not missed."""
        return {path.name for path in self.path.iterdir() if not path.is_dir()}

    def subfolders(self) -> set[str]:
        return {path.name for path in self.path.iterdir() if path.is_dir() and not path.name.startswith(".")}

    def all_files(self) -> Iterator[str]:
        """A link to a folder is listed as a file, and is not followed."""
        for parent, folders, files in os.walk(self.path):
            folders[:] = [folder for folder in folders if not folder.startswith(".")]
            links = [folder for folder in folders if Path(parent, folder).is_symlink()]
            yield from (Path(parent, name).relative_to(self.path).as_posix() for name in files + links)

    def exists(self) -> bool:
        return self.path.is_dir()

    def has(self, name: str) -> bool:
        return os.path.lexists(self.path / name)

    def inner(self, name: str) -> Self:
        return replace(self, path=self.path / name)

    def fetch(self, names: Iterable[str]) -> None:
        """Make these files readable under `path`. Local ones already are."""

    def read(self, name: str, largest: int = LARGEST_CONFIG) -> dict[str, Any]:
        self.fetch([name])
        path = self.path / name
        if path.is_file():
            self.stamps.append(stamp(path))
        return read_object(path, largest)

    def read_optional(self, name: str) -> dict[str, Any] | None:
        return self.read(name) if self.has(name) else None

    def divide(self, wanted: Iterable[str], unwanted: Iterable[str]) -> tuple[list[str], list[str]]:
        """The files to copy and those to leave out, which include any wanted one that is no ordinary file."""
        copied, left_out = [], list(unwanted)
        for name in wanted:
            path = self.path / name
            if not path.exists():
                raise CheckpointError(f"{path} is a link to a file that is missing")
            if path.is_file():
                copied.append(name)
            else:
                left_out.append(name)
        return sorted(copied), sorted(left_out)


def inner_path(name: str) -> str | None:
    """A relative path in its plain form, or None if it leads out of its folder.

    Judged by the name alone: the Hub's cache is made of links that lead out of the folder.
    """
    path = PurePosixPath(name.replace("\\", "/"))
    return None if path.is_absolute() or ".." in path.parts or ":" in name[:2] else str(path)
