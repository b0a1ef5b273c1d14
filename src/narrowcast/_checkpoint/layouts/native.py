"""narrowcast's own layout: any scheme, described in each file's metadata.

Files of version 1 must open in every later release. Data is stored as `NAME:data`, so that a loader which does not
know the layout misses a weight, and does not take codes for values.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from narrowcast._checkpoint.containers.base import Entry, Header, are_counts
from narrowcast._checkpoint.layouts.activations import Activations
from narrowcast._checkpoint.layouts.base import UnfitError, WritableLayout
from narrowcast._checkpoint.layouts.outcome import Outcome
from narrowcast._checkpoint.models.model import Model
from narrowcast._checkpoint.sources.source import Source
from narrowcast._checkpoint.tensors.storage import Storage, scaled_storage, unscaled_storage
from narrowcast._checkpoint.tensors.tensor import Tensor, swapped, whole
from narrowcast._errors import CheckpointError
from narrowcast._spec.formats import Format, is_narrow
from narrowcast._spec.parts import PART_NAMES, packed_shape, parts_of
from narrowcast._spec.schemes import Scheme
from narrowcast._spec.serialization import format_from_record, format_record, scheme_from_record, scheme_record

METADATA_KEY = "narrowcast"
_VERSION = 1


class Native(WritableLayout):
    name = quant_method = "narrowcast"
    part_suffixes = tuple(f":{name}" for name in PART_NAMES)
    written_parts = PART_NAMES
    holds = "every scheme"
    mixes_schemes = True
    holds_fitted = True

    def read(self, source: Source) -> Iterator[Tensor]:
        for header in source.shards.values():
            for expected in _described(header):
                parts = {name: _found(source, header, expected, entry) for name, entry in expected.parts.items()}
                yield whole(replace(expected, parts=parts))

    def adapt(self, scheme: Scheme, model_format: Format) -> Scheme:
        return scheme

    def arrange(self, tensor: Tensor, scheme: Scheme, activations: Activations, model: Model) -> Tensor:
        if len(tensor.shape) not in (2, 3):
            raise UnfitError("it is neither a matrix nor a stack of them")
        transposed = bool(model.is_transposed(tensor))
        shape, suffix = (swapped(tensor.shape), ".T") if transposed else (tensor.shape, "")
        has_single_value = any(part.shape(scheme, shape) == () for part in parts_of(scheme))
        if len(shape) == 3 and has_single_value:
            # A Quantized would have one such value for the whole stack, and each expert needs its own.
            pieces = [store(f"{tensor.name}.{index}{suffix}", shape[1:], scheme) for index in range(shape[0])]
        else:
            pieces = [store(tensor.name + suffix, shape, scheme)]
        return Tensor(tensor.name, tensor.shape, tuple(pieces), transposed)

    def config(self, outcome: Outcome) -> dict[str, Any]:
        # Only for people to read. Each file's metadata has every tensor's own scheme.
        commonest = outcome.groups[0].scheme
        return {"version": _VERSION, "scheme": scheme_record(commonest), "ignore": outcome.unscaled_modules}

    def metadata(self, pieces: Sequence[Storage]) -> dict[str, str]:
        tensors = {piece.name: {"shape": piece.shape, **_encoding_record(piece)} for piece in pieces}
        return {METADATA_KEY: json.dumps({"version": _VERSION, "tensors": tensors})}


def store(name: str, shape: tuple[int, ...], scheme: Scheme) -> Storage:
    """Each part of a Quantized as it is, in an entry of its own."""
    parts = {
        part.name: Entry(f"{name}:{part.name}", part.dtype, part.shape(scheme, shape)) for part in parts_of(scheme)
    }
    return scaled_storage(name, shape, scheme, parts)


def store_codes(name: str, shape: tuple[int, ...], format: Format) -> Storage:
    """An unscaled array that the container has no dtype for, as packed rows."""
    data = Entry(f"{name}:data", "uint8", packed_shape(format, shape or (1,)))
    return unscaled_storage(name, shape, data, format)


def _found(source: Source, header: Header, storage: Storage, wanted: Entry) -> Entry:
    """The source's entry for a part that the header's metadata describes."""
    found = source.entries.get(wanted.name)
    if not found:
        raise CheckpointError(f"{header.path}: tensor {storage.name} lacks its part {wanted.name}")
    if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
        raise found.fault(f"must be {found.label(wanted.dtype)} {list(wanted.shape)}, by the file's own metadata")
    return found


def _described(header: Header) -> list[Storage]:
    if METADATA_KEY not in header.metadata:
        return []
    try:
        record = json.loads(header.metadata[METADATA_KEY])
        if record["version"] != _VERSION:
            raise ValueError(f"version {record['version']} needs a newer narrowcast")
        return [_storage(name, fields) for name, fields in record["tensors"].items()]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{header.path}: the narrowcast metadata cannot be used: {error}") from None


def _storage(name: str, fields: dict[str, Any]) -> Storage:
    if not are_counts(fields["shape"]):
        raise ValueError(f"{name} has no valid shape")
    if "scheme" not in fields:
        format = format_from_record(fields["format"])
        if not is_narrow(format):
            raise ValueError(f"{name} has no narrow format")
        return store_codes(name, tuple(fields["shape"]), format)
    return store(name, tuple(fields["shape"]), scheme_from_record(fields["scheme"]))


def _encoding_record(piece: Storage) -> dict[str, Any]:
    assert piece.format
    return {"scheme": scheme_record(piece.scheme)} if piece.scheme else {"format": format_record(piece.format)}
