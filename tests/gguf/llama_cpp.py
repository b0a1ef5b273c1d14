"""llama.cpp's own programs, which judge our GGUF files."""

import shutil
import subprocess

import numpy as np
import pytest


def tool(name: str) -> str:
    """The path of one of llama.cpp's programs. The test is skipped if that is not on PATH."""
    path = shutil.which(name)
    if path is None:
        pytest.skip("llama.cpp is not installed")
    return path


def run(name, *arguments):
    command = [tool(name), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=300)
    assert result.returncode == 0, result.stderr[-3000:]
    return result


def last_logits(path, text):
    """The text's tokens, and the logits after the last of them."""
    folder = path.with_suffix(".logits")
    options = ["--threads", 1, "--ctx-size", 512, "--flash-attn", "off", "--no-warmup", "--no-escape"]
    options += ["--cache-type-k", "f32", "--cache-type-v", "f32"]
    run("llama-debug", "--model", path, "--prompt", text, "--save-logits", "--logits-output-dir", folder, *options)
    tokens = np.fromfile(folder / f"llamacpp-{path.stem}-tokens.bin", np.int32)
    return tokens.tolist(), np.fromfile(folder / f"llamacpp-{path.stem}.bin", np.float32)
