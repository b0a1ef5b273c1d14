"""Write the folder of whichever narrowcast is imported. `python -m proofs release` runs this on a release's source."""

import contextlib
import io
import json
import pickle
import re
import shutil
import sys
import tempfile
from pathlib import Path

import torch

import narrowcast as nc
from tests.promises import command_interface, python_interface, samples


def _format_names(words):
    names = {}
    for word in words:
        with contextlib.suppress(ValueError):
            names[word] = nc.get_format(word).name
    return names


def _environment_variables():
    source = "".join(path.read_text() for path in Path(nc.__file__).parent.rglob("*.py"))
    return sorted(set(re.findall(r'(?:environ\.get\(|environ\[|getenv\()"(\w+)"', source)))


def write_interface(folder, commit):
    command_interface.write_models()
    words = command_interface.documented_words()
    # Most words are refused, each with a message.
    with contextlib.redirect_stderr(io.StringIO()):
        choices = {line: " ".join(command_interface.accepted(line, words)) for line in command_interface.CHOICES}
    interface = {
        "commit": commit,
        "python": python_interface.describe(),
        "format names": _format_names(words),
        "environment": _environment_variables(),
        "usages": command_interface.usages(),
        "choices": {line: found for line, found in choices.items() if found},
        "json": command_interface.json_types(),
        "torch": python_interface.describe_torch(),
    }
    (folder / "interface.json").write_text(json.dumps(interface, indent=1) + "\n")


def write_pickles(folder):
    objects = {
        "formats": samples.formats(nc),
        "schemes": samples.schemes(nc),
        "quantized": samples.quantized(nc),
        "stochastic": samples.stochastic(nc),
        "errors": samples.errors(),
    }
    for name, saved in objects.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(saved))


def write_checkpoints(folder):
    plain = {"float32": samples.VALUES, "e2m1": nc.cast(samples.VALUES, "e2m1")}
    nc.save_file(samples.quantized(nc) | plain, folder / "saved.safetensors")
    Path("source").mkdir()
    Path("source/config.json").write_text('{"model_type": "llama"}')
    nc.save_file({samples.WEIGHT_NAME: samples.WEIGHT}, "source/model.safetensors")
    for name, (scheme, rule) in samples.CONVERSIONS.items():
        source = "source/model.safetensors" if name.endswith(".safetensors") else "source"
        nc.convert(source, folder / name, to=scheme, rule=rule, layout="narrowcast")


class _Program(torch.nn.Module):
    def forward(self, x, q):
        return samples.program(nc, x, q)


def write_torch_files(folder):
    x = torch.from_numpy(samples.VALUES)
    torch.save(samples.quantized(nc, x), folder / "quantized.pt")
    torch.save(samples.schemes(nc), folder / "schemes.pt")
    program = torch.export.export(_Program(), (x, nc.quantize(x, "nvfp4")))
    for node in program.graph.nodes:
        # It holds the paths of this checkout.
        node.meta.pop("stack_trace", None)
    torch.export.save(program, folder / "program.pt2")


def main(releases, commit, source):
    if not Path(nc.__file__).is_relative_to(source):
        sys.exit(f"narrowcast was imported from {nc.__file__}, which is not the release's source")
    destination = Path(releases, nc.__version__)
    if destination.exists():
        sys.exit(f"{destination} is there already, and a release's record never changes")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        folder = Path("record")
        folder.mkdir()
        write_interface(folder, commit)
        write_pickles(folder)
        write_checkpoints(folder)
        write_torch_files(folder)
        shutil.copytree(folder, destination)
    print(f"wrote {destination}")


if __name__ == "__main__":
    main(*sys.argv[1:])
