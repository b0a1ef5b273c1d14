"""The options of a conversion, checked as far as they can be before the source is opened."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path
from typing import Any, Final, TypeAlias

from narrowcast._api.arguments import one_of
from narrowcast._checkpoint.convert.calibration_options import Calibration, Findings
from narrowcast._checkpoint.convert.default_rules import default_rule
from narrowcast._checkpoint.convert.encodings import (
    SCHEME_KINDS,
    Encoding,
    encoding_name,
    encoding_options,
    layouts_for,
    parse_encoding,
    with_block,
)
from narrowcast._checkpoint.convert.gguf_request import (
    check_gguf_options,
    encoding_of,
    is_mix,
    mixes_for,
    refuse_outside_gguf,
)
from narrowcast._checkpoint.disk.user_input import checked_globs
from narrowcast._checkpoint.gguf.mixes import MIXES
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
    mixes: tuple[str, ...] = ()
    """What `--to` may mean if DST is a GGUF file, the preferred one first. `encodings` then has their main types."""
    imatrix: Path | None = None
    calibration: Calibration | None = None
    findings: Findings = field(default_factory=Findings)
    """Empty until calibration has run. The job is then planned again."""

    @property
    def globs(self) -> list[str]:
        return [*self.skip, *self.only, *(glob for glob, _ in self.overrides)]

    def schemes(self, encoding: Encoding) -> list[Scheme]:
        """Those that the options name, if `--to` means this encoding."""
        named = (encoding, *(override for _, override in self.overrides), *self.findings.raised.values())
        return list(dict.fromkeys(scheme for scheme in named if isinstance(scheme, Scheme)))

    def rule_for(self, scheme: Scheme, has_own_search: bool = False) -> str:
        """In a mix, `--rule` holds for the schemes that have it. A layout may have a better search of its own."""
        if self.rule and self.rule in rules_for(scheme):
            return self.rule
        return "best" if self.imatrix or self.calibration or has_own_search else default_rule(scheme)

    def quality_options(self) -> dict[str, Any]:
        """Those of `--imatrix` and calibration that were given, with no local path."""
        if self.imatrix:
            return {"imatrix": self.imatrix.name}
        return {"calibrate": True, **self.calibration.options()} if self.calibration else {}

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
        words += [word for pair in pairs for word in pair]
        for name, value in self.quality_options().items():
            words += [f"--{name}"] if value is True else [f"--{name}", str(value)]
        return words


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
    to_gguf: bool = False,
    imatrix: Path | None = None,
    calibration: Calibration | None = None,
) -> Request:
    runtime_record = None if runtime is None else _runtime(runtime)
    if to_gguf:
        check_gguf_options(runtime_record, layout, block, activations)
        mixes = mixes_for(to, runtime_record)
        encodings = [encoding_of(MIXES[mix].type) for mix in mixes]
    else:
        refuse_outside_gguf(to, runtime_record)
        mixes = ()
        encodings = [_with_block(encoding, block) for encoding in encodings_for(to, runtime_record)]
    request = Request(
        tuple(dict.fromkeys(encodings)),
        None if layout is None else one_of("layout", layout, tuple(WRITABLE)),
        rule,
        checked_globs("skip", skip),
        checked_globs("only", only),
        _overrides(overrides, runtime_record, to_gguf),
        runtime_record,
        None if activations is None else one_of("activations", activations, ("none", "dynamic")),
        has_block=block is not None,
        mixes=mixes,
        imatrix=imatrix,
        calibration=calibration,
    )
    _check_quality_options(request)
    if to_gguf:
        _check_rule(rule, encodings[0], request.schemes(encodings[0]))
        return request
    return _with_usable_encodings(request)


def _check_quality_options(request: Request) -> None:
    if not (request.imatrix or request.calibration):
        return
    option = "--imatrix" if request.imatrix else "--calibrate"
    if request.imatrix and request.calibration:
        raise ValueError("calibration measures the importance itself: leave out --imatrix, or --calibrate and --bits")
    if not request.schemes(request.encodings[0]):
        raise _no_scales(option, request.encodings[0])
    if request.rule not in (None, "best"):
        raise ValueError(f"{option} searches for the scales, as --rule best does: leave out --rule {request.rule}")


def _runtime(name: str) -> Runtime:
    return RUNTIMES[one_of("runtime", name.lower() if isinstance(name, str) else name, tuple(RUNTIMES))]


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


def _overrides(overrides: Any, runtime: Runtime | None, to_gguf: bool) -> tuple[tuple[str, Override], ...]:
    if overrides is None:
        return ()
    if not isinstance(overrides, Mapping) or not all(isinstance(glob, str) for glob in overrides):
        raise TypeError(f"overrides must be a dict from globs to targets, not {overrides!r}")
    parsed: list[tuple[str, Override]] = []
    for glob, to in overrides.items():
        if isinstance(to, str) and to.lower() == KEEP.value:
            parsed.append((glob, KEEP))
        elif is_mix(to):
            raise ValueError(
                f"{to} is a mix for a whole model: for {glob}, name one type, such as {MIXES[to.lower()].type}"
            )
        elif to_gguf:
            parsed.append((glob, encoding_of(MIXES[mixes_for(to, runtime)[0]].type)))
        else:
            parsed.append((glob, encodings_for(to, runtime)[0]))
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
    _check_rule(request.rule, encoding, schemes)
    _check_layout(request.layout, schemes)
    if fault := activations_fault(request.activations, WRITABLE[request.layout or layouts_for(*schemes)[0]], schemes):
        raise ValueError(fault)


def _check_rule(rule: str | None, encoding: Encoding, schemes: list[Scheme]) -> None:
    if rule is None:
        return
    if not schemes:
        raise _no_scales("rule", encoding)
    rules = dict.fromkeys(each for scheme in schemes for each in rules_for(scheme))
    one_of("rule", rule, tuple(rules), " for this scheme")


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
            is_nvfp4 = schemes[0].two_level
            why = "need calibration, as with --calibrate --for vllm" if is_nvfp4 else "have no preset"
            return f"dynamic activations for {encoding_name(schemes[0])} {why}: leave --activations out"
        if all(layout.declared(scheme, preset) == WEIGHT_ONLY for scheme, preset in wanted.items()):
            return f"the {layout.name} layout has no place for activations: leave --activations out"
    return None
