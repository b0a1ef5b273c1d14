"""Planning a whole conversion: every model in the source, and the files around them."""

import shlex
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from narrowcast._checkpoint.containers.base import Container
from narrowcast._checkpoint.containers.table import DEFAULT_CONTAINER
from narrowcast._checkpoint.convert.advice import explained_verdict, refuse_unloadable
from narrowcast._checkpoint.convert.assignment import Assignment, assign
from narrowcast._checkpoint.convert.component import Component
from narrowcast._checkpoint.convert.encodings import Encoding, encoding_name, name_and_block
from narrowcast._checkpoint.convert.model_card import CardFacts, model_card, provenance
from narrowcast._checkpoint.convert.notes import warnings_into
from narrowcast._checkpoint.convert.plan import FilePlan, make_plan
from narrowcast._checkpoint.convert.request import Request, override_name
from narrowcast._checkpoint.convert.tensor_selection import is_wide_format
from narrowcast._checkpoint.convert.trials import best_recipe, working_options
from narrowcast._checkpoint.disk.stamps import Stamp, stamp
from narrowcast._checkpoint.gguf.reading import as_hugging_face, check_decodable
from narrowcast._checkpoint.models.model import ModelKind
from narrowcast._checkpoint.runtimes.records import Verdict
from narrowcast._checkpoint.runtimes.table import RUNTIMES
from narrowcast._checkpoint.sources.diffusers_pipeline import Pipeline
from narrowcast._checkpoint.sources.gguf_files import GgufSource
from narrowcast._checkpoint.sources.opening import by_prefix
from narrowcast._checkpoint.sources.side_files import CARD_FILE, PROVENANCE_FILE
from narrowcast._checkpoint.sources.source import Source
from narrowcast._checkpoint.vocabulary.from_gguf import tokenizer_files
from narrowcast._errors import CheckpointError

_CARD_PLACEHOLDER = "THIS_MODEL"
"""Stands for the output in its model card, which must not depend on where it was written."""


@dataclass(frozen=True)
class Job:
    """Everything that a conversion will write. It has a `FilePlan` for each model of the source."""

    source: Source | Pipeline
    request: Request
    plans: list[FilePlan]
    verdicts: dict[str, Verdict]
    copied_files: list[str]
    left_out_files: list[str]
    is_lone_file: bool
    notes: list[str] = field(default_factory=list)
    """Warnings that came up while the source was read."""
    tokenizer_files: dict[str, Any] = field(default_factory=dict)
    """Those that are made from a GGUF source's metadata."""

    @property
    def encoding(self) -> Encoding:
        """What `--to` turned out to mean."""
        return next(plan for plan in self.plans if plan.assignment.converted).assignment.recipe.encoding

    @property
    def target(self) -> str:
        return encoding_name(self.encoding)

    @property
    def layout(self) -> str | None:
        return next(filter(None, (plan.assignment.outcome.layout for plan in self.plans)), None)

    def load_lines(self, path: str) -> dict[str, str]:
        """A line that loads the output, for each runtime that does, or that serves such models and may.

        Where a runtime's own loader fails and ours does not, the line is ours.
        """
        possible = [runtime for name, runtime in RUNTIMES.items() if self.verdicts[name].loads is not False]
        if isinstance(self.source, Pipeline):
            return {runtime.name: runtime.pipeline_line(path) for runtime in possible if runtime.pipeline_line}
        outcome = self.plans[0].assignment.outcome
        lines = {}
        for name, runtime in RUNTIMES.items():
            if runtime not in possible:
                lines[name] = runtime.packed_line(outcome, path)
            elif runtime.load_line and outcome.model.kind in runtime.kinds:
                lines[name] = runtime.load_line(outcome, path)
        return {name: line for name, line in lines.items() if line}

    @property
    def documents(self) -> dict[str, Any]:
        """The files to write, by their paths within DST. Each is JSON, unless it is a str."""
        documents = {name: document for plan in self.plans for name, document in plan.documents.items()}
        documents |= self.tokenizer_files
        if not self.is_lone_file:
            documents[PROVENANCE_FILE] = provenance(self.source.origin, self._options())
        return documents

    def _options(self) -> dict[str, Any]:
        """Those that decide the output's bytes, under the names that `nc.convert` gives them."""
        request, (name, block) = self.request, name_and_block(self.encoding)
        return {
            "to": name,
            "block": block,
            "runtime": request.runtime and request.runtime.name,
            "layout": self.layout,
            "activations": request.activations,
            "rule": request.rule,
            "only": request.only,
            "overrides": {glob: override_name(override) for glob, override in request.overrides},
            "skip": request.skip,
            **request.quality_options(),
        }

    def card(self) -> bytes:
        origin = self.source.origin
        words = ["narrowcast", "convert", origin.name, _CARD_PLACEHOLDER, *self.request.options(self.encoding)]
        for option in ("revision", "subfolder", "variant"):
            value = getattr(origin, option)
            # A local source takes no --revision.
            if value and (origin.model_id or option != "revision"):
                words += [f"--{option}", value]
        schemes: list[Encoding] = [group.scheme for plan in self.plans for group in plan.assignment.outcome.groups]
        facts = CardFacts(
            list(dict.fromkeys(map(encoding_name, schemes or [self.encoding]))),
            self.layout,
            is_quantized=bool(self.layout) or not is_wide_format(self.encoding),
            command=shlex.join(words),
            load_lines=self._card_lines(),
        )
        old_card = (self.source.path / CARD_FILE).read_bytes() if CARD_FILE in self.copied_files else None
        return model_card(old_card, origin, facts)

    def _card_lines(self) -> dict[str, str]:
        """A card gives only the lines that are known to work."""
        lines = {}
        for name, line in self.load_lines(_CARD_PLACEHOLDER).items():
            title, loads = RUNTIMES[name].title, self.verdicts[name].loads
            if loads is not None:
                lines[title if loads else f"{title}, whose own loader cannot, install narrowcast and run"] = line
        return lines

    @property
    def written_files(self) -> list[str]:
        """By their paths within DST."""
        shards = [shard.name for plan in self.plans for shard in plan.shards]
        card = [] if self.is_lone_file else [CARD_FILE]
        return list(dict.fromkeys([*shards, *self.documents, *self.copied_files, *card]))

    def stamps(self) -> list[Stamp]:
        """The version of every file from which the output is made."""
        sources = [plan.component.source for plan in self.plans]
        return [
            *(header.stamp for source in sources for header in source.shards.values()),
            *dict.fromkeys(document for source in sources for document in source.document_stamps),
            *(stamp(self.source.path / name) for name in self.copied_files),
        ]


