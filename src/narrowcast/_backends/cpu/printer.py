"""Vector graphs as LLVM IR.

A kernel is `void (ptr arguments, i64 first_item, i64 end_item)`. The arguments are 64-bit: buffers, then numbers.
"""

from collections.abc import Sequence

from narrowcast._backends.cpu.accesses import AccessBuilder
from narrowcast._backends.cpu.builder import (
    LIKELY,
    UNLIKELY,
    lane_name,
    literal,
    suffix,
    type_name,
    vector,
    vector_literal,
)
from narrowcast._backends.printer import invariants
from narrowcast._ir.control import branch_parts, loop_parts
from narrowcast._ir.types import BOOL, U8, U32
from narrowcast._ir.values import Value
from narrowcast._spec.numbers import next_power_of_two

_INSTRUCTIONS = {
    # unsigned, signed, float
    "add": ("add", "add", "fadd"),
    "subtract": ("sub", "sub", "fsub"),
    "multiply": ("mul", "mul", "fmul"),
    "divide": ("udiv", "sdiv", "fdiv"),
    "remainder": ("urem", "srem", "frem"),
    "and": ("and",) * 3,
    "or": ("or",) * 3,
    "xor": ("xor",) * 3,
    "shift_left": ("shl",) * 3,
    "shift_right": ("lshr", "ashr", ""),
    "less": ("icmp ult", "icmp slt", "fcmp olt"),
    "equal": ("icmp eq", "icmp eq", "fcmp oeq"),
}


