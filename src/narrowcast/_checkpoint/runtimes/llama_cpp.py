"""What llama.cpp loads. It reads only GGUF, so it has no rows for the layouts of safetensors files."""

import shlex

from narrowcast._checkpoint.disk.user_input import shortened
from narrowcast._checkpoint.gguf.families import ARCHITECTURES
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


def gguf_verdict(runtime: Runtime, architecture: str) -> Verdict:
    """Whether any runtime loads a GGUF file of this architecture."""
    if runtime is not LLAMA_CPP:
        return unknown("it was not tried with GGUF files; give a folder as DST, with --for, for its own format")
    if architecture in ARCHITECTURES:
        return Verdict(True, f"{runtime.title} {runtime.version} was run")
    return unknown(f"narrowcast has no record of the architecture {shortened(architecture)}, but it loads if SRC does")


def tensor_scale_doubt(architecture: str) -> str:
    """Each architecture's own code in llama.cpp has to apply NVFP4's tensor scales, and not all do."""
    return (
        f"llama.cpp may pass over NVFP4's tensor scales in the architecture {shortened(architecture)}, "
        "and compute wrong values with no error: --to mxfp4 and --to q4_k_m have none"
    )


def load_line(path: str) -> str:
    return f"llama-cli -m {shlex.quote(path)}"
