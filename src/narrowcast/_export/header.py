"""The C++ header: generated conversions, between the fixed text of templates/."""

import functools
import itertools
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence

from narrowcast._export import functions
from narrowcast._export.functions import Function
from narrowcast._export.gpu_architectures import ARCHITECTURES, PORTABLE, GpuArchitecture
from narrowcast._export.names import description
from narrowcast._export.printers import NestingC
from narrowcast._export.template import template
from narrowcast._lowering.target import Target
from narrowcast._spec.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Format

_HALVES = {"float16": FLOAT16, "bfloat16": BFLOAT16}


class _Writer:
    def __init__(self, architectures: Sequence[GpuArchitecture]) -> None:
        self._architectures = architectures
        self._instructions: dict[str, int] = {}
        """Each instruction's definition, and the position of the oldest architecture that uses it."""

    def _method(self, name: str, function: Function, position: int) -> str:
        printer = NestingC(function.words, "x[{}]".format)
        for definition in printer.instruction_functions("NARROWCAST_INLINE"):
            self._instructions[definition] = max(position, self._instructions.get(definition, 0))
        lines = [*printer.lines, *(f"    y[{word}] = {text};" for word, text in enumerate(printer.answers))]
        return textwrap.indent("\n".join([f"NARROWCAST_WORDS({name}) {{", *lines, "}"]), "    ")

    def _members(self, methods: Mapping[str, Function | None], position: int) -> str:
        present = {name: function for name, function in methods.items() if function is not None}
        lanes = max((function.lanes for function in present.values()), default=0)
        texts = (self._method(name, function, position) for name, function in present.items())
        return "\n".join([f"    static constexpr int lanes = {lanes};", *texts])

    def structure(self, name: str, methods: Callable[[Target], Mapping[str, Function | None]]) -> str:
        """A specialization, with a branch wherever an architecture's code differs from the next older one's."""
        choices = [methods(architecture.target) for architecture in self._architectures]
        if not any(function for choice in choices for function in choice.values()):
            return ""
        older = [*choices[1:], None]
        branches = [position for position, choice in enumerate(choices) if choice != older[position]]
        limit = ""
        if len(branches) > 1 and choices[0] == choices[-1]:
            # The newest architectures have lost an instruction.
            macro, level, _ = self._architectures[branches.pop(0)]
            limit = f" && {macro} < {level}"
        lines = [f"template <> struct {name} {{"]
        for position in branches:
            if len(branches) > 1:
                condition = self._architectures[position].condition
                directive = "#if" if position == branches[0] else "#elif"
                lines.append(f"{directive} {condition}{limit}" if condition else "#else")
            lines.append(self._members(choices[position], position))
        if len(branches) > 1:
            lines.append("#endif")
        return "\n".join([*lines, "};\n"])

    def instructions(self) -> Iterator[str]:
        by_age = sorted(self._instructions, key=self._instructions.__getitem__, reverse=True)
        for position, definitions in itertools.groupby(by_age, self._instructions.__getitem__):
            yield "\n".join([f"#if {self._architectures[position].condition}", *definitions, "#endif\n"])


def _portable_route(wanted_name: str, source_name: str, source: Format, wanted: Format) -> str:
    """For doubles, which are rare in kernels, and whose instructions obey nvcc's --ftz."""
    function = functions.conversion(source, wanted, 1, PORTABLE.target)
    return _Writer([PORTABLE]).structure(f"route<{wanted_name}, {source_name}>", lambda _: {"run": function})


def _conversions(writer: _Writer, name: str, format: Format) -> Iterator[str]:
    def route(wanted: str, source: str, build: Callable[[Target], Function | None]) -> str:
        return writer.structure(f"route<{wanted}, {source}>", lambda target: {"run": build(target)})

    yield f"// ---- {name} ----\n"
    yield route(name, "float", functools.partial(functions.quickest_conversion, FLOAT32, format))
    yield route("float", name, functools.partial(functions.quickest_conversion, format, FLOAT32))
    # A float between them would round twice.
    yield _portable_route(name, "double", FLOAT64, format)
    if name not in _HALVES:
        for half_name, half in _HALVES.items():
            yield route(name, half_name, functools.partial(functions.shortcut, half, format))
            yield route(half_name, name, functools.partial(functions.shortcut, format, half))
    if functions.takes_int4(format):
        yield route(name, "int4_word", functools.partial(functions.int4_transcoding, format))


def _packings(writer: _Writer, formats: Sequence[Format]) -> Iterator[str]:
    def methods(bits: int, order: str, target: Target) -> dict[str, Function]:
        return dict(zip(("pack", "unpack"), functions.packers(bits, order, target), strict=True))

    for bits, order in functions.packings(formats):
        yield f"// ---- {bits}-bit codes, packed in {order} order ----\n"
        yield writer.structure(f"packer<{bits}, packing::{order}>", functools.partial(methods, bits, order))


def _type(name: str, format: Format) -> str:
    lines = [
        f"// {description(format)}.",
        f"struct {name} : detail::number<{name}, {format.bits}> {{ using number::number; }};",
    ]
    # Narrower codes have a byte each in a vec_t, where a name such as e2m1x2 would suggest a packed pair.
    if format.bits >= 8:
        lines += [f"using {name}x{lanes} = vec_t<{name}, {lanes}>;" for lanes in (2, 4)]
    return "\n".join(lines) + "\n"


def header(language: str, narrow: Mapping[str, Format]) -> str:
    writer, formats = _Writer(ARCHITECTURES[language]), {**_HALVES, **narrow}
    generated = [
        "// ---- double ----\n",
        _portable_route("float", "double", FLOAT64, FLOAT32),
        _portable_route("double", "float", FLOAT32, FLOAT64),
        *(text for name, format in formats.items() for text in _conversions(writer, name, format)),
        *_packings(writer, list(narrow.values())),
    ]
    parts = [
        f"// Written by `narrowcast emit {language}`. To change it, run that again.\n" + template("prelude.h"),
        template("types.h"),
        *(_type(name, format) for name, format in formats.items()),
        template("vectors.h"),
        "// ======== Generated from the codecs that the narrowcast library runs ========\n\nnamespace detail {\n",
        *writer.instructions(),
        *generated,
        "}  // namespace detail\n}  // namespace narrowcast\n\n#endif  // NARROWCAST_HEADER\n",
    ]
    return "\n".join(filter(None, parts))
