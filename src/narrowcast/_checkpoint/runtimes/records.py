"""The records of which the table of runtimes is made."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import TypeAlias

from narrowcast._checkpoint.layouts.activations import ActivationKind, Activations
from narrowcast._checkpoint.layouts.outcome import Outcome
from narrowcast._checkpoint.models.model import Model, ModelKind
from narrowcast._checkpoint.tensors.scheme_names import family_of
from narrowcast._checkpoint.tensors.storage import Storage
from narrowcast._spec.formats import Format
from narrowcast._spec.schemes import Scheme

LayerRule: TypeAlias = Callable[[Sequence[Storage], Model], str | None]
"""Given the matrices of one layer, in the order in which they are joined: why the runtime cannot take them, if so."""

LoadLine: TypeAlias = Callable[[Outcome, str], str]
"""Gives the line that loads an output from a path."""


@dataclass(frozen=True)
class Verdict:
    """Whether a runtime loads something. `loads` is None where that is not known."""

    loads: bool | None
    reason: str = ""
    least_sm: int | None = None
    """The oldest NVIDIA GPU that runs it, by compute capability. None if it needs no GPU."""
    rocm: bool = False
    rule: LayerRule | None = None


def runs(least_sm: int | None = None, *, rocm: bool = False, rule: LayerRule | None = None) -> Verdict:
    return Verdict(True, least_sm=least_sm, rocm=rocm, rule=rule)


def fails(reason: str) -> Verdict:
    return Verdict(False, reason)


def unknown(reason: str) -> Verdict:
    return Verdict(None, reason)


ONLY_EXPERTS = fails("this layout holds only experts")
ONLY_FOR_GPT_OSS = {"gpt-oss": ("interleaved_experts", "it reads the gpt-oss layout only for gpt-oss")}
"""The `layout_conditions` of every runtime that reads that layout."""


@dataclass(frozen=True)
class Row:
    """A runtime's verdicts on some schemes in one layout: for dense layers, and for experts."""

    layout: str
    schemes: str
    """Globs for the names of `family_of`, with spaces between them."""
    dense: Verdict
    experts: Verdict
    activations: tuple[ActivationKind, ...] = ("none", "dynamic", "static")
    blocks: tuple[tuple[int, int], ...] = ()
    """The only block sizes for which the row holds, if it does not hold for all."""

    def matches(self, layout: str, scheme: Scheme, activations: Activations) -> bool:
        return (
            layout == self.layout
            and activations.kind in self.activations
            and (not self.blocks or scheme.block in self.blocks)
            and any(fnmatchcase(family_of(scheme), glob) for glob in self.schemes.split())
        )


@dataclass(frozen=True, eq=False)
class Runtime:
    name: str
    """As `--for` takes it, and as the architecture table has it."""
    title: str
    otherwise: Verdict
    """For scaled weights that no row describes."""
    version: str | None = None
    was_run: bool = False
    """Whether the tests run that version. If not, its source was read."""
    kinds: tuple[ModelKind, ...] = ()
    """The kinds of model that it serves."""
    rows: tuple[Row, ...] = ()
    """The first that matches holds."""
    casts: tuple[Format, ...] = ()
    """The narrow formats that it reads with no scales."""
    layer_rule: LayerRule | None = None
    """Holds for every row."""
    findings: Callable[[Outcome], Iterable[Verdict]] = lambda outcome: ()
    """What depends on the checkpoint as a whole, and so fits no row."""
    load_line: LoadLine | None = None
    packed_line: Callable[[Outcome, str], str | None] = lambda outcome, path: None
    """The line with which narrowcast loads an output into this runtime, if it can. For where `load_line` would fail."""
    pipeline_line: Callable[[str], str] | None = None
    """The line that loads a pipeline from a path, if it loads pipelines."""
    delegates: Mapping[ModelKind, "Runtime"] = field(default_factory=dict)
    """The runtimes to which it hands some components of a pipeline."""
    layout_conditions: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """For a layout that it reads only for some models: their flag in the architecture table, and the reason to give."""
    expert_module_layouts: tuple[str, ...] = ()
    """The layouts for which the architecture table's `expert_modules` holds. With any other it needs stacks."""
    model_formats: Mapping[tuple[str, str], Format] = field(default_factory=dict)
    """By layout and `family_of`: the one format in which it can run a model with such weights, if there is only one."""
    needs_folder: bool = True
    """Whether it builds a model from the config beside the weights. If not, it goes by one file alone."""
    quantizes_vocabulary: bool = False
    """Whether `--for` quantizes the token embedding and the output head too, as the runtime's own converter does."""

    layouts: tuple[str, ...] = ()
    """Those that `--for` chooses from, the preferred one first."""
    encodings: Mapping[str, tuple[str | Scheme, ...]] = field(default_factory=dict)
    """What `--to fp8`, `fp4` and `int4` choose from, the preferred one first."""
    is_engine: bool = False
    """Whether it is a serving engine: one that fuses layers, and computes in 8 bits if activations are declared."""

    def loader_of(self, component: Model) -> "Runtime":
        """The runtime that loads one component of a pipeline."""
        return self.delegates.get(component.kind, self)

    def verdict(self, layout: str, scheme: Scheme, activations: Activations, *, experts: bool) -> Verdict:
        if row := _first_match(self, layout, scheme, activations):
            return row.experts if experts else row.dense
        return self.otherwise


@functools.lru_cache(256)
def _first_match(runtime: Runtime, layout: str, scheme: Scheme, activations: Activations) -> Row | None:
    return next((row for row in runtime.rows if row.matches(layout, scheme, activations)), None)
