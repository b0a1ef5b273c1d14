"""Loads one variant of a language model on the CPU, and times it. Each variant needs a process of its own."""

import gc
import statistics
import time
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, logging

import narrowcast as nc
import narrowcast.torch

ROUNDS = 3
PROMPT_TOKENS = 128


class Variant(NamedTuple):
    folder: str
    is_packed: bool
    dtype: str
    threads: int
    tokens: int


def _load(variant):
    logging.disable_progress_bar()
    dtype = getattr(torch, variant.dtype)
    if variant.is_packed:
        return narrowcast.torch.from_pretrained(variant.folder, device="cpu", dtype=dtype)
    return AutoModelForCausalLM.from_pretrained(variant.folder, dtype=dtype)


def tensor_bytes():
    """Of every tensor alive in the process, so that a second copy of a weight counts wherever it is kept."""
    gc.collect()
    storages = [thing.untyped_storage() for thing in gc.get_objects() if issubclass(type(thing), torch.Tensor)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages if storage.device.type == "cpu"}.values())


def _median_seconds(call):
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@torch.inference_mode()
def measure(variant):
    """The figures, and the logits after the prompt."""
    nc.set_num_threads(variant.threads)
    torch.set_num_threads(variant.threads)
    model = _load(variant)
    prompt = torch.randint(model.config.vocab_size, (1, PROMPT_TOKENS), generator=torch.Generator().manual_seed(0))

    def generate(tokens):
        # From one token, so that every step has one row.
        ids = prompt[:, :1]
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **lengths)

    def read_prompt():
        return model(prompt, logits_to_keep=1).logits

    # These two compile.
    generate(2)
    logits = read_prompt().float().ravel().numpy()
    figures = {
        "tokens a second": variant.tokens / _median_seconds(lambda: generate(variant.tokens)),
        "prompt tokens a second": PROMPT_TOKENS / _median_seconds(read_prompt),
        "tensor bytes": tensor_bytes(),
    }
    return figures, logits
