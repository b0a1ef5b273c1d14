"""SmolLM2-360M on the CPU: tokens a second and memory, in NVFP4 and unquantized. It exits with 1 on a missed target."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, LlamaConfig

import narrowcast as nc
from benchmarks.processes import Process
from benchmarks.products import generation
from benchmarks.products.targets import model_misses
from benchmarks.provenance import provenance
from benchmarks.recorded import write

MODEL = "HuggingFaceTB/SmolLM2-360M"
ARCHITECTURE = {
    "vocab_size": 49152,
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_hidden_layers": 32,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
    "tie_word_embeddings": True,
}
PACKAGES = ("numpy", "llvmlite", "torch", "transformers")
VARIANTS = [("float32", "float32"), ("bfloat16", "bfloat16"), ("nvfp4", "bfloat16"), ("nvfp4", "float32")]
"""The type of the linear layers' weights, and that of everything else. The first is the reference for the logits."""
LEAST_CORRELATION = 0.5
"""With the reference's logits. Quantizing lowers it a little, and a wrong product leaves none."""


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.products.model", description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", default=MODEL, help="a folder or a Hugging Face id; default: %(default)s")
    source.add_argument("--random-weights", action="store_true", help="the same architecture, without a download")
    parser.add_argument("--threads", nargs="+", type=int, default=[nc.get_num_threads()], help="default: all")
    parser.add_argument("--tokens", type=int, default=32, help="to generate in each round; default: %(default)s")
    parser.add_argument("--json", type=Path, help="write the rows here")
    parser.add_argument("--commit", help="the commit to record, for a copy that has no .git")
    return parser.parse_args()


def wide_checkpoint(options, scratch):
    if options.random_weights:
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(LlamaConfig(**ARCHITECTURE), dtype=torch.bfloat16).save_pretrained(scratch)
        return scratch
    if Path(options.model).is_dir():
        return Path(options.model)
    return Path(snapshot_download(options.model, allow_patterns=["config.json", "model.safetensors"]))


def in_a_new_process(variant):
    process = Process()
    try:
        return process.call(generation.measure, variant)
    finally:
        process.stop()


def measured(wide, packed, threads, tokens):
    reference = None
    for weights, dtype in VARIANTS:
        folder = packed if weights == "nvfp4" else wide
        figures, logits = in_a_new_process(generation.Variant(str(folder), folder == packed, dtype, threads, tokens))
        reference = logits if reference is None else reference
        correlation = float(np.corrcoef(logits, reference)[0, 1])
        if not correlation >= LEAST_CORRELATION:
            raise ValueError(f"{weights} computes another model: its logits correlate by {correlation:.2f}")
        file_bytes = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        variant = {"weights": weights, "dtype": dtype, "threads": threads}
        yield variant | figures | {"file bytes": file_bytes, "correlation": correlation}


def describe(row):
    return (
        f"{row['weights']} weights, {row['dtype']}, threads {row['threads']}: {row['tokens a second']:.1f} tokens/s, "
        f"prompt {row['prompt tokens a second']:.0f} tokens/s, "
        f"memory {row['tensor bytes'] / row['file bytes']:.2f} of the file, correlation {row['correlation']:.3f}"
    )


def main():
    options, rows = parse(), []
    name = "SmolLM2-360M's architecture with random weights" if options.random_weights else options.model
    run = provenance(options.commit, PACKAGES) | {"model": name} if options.json else None
    with tempfile.TemporaryDirectory() as scratch:
        wide, packed = wide_checkpoint(options, Path(scratch, "wide")), Path(scratch, "packed")
        nc.convert(wide, packed, to="nvfp4")
        for threads in options.threads:
            for row in measured(wide, packed, threads, options.tokens):
                rows.append(row)
                print(describe(row), flush=True)
                if options.json:
                    write(options.json, run, rows)
    misses = [(row, miss) for row in rows for miss in model_misses(row, rows)]
    for row, miss in misses:
        print(f"MISSED: {miss}, with {row['dtype']} on {row['threads']} threads")
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