def plan_job(source: Source | Pipeline, request: Request, file_container: Container | None) -> Job:
    """`file_container` is that of a DST that is one file, and None for a folder."""
    to_file = file_container is not None
    if isinstance(source, GgufSource) and not to_file:
        source = as_hugging_face(source)
    components = [Component(prefix, model) for prefix, model in by_prefix(source).items()]
    if isinstance(source, GgufSource):
        check_decodable(components[0].tensors)
    is_adapter = any(component.model.kind == ModelKind.ADAPTER for component in components)
    if is_adapter and request.schemes(request.encodings[0]):
        raise CheckpointError(
            f"{source.path} is an adapter, whose loaders would take scaled codes for values: "
            "merge it into its base model and convert that, or use a wide format such as bf16"
        )
    assignments = [
        assign(component, component.tensors, best_recipe(component, request), to_file=to_file)
        for component in components
    ]
    if not any(assignment.converted for assignment in assignments):
        options = request.runtime and working_options(request.runtime, request, components)
        advice = f"; use {options}" if options else ""
        raise CheckpointError(f"{source.path} has nothing to convert: {_why_nothing(request, assignments)}{advice}")
    refuse_unloadable(request, components, assignments)
    verdicts = {
        name: explained_verdict(runtime, request, components, assignments) for name, runtime in RUNTIMES.items()
    }
    copied, left_out = ([], []) if to_file else source.other_files()
    container = file_container or DEFAULT_CONTAINER
    plans = [
        make_plan(component, assignment, container)
        for component, assignment in zip(components, assignments, strict=True)
    ]
    notes: list[str] = []
    tokenizer = _tokenizer_files(source, notes) if isinstance(source, GgufSource) and not to_file else {}
    return Job(source, request, plans, verdicts, copied, left_out, to_file, notes, tokenizer)


def _tokenizer_files(source: GgufSource, notes: list[str]) -> dict[str, Any]:
    """The weights are of use without them, since the original model's can be copied in."""
    try:
        with warnings_into(notes):
            return tokenizer_files(source.decoded_values)
    except CheckpointError as fault:
        notes.append(f"the output has no tokenizer, so copy in the original model's: {fault}")
        return {}


def _why_nothing(request: Request, assignments: list[Assignment]) -> str:
    if reasons := [pair for assignment in assignments for pair in assignment.not_quantized.items()]:
        ((commonest, _),) = Counter(reason for _, reason in reasons).most_common(1)
        name, reason = next(pair for pair in reasons if pair[1] == commonest)
        return f"none of the {len(reasons)} chosen tensors can be quantized; for {name}, {reason}"
    if request.globs:
        return "--only, --set and --skip leave no float tensor (a glob must match a whole name)"
    if is_wide_format(request.encodings[0]):
        return "it holds no float tensor"
    return "no tensor looks like a linear layer's weight or like experts; choose some with --only"