class LlvmPrinter(AccessBuilder):
    def module(self, name: str) -> str:
        kernel = self._kernel
        if self._processor.is_windows:
            self._pin_prologue()
        for slot, argument in enumerate(kernel.buffers + kernel.numbers):
            type = "ptr" if slot < len(kernel.buffers) else "i64"
            self._entry.append(f"%slot{slot} = getelementptr i64, ptr %arguments, i64 {slot}")
            self._entry.append(f"%the.{argument} = load {type}, ptr %slot{slot}, align 1")
        self.emit(invariants(kernel.effects, frozenset()))

        def run_item(_: Sequence[str]) -> list[str]:
            self.emit(kernel.effects)
            return []

        self._counted_loop("i64", "%item", "%first", "%end", [], [], run_item)
        if kernel.nontemporal:
            self._call("llvm.x86.sse.sfence", "void")
        header = f"define void @{name}(ptr %arguments, i64 %first, i64 %end) #0 {{"
        attributes = 'attributes #0 = { nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" }'
        weights = ['!0 = !{!"branch_weights", i32 2000, i32 1}', '!1 = !{!"branch_weights", i32 1, i32 2000}']
        body = ["start:", *self._entry, *self.lines, "ret void", "}"]
        return "\n".join([header, *body, *self._declarations.values(), attributes, *weights, ""])

    def _pin_prologue(self) -> None:
        """Use the stack in the first block, so that LLVM cannot move the prologue past a branch.

        On Windows, a prologue that takes a page of stack calls `__chkstk` through r11. LLVM does not check that r11 is
        free there, so a moved prologue can overwrite a value that the kernel has already loaded.
        """
        self._entry += ["%pin = alloca i8", "store volatile i8 0, ptr %pin"]

    def print(self, value: Value) -> str:
        operation, type = value.operation, type_name(value)
        if operation in ("loop", "branch", "when"):
            self._control(value)
            return ""
        texts = [self.texts[operand] for operand in value.operands]
        typed = [(type_name(operand), text) for operand, text in zip(value.operands, texts, strict=True)]
        if operation in _INSTRUCTIONS:
            unsigned, signed, floating = _INSTRUCTIONS[operation]
            source = value.operands[0].type
            instruction = {"u": unsigned, "bool": unsigned, "s": signed}.get(source.kind, floating)
            return self._assign(f"{instruction} {typed[0][0]} {texts[0]}, {texts[1]}")
        match operation:
            case "constant" if value.lanes == 1:
                return literal(value.type, *value.attribute)
            case "constant":
                return vector_literal(value.type, value.attribute)
            case "number":
                return f"%the.{value.attribute}"
            case "item":
                return "%item"
            case "minimum" | "maximum" if value.type.is_float:
                test = self._assign(f"fcmp {'olt' if operation == 'minimum' else 'ogt'} {type} {texts[0]}, {texts[1]}")
                flags = "i1" if value.lanes == 1 else vector(BOOL, value.lanes)
                return self._assign(f"select {flags} {test}, {type} {texts[0]}, {type} {texts[1]}")
            case "minimum" | "maximum":
                return self._call(f"llvm.{value.type.kind}{operation[:3]}.{suffix(value)}", type, *typed)
            case "saturating_subtract":
                return self._call(f"llvm.usub.sat.{suffix(value)}", type, *typed)
            case "multiply_add":
                return self._call(f"llvm.fma.{suffix(value)}", type, *typed)
            case "square_root":
                return self._call(f"llvm.sqrt.{suffix(value)}", type, *typed)
            case "leading_zeros":
                return self._call(f"llvm.ctlz.{suffix(value)}", type, *typed, ("i1", "false"))
            case "select":
                return self._assign("select " + ", ".join(" ".join(operand) for operand in typed))
            case "any":
                return self._call(f"llvm.vector.reduce.or.{suffix(value.operands[0])}", "i1", *typed)
            case "bitcast" | "convert":
                return self._assign(f"{self._cast_name(value)} {' '.join(typed[0])} to {type}")
            case "shuffle":
                return self._shuffle(value, texts)
            case "lookup":
                return self._lookup(value, *texts)
            case "lookup_words":
                return self._lookup_words(value, *texts)
            case "load" | "store" | "store_maximum" | "prefetch":
                return self._memory(value, texts)
        self.refuse(value)

    @staticmethod
    def _cast_name(value: Value) -> str:
        source, result = value.operands[0].type, value.type
        if value.operation == "convert" and result.is_float:
            if source.is_float:
                return "fpext" if result.bits > source.bits else "fptrunc"
            return "sitofp" if source.is_signed else "uitofp"
        if value.operation == "bitcast" or source.bits == result.bits:
            return "bitcast"
        if result.bits < source.bits:
            return "trunc"
        return "sext" if source.is_signed else "zext"

    def _control(self, value: Value) -> None:
        first = self.texts[value.operands[0]]
        if value.operation == "loop":
            self.results[value] = self._loop(value)
        elif value.operation == "branch":
            _, chosen, otherwise = branch_parts(value)
            types = [type_name(side) for side in chosen]
            self.results[value] = self._either(
                first, UNLIKELY, types, lambda: self.emit(chosen), lambda: self.emit(otherwise)
            )
        else:
            self._when(first, UNLIKELY, lambda: self.emit(value.operands[1:]))

    def _loop(self, value: Value) -> list[str]:
        count, initial, following, effects = loop_parts(value)
        counter, end = self.fresh("%counter"), self.texts[count]
        types, starts = [type_name(start) for start in initial], self.emit(initial)

        def body(carried: Sequence[str]) -> list[str]:
            self.bind(value, counter, carried)
            texts = self.emit(following)
            self.emit(effects)
            return texts

        def turns() -> list[str]:
            return self._counted_loop("i32", counter, "0", end, types, starts, body)

        if not value.attribute.may_be_empty:
            return turns()
        return self._either(self._assign(f"icmp ne i32 {end}, 0"), LIKELY, types, turns, lambda: starts)

    def _shuffle(self, value: Value, texts: Sequence[str]) -> str:
        type, longest = value.type, max(operand.lanes for operand in value.operands)
        vectors: list[str] = []
        places: list[int] = []
        for position, (operand, text) in enumerate(zip(value.operands, texts, strict=True)):
            if operand.lanes == 1:
                text = self._assign(f"insertelement {vector(type, 1)} poison, {lane_name(type)} {text}, i32 0")
            vectors.append(self._resize(type, operand.lanes, text, longest))
            places += range(position * longest, position * longest + operand.lanes)
        indices = [places[index] for index in value.attribute]
        if len(vectors) == 2:
            picked = self._pick(type, longest, vectors[0], indices, vectors[1])
        else:
            picked = self._pick(
                type, longest * next_power_of_two(len(vectors)), self._join(type, longest, vectors), indices
            )
        return picked if value.lanes > 1 else self._assign(f"extractelement {vector(type, 1)} {picked}, i32 0")

    def _lookup(self, value: Value, table: str, indices: str) -> str:
        width, _, intrinsic = self._processor.byte_shuffle
        length = value.operands[0].lanes
        register = vector(U8, width)
        # A short table is repeated to fill a register, as x86's older shuffles need it in each 16 bytes.
        parts = [
            (register, self._pick(U8, length, table, [(start + lane) % length for lane in range(width)]))
            for start in range(0, length, width)
        ]
        found = []
        for start in range(0, value.lanes, width):
            index = (
                register,
                self._pick(U8, value.lanes, indices, [(start + lane) % value.lanes for lane in range(width)]),
            )
            if not self._processor.is_x86:
                found.append(self._call(f"{intrinsic}{len(parts)}.v16i8", register, *parts, index))
            elif len(parts) == 1:
                found.append(self._call(intrinsic, register, parts[0], index))
            else:
                pairs = zip(parts[0::2], parts[1::2], strict=True)
                low, *high = [self._call("llvm.x86.avx512.vpermi2var.qi.512", register, a, index, b) for a, b in pairs]
                if high:
                    upper = self._assign(f"icmp slt {' '.join(index)}, zeroinitializer")
                    low = self._assign(f"select <64 x i1> {upper}, {register} {high[0]}, {register} {low}")
                found.append(low)
        return self._resize(U8, width * next_power_of_two(len(found)), self._join(U8, width, found), value.lanes)

    def _lookup_words(self, value: Value, table: str, indices: str) -> str:
        def register(text: str, lanes: int, start: int) -> tuple[str, str]:
            return vector(U32, 16), self._pick(U32, lanes, text, range(start, start + 16))

        low, high = register(table, 32, 0), register(table, 32, 16)
        found = [
            self._call("llvm.x86.avx512.vpermi2var.d.512", low[0], low, register(indices, value.lanes, start), high)
            for start in range(0, value.lanes, 16)
        ]
        return self._join(U32, 16, found)
