"""Writing one output shard. A task needs nothing but the file system, so any process can run it, at any time."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from narrowcast import __version__
from narrowcast._checkpoint.convert.transfer import MaximumKey, Transfer, finite_maximum
from narrowcast._checkpoint.difference import Difference, total
from narrowcast._checkpoint.header import Entry
from narrowcast._checkpoint.streams import file_checksum, writing
from narrowcast._checkpoint.tensors import Tensor
from narrowcast._checkpoint.windows import Window, areas, for_each, windows
from narrowcast._errors import BackendError, CheckpointError
from narrowcast._settings import get_num_threads


@dataclass(frozen=True)
class Shard:
    name: str
    transfers: list[Transfer]
    metadata: dict[str, str]

    @property
    def entries(self) -> list[Entry]:
        return [entry for transfer in self.transfers for entry in transfer.target.entries]

    @property
    def source_bytes(self) -> int:
        return sum(transfer.source.nbytes for transfer in self.transfers)

    def fingerprint(self) -> str:
        """Changes with anything that could change the shard's bytes: the release, the plan, or a file that it reads."""
        digest = hashlib.sha256(repr((__version__, self.name, self.metadata)).encode())
        paths: set[str] = set()
        for transfer in self.transfers:
            digest.update(repr(transfer).encode())
            paths.update(entry.path for tensor in (transfer.source, *transfer.fused) for entry in tensor.entries)
        for status in map(os.stat, sorted(paths)):
            digest.update(repr((status.st_size, status.st_mtime_ns, status.st_ino)).encode())
        return digest.hexdigest()[:32]


@dataclass(frozen=True)
class Task:
    shard: Shard
    path: Path
    threads: int | None
    version: str = __version__
    """The release that made the plan. It travels with the task."""

    @property
    def _receipt(self) -> Path:
        return self.path.with_suffix(".json")

    def finished(self) -> dict[str, Difference] | None:
        """What an earlier run of this task returned, if its file is there and sound."""
        try:
            receipt = json.loads(self._receipt.read_bytes())
            # Shards are not flushed, so after a power cut one may have its name and lack its bytes.
            if receipt["checksum"] != file_checksum(self.path):
                return None
        except (FileNotFoundError, ValueError):
            return None
        return {name: Difference(*sums) for name, sums in receipt["differences"].items()}

    def _check_worker(self) -> None:
        if self.version != __version__:
            raise BackendError(f"a worker has narrowcast {__version__}, and every machine needs {self.version}")
        for path in (self.path.parent, Path(self.shard.transfers[0].source.pieces[0].data.path)):
            if not path.exists():
                raise CheckpointError(f"{path} is missing where it is needed: workers must share the file system")

    def run(self, advance: Callable[[float], None] | None = None) -> dict[str, Difference]:
        """Write the shard, and return each tensor's error. `advance` hears of source bytes as they are done."""
        self._check_worker()
        threads = self.threads or get_num_threads()
        transfers = [transfer.streamed() for transfer in self.shard.transfers]
        maxima = _find_maxima(transfers, threads)
        parts: list[list[Difference]] = [[] for _ in transfers]
        bytes_per_value = [
            original.source.nbytes / max(transfer.target.size, 1)
            for original, transfer in zip(self.shard.transfers, transfers, strict=True)
        ]

        def work(index: int, window: Window) -> None:
            parts[index].append(transfers[index].run(window, writer, maxima))
            if advance:
                advance(window.size * bytes_per_value[index])

        with writing(self.path, self.shard.entries, self.shard.metadata) as writer:
            jobs = ((index, window) for index, transfer in enumerate(transfers) for window in transfer.windows())
            for_each(jobs, work, threads)
            names = (transfer.source.name for transfer in self.shard.transfers)
            differences = dict(zip(names, map(total, parts), strict=True))
            self._receipt.write_text(json.dumps({"checksum": writer.checksum, "differences": differences}))
        return differences


def _find_maxima(transfers: list[Transfer], threads: int) -> dict[MaximumKey, float]:
    """The first pass, for scales that depend on more than one window. Fused tensors may lie in other shards."""
    found: dict[MaximumKey, list[float]] = {}

    def jobs() -> Iterator[tuple[tuple[MaximumKey, Tensor, bool], Window]]:
        for tensor in {tensor.name: tensor for transfer in transfers for tensor in transfer.fused}.values():
            for area in areas(tensor.grid):
                for window in windows(area, tensor.pieces[0].sides):
                    yield ((tensor.name, window.matrix), tensor, tensor.transposed), window
        for transfer in transfers:
            if transfer.has_oversized_blocks:
                for window in transfer.windows():
                    yield (transfer.block_key(window), transfer.source, transfer.target.transposed), window

    def work(job: tuple[MaximumKey, Tensor, bool], window: Window) -> None:
        key, tensor, transposed = job
        found.setdefault(key, []).append(finite_maximum(tensor, tensor.values(window, transposed)))

    for_each(jobs(), work, threads)
    return {key: max(values) for key, values in found.items()}
