"""Writing one output shard. A task needs nothing but the file system, so any process can run it, at any time."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from narrowcast._checkpoint.containers.base import Container, Entry
from narrowcast._checkpoint.containers.reading import Array
from narrowcast._checkpoint.containers.writing import file_checksum, writing
from narrowcast._checkpoint.convert.transfer import MaximumKey, Transfer, finite_maximum
from narrowcast._checkpoint.tensors.batches import SMALL_VALUES, batches_of, read_batches
from narrowcast._checkpoint.tensors.difference import Difference, total_difference
from narrowcast._checkpoint.tensors.parallel import for_each_window, kernels_on_this_thread
from narrowcast._checkpoint.tensors.tensor import Tensor
from narrowcast._checkpoint.tensors.windows import QUICK_VALUES, Window, areas, windows
from narrowcast._errors import BackendError, CheckpointError
from narrowcast._settings import get_num_threads
from narrowcast._version import __version__


@dataclass(frozen=True)
class Shard:
    name: str
    container: Container
    transfers: list[Transfer]
    metadata: Mapping[str, Any]

    @property
    def entries(self) -> list[Entry]:
        return [entry for transfer in self.transfers for entry in transfer.output.entries]

    @cached_property
    def source_bytes(self) -> int:
        return sum(transfer.source.nbytes for transfer in self.transfers)

    def fingerprint(self) -> str:
        """Changes with anything that could change the shard's bytes: the release, the plan, or a file that it reads."""
        digest = hashlib.sha256(repr((__version__, self.name, self.metadata)).encode())
        for transfer in self.transfers:
            settings = transfer.action, transfer.scheme, transfer.rule, [tensor.name for tensor in transfer.fused]
            digest.update(repr((settings, _fields_of(transfer.source), _fields_of(transfer.output))).encode())
            if transfer.importance is not None:
                digest.update(transfer.importance.tobytes())
            if transfer.calibrated:
                digest.update(repr(transfer.calibrated.settings()).encode())
        own = {transfer.source.name: transfer.source for transfer in self.transfers}
        fused = {tensor.name: tensor for transfer in self.transfers for tensor in transfer.fused}
        digest.update(repr([_fields_of(tensor) for name, tensor in fused.items() if name not in own]).encode())
        entries = (entry for tensor in (own | fused).values() for entry in tensor.entries)
        stamps = {entry.path: entry.stamp for entry in entries if entry.stamp}
        digest.update(repr([stamps[path].version for path in sorted(stamps)]).encode())
        return digest.hexdigest()[:32]


def _fields_of(tensor: Tensor) -> tuple[object, ...]:
    """As plain tuples, which `repr` spells out several times as fast as it does dataclasses."""
    return tensor.name, tensor.shape, tensor.transposed, *(piece.settings() for piece in tensor.pieces)


class TaskResult(NamedTuple):
    differences: dict[str, Difference]
    """Each tensor's error."""
    threads: int
    """How many ran, which may be fewer than were asked for."""


@dataclass(frozen=True)
class Task:
    shard: Shard
    path: Path
    threads: int | None
    version: str = __version__
    """The release that made the plan. It travels with the task."""

    @property
    def _receipt(self) -> Path:
        """A file beside the shard, with its checksum and its errors, so that a rerun need not write it again."""
        return self.path.with_suffix(".json")

    def finished(self) -> dict[str, Difference] | None:
        """The differences that an earlier run of this task found, if its file is there and sound."""
        try:
            receipt = json.loads(self._receipt.read_bytes())
            # Shards are flushed only at the end, so after a power cut one may have its name and lack its bytes.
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
                raise CheckpointError(
                    f"{path} is missing: it must stay in place, and workers must share the file system"
                )

    def run(self, advance: Callable[[float], None] | None = None) -> TaskResult:
        """Write the shard. `advance` hears of source bytes as they are done."""
        self._check_worker()
        threads = self.threads or get_num_threads()
        shard, transfers = self.shard, self.shard.transfers
        maxima = _find_maxima(transfers, threads)
        by_window: dict[str, list[Difference]] = {transfer.source.name: [] for transfer in transfers}

        def convert(item: _Reshaped, window: Window, values: Array) -> None:
            source = item.original.source
            by_window[source.name].append(item.reshaped.run(window, values, writer, maxima))
            if advance:
                advance(source.nbytes * window.size / item.reshaped.output.size)

        def work(item: _Reshaped, window: Window) -> None:
            convert(item, window, item.reshaped.values(window))

        pending = {transfer.source.name: transfer for transfer in transfers}
        batches = batches_of(transfer.source for transfer in transfers if transfer.can_run_whole)
        with writing(self.path, shard.container, shard.entries, shard.metadata, durable=False) as writer:
            with kernels_on_this_thread():
                for tensor, window, values in read_batches(batches):
                    transfer = pending.pop(tensor.name)
                    convert(_Reshaped(transfer, transfer), window, values)
            # Threads that are mostly in Python only hold each other up, so small tensors get one.
            small = (transfer for transfer in pending.values() if transfer.source.size <= SMALL_VALUES)
            large = (transfer for transfer in pending.values() if transfer.source.size > SMALL_VALUES)
            for_each_window(_windows_of(small), work, threads=1)
            threads_run = for_each_window(_windows_of(large), work, threads)
            # Each list is dropped once it is summed, to bound the memory.
            differences = {name: total_difference(by_window.pop(name)) for name in list(by_window)}
            self._receipt.write_bytes(json.dumps({"checksum": writer.finish(), "differences": differences}).encode())
        return TaskResult(differences, threads_run)


class _Reshaped(NamedTuple):
    original: Transfer
    reshaped: Transfer


def _windows_of(transfers: Iterable[Transfer]) -> Iterator[tuple[_Reshaped, Window]]:
    # One at a time, because a shard may have 100,000 tensors.
    for transfer in transfers:
        item = _Reshaped(transfer, transfer.reshaped())
        for window in item.reshaped.windows():
            yield item, window


class _Scan(NamedTuple):
    """A tensor to read for one of its maxima."""

    key: MaximumKey
    tensor: Tensor
    transposed: bool
    """Whether the windows count with the tensor's last two axes swapped."""


def _find_maxima(transfers: list[Transfer], threads: int) -> dict[MaximumKey, float]:
    """The first pass, for scales that depend on more than one window. Fused tensors may lie in other shards."""
    found: dict[MaximumKey, list[float]] = {}
    for_tensor_scales = {tensor.name: tensor for transfer in transfers for tensor in transfer.fused}
    with kernels_on_this_thread():
        for tensor, window, values in read_batches(batches_of(for_tensor_scales.values())):
            found[tensor.name, window.matrix] = [finite_maximum(tensor, values)]
            del for_tensor_scales[tensor.name]

    def scans() -> Iterator[tuple[_Scan, Window]]:
        for tensor in for_tensor_scales.values():
            for area in areas(tensor.grid):
                for window in windows(area, tensor.pieces[0].sides, QUICK_VALUES):
                    yield _Scan((tensor.name, window.matrix), tensor, tensor.transposed), window
        for transfer in transfers:
            if transfer.has_oversized_blocks:
                for window in transfer.windows():
                    yield _Scan(transfer.block_key(window), transfer.source, transfer.output.transposed), window

    def work(scan: _Scan, window: Window) -> None:
        values = scan.tensor.values(window, scan.transposed)
        found.setdefault(scan.key, []).append(finite_maximum(scan.tensor, values))

    for_each_window(scans(), work, threads)
    return {key: max(values) for key, values in found.items()}
