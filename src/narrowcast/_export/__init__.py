"""The codecs as source code, for other people's kernels."""

from collections.abc import Iterable

from narrowcast._export.gpu_architectures import ARCHITECTURES
from narrowcast._export.header import header
from narrowcast._export.names import named_formats
from narrowcast._export.wgsl import module
from narrowcast._spec.formats import FormatLike


def emit(language: str, formats: FormatLike | Iterable[FormatLike] | None = None) -> str:
    """One self-contained C++17 header ("cuda", "hip" or "cpp"), or WGSL functions ("wgsl").

    `formats` is one format or several, your own included; the default is every built-in. The wide formats are always
    there.
    """
    if language not in (*ARCHITECTURES, "wgsl"):
        raise ValueError(f"language must be {', '.join(ARCHITECTURES)} or wgsl, not {language!r}")
    narrow = named_formats(formats)
    return module(narrow) if language == "wgsl" else header(language, narrow)
