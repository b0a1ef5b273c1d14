"""Vector graphs as LLVM IR.

A kernel is `void (ptr arguments, i64 first_item, i64 end_item)`. The arguments are 64-bit: buffers, then numbers.
"""

from collections.abc import Sequence

from narrowcast._backends.cpu.accesses import AccessBuilder
from narrowcast._backends.cpu.builder import UNLIKELY, lane_name, literal, suffix, type_name, vector, vector_literal
from narrowcast._backends.printer import invariants
from narrowcast._ir.control import branch_parts, loop_parts
from narrowcast._ir.types import BOOL, U8, U64
from narrowcast._ir.values import Value, interleave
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


def _is_less_or_zero(value: Value) -> bool:
    if value.operation != "subtract" or value.type.kind != "u":
        return False
    return value.operands[0].operation == "maximum" and value.operands[0].operands[1] is value.operands[1]


def _interleaves_registers(value: Value) -> bool:
    is_pair = value.type == U8 and [2 * operand.lanes for operand in value.operands] == [value.lanes] * 2
    return is_pair and value.lanes == next_power_of_two(max(value.lanes, 128)) and value is interleave(value.operands)


class LlvmPrinter(AccessBuilder):
    def module(self, name: str) -> str:
        kernel = self._kernel
        for slot, argument in enumerate(kernel.buffers + kernel.numbers):
            type = "ptr" if slot < len(kernel.buffers) else "i64"
            self._entry.append(f"%slot{slot} = getelementptr i64, ptr %arguments, i64 {slot}")
            self._entry.append(f"%the.{argument} = load {type}, ptr %slot{slot}, align 1")
        self.emit(invariants(kernel.effects, frozenset()))
        self._counted_loop("i64", "%item", "%first", "%end", [], [], lambda _: self.emit(kernel.effects)[:0])
        if kernel.streams:
            self._call("llvm.x86.sse.sfence", "void")
        header = f"define void @{name}(ptr %arguments, i64 %first, i64 %end) #0 {{"
        attributes = 'attributes #0 = { nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" }'
        weights = ['!0 = !{!"branch_weights", i32 2000, i32 1}', '!1 = !{!"branch_weights", i32 1, i32 2000}']
        body = ["start:", *self._entry, *self.lines, "ret void", "}"]
        return "\n".join([header, *body, *self._declarations.values(), attributes, *weights, ""])

    def print(self, value: Value) -> str:
        operation, type = value.operation, type_name(value)
        if operation in ("loop", "branch", "when"):
            self._control(value)
            return ""
        texts = [self.texts[operand] for operand in value.operands]
        typed = [(type_name(operand), text) for operand, text in zip(value.operands, texts, strict=True)]
        if _is_less_or_zero(value):
            # LLVM knows this pattern too, but often reassociates it away first.
            minuend = (type, self.texts[value.operands[0].operands[0]])
            return self._call(f"llvm.usub.sat.{suffix(value)}", type, minuend, typed[1])
        if operation in _INSTRUCTIONS:
            source = value.operands[0].type
            instruction = _INSTRUCTIONS[operation][2 if source.is_float else source.is_signed]
            return self._assign(f"{instruction} {typed[0][0]} {texts[0]}, {texts[1]}")
        match operation:
            case "constant":
                return (
                    literal(value.type, *value.attribute)
                    if value.lanes == 1
                    else vector_literal(value.type, value.attribute)
                )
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
            case "multiply_add":
                return self._call(f"llvm.fma.{suffix(value)}", type, *typed)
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
        return self._memory(value, texts)

    @staticmethod
    def _cast_name(value: Value) -> str:
        source, target = value.operands[0].type, value.type
        if value.operation == "convert" and target.is_float:
            if source.is_float:
                return "fpext" if target.bits > source.bits else "fptrunc"
            return "sitofp" if source.is_signed else "uitofp"
        if value.operation == "bitcast" or source.bits == target.bits:
            return "bitcast"
        return "trunc" if target.bits < source.bits else "sext" if source.is_signed else "zext"

    def _control(self, value: Value) -> None:
        if value.operation == "loop":
            count, initial, following, effects = loop_parts(value)
            counter = self.fresh("%counter")

            def body(carried: Sequence[str]) -> list[str]:
                self.bind(value, counter, carried)
                return self.emit([*following, *effects])[: len(following)]

            types = [type_name(start) for start in initial]
            self.results[value] = self._counted_loop(
                "i32", counter, "0", self.texts[count], types, self.emit(initial), body
            )
        elif value.operation == "branch":
            condition, chosen, otherwise = branch_parts(value)
            types = [type_name(side) for side in chosen]
            self.results[value] = self._either(
                self.texts[condition], UNLIKELY, types, lambda: self.emit(chosen), lambda: self.emit(otherwise)
            )
        else:
            self._either(self.texts[value.operands[0]], UNLIKELY, [], lambda: self.emit(value.operands[1:])[:0], list)

    def _shuffle(self, value: Value, texts: Sequence[str]) -> str:
        if self._processor.byte_shuffle[:2] == (64, 4) and _interleaves_registers(value):
            return self._interleave(value, *texts)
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

    def _interleave(self, value: Value, first: str, second: str) -> str:
        """Within each 16 bytes, and then those into order. Left to itself, LLVM takes five times as many shuffles."""
        lanes, words = value.lanes // 2, []
        for start in range(0, lanes, 64):
            a, b = (self._pick(U8, lanes, text, range(start, start + 64)) for text in (first, second))
            halves = []
            for half in (0, 8):
                places = [byte // 16 * 16 + half + byte % 16 // 2 + byte % 2 * 64 for byte in range(64)]
                halves.append(self._assign(f"bitcast <64 x i8> {self._pick(U8, 64, a, places, b)} to <8 x i64>"))
            for base in (0, 4):
                places = [base + word for word in (0, 1, 8, 9, 2, 3, 10, 11)]
                words.append(self._pick(U64, 8, halves[0], places, halves[1]))
        joined = self._join(U64, 8, words)
        return self._assign(f"bitcast {vector(U64, value.lanes // 8)} {joined} to {type_name(value)}")

    def _lookup(self, value: Value, table: str, indices: str) -> str:
        (width, _, intrinsic), length = self._processor.byte_shuffle, value.operands[0].lanes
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
