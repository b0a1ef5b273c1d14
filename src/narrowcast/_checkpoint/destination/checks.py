"""What DST may be, and which of its files a conversion replaces. Nothing here writes."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath

from narrowcast._checkpoint.containers.table import container_by_suffix
from narrowcast._checkpoint.destination.old_checkpoint import checkpoint_files
from narrowcast._checkpoint.destination.swap import Swap
from narrowcast._checkpoint.disk.user_input import PathLike, checked_path
from narrowcast._checkpoint.sources.weight_files import SUFFIX
from narrowcast._errors import CheckpointError

_INNER_STAGING = ".narrowcast.partial"
# A new ext4 volume has a `lost+found`.
_NOT_CONTENTS = (_INNER_STAGING, "lost+found")


def destination_path(destination: PathLike, overwrite: bool) -> Path:
    """DST as an absolute path, refused already if no source could make it acceptable.

    A link to a folder stands for that folder. Any other link is what gets replaced.
    """
    given = checked_path("dst", destination)
    is_folder = given.name in ("", "..") or (given.is_dir() and not names_file(given))
    path = given.resolve() if is_folder else given.parent.resolve() / given.name
    # A folder's only weights file may be what an earlier run wrote under the source's name. Only the plan can tell.
    needs_plan = len(list(path.glob(f"*{SUFFIX}"))) == 1 and not checkpoint_files(path, [])
    if not needs_plan:
        check_destination(path, [], overwrite)
    return path


def names_file(destination: Path) -> bool:
    """Whether DST is one file, and not a folder."""
    return container_by_suffix(destination.name) is not None


def staging_folder(destination: Path) -> Path:
    """Beside DST, unless files could not be made there or renamed from there."""
    if destination.is_dir() and not names_file(destination):
        is_parent_writable = os.access(destination.parent, os.W_OK)
        if not is_parent_writable or _is_mount_point(destination):
            return destination / _INNER_STAGING
    return destination.with_name(f".{destination.name}.partial")


def check_destination(destination: Path, written: Collection[str], overwrite: bool) -> None:
    """Raise as `replaced_files` does, unless DST is half replaced and can be judged only once that is undone."""
    try:
        replaced_files(destination, written, overwrite)
    except (CheckpointError, FileNotFoundError):
        if not Swap(destination, staging_folder(destination)).is_unfinished:
            raise


def replaced_files(destination: Path, written: Collection[str], overwrite: bool) -> set[str]:
    """The files in a folder DST that give way to the `written` ones. Raises unless DST can take the output."""
    if not os.path.lexists(destination):
        return set()
    if names_file(destination) or not destination.is_dir():
        _check_single_path(destination, overwrite)
        return set()
    if all(path.name in _NOT_CONTENTS for path in destination.iterdir()):
        return set()
    old = checkpoint_files(destination, written)
    # `Path.home` raises for a container's user who has no home.
    holds_home = Path(os.path.expanduser("~")).resolve().is_relative_to(destination)
    if holds_home or (not old and Path.cwd().is_relative_to(destination)):
        raise CheckpointError(f"{destination} is or holds the current or home folder: name a new folder inside it")
    if not old:
        raise CheckpointError(
            f"{destination} already exists, and has contents but no checkpoint: name a new or empty folder, "
            "such as one inside it"
        )
    for name in written:
        _check_way(destination, name)
    _check_replaceable(destination, overwrite)
    return old | {name for name in written if os.path.lexists(destination / name)}


def _check_single_path(destination: Path, overwrite: bool) -> None:
    """For a DST that is replaced as a whole."""
    if destination.is_dir():
        if not destination.is_symlink() and not any(destination.iterdir()):
            return
        raise CheckpointError(f"{destination} is a folder, but the output is one file: choose another name")
    if destination.exists() and not (names_file(destination) and destination.is_file()):
        raise CheckpointError(f"{destination} already exists, and is no checkpoint: choose another name")
    _check_replaceable(destination, overwrite)


def _check_replaceable(destination: Path, overwrite: bool) -> None:
    for folder in destination.parents:
        if folder.name in ("snapshots", "blobs") and folder.parent.name.startswith("models--"):
            raise CheckpointError(f"{destination} is in the Hub's cache, which is never changed: choose another name")
    if not overwrite:
        raise CheckpointError(f"{destination} already exists: choose another name, or replace it with --overwrite")


def _check_way(destination: Path, name: str) -> None:
    """Refuse to write a file where that would cost the user something other than a file of the same name."""
    advice = "move it away, or choose another destination"
    for folder in (destination / parent for parent in reversed(PurePosixPath(name).parents[:-1])):
        if folder.is_symlink():
            raise CheckpointError(f"{folder} is a link, and {name} would be written through it: {advice}")
        if folder.exists() and not folder.is_dir():
            raise CheckpointError(f"{folder} is a file, where the output has a folder: {advice}")
        if folder.exists() and _is_mount_point(folder):
            raise CheckpointError(f"{folder} is a mount point, so {name} cannot be replaced safely: {advice}")
    if (destination / name).is_dir():
        raise CheckpointError(f"{destination / name} is a folder, where the output has a file: {advice}")


def _is_mount_point(folder: Path) -> bool:
    # `ismount` misses a bind mount within one file system, across which Linux renames nothing either.
    table = Path("/proc/self/mountinfo")
    mount_points = [line.split(b" ")[4] for line in table.read_bytes().splitlines()] if table.exists() else []
    octal_escaped = re.sub(rb"[ \t\n\\]", lambda match: b"\\%03o" % ord(match[0]), os.fsencode(folder))
    return os.path.ismount(folder) or octal_escaped in mount_points


def check_apart(sources: Iterable[Path], destination: Path) -> None:
    """Refuse a DST that would change any of the source's files and folders, through links too."""
    places = {place for path in sources for place in _link_chain(path)}
    if any(place.is_relative_to(destination) for place in places) or destination.resolve() in places:
        raise CheckpointError(f"{destination} is or holds the source, which is never changed: choose another name")
    if places.intersection(destination.parents):
        raise CheckpointError(f"{destination} is inside the source, which is never changed: choose a place outside it")


def _link_chain(path: Path) -> Iterator[Path]:
    """The path, and each place to which it leads in turn."""
    yield path.resolve()
    while path.is_symlink() and path.exists():
        path = path.parent.resolve() / path.name
        yield path
        path = path.parent / path.readlink()
