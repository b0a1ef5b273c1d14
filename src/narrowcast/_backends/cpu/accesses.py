"""Loads and stores as LLVM IR. One that is cut short touches no byte past its end."""

from collections.abc import Sequence

from narrowcast._backends.cpu.builder import LIKELY, Builder, type_name, vector, vector_literal
from narrowcast._ir.memory import IN_CACHE
from narrowcast._ir.types import BOOL, U8, U16
from narrowcast._ir.values import Value
from narrowcast._spec.numbers import next_power_of_two

_CACHE_LINE = 64
_HOPS_AHEAD = 4
_FIRST_LEVEL, _SECOND_LEVEL = 3, 2


class AccessBuilder(Builder):
    def _memory(self, value: Value, texts: Sequence[str]) -> str:
        access, (offset, size) = value.attribute, texts[:2]
        address = self._assign(f"getelementptr i8, ptr %the.{access.buffer}, {type_name(value.operands[0])} {offset}")
        if value.operation == "prefetch":
            self._prefetch(value, address, _SECOND_LEVEL)
            return ""
        data = value if value.operation == "load" else value.operands[2]
        if value.operation == "store_maximum":
            update = f"atomicrmw umax ptr {address}, {type_name(data)} {texts[2]} monotonic"
            self._when(self._assign(f"icmp ne i32 {size}, 0"), "", lambda: self._assign(update))
            return ""
        nontemporal = self._kernel.nontemporal and value.operation == "store" and access.alignment == 16
        if not nontemporal and access.hop != IN_CACHE:
            self._run_ahead(value, address)
        if value.operation == "load" and not access.alignment and value.operands[1].uniform == access.size:
            return self._assign(f"load {type_name(data)}, ptr {address}, align 1")
        # Only lengths that are powers of two cross between basic blocks: LLVM would split any other into single lanes.
        lanes = next_power_of_two(data.lanes)
        whole = self._assign(f"icmp ne i32 {size}, 0" if access.alignment else f"icmp eq i32 {size}, {access.size}")
        if value.operation == "store":
            padded = texts[2] if data.lanes == 1 else self._resize(data.type, data.lanes, texts[2], lanes)
            self._either(
                whole,
                LIKELY,
                [],
                lambda: self._store(data, padded, address, nontemporal),
                lambda: [] if access.alignment else self._store_part(data, padded, address, size),
            )
            return ""
        (loaded,) = self._either(
            whole,
            LIKELY,
            [self._padded_name(data)],
            lambda: [self._load(data, address)],
            lambda: ["zeroinitializer" if access.alignment else self._load_part(data, address, size)],
        )
        return loaded if data.lanes == 1 else self._resize(data.type, lanes, loaded, data.lanes)

    def _run_ahead(self, value: Value, address: str) -> None:
        """A processor's own prefetcher stops at each page, and runs too short a way ahead."""
        access, distance = value.attribute, str(self._processor.bytes_ahead)
        if access.hop:
            bits_ahead = self._assign(f"mul i64 %the.{access.hop.number}, {access.hop.bits * _HOPS_AHEAD}")
            distance = self._assign(f"lshr i64 {bits_ahead}, 3")
        if access.size >= 16:
            self._prefetch(value, self._assign(f"getelementptr i8, ptr {address}, i64 {distance}"), _FIRST_LEVEL)

    def _prefetch(self, value: Value, address: str, locality: int) -> None:
        """A prefetch cannot fault, so the address may lie past the buffer."""
        flags = [("i32", str(flag)) for flag in (int(value.operation == "store"), locality, 1)]
        for start in range(0, value.attribute.size, _CACHE_LINE):
            line = self._assign(f"getelementptr i8, ptr {address}, i64 {start}")
            self._call("llvm.prefetch.p0", "void", ("ptr", line), *flags)

    @staticmethod
    def _padded_name(data: Value) -> str:
        return type_name(data) if data.lanes == 1 else vector(data.type, next_power_of_two(data.lanes))

    def _load(self, data: Value, address: str) -> str:
        loaded = self._assign(f"load {type_name(data)}, ptr {address}, align 1")
        return loaded if data.lanes == 1 else self._resize(data.type, data.lanes, loaded, next_power_of_two(data.lanes))

    def _store(self, data: Value, padded: str, address: str, nontemporal: bool) -> list[str]:
        exact = (
            padded if data.lanes == 1 else self._resize(data.type, next_power_of_two(data.lanes), padded, data.lanes)
        )
        manner = "align 16, !nontemporal !{i32 1}" if nontemporal else "align 1"
        self.lines.append(f"store {type_name(data)} {exact}, ptr {address}, {manner}")
        return []

    def _byte_mask(self, data: Value, size: str) -> tuple[int, tuple[str, str]] | None:
        """The padded length in bytes and a mask of the first `size`, where the processor has masked accesses."""
        length = next_power_of_two(data.lanes) * data.type.bits // 8
        if "avx512bw" not in self._processor.features or data.lanes == 1:
            return None
        short_size = self._assign(f"trunc i32 {size} to i16")
        single = self._assign(f"insertelement <1 x i16> poison, i16 {short_size}, i32 0")
        sizes = self._pick(U16, 1, single, [0] * length)
        mask = self._assign(f"icmp ult {vector(U16, length)} {vector_literal(U16, range(length))}, {sizes}")
        return length, (vector(BOOL, length), mask)

    def _scratch(self, data: Value) -> str:
        name = self.fresh("%scratch")
        self._entry.append(f"{name} = alloca {self._padded_name(data)}, align 16")
        return name

    def _copy(self, destination: str, source: str, size: str) -> None:
        self._call(
            "llvm.memcpy.p0.p0.i32", "void", ("ptr", destination), ("ptr", source), ("i32", size), ("i1", "false")
        )

    def _load_part(self, data: Value, address: str, size: str) -> str:
        if masked := self._byte_mask(data, size):
            length, mask = masked
            as_bytes = vector(U8, length)
            arguments = ("ptr", address), ("i32", "1"), mask, (as_bytes, "zeroinitializer")
            loaded = self._masked("load", length, as_bytes, arguments)
            return self._assign(f"bitcast {as_bytes} {loaded} to {self._padded_name(data)}")
        scratch = self._scratch(data)
        self.lines.append(f"store {self._padded_name(data)} zeroinitializer, ptr {scratch}, align 16")
        self._copy(scratch, address, size)
        return self._assign(f"load {self._padded_name(data)}, ptr {scratch}, align 16")

    def _store_part(self, data: Value, padded: str, address: str, size: str) -> list[str]:
        if masked := self._byte_mask(data, size):
            length, mask = masked
            as_bytes = vector(U8, length)
            stored = (as_bytes, self._assign(f"bitcast {self._padded_name(data)} {padded} to {as_bytes}"))
            self._masked("store", length, "void", (stored, ("ptr", address), ("i32", "1"), mask))
        else:
            scratch = self._scratch(data)
            self.lines.append(f"store {self._padded_name(data)} {padded}, ptr {scratch}, align 16")
            self._copy(address, scratch, size)
        return []

    def _masked(self, verb: str, length: int, result: str, arguments: Sequence[tuple[str, str]]) -> str:
        # LLVM 22 dropped the alignment argument, and its parser upgrades this older form.
        return self._call(f"llvm.masked.{verb}.v{length}i8.p0", result, *arguments)
