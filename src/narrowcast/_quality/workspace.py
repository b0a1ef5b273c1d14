"""The files in which calibration keeps what it has finished. A rerun finds them there, and the converter reads them."""

import hashlib
import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from narrowcast._api.blocks import dequantize
from narrowcast._api.quantized import Quantized
from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.containers.reading import read_header
from narrowcast._checkpoint.containers.table import DEFAULT_CONTAINER
from narrowcast._checkpoint.containers.writing import writing
from narrowcast._checkpoint.convert.transfer import Transfer
from narrowcast._checkpoint.disk.flushing import flush
from narrowcast._checkpoint.tensors.storage import Storage, scaled_storage
from narrowcast._checkpoint.tensors.windows import Window
from narrowcast._modules.matrices import Tensor
from narrowcast._modules.weight_reading import read_piece
from narrowcast._spec.parts import parts_of


def digest(*things: Any) -> str:
    return hashlib.sha256(repr(things).encode()).hexdigest()[:32]


def key_of(transfer: Transfer) -> str:
    """Stands for all that decides a tensor's codes, given the model and the text."""
    output, fused = transfer.output, [tensor.name for tensor in transfer.fused]
    return digest(transfer.source.name, transfer.scheme, output.transposed, output.pieces[0].divides, fused)


class Workspace:
    def __init__(self, parent: Path, fingerprint: str) -> None:
        """Deletes what was made for another model or text. The folder itself is made when it is first written to."""
        self._folder = parent / fingerprint
        for other in parent.iterdir() if parent.is_dir() else ():
            if other != self._folder:
                shutil.rmtree(other, ignore_errors=True)

    def _path(self, name: str) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        return self._folder / name

    def recall(self, name: str) -> Any:
        """What was given to `remember`, or None."""
        try:
            return json.loads((self._folder / f"{name}.json").read_bytes())
        except (FileNotFoundError, ValueError):
            return None

    def remember(self, name: str, document: Any) -> None:
        # One that is cut short by a kill is no JSON, and so counts as absent.
        path = self._path(f"{name}.json")
        path.write_text(json.dumps(document), encoding="ascii")
        flush(path)

    def write_codes(self, transfer: Transfer, matrices: Iterable[Quantized]) -> None:
        scheme, (count, rows, columns) = transfer.scheme, transfer.output.grid
        assert scheme
        entries = [
            Entry(part.name, part.dtype, (count, *part.shape(scheme, (rows, columns)))) for part in parts_of(scheme)
        ]
        with writing(self._path(key_of(transfer) + DEFAULT_CONTAINER.suffix), DEFAULT_CONTAINER, entries, {}) as writer:
            for index, q in enumerate(matrices):
                for entry in entries:
                    data = getattr(q, entry.name).reshape(-1).view(torch.uint8).cpu().numpy()
                    writer.write(entry, data, index * data.nbytes)

    def codes(self, transfer: Transfer) -> Storage | None:
        path = self._folder / (key_of(transfer) + DEFAULT_CONTAINER.suffix)
        if not (transfer.scheme and path.exists()):
            return None
        entries = {entry.name: entry for entry in read_header(str(path)).entries}
        parts = {part.name: entries[part.name] for part in parts_of(transfer.scheme)}
        return scaled_storage(transfer.source.name, tuple(transfer.output.grid), transfer.scheme, parts)


def decoded_matrix(codes: Storage, matrix: int, device: Any) -> Tensor:
    """In float32. The codes travel to the device packed."""
    _, rows, columns = codes.grid
    return dequantize(read_piece(codes, Window(matrix, range(rows), range(columns))).to(device))
