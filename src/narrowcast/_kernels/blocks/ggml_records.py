"""Moving a scheme's parts into ggml's records, and out of them. A step is one record, and no value changes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

from narrowcast._ir import memory
from narrowcast._ir.types import U8, U32
from narrowcast._ir.values import Value, constant, patterns, shuffle
from narrowcast._kernels.blocks.grid import data_buffer
from narrowcast._kernels.steps import Step
from narrowcast._kernels.tiles import Tile
from narrowcast._kernels.work import Work
from narrowcast._spec.ggml import Field, GgmlType
from narrowcast._spec.parts import Part, parts_of

RECORDS = "records"


def parts_in_records(type: GgmlType) -> list[Part]:
    return [part for part in parts_of(type.scheme) if part.per != "array"]


@dataclass(frozen=True)
class _RecordWork(Work):
    type: GgmlType

    @property
    def buffers(self) -> tuple[str, ...]:
        return RECORDS, *(part.name for part in parts_in_records(self.type))

    def _share(self, step: Step, size: int) -> tuple[Value, Value]:
        """The offset and the size of the step's bytes, in a buffer that has `size` of them for each record."""
        return step.first_index // self.type.length * size, constant(size, U32)

    def _flipped(self, part: Part, entries: Value) -> Value:
        """From two's complement to the record's integers, or back."""
        return entries ^ (1 << (part.format.bits - 1)) if part.name in self.type.biased else entries


@dataclass(frozen=True)
class FromRecords(_RecordWork):
    def effects(self, tile: Tile) -> Sequence[Value]:
        return tile.each(lambda step: [self._store(step, part) for part in parts_in_records(self.type)])

    def _store(self, step: Step, part: Part) -> Value:
        fields, count = (
            [field for field in self.type.fields if field.part == part.name],
            self.type.entry_count(part.name),
        )
        entries = self._flipped(part, reduce(or_, [self._bits_in(step, field, count) for field in fields]))
        if part.per == "value":
            return step.store(data_buffer(self.type.scheme), entries)
        return memory.store(part.name, entries, *self._share(step, count))

    def _bits_in(self, step: Step, field: Field, count: int) -> Value:
        """A lane for each of the part's entries."""
        places, shifts = zip(*map(field.place, field.entries), strict=True)
        size, start = max(places) + 1 - field.first_byte, self._share(step, self.type.size)[0] + field.first_byte
        loaded = memory.load(RECORDS, U8, size, start, constant(size, U32))
        moved = shuffle([loaded], [place - field.first_byte for place in places]) >> patterns(shifts, U8)
        bits = (moved & ((1 << field.bits) - 1)) << field.low_bit
        lanes = [field.entries.index(entry) if entry in field.entries else bits.lanes for entry in range(count)]
        return shuffle([bits, bits.like(0)], lanes)


@dataclass(frozen=True)
class ToRecords(_RecordWork):
    def effects(self, tile: Tile) -> Sequence[Value]:
        return tile.each(self._stores)

    def _stores(self, step: Step) -> list[Value]:
        """One for each stretch of the record. Fields that start at the same byte fill one stretch together."""
        entries = {part.name: self._flipped(part, self._load(step, part)) for part in parts_in_records(self.type)}
        layers: dict[int, list[Value]] = defaultdict(list)
        for field in self.type.fields:
            layers[field.first_byte] += _layers(field, entries[field.part])
        start, stores = self._share(step, self.type.size)[0], []
        for first_byte, its_layers in layers.items():
            stretch = reduce(or_, its_layers)
            stores.append(memory.store(RECORDS, stretch, start + first_byte, constant(stretch.lanes, U32)))
        return stores

    def _load(self, step: Step, part: Part) -> Value:
        if part.per == "value":
            return step.load(data_buffer(self.type.scheme))
        count = self.type.entry_count(part.name)
        return memory.load(part.name, U8, count, *self._share(step, count))


def _layers(field: Field, entries: Value) -> list[Value]:
    """The field's bytes, with one entry in each of them at a time."""
    by_shift = defaultdict(list)
    for entry in field.entries:
        by_shift[field.place(entry)[1]].append(entry)
    mask = (1 << field.bits) - 1
    return [(shuffle([entries], chosen) >> field.low_bit & mask) << shift for shift, chosen in by_shift.items()]
