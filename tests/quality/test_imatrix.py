"""`--imatrix`, with files that llama-imatrix wrote."""

import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest

import narrowcast as nc
from tests import oracle
from tests.checkpoint import files
from tests.gguf import llama_cpp


def imatrix_of(source, text, folder, format="gguf"):
    nc.convert(source, folder / "wide.gguf", to="f32", overwrite=True)
    path = folder / f"imatrix.{format}"
    options = ["--chunks", 2, "--ctx-size", 256, "--threads", 1, "--no-ppl", "--output-format", format]
    llama_cpp.run("llama-imatrix", "--model", folder / "wide.gguf", "--file", text, "--output", path, *options)
    return path


def legacy_file(path, entries):
    parts = [struct.pack("<i", len(entries))]
    for name, values in entries.items():
        parts += [
            struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 1, len(values)),
            np.float32(values).tobytes(),
        ]
    path.write_bytes(b"".join(parts))
    return path


@pytest.mark.parametrize(
    ("name", "start", "end", "format"),
    [
        ("qwen3_moe", "folder", "gguf", "gguf"),
        ("stacked qwen3_moe", "folder", "gguf", "dat"),
        ("qwen3_moe", "gguf", "gguf", "gguf"),
        ("qwen3_moe", "folder", "folder", "gguf"),
    ],
)
def test_each_matrix_gets_its_own_importance(saved, text, tmp_path, decoded, name, start, end, format):
    source, output = saved(name), tmp_path / ("output.gguf" if end == "gguf" else "output")
    sums = {each.name: each.data for each in gguf.GGUFReader(imatrix_of(source, text, tmp_path)).tensors}
    imatrix = imatrix_of(source, text, tmp_path, format)
    report = nc.convert(source if start == "folder" else tmp_path / "wide.gguf", output, to="q4_1", imatrix=imatrix)
    assert not any("no entry" in warning for warning in report["warnings"])
    original, values = decoded(tmp_path / "wide.gguf"), decoded(output)
    for weight, entry, row in [("self_attn.o_proj", "attn_output", 0), ("mlp.experts.2.down_proj", "ffn_down_exps", 2)]:
        key, importance = f"model.layers.1.{weight}.weight", sums[f"blk.1.{entry}.weight.in_sum2"]
        importance = np.array(importance.reshape(-1, original[key].shape[1])[row])
        expected = oracle.fake_quantize(original[key], "q4_1", importance=importance)
        # The sums are rescaled on the way, which moves a few scales by their last bit.
        assert (values[key] == expected).mean() > 0.9
        assert (values[key] == oracle.fake_quantize(original[key], "q4_1", rule="best")).mean() < 0.5


def test_it_needs_no_torch_and_names_what_it_lacks(saved, tmp_path):
    imatrix = legacy_file(
        tmp_path / "some.dat", {"blk.0.attn_q.weight": np.arange(128.0), "blk.0.attn_k.weight": np.zeros(128)}
    )
    script = "import sys; sys.modules['torch'] = None; from narrowcast._cli import main; main()"
    arguments = ["convert", saved("small"), tmp_path / "output", "--to", "fp8_channel", "--imatrix", imatrix]
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert result.returncode == 0 and "some.dat has no entry for" in result.stderr and "and 18 more" in result.stderr
    nc.convert(saved("small"), tmp_path / "plain", to="fp8_channel")
    weighted, plain = (files.read(tmp_path / each) for each in ("output", "plain"))
    # Under equal importance, as for the zeros of k_proj, no other scale beats that of the largest magnitude here.
    changed = {name.rpartition(".")[0] for name in plain if plain[name].tobytes() != weighted[name].tobytes()}
    assert changed == {"model.layers.0.self_attn.q_proj"}


@pytest.mark.parametrize(
    ("entries", "cut", "message"),
    [
        ({"blk.0.attn_q.weight": np.ones(64)}, None, "64 sums for blk.0.attn_q.weight, which needs 128"),
        ({"other": np.ones(128)}, None, "no entry for any tensor"),
        ({"blk.0.attn_q.weight": np.full(128, np.nan)}, None, "negative or not finite"),
        ({"blk.0.attn_q.weight": np.ones(128)}, -5, "truncated"),
        ({}, None, "is no importance matrix"),
    ],
)
def test_bad_files(saved, tmp_path, entries, cut, message):
    path = legacy_file(tmp_path / "bad.dat", entries)
    path.write_bytes(path.read_bytes()[:cut])
    with pytest.raises(nc.CheckpointError, match=message):
        nc.convert(saved("small"), tmp_path / "output", to="nvfp4", imatrix=path)
