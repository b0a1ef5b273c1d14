"""From what the user gave as the source to a file or a folder, and a record of where it came from."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from narrowcast._checkpoint.containers.table import container_by_suffix
from narrowcast._checkpoint.disk.user_input import PathLike, checked_path
from narrowcast._checkpoint.sources.folders import Folder, inner_path
from narrowcast._checkpoint.sources.hub import MODEL_ID, open_repository, place_in_cache
from narrowcast._checkpoint.sources.weight_files import SUFFIX
from narrowcast._errors import CheckpointError


@dataclass(frozen=True)
class Origin:
    """Where a model came from. It is fit to publish: it holds no local path."""

    model_id: str | None = None
    revision: str | None = None
    """The commit, whatever name was given for it."""
    subfolder: str | None = None
    variant: str | None = None
    """The variant that was read, whether it was asked for or was the only one."""
    local_name: str | None = None
    """The base name of the file or folder, where there is no model id."""

    @property
    def name(self) -> str:
        return self.model_id or self.local_name or ""

    def inner(self, subfolder: str) -> "Origin":
        return replace(self, subfolder=f"{self.subfolder}/{subfolder}" if self.subfolder else subfolder)


def locate(
    src: PathLike, revision: str | None, subfolder: PathLike | None, variant: str | None
) -> tuple[Path | Folder, Origin]:
    """A Path is a lone file. The variant is only checked here, since each folder settles its own."""
    path, given = checked_path("src", src).absolute(), os.fspath(src)
    _check_name("revision", revision)
    _check_name("variant", variant)
    inner = _checked_subfolder(subfolder)
    if not given:
        raise CheckpointError(f"the source must be a {SUFFIX} file, a model folder or a Hugging Face model id")
    is_local = path.is_file() or path.is_dir()
    if is_local and revision:
        raise CheckpointError(f"--revision is for a model on the Hugging Face Hub, and {given} is a local path")
    if path.is_file():
        if inner or variant:
            raise CheckpointError(f"--subfolder and --variant choose files in a folder, and {given} is one file")
        return path, Origin(local_name=path.name)
    if is_local:
        folder, origin = Folder(path), _local_origin(path)
    elif isinstance(src, str) and MODEL_ID.fullmatch(src) and not container_by_suffix(src):
        folder = open_repository(src, revision)
        origin = Origin(src, folder.repository.commit)
    else:
        raise CheckpointError(f"{given}: no such file or folder")
    if not inner:
        return folder, origin
    if not folder.inner(inner).exists():
        present = ", ".join(sorted(folder.subfolders())) or "none"
        raise CheckpointError(f"{folder} has no sub-folder {inner} (it has {present})")
    return folder.inner(inner), origin.inner(inner)


def _check_name(argument: str, name: str | None) -> None:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"{argument} must be a str, not {type(name).__name__}")
    if name == "":
        raise CheckpointError(f"--{argument} is empty: give a name, or leave the option out")


def _checked_subfolder(subfolder: PathLike | None) -> str | None:
    if subfolder is None:
        return None
    inner = inner_path(str(checked_path("subfolder", subfolder)))
    if inner is None:
        raise CheckpointError(f"--subfolder must be a relative path that stays inside the source, not {subfolder}")
    return None if inner == "." else inner


def _local_origin(folder: Path) -> Origin:
    # Unlike `absolute`, this gives `..` a name. Unlike `resolve`, it keeps the name of a link.
    folder = Path(os.path.abspath(folder))
    place = place_in_cache(folder)
    return Origin(*place) if place else Origin(local_name=folder.name)
