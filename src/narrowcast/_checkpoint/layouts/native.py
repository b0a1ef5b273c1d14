"""narrowcast's own layout: any scheme, described in each file's metadata.

Files of version 1 must open in every later release. Data is stored as `NAME:data`, so that a loader which does not
know the layout misses a weight, and does not take codes for values.
"""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from narrowcast._checkpoint.containers.base import Entry, Header, are_counts
from narrowcast._checkpoint.layouts.activations import Activations
from narrowcast._checkpoint.layouts.base import UnfitError, WritableLayout
from narrowcast._checkpoint.layouts.outcome import Outcome
from narrowcast._checkpoint.models.model import Model
from narrowcast._checkpoint.sources.source import Source
from narrowcast._checkpoint.tensors.storage import Storage
from narrowcast._checkpoint.tensors.tensor import Tensor, swapped, whole
from narrowcast._errors import CheckpointError
from narrowcast._spec.formats import (
    Format,
    is_standard_float,
)
from narrowcast._spec.parts import blocks_shape, packed_shape
from narrowcast._spec.schemes import Scheme
from narrowcast._spec.serialization import format_from_record, format_record, scheme_from_record, scheme_record

METADATA_KEY = "narrowcast"
_VERSION = 1


class Native(WritableLayout):
    name = quant_method = "narrowcast"
    part_suffixes = (":data", ":scales", ":tensor_scale")
    holds = "every scheme"
    mixes_schemes = True

    def read(self, source: Source) -> Iterator[Tensor]:
        for header in source.shards.values():
            for expected in _described(header):
                for wanted in expected.entries:
                    found = source.entries.get(wanted.name)
                    if not found:
                        raise CheckpointError(f"{header.path}: tensor {expected.name} lacks its part {wanted.name}")
                    if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
                        raise found.fault(
                            f"must be {found.label(wanted.dtype)} {list(wanted.shape)}, by the file's own metadata"
                        )
                data, scales, tensor_scale = [*(source.entries[part.name] for part in expected.entries), None, None][:3]
                assert data
                yield whole(replace(expected, data=data, scales=scales, tensor_scale=tensor_scale))

    def adapt(self, scheme: Scheme, model_format: Format) -> Scheme:
        return scheme

    def arrange(self, tensor: Tensor, scheme: Scheme, activations: Activations, model: Model) -> Tensor:
        if len(tensor.shape) not in (2, 3):
            raise UnfitError("it is neither a matrix nor a stack of them")
        transposed = bool(model.is_transposed(tensor))
        shape, suffix = (swapped(tensor.shape), ".T") if transposed else (tensor.shape, "")
        if len(shape) == 3 and (scheme.two_level or not scheme.block):
            # A Quantized has one tensor scale, and each expert needs its own.
            pieces = [store(f"{tensor.name}.{index}{suffix}", shape[1:], scheme) for index in range(shape[0])]
        else:
            pieces = [store(tensor.name + suffix, shape, scheme)]
        return Tensor(tensor.name, tensor.shape, tuple(pieces), transposed)

    def config(self, outcome: Outcome) -> dict[str, Any]:
        # Only for people to read. Each file's metadata has every tensor's own scheme.
        commonest = outcome.groups[0].scheme
        return {"version": _VERSION, "scheme": scheme_record(commonest), "ignore": outcome.wide_modules}

    def metadata(self, pieces: Sequence[Storage]) -> dict[str, str]:
        tensors = {piece.name: {"shape": piece.shape, **_kind_record(piece)} for piece in pieces}
        return {METADATA_KEY: json.dumps({"version": _VERSION, "tensors": tensors})}


def store(name: str, shape: tuple[int, ...], scheme: Scheme) -> Storage:
    """The attributes of a Quantized, each as one tensor."""
    scale_dtype = scheme.scale.name if is_standard_float(scheme.scale) else "uint8"
    return Storage(
        name,
        shape,
        Entry(f"{name}:data", "uint8", packed_shape(scheme.element, shape)),
        scheme.element,
        scheme,
        Entry(f"{name}:scales", scale_dtype, blocks_shape(scheme, shape)),
        Entry(f"{name}:tensor_scale", "float32", ()) if scheme.two_level else None,
    )


def store_codes(name: str, shape: tuple[int, ...], format: Format) -> Storage:
    """An unscaled array that the container has no dtype for, as packed rows."""
    row_bytes = -(-math.prod(shape[-1:]) * format.bits // 8)
    return Storage(name, shape, Entry(f"{name}:data", "uint8", (*shape[:-1], row_bytes)), format)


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
        if is_standard_float(format := format_from_record(fields["format"])):
            raise ValueError(f"{name} has no narrow format")
        return store_codes(name, tuple(fields["shape"]), format)
    return store(name, tuple(fields["shape"]), scheme_from_record(fields["scheme"]))


def _kind_record(piece: Storage) -> dict[str, Any]:
    assert piece.format
    return {"scheme": scheme_record(piece.scheme)} if piece.scheme else {"format": format_record(piece.format)}
