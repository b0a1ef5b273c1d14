"""The options of a conversion, checked as far as they can be before the source is opened."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, Final, TypeAlias

from narrowcast._api.arguments import one_of
from narrowcast._checkpoint.convert.encodings import (
    SCHEME_KINDS,
    Encoding,
    encoding_name,
    encoding_options,
    layouts_for,
    parse_encoding,
    with_block,
)
from narrowcast._checkpoint.disk.user_input import checked_globs
from narrowcast._checkpoint.layouts.activations import WEIGHT_ONLY, dynamic_activations
from narrowcast._checkpoint.layouts.base import WritableLayout
from narrowcast._checkpoint.layouts.table import WRITABLE
from narrowcast._checkpoint.runtimes.records import Runtime
from narrowcast._checkpoint.runtimes.table import RUNTIMES
from narrowcast._errors import CheckpointError
from narrowcast._spec.formats import Format, FormatLike, is_narrow
from narrowcast._spec.schemes import Scheme, rules_for


class Keep(Enum):
    """What `--set GLOB=keep` asks for: the tensor as it is in the source."""

    KEEP = "keep"


KEEP: Final = Keep.KEEP

Override: TypeAlias = Encoding | Keep


@dataclass(frozen=True)
class Request:
    encodings: tuple[Encoding, ...]
    """What `--to` may mean, the preferred one first. There are several only for a kind of scheme."""
    layout: str | None = None
    rule: str | None = None
    skip: tuple[str, ...] = ()
    only: tuple[str, ...] = ()
    overrides: tuple[tuple[str, Override], ...] = ()
    runtime: Runtime | None = None
    activations: str | None = None
    has_block: bool = False
    """Whether `--block` shaped the encodings."""

    @property
    def globs(self) -> list[str]:
        return [*self.skip, *self.only, *(glob for glob, _ in self.overrides)]

    def schemes(self, encoding: Encoding) -> list[Scheme]:
        """Those that the options name, if `--to` means this encoding."""
        named = (encoding, *(override for _, override in self.overrides))
        return list(dict.fromkeys(scheme for scheme in named if isinstance(scheme, Scheme)))

    def rule_for(self, scheme: Scheme) -> str:
        """In a mix, `--rule` holds for the schemes that have it."""
        return self.rule if self.rule and self.rule in rules_for(scheme) else "best"

    def options(self, encoding: Encoding) -> list[str]:
        """The command-line options that give the same output."""
        words = encoding_options(encoding)
        single = {
            "--for": self.runtime and self.runtime.name,
            "--layout": self.layout,
            "--activations": self.activations,
            "--rule": self.rule,
        }
        pairs = [(option, value) for option, value in single.items() if value]
        pairs += [("--only", glob) for glob in self.only]
        pairs += [("--set", f"{glob}={override_name(override)}") for glob, override in self.overrides]
        pairs += [("--skip", glob) for glob in self.skip]
        return words + [word for pair in pairs for word in pair]


def override_name(override: Override) -> str:
    return KEEP.value if override is KEEP else encoding_name(override)


def parse_request(
    to: Scheme | FormatLike,
    *,
    layout: str | None,
    rule: str | None,
    block: tuple[int, int] | None,
    skip: str | Iterable[str],
    only: str | Iterable[str],
    overrides: Mapping[str, Scheme | FormatLike] | None,
    runtime: str | None,
    activations: str | None,
) -> Request:
    runtime_record = None if runtime is None else _runtime(runtime)
    encodings = [_with_block(encoding, block) for encoding in encodings_for(to, runtime_record)]
    request = Request(
        tuple(dict.fromkeys(encodings)),
        None if layout is None else one_of("layout", layout, tuple(WRITABLE)),
        rule,
        checked_globs("skip", skip),
        checked_globs("only", only),
        _overrides(overrides, runtime_record),
        runtime_record,
        None if activations is None else one_of("activations", activations, ("none", "dynamic")),
        has_block=block is not None,
    )
    return _with_usable_encodings(request)


def _runtime(name: str) -> Runtime:
    runtime = RUNTIMES[one_of("runtime", name.lower() if isinstance(name, str) else name, tuple(RUNTIMES))]
    if runtime.no_writer:
        raise CheckpointError(
            f"narrowcast does not write {runtime.title}'s files: leave --for out, and {runtime.no_writer}"
        )
    return runtime


def encodings_for(to: Scheme | FormatLike, runtime: Runtime | None) -> list[Encoding]:
    """What the value of `--to` or `--set` may mean for a runtime."""
    if not (runtime and isinstance(to, str) and to.lower() in SCHEME_KINDS):
        return [parse_encoding(to)]
    if to.lower() not in runtime.encodings:
        raise CheckpointError(
            f"{runtime.title} loads no {to.lower()} scheme that narrowcast writes; "
            f"use --to {next(iter(runtime.encodings))} --for {runtime.name}"
        )
    return [parse_encoding(encoding) for encoding in runtime.encodings[to.lower()]]


def _with_block(encoding: Encoding, block: tuple[int, int] | None) -> Encoding:
    if isinstance(encoding, Scheme):
        return with_block(encoding, block)
    if block is not None:
        raise _no_scales("block", encoding)
    return encoding


def _no_scales(option: str, format: Encoding) -> ValueError:
    return ValueError(f"{option} applies only to a scheme, and {encoding_name(format)} is a format with no scales")


def _overrides(overrides: Any, runtime: Runtime | None) -> tuple[tuple[str, Override], ...]:
    if overrides is None:
        return ()
    if not isinstance(overrides, Mapping) or not all(isinstance(glob, str) for glob in overrides):
        raise TypeError(f"overrides must be a dict from globs to targets, not {overrides!r}")
    parsed: list[tuple[str, Override]] = []
    for glob, to in overrides.items():
        keeps = isinstance(to, str) and to.lower() == KEEP.value
        parsed.append((glob, KEEP if keeps else encodings_for(to, runtime)[0]))
    return tuple(parsed)


def _with_usable_encodings(request: Request) -> Request:
    """Drop the encodings that the other options rule out. If none is left, say what is wrong with the first."""
    usable, errors = [], []
    for encoding in request.encodings:
        try:
            # What `keep` keeps may have scales, which only the source can tell.
            if request.schemes(encoding) or all(override is not KEEP for _, override in request.overrides):
                check_options(request, encoding, request.schemes(encoding))
            usable.append(encoding)
        except ValueError as error:
            errors.append(error)
    if not usable:
        raise errors[0]
    return replace(request, encodings=tuple(usable))


def check_options(request: Request, encoding: Encoding, schemes: list[Scheme]) -> None:
    """Raise unless the options fit an output that has these schemes."""
    if not schemes:
        given = {"layout": request.layout, "rule": request.rule, "activations": request.activations == "dynamic"}
        for option, value in given.items():
            if value:
                raise _no_scales(option, encoding)
        return
    for format in (encoding, *(override for _, override in request.overrides)):
        if isinstance(format, Format) and is_narrow(format):
            raise ValueError(
                f"{format.name} is a plain cast, which loaders would take for codes "
                f"beside {encoding_name(schemes[0])}: mix schemes and wide formats only"
            )
    if request.rule is not None:
        rules = dict.fromkeys(rule for scheme in schemes for rule in rules_for(scheme))
        one_of("rule", request.rule, tuple(rules), " for this scheme")
    _check_layout(request.layout, schemes)
    if fault := activations_fault(request.activations, WRITABLE[request.layout or layouts_for(*schemes)[0]], schemes):
        raise ValueError(fault)


def _check_layout(layout: str | None, schemes: list[Scheme]) -> None:
    able = layouts_for(*schemes)
    if layout is not None and layout not in able:
        one = "" if WRITABLE[layout].mixes_schemes or len(schemes) == 1 else ", one at a time"
        raise ValueError(
            f"the {layout} layout holds {WRITABLE[layout].holds}{one}; "
            f"for {' with '.join(map(encoding_name, schemes))}, use {' or '.join(able)}"
        )


def activations_fault(activations: str | None, layout: WritableLayout, schemes: list[Scheme]) -> str | None:
    """Why the layout cannot declare what `--activations` asks for, if so."""
    if activations == "none" and layout.declared(schemes[0], WEIGHT_ONLY) != WEIGHT_ONLY:
        return f"the {layout.name} layout always declares activations: use --layout compressed-tensors"
    if activations == "dynamic":
        wanted = {scheme: preset for scheme in schemes if (preset := dynamic_activations(scheme))}
        if not wanted:
            why = "need calibration" if schemes[0].two_level else "have no preset"
            return f"dynamic activations for {encoding_name(schemes[0])} {why}: leave --activations out"
        if all(layout.declared(scheme, preset) == WEIGHT_ONLY for scheme, preset in wanted.items()):
            return f"the {layout.name} layout has no place for activations: leave --activations out"
    return None
