"""Replacing some files of a folder, in a way that can be undone after a kill at any point.

All old files leave before any new one comes, so the folder never holds some of each. A journal is written first. While
it exists, `undo` brings the old files back. Deleting it is the step that makes the change final.
"""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from narrowcast._checkpoint.disk.flushing import flush
from narrowcast._checkpoint.sources.weight_files import is_index, is_weights


class Swap:
    def __init__(self, destination: Path, staging: Path) -> None:
        self._destination = destination
        self.new = staging / "output"
        self.old = staging / "old"
        self._journal = staging / "journal.json"
        self._draft = staging / "journal.draft"

    @property
    def is_unfinished(self) -> bool:
        return self._journal.exists()

    def run(self, outgoing: Iterable[str], incoming: Iterable[str]) -> None:
        """Move the `outgoing` files from the destination to `old`, and the `incoming` ones there from `new`."""
        outgoing, incoming = _in_arrival_order(outgoing), _in_arrival_order(incoming)
        folders = [folder for folder in _folders(incoming) if not (self._destination / folder).exists()]
        for folder in _folders(outgoing):
            (self.old / folder).mkdir()
        identities = {name: _identity(self.new / name) for name in incoming}
        self._write_journal({"outgoing": outgoing, "incoming": identities, "folders": folders})
        _move(outgoing[::-1], self._destination, self.old)
        _move(incoming, self.new, self._destination)
        self._delete_journal()

    def undo(self) -> None:
        """Reverse an unfinished `run`. This too can be killed and repeated."""
        self._draft.unlink(missing_ok=True)
        if not self.is_unfinished:
            return
        journal = json.loads(self._journal.read_bytes())
        # The user may have mended the folder by hand, and what they put there stays.
        arrived = [
            name
            for name, identity in journal["incoming"].items()
            if not (self.new / name).exists() and _identity(self._destination / name) == identity
        ]
        _move(arrived[::-1], self._destination, self.new)
        for folder in reversed(journal["folders"]):
            with suppress(OSError):
                (self._destination / folder).rmdir()
        departed = [
            name
            for name in journal["outgoing"]
            if os.path.lexists(self.old / name) and not os.path.lexists(self._destination / name)
        ]
        _move(departed, self.old, self._destination)
        self._delete_journal()

    def _write_journal(self, journal: dict[str, object]) -> None:
        self._draft.write_bytes(json.dumps(journal).encode())
        flush(self._draft)
        self._draft.replace(self._journal)
        flush(self._journal.parent)
        flush(self._journal.parent.parent)

    def _delete_journal(self) -> None:
        self._journal.unlink()
        flush(self._journal.parent)


def _in_arrival_order(names: Iterable[str]) -> list[str]:
    """Configs, then indexes, then weights, and files leave in the reverse order.

    So weights are never there without the config that describes them, and a loader that finds some shards also finds
    the index that tells it of the missing ones.
    """
    return sorted(names, key=lambda name: (is_weights(name), not is_index(name), name))


def _folders(names: Iterable[str]) -> list[str]:
    """Every folder on the way to these files, each before those in it."""
    return [str(folder) for folder in sorted({folder for name in names for folder in PurePosixPath(name).parents})]


def _identity(path: Path) -> list[int] | None:
    if not os.path.lexists(path):
        return None
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


def _move(names: list[str], from_folder: Path, to_folder: Path) -> None:
    for name in names:
        (to_folder / name).parent.mkdir(parents=True, exist_ok=True)
        (from_folder / name).replace(to_folder / name)
    for folder in _folders(names):
        flush(to_folder / folder)
        flush(from_folder / folder)
