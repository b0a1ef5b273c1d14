"""The commands, as a user sees them."""

import errno
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from narrowcast._cli import main
from tests.checkpoint import files
from tests.checkpoint.files import read, weights, write

UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds a model, `source`, and returns its standard output and error."""
    write(tmp_path / "source", files.llama(layers=2), shards=2)
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        with pytest.raises(SystemExit) as exit:
            main(line.split())
        assert exit.value.code == status
        return capsys.readouterr()

    return run


def rows(text):
    return [line.split() for line in text.splitlines()]


def test_convert_reports_sizes_speed_and_error(run):
    out, err = run("convert source out --to nvfp4")
    assert ["bfloat16", "nvfp4", "quantize", "14", "917.5", "kB", "258.1", "kB"] in [row[:8] for row in rows(out)]
    assert "nvfp4 in the compressed-tensors layout" in out
    assert "Relative error 0.08" in out
    assert "B/s" in out
    assert not err


def test_every_option_reaches_the_conversion(run, tmp_path):
    options = (
        "--to mxfp8 --layout narrowcast --rule ceil --block 2x8 --only *.up* --only *.q_* --skip *.1.* --threads 1"
    )
    report = json.loads(run(f"convert source out {options} --json").out)
    assert (report["layout"], report["rule"]) == ("narrowcast", "ceil")
    assert sum(tensor["action"] == "quantize" for tensor in report["tensors"].values()) == 2
    assert read(tmp_path / "out")[f"{UP}:scales"].shape == (128, 16)
    assert "already exists" in run("convert source out --to f16", 1).err
    run("convert source out --to f16 --overwrite")
    assert read(tmp_path / "out")[UP].dtype == np.float16


def test_the_report_ends_with_where_the_output_loads(run, tmp_path):
    out = run("convert source out --to fp8 --for vllm --skip *.0.*.k_proj.* --threads 64").out
    assert "fp8_channel in the compressed-tensors layout, with dynamic activations" in out
    assert "with the best rule" in out and "20 threads of the 64 asked for" in out
    assert "Moved together" in out
    loading, failing = out.split("\nLoads in:\n")[1].split("\nDoes not load in:\n")
    assert f"    vllm serve {tmp_path / 'out'}\n" in loading
    assert "llama.cpp: it reads only GGUF" in failing
    failing = run("convert source other --to fp8_block").out.split("Does not load in:")[1]
    assert "use --to fp8_block --for vllm" in failing


def test_a_glob_that_is_set_again_counts_from_its_last_place(run):
    options = "--set *.up_proj.*=mxfp4 --set *.mlp.*=fp8_channel --set *.up_proj.*=keep --activations dynamic"
    report = json.loads(run(f"convert source out --to nvfp4 {options} --json").out)
    assert [report["tensors"][name]["to"] for name in (UP, UP.replace("up", "down"))] == ["bfloat16", "fp8_channel"]
    assert report["activations"] == "dynamic"


def test_a_dry_run_writes_nothing_and_knows_the_size(run, tmp_path):
    assert ["model.layers.*.mlp.up_proj.weight", "quantize", "mxfp4", "2"] in rows(
        run("convert source out --to mxfp4 --dry-run").out
    )
    planned = json.loads(run("convert source out --to mxfp4 --dry-run --json").out)
    assert os.listdir() == ["source"]
    run("convert source out --to mxfp4")
    assert planned["output_bytes"] == sum(array.nbytes for array in read(tmp_path / "out").values())


def test_inspect(run, tmp_path):
    run("convert source out --to nvfp4")
    out = run("inspect out").out
    assert ["nvfp4", "14", "458,752", "258.1", "kB", "4.50"] in rows(out)
    assert "Layout: compressed-tensors" in out
    assert json.loads(run("inspect out --json").out)["tensors"][UP]["shape"] == [256, 128]

    write(tmp_path / "orphan", {"a.weight_scale_inv": np.ones((1, 1), "f")})
    out, err = run("inspect orphan", 1)
    assert "float32" in out
    assert "a.weight_scale_inv is an orphan" in err
    assert "orphan" in json.loads(run("inspect orphan --json", 1).out)["faults"][0]


def test_compare(run, tmp_path):
    same, x = weights(500), weights(4, 32, dtype="f")
    write(tmp_path / "a", {"0.x": x, "1.x": x, "same": same, "ids": np.arange(3), "nan": x[0], "shape": x, "mine": x})
    changed = {"0.x": x * 1.5, "1.x": x * 1.25, "nan": x[0] * np.float32([np.nan] + [1] * 31), "shape": x.T}
    write(tmp_path / "b", {**changed, "same": same.astype("d"), "ids": np.arange(3), "yours": x})
    result = json.loads(run("compare a b --json").out)
    assert result.pop("tensors") == pytest.approx({"0.x": 0.5, "1.x": 0.25, "same": 0, "ids": 0, "nan": 0})
    norm, rest = np.square(x).sum(), np.square(x[0, 1:]).sum()
    assert result.pop("relative_error") == pytest.approx(np.sqrt((0.25 + 0.0625) * norm / (2 * norm + rest)), rel=1e-5)
    assert result == {
        "nonfinite": {"nan": 1},
        "only_in_a": ["mine"],
        "only_in_b": ["yours"],
        "different_shapes": ["shape"],
    }
    assert ["*.x", "2", "0.2500", "0.5000"] in rows(run("compare a b").out)


def test_compare_sees_integers_and_imaginary_parts(run):
    kinds = {"complex": np.complex64([3 + 4j]), "mixed": np.complex64([3 + 4j]), "long": np.int64([4])}
    files.save_file(kinds | {"flag": np.array([True])}, "a.safetensors")
    kinds = {"complex": np.complex64([3 + 5j]), "mixed": np.float32([3]), "long": np.int16([5])}
    files.save_file(kinds | {"flag": np.array([False])}, "b.safetensors")
    errors = json.loads(run("compare a.safetensors b.safetensors --json").out)["tensors"]
    assert errors == pytest.approx({"complex": 1 / 5, "mixed": 4 / 5, "long": 1 / 4, "flag": 1})


def test_names_that_the_output_cannot_encode_are_escaped(run, monkeypatch):
    files.save_file({"\u6743": np.ones(1)}, "a.safetensors")
    with monkeypatch.context() as patch, open("printed", "w", encoding="cp1252") as file:
        patch.setattr(sys, "stdout", file)
        run("inspect a.safetensors")
    assert rb"\u6743" in Path("printed").read_bytes()


def test_formats_shows_one_scheme(run):
    assert [row[:3] for row in rows(run("formats NVFP4").out)[2:]] == [["nvfp4", "float4_e2m1fn", "1x16"]]


def test_emit_takes_a_dash_for_standard_output(run):
    assert "struct e2m1" in run("emit cpp --format e2m1 -o -").out


def test_names_stay_text(run, tmp_path):
    name = "[bold]$\\x$\x1b[2J.weight"
    write(tmp_path / "odd", {name: weights(4, 32), f"{name}.weight": weights(4, 3)})
    for line in ("inspect odd", "convert odd out --to mxfp4", "compare odd out"):
        assert "[bold]$\\x$\\x1b[2J.weight" in run(line).out
    image = pytest.importorskip("matplotlib.image")
    run("compare odd out --plot error.png")
    pixels = image.imread("error.png")
    assert (pixels[..., 2] - pixels[..., 0] > 0.4).any(), "the first series is blue"


def test_formats(run):
    table = rows(run("formats").out)
    assert ["float8_e4m3fn", "e4m3,", "e4m3fn", "nan", "8", "4", "3", "7", "0.00195312", "-448", "448"] in table
    assert [
        "mxfp4",
        "float4_e2m1fn",
        "1x32",
        "float8_e8m0fnu",
        "compressed-tensors,",
        "gpt-oss,",
        "narrowcast,",
        "mlx",
    ] in table
    assert [float(row[2]) for row in rows(run("formats E2M1").out)[-16:]] == files.FP4.tolist()
    assert ["0x7F", "01111111", "nan"] in rows(run("formats e4m3").out)
    assert "65504" in run("formats f16").out


def test_emit(run, tmp_path):
    text = run("emit wgsl --format e4m3").out
    run("emit wgsl --format e4m3 -o codecs.wgsl")
    assert "e4m3" in text
    assert (tmp_path / "codecs.wgsl").read_text() == text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("convert ./missing out --to e4m3", "./missing: no such file or folder"),
        ("convert source out --to fp9", "unknown target 'fp9'"),
        ("convert source out --to fp8", "--for RUNTIME"),
        ("convert source out --to nvfp4 --set bf16", "GLOB=TARGET"),
        ("convert source out --to fp8_group --for vllm", "vLLM would not load"),
        ("convert source out --to nvfp4 --revision main", "local path"),
        ("convert source out --to nvfp4 --block 16", "ROWSxCOLUMNS"),
        ("convert source out.safetensors --to nvfp4", "give a folder"),
        ("convert source . --to nvfp4 --overwrite", "current or home folder"),
        ("convert source/config.json out --to nvfp4", "no safetensors file"),
        ("convert source/model-00001-of-00002.safetensors source/config.json/out --to f16", "config.json"),
        ("inspect ./missing", "no such file or folder"),
        ("compare source source --plot nowhere/error.png", "--plot"),
        ("formats e9m9", "unknown format"),
    ],
)
def test_a_mistake_is_one_line(run, line, message):
    out, err = run(line, 1)
    assert not out
    assert err.startswith("error: ")
    assert message in err
    assert err.count("\n") == 1


@pytest.mark.parametrize(
    ("stop", "status", "message"),
    [
        (KeyboardInterrupt(), 130, "interrupted: run the same command again to reuse the finished shards\n"),
        (OSError(errno.ENOSPC, "No space left on device"), 1, "/out: No space left on device\n"),
    ],
)
def test_a_stopped_run_says_one_line_and_the_next_reuses_its_shards(run, monkeypatch, stop, status, message):
    def fail(*arguments, **options):
        raise stop

    with monkeypatch.context() as patch:
        patch.setattr(json, "dump", fail)
        err = run("convert source out --to e4m3", status).err
    assert err.endswith(message)
    assert err.count("\n") == 1
    assert not os.path.exists("out")
    assert "2 of 2 shards reused" in run("convert source out --to e4m3").out


@pytest.mark.parametrize("to", ["e4m3", "fp8_channel"])
def test_a_terminal_gets_a_progress_bar_and_slow_imports_are_not_needed(run, to):
    program = "import sys; sys.modules.update(torch=None, ml_dtypes=None); from narrowcast._cli import main; main()"
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", program, "convert", "source", "out", "--to", to, "--json"]
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=theirs, env={**os.environ, "TERM": "xterm"}, check=True
    )
    assert b"left" in os.read(ours, 4096)
    assert json.loads(done.stdout)["shards"] == 2
    os.close(ours)
    os.close(theirs)
