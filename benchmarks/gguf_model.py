"""A Hugging Face model to a Q4_K_M file, as a whole process, beside llama.cpp's two steps.

    python -m benchmarks.gguf_model --converter llama.cpp/convert_hf_to_gguf.py --tools llama.cpp/build/bin --text FILE

`--tools` is the folder of a native build, with llama-quantize and llama-perplexity. Both sides get the same cores, and
the source is in the page cache. narrowcast flushes its output to the disk, and llama.cpp does not. KL is per token,
from the bfloat16 file. It needs 2 GB of disk and 26 MB more for each chunk, and exits nonzero if a target is missed.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.checkpoints import Cost, conversion, measure

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MOST_MEMORY_MB, LEAST_SPEEDUP = 400, 10
CHUNK_TOKENS = 512


def download(model):
    """In another process, because a child's peak memory starts from its parent's."""
    script = "import sys, huggingface_hub as h; print(h.snapshot_download(sys.argv[1], allow_patterns=sys.argv[2:]))"
    patterns = ["config.json", "*token*.json", "vocab.json", "merges.txt", "model.safetensors"]
    return subprocess.check_output([sys.executable, "-c", script, model, *patterns], text=True).strip()


def cost_of(command, output, repeats):
    """The first run is not timed. It fills the caches, and its file is kept, under the name that is returned."""
    output.parent.mkdir()
    subprocess.run(command, check=True, capture_output=True)
    kept = output.rename(output.parent.with_name(output.name))
    # `measure` deletes the folder after each run.
    quietly = ["sh", "-c", 'mkdir -p "$0" && exec "$@" 2>/dev/null', output.parent, *command]
    return measure(quietly, output.parent, repeats), kept


def perplexity(arguments, model, *options):
    command = [arguments.tools / "llama-perplexity", "--model", model, "--threads", arguments.threads, *options]
    result = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)
    return result.stdout + result.stderr


def quality(arguments, model, logits):
    output = perplexity(arguments, model, "--kl-divergence-base", logits, "--kl-divergence")
    kl, error = re.search(r"Mean +KLD: +(\S+) ± +(\S+)", output).groups()
    return {"bytes": model.stat().st_size, "kl": float(kl), "kl_error": float(error)}


def benchmark(arguments, folder):
    # The converter has no option for its threads, so both sides are held to as many cores.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.threads])
    # Both sides get cached bytecode, however they were installed.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
    source, threads, repeats = download(arguments.model), str(arguments.threads), arguments.repeats

    path = folder / "run" / "wide.gguf"
    converter = [sys.executable, arguments.converter, source, "--outfile", path, "--outtype", "bf16"]
    first, wide = cost_of(converter, path, repeats)
    path = folder / "run" / "peer.gguf"
    second, theirs = cost_of([arguments.tools / "llama-quantize", wide, path, "Q4_K_M", threads], path, repeats)
    peer = Cost(
        first.seconds + second.seconds, first.cpu_seconds + second.cpu_seconds, max(first.peak_mb, second.peak_mb)
    )
    runs = {"llama.cpp, both steps": (peer, theirs)}
    for rule in ("best", "fit"):
        path = folder / "run" / f"{rule}.gguf"
        command = conversion(source, path, f"q4_k_m --rule {rule} --threads {threads}")
        runs[f"narrowcast, {rule}"] = cost_of(command, path, repeats)

    logits = folder / "logits"
    text = ["--file", arguments.text, "--ctx-size", CHUNK_TOKENS, "--chunks", arguments.chunks]
    perplexity(arguments, wide, *text, "--kl-divergence-base", logits)
    theirs, *ours = (
        {"work": work, **cost._asdict(), **quality(arguments, model, logits)} for work, (cost, model) in runs.items()
    )
    for row in ours:
        row["speedup"] = peer.seconds / row["seconds"]
        met = {
            "time": row["speedup"] >= LEAST_SPEEDUP,
            "memory": row["peak_mb"] < MOST_MEMORY_MB,
            "size": row["bytes"] <= theirs["bytes"],
            "KL": row["kl"] <= theirs["kl"],
        }
        row["missed"] = [target for target, is_met in met.items() if not is_met]
    steps = [{"work": "convert_hf_to_gguf.py", **first._asdict()}, {"work": "llama-quantize", **second._asdict()}]
    return [*steps, theirs, *ours]


def print_rows(rows):
    print(f"{'work':22} {'seconds':>7} {'CPU':>7} {'peak MB':>8} {'bytes':>10}  KL")
    for row in rows:
        line = f"{row['work']:22} {row['seconds']:7.2f} {row['cpu_seconds']:7.2f} {row['peak_mb']:8.0f}"
        if "kl" in row:
            line += f" {row['bytes']:10}  {row['kl']:.5f} ± {row['kl_error']:.5f}"
        if "speedup" in row:
            line += f"  {row['speedup']:.1f} times as fast"
        print(line + "".join(f"  MISSED {target}" for target in row.get("missed", ())))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--converter", type=Path, required=True, help="llama.cpp's convert_hf_to_gguf.py")
    parser.add_argument("--tools", type=Path, required=True, help="the folder of llama.cpp's programs")
    parser.add_argument("--text", type=Path, required=True, help="the text on which KL is measured")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--chunks", type=int, default=32, help=f"how many of {CHUNK_TOKENS} tokens")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", help="where to put the scratch files")
    parser.add_argument("--json", type=Path, help="write the results here too")
    parser.add_argument("--commit", help="what to record, if this is no git checkout")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        rows = benchmark(arguments, Path(folder))
    print_rows(rows)
    if arguments.json:
        # Only now, since it imports torch, whose memory would count for every child.
        from benchmarks.provenance import provenance

        facts = provenance(arguments.commit, ("numpy", "llvmlite", "torch", "transformers"))
        # The arguments are mostly this machine's paths.
        facts["arguments"] = {key: getattr(arguments, key) for key in ("model", "threads", "chunks", "repeats")}
        arguments.json.write_text(json.dumps({**facts, "text": arguments.text.name, "rows": rows}, indent=1))
    sys.exit(any(row.get("missed") for row in rows))


if __name__ == "__main__":
    main()
