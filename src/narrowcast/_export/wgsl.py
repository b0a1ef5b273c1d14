"""WGSL functions on u32 alone."""

from collections.abc import Iterator, Mapping

from narrowcast._backends.webgpu.target import WGSL
from narrowcast._export import functions
from narrowcast._export.functions import Function
from narrowcast._export.names import description
from narrowcast._export.printers import NestingWgsl
from narrowcast._export.template import template
from narrowcast._spec.formats import BFLOAT16, FLOAT16, FLOAT32, Format

_HALVES = {"f16": FLOAT16, "bf16": BFLOAT16}


def _words(count: int) -> str:
    if count == 1:
        return "u32"
    return f"vec{count}<u32>" if count <= 4 else f"array<u32, {count}>"


def _function(name: str, function: Function, arguments: int = 1) -> str:
    printer = NestingWgsl(function.words, ("x" if arguments == 1 else "x[{}]").format)
    result = _words(len(function.words))
    answer = printer.answers[0]
    if len(function.words) > 1:
        answer = f"{result}(\n" + "".join(f"        {text},\n" for text in printer.answers) + "    )"
    return "\n".join(
        [f"fn {name}(x: {_words(arguments)}) -> {result} {{", *printer.lines, f"    return {answer};", "}\n"]
    )


def _conversions(name: str, format: Format) -> Iterator[str]:
    yield f"// ---- {name}: {description(format)} ----\n"
    yield _function(f"{name}_from_f32", functions.conversion(FLOAT32, format, 1, WGSL))
    yield _function(f"{name}_to_f32", functions.conversion(format, FLOAT32, 1, WGSL))
    yield template("halves.wgsl" if name in _HALVES else "bytes.wgsl").replace("NAME", name)


def module(narrow: Mapping[str, Format]) -> str:
    parts = [template("introduction.wgsl")]
    for name, format in {**_HALVES, **narrow}.items():
        parts += _conversions(name, format)
        if functions.takes_int4(format):
            parts.append(_function(f"{name}x8_from_int4", functions.int4_transcoding(format, WGSL)))
    for bits, order in functions.packings(list(narrow.values())):
        pack, unpack = functions.packers(bits, order, WGSL)
        parts += [
            f"// ---- {pack.lanes} codes of {bits} bits, packed in {order} order ----\n",
            _function(f"pack{bits}_{order}", pack, len(unpack.words)),
            _function(f"unpack{bits}_{order}", unpack, len(pack.words)),
        ]
    return "\n".join(parts)
