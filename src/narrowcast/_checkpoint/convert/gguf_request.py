"""What the options mean when DST is a GGUF file."""

from typing import Any

from narrowcast._checkpoint.convert.encodings import Encoding, encoding_name, parse_encoding
from narrowcast._checkpoint.gguf.mixes import MIXES
from narrowcast._checkpoint.runtimes.llama_cpp import LLAMA_CPP, MIXES_BY_KIND
from narrowcast._checkpoint.runtimes.records import Runtime
from narrowcast._errors import CheckpointError
from narrowcast._spec.formats import FORMATS, FormatLike
from narrowcast._spec.ggml import GGML_TYPES
from narrowcast._spec.schemes import Scheme

_SHORT_NAMES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


def encoding_of(type: str) -> Encoding:
    return GGML_TYPES[type].scheme if type in GGML_TYPES else FORMATS[type]


def type_of(encoding: Encoding) -> str | None:
    """None if GGUF has no such type."""
    return next((mix.type for mix in MIXES.values() if encoding_of(mix.type) == encoding), None)


def is_mix(to: Any) -> bool:
    """Whether it is a target that only GGUF has."""
    return isinstance(to, str) and to.lower() in MIXES and MIXES[to.lower()].type != to.lower()


def mixes_for(to: Scheme | FormatLike, runtime: Runtime | None) -> tuple[str, ...]:
    """The keys of MIXES that the value of `--to` or `--set` may mean, the preferred one first."""
    name = to.lower() if isinstance(to, str) else None
    if name in MIXES:
        return (name,)
    if name in MIXES_BY_KIND:
        if not runtime:
            raise ValueError(
                f"{name} names a kind of scheme: use one such as {MIXES_BY_KIND[name][0]}, "
                f"or add --for {LLAMA_CPP.name} to have one chosen"
            )
        return MIXES_BY_KIND[name]
    try:
        encoding = parse_encoding(to)
    except ValueError:
        label = str(to)
    else:
        if type := type_of(encoding):
            return (type,)
        label = encoding_name(encoding)
    targets = ", ".join(_SHORT_NAMES.get(mix, mix) for mix in MIXES)
    raise CheckpointError(
        f"narrowcast writes no {label} to GGUF: use --to q4_k_m or --to q8_0; the targets are {targets}"
    )


def check_gguf_options(runtime: Runtime | None, layout: Any, block: Any, activations: str | None) -> None:
    if runtime not in (None, LLAMA_CPP):
        raise CheckpointError(
            f"a GGUF file is written only for {LLAMA_CPP.name}: for {runtime and runtime.title}, give a folder as DST"
        )
    given = {"--layout": layout is not None, "--block": block is not None, "--activations": activations == "dynamic"}
    for option, is_given in given.items():
        if is_given:
            raise ValueError(f"{option} does not apply to a GGUF file, whose types settle that: leave it out")


def refuse_outside_gguf(to: Any, runtime: Runtime | None) -> None:
    if runtime is LLAMA_CPP:
        raise CheckpointError(f"{LLAMA_CPP.title} reads only GGUF: give a DST whose name ends in .gguf")
    if is_mix(to):
        raise CheckpointError(f"{to} is one of llama.cpp's mixes of types: give a DST whose name ends in .gguf")
