"""Text that the model writes itself. Each run starts from a random token, and is sampled at temperature 1."""

from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from narrowcast._errors import CheckpointError
from narrowcast._modules.matrices import Tensor
from narrowcast._progress import Stage
from narrowcast._quality.language_model import LanguageModel
from narrowcast._quality.runner import Runner
from narrowcast._quality.texts import run_lengths
from narrowcast._spec.numbers import ceiling_divide

_RUN_TOKENS = 256
_MOST_RUNS_AT_ONCE = 128
_HOST_CACHE_BYTES = 4 << 30
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_CACHED_LOGITS = 2**19
_ANY_LENGTH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""cuDNN's attention is left out, since it makes a new plan for each length of the text."""


def rows_in_cache(logits: Tensor) -> int:
    """How many rows to work on at a time. A CPU would otherwise fetch them from memory for each operation."""
    return len(logits) if logits.is_cuda else max(_CACHED_LOGITS // logits.shape[-1], 1)


def draw(logits: Tensor, uniforms: Tensor) -> Tensor:
    """A token for each row, by a number from 0 to 1. `torch.multinomial` takes a random number for each logit."""
    tokens, rows = [], rows_in_cache(logits)
    for some, numbers in zip(logits.split(rows), uniforms.to(logits.device).split(rows), strict=True):
        totals = some.softmax(-1, dtype=torch.float32).cumsum_(-1)
        tokens.append(torch.searchsorted(totals, numbers[:, None] * totals[:, -1:], right=True)[:, 0])
    return torch.cat(tokens).clamp_(max=logits.shape[-1] - 1)


def sampled_runs(model: LanguageModel, runner: Runner, tokens: int, seed: int) -> list[Tensor]:
    lengths = run_lengths(tokens, _RUN_TOKENS, model.longest_run)
    generator = torch.Generator().manual_seed(seed)
    vocabulary = len(runner.model.get_input_embeddings().weight)
    if model.has_tokenizer:
        # An embedding is often padded with rows that were never trained.
        vocabulary = min(vocabulary, len(model.tokenizer))
    firsts = torch.randint(vocabulary, (len(lengths), 1), generator=generator)
    starts = torch.cat([torch.tensor(model.opening, dtype=torch.long).expand(len(lengths), -1), firsts], 1)
    uniforms = torch.rand((len(lengths), lengths[0] + 1 - starts.shape[1]), generator=generator)
    at_once = _runs_at_once(runner, lengths[0])
    stage = Stage("Sampling text", ceiling_divide(len(lengths), at_once) * uniforms.shape[1])
    runs: list[Tensor] = []
    with torch.no_grad(), sdpa_kernel(_ANY_LENGTH) if runner.device.type == "cuda" else _QuickAttention():
        for some, numbers in zip(starts.split(at_once), uniforms.split(at_once), strict=True):
            runs += _continued(model, runner, some.to(runner.device), numbers, stage).cpu()
    return [run[: length + 1] for run, length in zip(runs, lengths, strict=True)]


def _runs_at_once(runner: Runner, length: int) -> int:
    """So many that their keys and values take a quarter of a GPU at most. It depends on nothing that varies."""
    config = runner.model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None)
    shared = getattr(config, "num_key_value_heads", None)
    share = shared / heads if type(heads) is int and type(shared) is int else 1
    width = runner.model.get_input_embeddings().weight.shape[1] * share
    run_bytes = 2 * length * max(len(runner.blocks), 1) * width * runner.dtype.itemsize
    room = torch.cuda.mem_get_info(runner.device)[1] / 4 if runner.device.type == "cuda" else _HOST_CACHE_BYTES
    return int(min(max(room // run_bytes, 1), _MOST_RUNS_AT_ONCE))


def _continued(model: LanguageModel, runner: Runner, tokens: Tensor, uniforms: Tensor, stage: Stage) -> Tensor:
    cache: dict[str, Any] = {}
    for numbers in uniforms.T:
        output = runner.model(input_ids=tokens[:, -1:] if cache else tokens, use_cache=True, **cache)
        cache = {name: value for name, value in output.items() if name in _CACHE_NAMES}
        logits = output.logits[:, -1]
        if not logits.amax(-1).isfinite().all():
            raise CheckpointError(f"{model.source.path} predicts NaN or infinity, so it cannot write text")
        tokens = torch.cat([tokens, draw(logits, numbers)[:, None]], 1)
        stage.advance()
    return tokens


class _QuickAttention(TorchFunctionMode):  # type: ignore[misc]
    """On a CPU, torch's attention for a single query takes seven times as long as two plain products."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        is_attention = function is torch.nn.functional.scaled_dot_product_attention and len(arguments) == 3
        if not is_attention or options.get("attn_mask") is not None or options.get("is_causal"):
            return function(*arguments, **options)
        queries, keys, values = arguments
        if queries.ndim != 4 or queries.shape[2] != 1:
            return function(*arguments, **options)
        runs, heads, _, width = queries.shape
        # The heads that share their keys become the rows of one matrix.
        scores = queries.reshape(runs, keys.shape[1], -1, width) @ keys.mT
        shares = (scores.float() * (options.get("scale") or width**-0.5)).softmax(-1).to(values.dtype)
        return (shares @ values).reshape(runs, heads, 1, -1)
