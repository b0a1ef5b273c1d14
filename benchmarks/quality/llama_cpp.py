"""A calibrated Q4_0 file beside llama-quantize's with an importance matrix, both judged by llama-perplexity.

    python -m benchmarks.quality.llama_cpp MODEL --prose FILE --folder SCRATCH --json FILE --tools llama.cpp/build/bin

The importance matrix comes from 32,768 tokens of WikiText. llama-perplexity scores the second half of each chunk, and
needs 26 MB of disk for each. It exits nonzero if a target is missed.
"""

import os
import subprocess
import sys
from pathlib import Path

import narrowcast as nc
from benchmarks.gguf_model import CHUNK_TOKENS, perplexity, quality
from benchmarks.quality import ours, targets
from benchmarks.quality.options import model_parser
from benchmarks.quality.results import Results
from benchmarks.quality.texts import write_texts

_IMATRIX_CHUNKS = 64


def _run(*command):
    subprocess.run(list(map(str, command)), check=True, capture_output=True)


def make_files(arguments, calibration_text):
    folder, tools = arguments.folder, arguments.tools
    wide, imatrix = folder / "wide.gguf", folder / "imatrix.gguf"
    files = {targets.THEIR_GGUF: folder / "theirs.gguf", targets.OUR_GGUF: folder / "ours.gguf"}
    if not files[targets.THEIR_GGUF].exists():
        nc.convert(arguments.model, wide, to="bf16", overwrite=True)
        sizes = ["--ctx-size", CHUNK_TOKENS, "--chunks", _IMATRIX_CHUNKS, "--threads", arguments.threads]
        _run(
            tools / "llama-imatrix",
            "--model",
            wide,
            "--file",
            calibration_text,
            "--output",
            imatrix,
            "--no-ppl",
            *sizes,
        )
        _run(tools / "llama-quantize", "--imatrix", imatrix, wide, files[targets.THEIR_GGUF], "Q4_0")
    if not files[targets.OUR_GGUF].exists():
        _run(*ours.command(folder, "convert", arguments.model, files[targets.OUR_GGUF], "--to", "q4_0", "--calibrate"))
    if arguments.with_imatrix:
        files["q4_0, --imatrix"] = folder / "weighted.gguf"
        nc.convert(arguments.model, files["q4_0, --imatrix"], to="q4_0", imatrix=imatrix, overwrite=True)
    return wide, files


def main():
    parser = model_parser(__doc__)
    parser.add_argument("--tools", type=Path, required=True, help="the folder of llama.cpp's programs")
    parser.add_argument("--chunks", type=int, default=60, help=f"of each text, with {CHUNK_TOKENS} tokens each")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--with-imatrix", action="store_true", help="also judge our --imatrix, from the same matrix")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    results, texts = Results(arguments.json), write_texts(arguments.prose, arguments.folder)
    (wide, files), logits = make_files(arguments, texts["calibration"]), arguments.folder / "logits"
    for text in targets.TEXTS:
        if pending := [row for row in files if not results.has(row, text)]:
            sizes = ["--ctx-size", CHUNK_TOKENS, "--chunks", arguments.chunks]
            perplexity(arguments, wide, "--file", texts[text], *sizes, "--kl-divergence-base", logits)
            for row in pending:
                figures = quality(arguments, files[row], logits)
                results.record(row, bytes=figures.pop("bytes"), chunks=arguments.chunks, **{text: figures})
            logits.unlink()
    sys.exit(targets.report(targets.of_gguf(results.rows)))


if __name__ == "__main__":
    main()
