"""The hidden folder in which the output is made, so that DST is never seen half written."""

import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from narrowcast._checkpoint.destination.checks import check_destination, names_file, replaced_files, staging_folder
from narrowcast._checkpoint.destination.lock import locked
from narrowcast._checkpoint.destination.swap import Swap
from narrowcast._checkpoint.disk.flushing import flush, flush_tree
from narrowcast._checkpoint.disk.permissions import copy_permissions, restrict_like
from narrowcast._checkpoint.sources.weight_files import is_weights


class Staging:
    def __init__(self, destination: Path, written: Collection[str], overwrite: bool) -> None:
        """Refuses a DST that cannot take the output, and writes nothing, so a dry run makes one too.

        `written` has the path within a folder DST of every file that the run will write.
        """
        check_destination(destination, written, overwrite)
        self.destination = destination
        self._written = written
        self._overwrite = overwrite
        self.folder = staging_folder(destination)
        self._swap = Swap(destination, self.folder)
        self.shards = self.folder / "shards"
        """Finished shards and their receipts, under their fingerprints."""
        self.calibration = self.folder / "calibration"
        """What calibration has finished."""
        self.output = self._swap.new

    @contextmanager
    def held(self) -> Iterator[None]:
        """Hold the folder for this run. After a failure it stays only if it has something for a rerun."""
        _make_folder(self.folder.parent)
        with locked(self.folder, self.destination):
            self._swap.undo()
            # Another run may have finished since DST was last looked at.
            replaced = replaced_files(self.destination, self._written, self._overwrite)
            restrict_like(self.folder, [self.destination, *(self.destination / name for name in replaced)])
            yield
            for path in (self._swap.old, self.output, self.shards, self.calibration):
                shutil.rmtree(path, ignore_errors=True)

    @contextmanager
    def writing(self, output_paths: dict[Path, Path]) -> Iterator[None]:
        """Within `held`. `output_paths` has this run's files in `shards`, and where each will go in `output`."""
        self.shards.mkdir(exist_ok=True)
        try:
            self._tidy(output_paths)
            yield
        except BaseException:
            self._swap.undo()
            self._tidy(output_paths)
            if not any(shard.exists() for shard in output_paths):
                shutil.rmtree(self.shards, ignore_errors=True)
            raise

    def _tidy(self, output_paths: dict[Path, Path]) -> None:
        """Delete what an interrupted run left, but for the shards that this run can use."""
        for shard, output_path in output_paths.items():
            # A shard of another plan has no receipt under this name, or fails its checksum.
            if output_path.is_file() and not shard.exists():
                output_path.rename(shard)
        fingerprints = {shard.stem for shard in output_paths}
        for path in self.shards.iterdir():
            if path.stem not in fingerprints:
                # A worker may still be writing it, and Windows deletes no open file.
                with suppress(PermissionError):
                    path.unlink(missing_ok=True)
        for path in (self.output, self._swap.old):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def publish(self) -> None:
        """Make `output` the checkpoint at DST. When this returns it is on the disk, and the receipts can go."""
        flush_tree(self.output)
        written = [path.relative_to(self.output).as_posix() for path in self.output.rglob("*") if path.is_file()]
        replaced = replaced_files(self.destination, written, self._overwrite)
        if self.destination.is_dir() and not names_file(self.destination):
            self._keep_permissions(replaced, written)
            self._swap.run(replaced, written)
            return
        copy_permissions(self.destination, self.output)
        # A rename cannot put a file in place of an empty folder, nor a folder in place of a broken link.
        if self.destination.is_dir():
            self.destination.rmdir()
        elif self.destination.is_symlink() and self.output.is_dir():
            self.destination.unlink()
        self.output.replace(self.destination)
        flush(self.destination.parent)

    def _keep_permissions(self, replaced: set[str], written: list[str]) -> None:
        """Weights under a new name, as when the number of shards changes, are as private as the old weights were."""
        old_weights = [
            path for name in sorted(replaced) if is_weights(name) and (path := self.destination / name).exists()
        ]
        most_private = min(old_weights, key=lambda path: path.stat().st_mode & 0o077, default=None)
        for name in written:
            if name in replaced:
                copy_permissions(self.destination / name, self.output / name)
            elif most_private and is_weights(name):
                copy_permissions(most_private, self.output / name)


def _make_folder(folder: Path) -> None:
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        flush(path.parent)
