"""Time and peak memory of `narrowcast convert` as a whole process, beside a file copy and compressed-tensors.

    python benchmarks/checkpoints.py [--folder SCRATCH] [--json FILE]

It takes about ten minutes and 11 GB of disk, and exits nonzero if a target is missed. Sources are in the page cache.
A conversion flushes its output to the disk, so the copy is followed by `sync`. compressed-tensors flushes nothing.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_MEMORY_MB, MOST_COPIES, LEAST_SPEEDUP = 400, 1.5, 10
MOST_PYTHON_COPIES = 13
"""For many small tensors. It is a third of the 40 or so that they took at commit 57dae61, on two idle cores."""
PLAIN_RULES = (
    "e4m3",
    "nvfp4 --rule amax",
    "mxfp4 --rule floor",
    "fp8_block --rule amax",
    "fp8_channel --rule amax",
    "fp8_tensor --rule amax",
    "int4_group --block 1x64 --rule amax",
)


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float


def measure(command, output, repeats):
    """The fastest of several runs, with the most memory of any."""
    costs = []
    for _ in range(repeats):
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            sys.exit(f"failed: {command}")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        costs.append(Cost(seconds, usage.ru_utime + usage.ru_stime, peak / 1e6))
        shutil.rmtree(output)
    return min(costs)._replace(peak_mb=max(cost.peak_mb for cost in costs))


def conversion(source, output, target):
    return [sys.executable, "-m", "narrowcast", "convert", source, output, "--to", *target.split()]


def copying(source, output):
    return ["sh", "-c", 'cp -R "$0" "$1" && sync', source, output]


def importing(modules, output):
    return [sys.executable, "-c", f"import os, {modules}; os.mkdir({str(output)!r})"]


def header_bytes(header):
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def split_file(path):
    content = memoryview(path.read_bytes())
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(bytes(content[8:end]))
    header.pop("__metadata__", None)
    return header, content[end:]


def make_sources(folder):
    """The model, the model ten times over in ten shards, and its weights as one tensor of each of three shapes."""
    from huggingface_hub import snapshot_download

    shutil.copytree(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]), folder / "model")
    header, data = split_file(folder / "model" / "model.safetensors")
    for name in ("tenfold", "tensor", "row", "tiny"):
        (folder / name).mkdir()
        shutil.copy(folder / "model" / "config.json", folder / name)
    for copy in range(1, 11):
        with (folder / "tenfold" / f"model-{copy:05}-of-00010.safetensors").open("wb") as file:
            file.writelines([header_bytes({f"copy{copy}.{name}": entry for name, entry in header.items()}), data])
    for name, shape in (("tensor", [2**15, 2**15]), ("row", [1, 2**28]), ("tiny", [256, 256])):
        size = 2 * shape[0] * shape[1]
        with (folder / name / "model.safetensors").open("wb") as file:
            file.write(
                header_bytes({"layers.0.a.weight": {"dtype": "BF16", "shape": shape, "data_offsets": [0, size]}})
            )
            file.writelines(data[: min(size, 2**27)] for _ in range(0, size, 2**27))


def make_many_tensors(folder):
    """The 70,272 experts' matrices of a trillion-parameter model, in FP8 with scales, but with 64 values each."""
    folder.mkdir()
    for layer in range(61):
        header = {}
        for index in range(384 * 3):
            name, at = f"model.layers.{layer}.mlp.experts.{index // 3}.w{index % 3 + 1}.weight", 68 * index
            header[name] = {"dtype": "F8_E4M3", "shape": [2, 32], "data_offsets": [at, at + 64]}
            header[f"{name}_scale_inv"] = {"dtype": "F32", "shape": [1, 1], "data_offsets": [at + 64, at + 68]}
        path = folder / f"model-{layer + 1:05}-of-00061.safetensors"
        path.write_bytes(header_bytes(header) + b"\x3f" * 68 * 384 * 3)


def copy_in_python(source, output):
    """The yardstick for many small tensors, whose time goes to Python and to system calls, and not to the disk."""
    output.mkdir()
    for path in source.iterdir():
        header, data = split_file(path)
        start = path.stat().st_size - len(data)
        with (output / path.name).open("wb", buffering=0) as copy:
            copy.write(header_bytes(header))
            for entry in header.values():
                first, end = entry["data_offsets"]
                with path.open("rb", buffering=0) as file:
                    file.seek(start + first)
                    copy.write(file.read(end - first))


