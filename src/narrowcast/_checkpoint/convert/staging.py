"""The hidden folder beside DST in which the output is made, so that DST is never seen half written."""

import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from narrowcast._checkpoint.source import PathLike, Source, checked_path
from narrowcast._errors import CheckpointError


def destination_path(destination: PathLike, overwrite: bool) -> Path:
    """DST as an absolute path. If DST itself is a link, the link is what gets replaced."""
    given = checked_path("dst", destination)
    path = given.resolve() if given.name in ("", "..") else given.parent.resolve() / given.name
    if os.path.lexists(path) and not overwrite:
        raise CheckpointError(f"{given} already exists: choose another name, or replace it with --overwrite")
    if os.path.ismount(path) or any(kept.resolve().is_relative_to(path) for kept in (Path.cwd(), Path.home())):
        raise CheckpointError(f"{given} is a mount point, or holds the current or home folder: name a folder inside it")
    return path


def check_apart(source: Source, others: Iterable[str], destination: Path) -> None:
    """Refuse a DST that would change the source, through links too."""
    paths = [source.path, *(Path(header.path) for header in source.shards.values())]
    paths += (source.path / name for name in others)
    if source.config is not None:
        paths.append((source.path if source.path.is_dir() else source.path.parent) / "config.json")
    places = {place for path in paths for place in (path.resolve(), path.parent.resolve() / path.name)}
    if any(place.is_relative_to(destination) for place in places) or destination.resolve() in places:
        raise CheckpointError(f"{destination} is or holds the source, which is never changed: choose another name")
    if destination.is_relative_to(source.path.resolve()):
        raise CheckpointError(f"{destination} is inside the source, which is never changed: choose a place outside it")


class Staging:
    def __init__(self, destination: Path) -> None:
        self.destination = destination
        self.folder = destination.with_name(f".{destination.name}.partial")
        self.shards = self.folder / "shards"
        """Finished shards and their receipts, under their fingerprints."""
        self.output = self.folder / "output"
        self._replaced = self.folder / "replaced"

    @contextmanager
    def opened(self, places: dict[Path, Path]) -> Iterator[None]:
        """Hold the folder for this run. After a failure it stays only if it has shards for a rerun.

        `places` has this run's files in `shards`, and where each will go in `output`.
        """
        self.shards.mkdir(parents=True, exist_ok=True)
        with self._locked():
            try:
                self._tidy(places)
                yield
            except BaseException:
                self._tidy(places)
                if not any(self.shards.glob("*.safetensors")):
                    shutil.rmtree(self.folder, ignore_errors=True)
                raise
            shutil.rmtree(self.folder, ignore_errors=True)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with (self.folder / "lock").open("w") as file:
            if sys.platform != "win32":
                import fcntl

                try:
                    # Unlike flock's, this lock is not held on by forked workers that outlive a killed run.
                    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except (BlockingIOError, PermissionError):
                    raise CheckpointError(f"another conversion is writing {self.destination}") from None
                except OSError:
                    pass  # Some cluster file systems have no locks.
            yield

    def _tidy(self, places: dict[Path, Path]) -> None:
        """Undo what an interrupted run left, but for the shards that this run can use."""
        if os.path.lexists(self._replaced) and not os.path.lexists(self.destination):
            self._replaced.rename(self.destination)
        for shard, place in places.items():
            # A shard of another plan has no receipt under this name, or fails its checksum.
            if place.is_file() and not shard.exists():
                place.rename(shard)
        fingerprints = {shard.stem for shard in places}
        stale = [path for path in self.shards.iterdir() if path.stem not in fingerprints]
        for path in (self.output, self._replaced, *stale):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def publish(self, overwrite: bool) -> None:
        """Give `output` the name DST."""
        destination_path(self.destination, overwrite)
        if os.path.lexists(self.destination):
            # The old DST is about to go, so the new one has to survive a power cut.
            for path in (self.output, *self.output.rglob("*")):
                if path.is_file():
                    with path.open("r+b") as file:
                        os.fsync(file.fileno())
            if self.output.is_dir() or self.destination.is_dir():
                self.destination.rename(self._replaced)
        self.output.replace(self.destination)
