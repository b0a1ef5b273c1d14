"""`evaluate`. This module imports no torch, so that a missing extra gets its own message."""

from typing import Any

from narrowcast._checkpoint.convert.calibration_options import checked_tokens
from narrowcast._checkpoint.disk.user_input import PathLike, checked_path
from narrowcast._quality.extra import require_extra


def evaluate(a: PathLike, b: PathLike, *, text: PathLike | None = None, tokens: int | None = None) -> dict[str, Any]:
    """Run two causal language models on the same tokens, and return what `narrowcast evaluate --json` prints.

    `kl` is the mean divergence of B's predictions from A's, in nats for each token. Each model is a folder, a .gguf or
    .safetensors file, or a Hugging Face model id. The tokens are the first of the file `text`, or else A writes them.
    """
    return evaluate_with(a, b, text, tokens, layer_costs=False)


def evaluate_with(a: PathLike, b: PathLike, text: Any, tokens: Any, *, layer_costs: bool) -> dict[str, Any]:
    checked_path("a", a)
    checked_path("b", b)
    path, count = None if text is None else checked_path("text", text), checked_tokens(tokens)
    require_extra("evaluate")
    from narrowcast._quality.comparing import compare_models

    return compare_models(a, b, path, count, layer_costs)
