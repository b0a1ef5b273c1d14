"""What llama.cpp loads. It reads only GGUF, so it has no rows for the layouts of safetensors files."""

import shlex
from collections.abc import Sequence

from narrowcast._checkpoint.disk.user_input import shortened
from narrowcast._checkpoint.gguf.families import ARCHITECTURES
from narrowcast._checkpoint.gguf.mixes import ignores_tensor_scale
from narrowcast._checkpoint.runtimes.records import Runtime, Verdict, fails, unknown

LLAMA_CPP = Runtime(
    name="llama.cpp",
    title="llama.cpp",
    version="b9222",
    was_run=True,
    otherwise=fails("it reads only GGUF; use --to q4_k_m --for llama.cpp, with a DST that ends in .gguf"),
)

MIXES_BY_KIND = {"fp4": ("nvfp4", "mxfp4"), "int4": ("q4_k_m", "q4_0", "q4_1")}
"""What `--to fp4` and `int4` choose from, the preferred one first."""

_OPTIONS = {"model": "-m", "adapter": "-m MODEL.gguf --lora", "projector": "-m MODEL.gguf --mmproj"}


def gguf_verdict(runtime: Runtime, architecture: str, is_whole_model: bool) -> Verdict:
    """Whether any runtime loads a GGUF file of this architecture."""
    if runtime is not LLAMA_CPP:
        return unknown("it was not tried with GGUF files; give a folder as DST, with --for, for its own format")
    if architecture not in ARCHITECTURES:
        return unknown(
            f"narrowcast has no record of the architecture {shortened(architecture)}, but it loads if SRC does"
        )
    if not is_whole_model:
        return unknown("it is not a whole model with a tokenizer, but it loads wherever SRC does")
    return Verdict(True, f"{runtime.title} {runtime.version} was run")


def tensor_scale_doubt(architecture: str, scaled: Sequence[str], newly_scaled: Sequence[str]) -> Verdict | None:
    """Each architecture's own code in llama.cpp has to apply NVFP4's tensor scales, and not all do.

    For an unknown architecture, the scales that a GGUF source had already are trusted.
    """
    if ignored := [name for name in scaled if ignores_tensor_scale(name, architecture)]:
        return unknown(
            f"llama.cpp {LLAMA_CPP.version} ignores the NVFP4 tensor scale of {ignored[0]}, and computes wrong values "
            "with no error: use a later release, or another type"
        )
    if newly_scaled and architecture not in ARCHITECTURES:
        return unknown(
            f"llama.cpp may ignore NVFP4's tensor scales in the architecture {shortened(architecture)}, "
            "and compute wrong values with no error: --to mxfp4 and --to q4_k_m have none"
        )
    return None


def spared_layers_note(architecture: str) -> str:
    return (
        f"llama.cpp {LLAMA_CPP.version} ignores tensor scales in the feed-forward layers of {architecture}, so they "
        "are not NVFP4: for a later release, add --set '*.ffn_*=nvfp4' and leave out --for"
    )


def load_line(path: str, file_kind: str) -> str:
    return f"llama-cli {_OPTIONS[file_kind]} {shlex.quote(path)}"