def run_compressed_tensors(source, output):
    """The least that the library can do for NVFP4: tensor by tensor, with no model built and no scale search."""
    from compressed_tensors.compressors import NVFP4PackedCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
    from safetensors.torch import load_file, save_file

    scheme, tensors = preset_name_to_scheme("NVFP4A16", ["Linear"]), load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors.pop(name)
        groups = weight.unflatten(-1, (-1, 16))
        least, most = groups.amin(-1), groups.amax(-1)
        outer = generate_gparam(least.min(), most.max())
        scales, _ = calculate_qparams(least, most, scheme.weights, outer)
        parts = {"weight": weight, "weight_scale": scales, "weight_global_scale": outer}
        for part, tensor in NVFP4PackedCompressor.compress(parts, scheme).items():
            tensors[name.removesuffix("weight") + part] = tensor
    shutil.copytree(source, output, ignore=shutil.ignore_patterns("*.safetensors"))
    save_file(tensors, output / "model.safetensors")


def benchmark(folder):
    # In another process, because a child's peak memory starts from its parent's.
    subprocess.run([sys.executable, __file__, "--make-sources", folder], check=True)
    # Both sides get cached bytecode, however they were installed. Without it the peer takes twice as long.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
    os.sync()
    output, rows = folder / "output", []

    def record(source, work, cost, note="", met=None, *, ours=True):
        missed = met is False or (ours and cost.peak_mb > MOST_MEMORY_MB)
        rows.append({"source": source, "work": work, **cost._asdict(), "note": note, "missed": missed})
        figures = f"{cost.seconds:7.2f} {cost.cpu_seconds:7.2f} {cost.peak_mb:8.0f}"
        print(f"{source:8} {work:54} {figures}  {note}{'  MISSED' * missed}", flush=True)

    print(f"{'source':8} {'work':54} {'seconds':>7} {'CPU':>7} {'peak MB':>8}")
    peer = measure([sys.executable, __file__, "--peer", folder / "model", output], output, 3)
    record("model", "compressed-tensors, nvfp4", peer, ours=False)
    imports = measure(importing("compressed_tensors.compressors", output), output, 2)
    record("model", "compressed-tensors, only imported", imports, ours=False)
    # A model this small is copied before a conversion has started, which the next three rows show.
    record("model", "cp and sync", measure(copying(folder / "model", output), output, 3), ours=False)
    record("model", "NumPy and LLVM, only imported", measure(importing("numpy, llvmlite.binding", output), output, 3))
    start_up = measure(conversion(folder / "tiny", output, "nvfp4 --rule amax"), output, 3)
    record("model", "nvfp4 of one tiny matrix", start_up)
    for target in ("nvfp4", "nvfp4 --rule amax"):
        cost = measure(conversion(folder / "model", output, target), output, 5)
        speedup = peer.seconds / cost.seconds
        record("model", target, cost, f"{speedup:.1f} times faster", speedup >= LEAST_SPEEDUP)
    for source, targets, repeats in (("tenfold", PLAIN_RULES, 3), ("tensor", PLAIN_RULES[:-1], 2)):
        copy = measure(copying(folder / source, output), output, 3)
        record(source, "cp and sync", copy, ours=False)
        for target in targets:
            cost = measure(conversion(folder / source, output, target), output, repeats)
            copies = cost.seconds / copy.seconds
            note = f"{copies:.2f} copies, or {(cost.seconds - start_up.seconds) / copy.seconds:.2f} after start-up"
            record(source, target, cost, note, copies <= MOST_COPIES)
        record(source, "nvfp4", measure(conversion(folder / source, output, "nvfp4"), output, 1))
    for source, target in (
        ("tensor", "fp8_block --threads 64"),
        ("tenfold", "f32 --threads 64"),
        ("row", "fp8_channel"),
    ):
        record(source, target, measure(conversion(folder / source, output, target), output, 1))
    copy = measure([sys.executable, __file__, "--copy-in-python", folder / "many", output], output, 5)
    record("many", "a copy in Python", copy, ours=False)
    for target in ("nvfp4", "int8_channel --for vllm --set *.1*.mlp.*=fp8_channel"):
        cost = measure(conversion(folder / "many", output, target), output, 3)
        copies = cost.seconds / copy.seconds
        record("many", target, cost, f"{copies:.1f} copies in Python", copies <= MOST_PYTHON_COPIES)
    subprocess.run(
        conversion(folder / "tensor", folder / "narrow", "nvfp4 --rule amax"), check=True, capture_output=True
    )
    record("tensor", "nvfp4 back to bf16", measure(conversion(folder / "narrow", output, "bf16"), output, 1))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", help="where to put the scratch files")
    parser.add_argument("--json", type=Path, help="write the rows here too")
    parser.add_argument("--make-sources", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--peer", type=Path, nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--copy-in-python", type=Path, nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.make_sources:
        make_sources(arguments.make_sources)
        make_many_tensors(arguments.make_sources / "many")
    elif arguments.peer:
        run_compressed_tensors(*arguments.peer)
    elif arguments.copy_in_python:
        copy_in_python(*arguments.copy_in_python)
    else:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            rows = benchmark(Path(folder))
        if arguments.json:
            arguments.json.write_text(json.dumps(rows, indent=1))
        sys.exit(any(row["missed"] for row in rows))


if __name__ == "__main__":
    main()
