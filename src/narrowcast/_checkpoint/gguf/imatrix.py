"""Reading llama.cpp's importance matrix: for each weight, the sum of each column's squared inputs."""

import struct
from pathlib import Path

import numpy as np

from narrowcast._checkpoint.containers.gguf import GGUF
from narrowcast._checkpoint.containers.reading import Array, read_header, read_whole
from narrowcast._checkpoint.disk.user_input import shortened
from narrowcast._errors import CheckpointError

_SUMS = ".in_sum2"
_LONGEST_NAME = 1024


def read_imatrix(path: Path) -> dict[str, Array]:
    """Flat float32 arrays, by GGUF's names. A stack has its experts' sums one after another.

    The file's counts of tokens are not needed, since a search goes only by ratios within one matrix.
    """
    with path.open("rb") as file:
        is_gguf = GGUF.recognises(file.read(8), path.stat().st_size)
    sums = _from_gguf(path) if is_gguf else _from_legacy(path)
    if not sums:
        raise CheckpointError(f"{path} is no importance matrix: make one with llama-imatrix")
    for name, values in sums.items():
        if not (np.isfinite(values) & (values >= 0)).all():
            raise CheckpointError(f"{path} is damaged: the sums for {shortened(name)} are negative or not finite")
    return sums


def _from_gguf(path: Path) -> dict[str, Array]:
    entries = [entry for entry in read_header(str(path)).entries if entry.name.endswith(_SUMS)]
    for entry in entries:
        if entry.dtype != "float32":
            raise entry.fault(f"is {entry.dtype_label}, and must be F32")
    return {entry.name.removesuffix(_SUMS): read_whole(entry).view(np.float32) for entry in entries}


def _from_legacy(path: Path) -> dict[str, Array]:
    """The .dat file: a count of entries, and for each its name, a count of calls, and its values."""
    size = path.stat().st_size
    with path.open("rb") as file:

        def take(count: int, most: int = size) -> bytes:
            if not 0 <= count <= min(most, size - file.tell()):
                raise CheckpointError(f"{path} is truncated, or is no importance matrix: make one with llama-imatrix")
            return file.read(count)

        def integer() -> int:
            return int(struct.unpack("<i", take(4))[0])

        sums = {}
        for _ in range(integer()):
            name = take(integer() or -1, _LONGEST_NAME).decode(errors="replace")
            integer()
            sums[name] = np.frombuffer(take(4 * integer()), "<f4")
    return sums
