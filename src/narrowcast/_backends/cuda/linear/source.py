"""The CUDA source of a product: functions that are generated from the codecs, inside the frame of the .cuh files."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from narrowcast._backends.c_printer import CPrinter
from narrowcast._backends.cuda.compiler import arguments_structure, packaged_source
from narrowcast._backends.cuda.linear.layout import ArrayFit, Layout
from narrowcast._backends.cuda.target import bfloat16_arithmetic
from narrowcast._ir import memory
from narrowcast._ir.graph import in_order
from narrowcast._ir.types import F32, U8, U32, Type, unsigned
from narrowcast._ir.values import Value, argument, constant
from narrowcast._kernels.linear import fragments
from narrowcast._kernels.linear.product import Sizes
from narrowcast._kernels.linear.results import careful_sum, quick_sum, store_result
from narrowcast._kernels.linear.runs import Run
from narrowcast._lowering.pipeline import lower
from narrowcast._lowering.target import Instruction, Target
from narrowcast._spec.formats import FLOAT32
from narrowcast._spec.parts import Part

KERNEL_NAME = "narrowcast_linear"
_SCALARS = ("row", "output", "column", "in_step", "total")
_ROW, _OUTPUT, _COLUMN, _IN_STEP, _TOTAL = (argument(name, U32) for name in _SCALARS)


def _listed(words: Sequence[str]) -> str:
    return f"{{{{{', '.join(words)}}}}}"


class _Functions:
    """Those that the frame calls. Each method returns the lines of one, or of two that belong together."""

    def __init__(self, layout: Layout, fit: ArrayFit, target: Target) -> None:
        self._layout, self._product, self._fit = layout, layout.product, fit
        self._target = replace(target, pairs=bfloat16_arithmetic() | dict(target.pairs))
        self._instructions: dict[Instruction, int] = {}

    def _printer(self, further: Mapping[object, str] | None = None) -> CPrinter:
        printer = CPrinter({**{(name, 0): name for name in _SCALARS}, **(further or {})})
        printer.instructions = self._instructions
        return printer

    def _lowered(self, *roots: Value) -> list[Value]:
        return [word for words in lower(roots, self._target) for word in words]

    def all(self) -> list[str]:
        functions = [*self._copy_parts(), *self._x_terms(), *self._weight_terms(), *self._quick(), *self._careful()]
        return [*self._printer().instruction_functions("INLINE"), *functions]

    def _place_in_parts(self, part: Part) -> Value:
        return _IN_STEP // self._layout.shared_columns(part) * part.itemsize + self._layout.part_start(part)

    def _copy_parts(self) -> list[str]:
        layout, printer = self._layout, self._printer()
        run = Run(self._product, _OUTPUT, _COLUMN, layout.parts_columns, self._fit.is_ragged)
        for part in layout.parts:
            alignment = dict(self._fit.alignments)[part.name]
            for position, load in enumerate(run.block_loads(part)):
                size = load.attribute.size
                place, (lowered,) = self._place_in_parts(part) + position * size, _loads_in(self._lowered(load))
                to, offset, present = printer.emit([*self._lowered(place), *lowered.operands])
                printer.line(f"copy<{size}, {alignment}>(parts + {to}, arguments.{part.name} + {offset}, {present});")
        head = "INLINE void copy_parts(const Arguments& arguments, u8* parts, u32 output, u32 column, u32 in_step)"
        return [f"{head} {{", *printer.lines, "}"]

    def _x_terms(self) -> list[str]:
        product = self._product
        codes = argument("x", unsigned(product.x.bits), fragments.group_length(product.scheme.element))
        count = codes.lanes * product.x.bits // 32
        printer = self._printer({("x", word): f"copied[{word // 4}].{'xyzw'[word % 4]}" for word in range(count)})
        words = printer.emit(self._lowered(*fragments.x_terms(product, codes)))
        head = f"INLINE Words<{4 * len(words)}> x_terms(const uint4* copied)"
        return [f"{head} {{", *printer.lines, f"    return {_listed(words)};", "}"]

    def _weight_terms(self) -> list[str]:
        """After the terms comes a word that says whether they may be wrong."""
        layout, printer = self._layout, self._printer()

        def load(buffer: str, type: Type, lanes: int, offset: Value) -> Value:
            return memory.load(buffer, type, lanes, offset, constant(lanes * type.bits // 8, U32), regular=True)

        packed = load("codes", U8, layout.run * self._product.scheme.element.bits // 8, constant(0, U32))
        parts = {}
        for part in layout.parts:
            blocks = max(layout.run // layout.shared_columns(part), 1)
            parts[part.name] = load("parts", unsigned(part.format.bits), blocks, self._place_in_parts(part))
        terms, is_unusual = fragments.weight_terms(self._product, packed, parts)
        words = printer.emit(self._lowered(*terms, is_unusual.convert(U32)))
        head = f"INLINE Words<{4 * len(words)}> weight_terms(const Staged arguments, u32 in_step)"
        structure = "struct Staged { const u8 *codes, *parts; };"
        return [structure, f"{head} {{", *printer.lines, f"    return {_listed(words)};", "}"]

    def _quick(self) -> list[str]:
        """The loads are a function of their own, so that they can start long before the sum is known."""
        product, loader, printer = self._product, self._printer(), self._printer()
        total, is_trusted = quick_sum(product, _OUTPUT, _TOTAL.bitcast(F32), fragments.weight_gain(product))
        roots = self._lowered(is_trusted.convert(U32), store_result(product, _ROW, _OUTPUT, total))
        loads = _loads_in(roots)
        loader.emit(loads)
        for place, load in enumerate(loads):
            printer.texts[load], printer.results[load] = "", [f"loaded.word[{place}]"]
        returned, _ = printer.emit(roots)
        loaded = f"Words<{4 * max(len(loads), 1)}>"
        return [
            f"INLINE {loaded} load_for_results(const Arguments& arguments, u32 output) {{",
            *loader.lines,
            f"    return {_listed([loader.results[load][0] for load in loads])};",
            "}",
            "INLINE bool store_quick_result(",
            f"    const Arguments& arguments, {loaded} loaded, u32 row, u32 output, u32 total",
            ") {",
            *printer.lines,
            f"    return {returned};",
            "}",
        ]

    def _careful(self) -> list[str]:
        """It is not inlined, so that it adds nothing to the usual path."""
        product, printer = self._product, self._printer()
        printer.emit(self._lowered(store_result(product, _ROW, _OUTPUT, careful_sum(product, _ROW, _OUTPUT))))
        head = "__device__ __noinline__ void store_careful_result(const Arguments& arguments, u32 row, u32 output)"
        return [f"{head} {{", *printer.lines, "}"]


def _loads_in(roots: Sequence[Value]) -> list[Value]:
    return [value for value in in_order(roots) if value.operation == "load"]


def _constants(layout: Layout, fit: ArrayFit) -> dict[str, int]:
    product = layout.product
    sizes = ["threads", "outputs", "run", "step", "parts_columns", "stage_bytes", "parts_start", "x_start"]
    pitches = ["codes_pitch", "parts_pitch", "sums_pitch"]
    return {
        **layout.cut._asdict(),
        **{name: getattr(layout, name) for name in (*sizes, *pitches)},
        **{f"{name}_alignment": alignment for name, alignment in fit.alignments},
        "is_ragged": fit.is_ragged,
        "bits": product.scheme.element.bits,
        "x_item_bytes": product.x.bits // 8,
        "group": fragments.group_length(product.scheme.element),
        "x_terms": fragments.x_term_count(product),
        "weight_terms": fragments.weight_term_count(product),
        "sums_each_step": product.x == FLOAT32,
    }


def _warpgroup_macros(lines: int) -> list[str]:
    """The instruction names a register for each sum, so its text depends on the number of lines."""
    count = lines // 2
    sums, weights = (", ".join(f"%{place}" for place in places) for places in (range(count), range(count, count + 4)))
    instruction = f"wgmma.mma_async.sync.aligned.m64n{lines}k16.f32.bf16.bf16 {{{sums}}}, {{{weights}}}, %{count + 4}"
    return [
        f'#define WARPGROUP_PRODUCT "{{ .reg .pred adds; setp.ne.b32 adds, 1, 0; {instruction}, adds, 1, 1, 0; }}"',
        "#define WARPGROUP_SUMS " + ", ".join(f'"+f"(sums[{place // 4}][{place % 4}])' for place in range(count)),
    ]


def linear_source(layout: Layout, fit: ArrayFit, target: Target) -> str:
    constants = _constants(layout, fit)
    return "\n".join(
        [
            *_warpgroup_macros(max(layout.cut.lines, 8)),
            *(f"constexpr unsigned {name.upper()} = {int(number)};" for name, number in constants.items()),
            *map(packaged_source, ("prelude.cuh", "linear/instructions.cuh", "linear/copy.cuh")),
            arguments_structure(layout.product.buffers, Sizes._fields),
            *_Functions(layout, fit, target).all(),
            *(packaged_source(f"linear/{name}.cuh") for name in ("thread", "stage", "products", "results", "kernel")),
        ]
    )
