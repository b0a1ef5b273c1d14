"""bitsandbytes' NF4, FP4 and int8, for reading. Each 4-bit weight describes itself, in a tensor that holds JSON."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from narrowcast._checkpoint.containers.base import Entry, are_counts
from narrowcast._checkpoint.containers.reading import read_whole
from narrowcast._checkpoint.disk.user_input import shortened
from narrowcast._checkpoint.layouts.base import Layout
from narrowcast._checkpoint.layouts.bitsandbytes_storage import FourBitWeight, Int8Weight, NestedScales
from narrowcast._checkpoint.layouts.reading import check_entry, companion, json_in, linear_tensors, read_storage
from narrowcast._checkpoint.sources.source import Source
from narrowcast._checkpoint.tensors.storage import Storage
from narrowcast._checkpoint.tensors.tensor import Tensor
from narrowcast._spec.formats import FLOAT32, INT8, TableFormat
from narrowcast._spec.numbers import ceiling_divide
from narrowcast._spec.schemes import FittedScheme, Scheme
from narrowcast._spec.tables import BITSANDBYTES_FP4, NF4

_STATE = ".quant_state.bitsandbytes__"
_TABLES = {"nf4": NF4, "fp4": BITSANDBYTES_FP4}
_BLOCK_SIZES = [2**power for power in range(5, 13)]


class BitsAndBytes(Layout):
    name = quant_method = "bitsandbytes"
    part_suffixes = (*(_STATE + kind for kind in _TABLES), ".SCB")

    def read(self, source: Source) -> Iterator[Tensor]:
        return linear_tensors(source, _storages(source))


def _storages(source: Source) -> Iterator[Storage]:
    for name, entry in source.entries.items():
        if _STATE in name:
            yield _read_4_bits(source, name.partition(_STATE)[0], entry)
        elif name.endswith(".SCB"):
            yield _read_8_bits(source, name.removesuffix(".SCB"), entry)


def _weight(source: Source, name: str, part: Entry) -> Entry:
    if name not in source.entries:
        raise part.fault(f"is an orphan: its weight, {name}, is missing")
    return source.entries[name]


def _read_8_bits(source: Source, module: str, maxima: Entry) -> Storage:
    data = _weight(source, f"{module}.weight", maxima)
    check_entry(data, ["int8"], data.shape)
    check_entry(maxima, [FLOAT32.name], data.shape[:1])
    order = source.entries.get(f"{module}.weight_format")
    if order and (order.size != 1 or read_whole(order).any()):
        raise order.fault("shows that bitsandbytes tiled the weight for one kind of GPU, which cannot be read")
    storage = read_storage(data.name, data.shape, data, INT8, maxima, [(1, -1)])
    return Int8Weight.like(storage, extras=(order,) if order else ())


def _read_4_bits(source: Source, name: str, state_entry: Entry) -> Storage:
    state, data = json_in(state_entry), _weight(source, name, state_entry)
    table, shape = _TABLES.get(str(state.get("quant_type"))), state.get("shape")
    if not table:
        raise _bad_field(state_entry, state, "quant_type")
    if not (isinstance(shape, list) and are_counts(shape) and len(shape) >= 2 and all(shape)):
        raise _bad_field(state_entry, state, "shape")
    # For sharded training, the bytes may be stored as a float dtype.
    if data.nbytes != ceiling_divide(math.prod(shape), 2):
        raise data.fault(f"has {data.nbytes} bytes, which does not fit its shape in bitsandbytes' state, {shape}")
    table_entry = _checked_table(companion(source, data, f"{name}.quant_map"), table)

    block_size = _block_size(state_entry, state, "blocksize")
    blocks = ceiling_divide(math.prod(shape), block_size)
    nested = _nested_scales(source, data, state_entry, state, blocks) if "nested_offset" in state else None
    scales = check_entry(companion(source, data, f"{name}.absmax"), ["uint8" if nested else FLOAT32.name], (blocks,))
    # An odd width has no blocks of whole bytes. Its scheme only gives the weight a name.
    scheme = _scheme(table, block_size if shape[-1] % 2 else math.gcd(shape[-1], block_size))
    parts = {"data": replace(data, dtype="uint8", shape=(data.nbytes,)), "scales": scales}
    extras = (state_entry, table_entry, *((nested.table, nested.maxima) if nested else ()))
    return FourBitWeight(name, tuple(shape), table, scheme, parts, extras, block_size=block_size, nested=nested)


@functools.cache
def _scheme(table: TableFormat, block_size: int) -> Scheme:
    return FittedScheme(table, (1, block_size), FLOAT32)


def _checked_table(entry: Entry, table: TableFormat) -> Entry:
    values = read_whole(check_entry(entry, [FLOAT32.name], (16,))).view(np.float32)
    if not np.allclose(values, table.values, rtol=0, atol=1e-6):
        raise entry.fault("is not the table that bitsandbytes has for this quant_type")
    return entry


def _block_size(entry: Entry, state: dict[str, Any], key: str) -> int:
    if state.get(key) not in _BLOCK_SIZES:
        raise _bad_field(entry, state, key)
    return int(state[key])


def _nested_scales(source: Source, data: Entry, entry: Entry, state: dict[str, Any], blocks: int) -> NestedScales:
    run_length, offset = _block_size(entry, state, "nested_blocksize"), state["nested_offset"]
    if type(offset) not in (int, float) or not abs(offset) <= FLOAT32.max:
        raise _bad_field(entry, state, "nested_offset")
    table, maxima = (companion(source, data, f"{data.name}.nested_{part}") for part in ("quant_map", "absmax"))
    check_entry(table, [FLOAT32.name], (256,))
    check_entry(maxima, [FLOAT32.name], (ceiling_divide(blocks, run_length),))
    return NestedScales(table, maxima, run_length, offset)


def _bad_field(entry: Entry, state: dict[str, Any], key: str) -> Exception:
    return entry.fault(f"has {shortened(repr(state.get(key)))} for its {key}, which cannot be read")
