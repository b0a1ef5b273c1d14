"""Writing LLVM IR: names, calls, branches, loops and lane moves."""

from collections.abc import Callable, Iterable, Sequence

from narrowcast._backends.cpu.target import Processor
from narrowcast._backends.printer import Printer
from narrowcast._ir.memory import Kernel
from narrowcast._ir.types import F16, F32, F64, U32, Type
from narrowcast._ir.values import Value

_FLOAT_NAMES = {F16: "half", F32: "float", F64: "double"}
LIKELY, UNLIKELY = ", !prof !0", ", !prof !1"


def lane_name(type: Type) -> str:
    return _FLOAT_NAMES.get(type, f"i{type.bits}")


def vector(type: Type, lanes: int) -> str:
    return f"<{lanes} x {lane_name(type)}>"


def type_name(value: Value) -> str:
    return lane_name(value.type) if value.lanes == 1 else vector(value.type, value.lanes)


def suffix(value: Value) -> str:
    lane = f"{'f' if value.type.is_float else 'i'}{value.type.bits}"
    return lane if value.lanes == 1 else f"v{value.lanes}{lane}"


def literal(type: Type, pattern: int) -> str:
    if type not in _FLOAT_NAMES:
        return str(pattern)
    return f"bitcast (i{type.bits} {pattern} to {lane_name(type)})"


def vector_literal(type: Type, lanes: Iterable[int]) -> str:
    return "<" + ", ".join(f"{lane_name(type)} {literal(type, pattern)}" for pattern in lanes) + ">"


class Builder(Printer):
    def __init__(self, kernel: Kernel, processor: Processor) -> None:
        super().__init__()
        self._kernel, self._processor = kernel, processor
        self._declarations: dict[str, str] = {}
        self._entry: list[str] = []
        self._label = "start"

    def _assign(self, expression: str) -> str:
        name = self.fresh("%v")
        self.lines.append(f"{name} = {expression}")
        return name

    def _call(self, function: str, result: str, *arguments: tuple[str, str]) -> str:
        self._declarations[function] = f"declare {result} @{function}({', '.join(type for type, _ in arguments)})"
        call = f"call {result} @{function}({', '.join(' '.join(argument) for argument in arguments)})"
        if result != "void":
            return self._assign(call)
        self.lines.append(call)
        return ""

    def _start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self._label = label

    def _either(
        self, condition: str, weight: str, types: Sequence[str], *sides: Callable[[], Sequence[str]]
    ) -> list[str]:
        """Branch to the first side or the second, and merge their values."""
        labels, end = [self.fresh("side") for _ in sides], self.fresh("merge")
        self.lines.append(f"br i1 {condition}, label %{labels[0]}, label %{labels[1]}{weight}")
        incoming = []
        for label, side in zip(labels, sides, strict=True):
            self._start(label)
            with self.scope():
                incoming.append([f"[{text}, %{self._label}]" for text in side()])
            self.lines.append(f"br label %{end}")
        self._start(end)
        return [self._assign(f"phi {type} {a}, {b}") for type, a, b in zip(types, *incoming, strict=True)]

    def _when(self, condition: str, weight: str, body: Callable[[], object]) -> None:
        def side() -> list[str]:
            body()
            return []

        self._either(condition, weight, [], side, lambda: [])

    def _counted_loop(
        self,
        type: str,
        counter: str,
        first: str,
        end: str,
        types: Sequence[str],
        initial: Sequence[str],
        body: Callable[[Sequence[str]], Sequence[str]],
    ) -> list[str]:
        """A loop that tests at its end, and so runs at least once."""
        head, after, before = self.fresh("loop"), self.fresh("after"), self._label
        self.lines.append(f"br label %{head}")
        self._start(head)
        place, carried = len(self.lines), [self.fresh("%v") for _ in types]
        with self.scope():
            following = list(body(carried))
        advanced = self._assign(f"add nuw {type} {counter}, 1")
        again = self._assign(f"icmp ult {type} {advanced}, {end}")
        self.lines.append(f"br i1 {again}, label %{head}, label %{after}")
        variables = zip([counter, *carried], [type, *types], [first, *initial], [advanced, *following], strict=True)
        self.lines[place:place] = [
            f"{name} = phi {kind} [{a}, %{before}], [{b}, %{self._label}]" for name, kind, a, b in variables
        ]
        self._start(after)
        return following

    def _pick(self, type: Type, lanes: int, first: str, indices: Iterable[int], second: str = "poison") -> str:
        mask, whole = list(indices), vector(type, lanes)
        if mask == list(range(lanes)):
            return first
        return self._assign(
            f"shufflevector {whole} {first}, {whole} {second}, <{len(mask)} x i32> {vector_literal(U32, mask)}"
        )

    def _resize(self, type: Type, lanes: int, text: str, wanted: int) -> str:
        """The first lanes of a vector. Any new ones are undefined."""
        return self._pick(type, lanes, text, [min(lane, lanes) for lane in range(wanted)], "undef")

    def _join(self, type: Type, lanes: int, texts: Sequence[str]) -> str:
        """Vectors of one length, end to end, padded to a power of two of them."""
        while len(texts) > 1:
            pairs = zip(texts[0::2], [*texts[1::2], "undef"], strict=False)
            texts, lanes = [self._pick(type, lanes, a, range(2 * lanes), b) for a, b in pairs], 2 * lanes
        return texts[0]
