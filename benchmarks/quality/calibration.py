"""Calibration with no text, beside the library's default rule and llm-compressor's GPTQ; and `--bits`.

    python -m benchmarks.quality.calibration MODEL --prose FILE --folder SCRATCH --json FILE --peer-python PYTHON

PYTHON has llm-compressor. Without it, the peer is left out. Each side calibrates on 32,768 tokens, and its time is that
of a whole process. All models are judged in the dtype that they are served in. It exits nonzero if a target is missed.
"""

import json
import random
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import narrowcast as nc
from benchmarks.quality import ours, targets
from benchmarks.quality.options import model_parser
from benchmarks.quality.results import Results
from benchmarks.quality.texts import write_texts
from narrowcast._checkpoint.sources.opening import open_model
from narrowcast._quality.divergence import divergences
from narrowcast._quality.language_model import LanguageModel
from narrowcast._quality.runner import Runner, chosen_device, quick_dtype
from narrowcast._quality.texts import runs_of_text
from narrowcast._spec.schemes import rules_for

OPTIONS = {"nvfp4": {"to": "nvfp4"}, "mxfp4": {"to": "mxfp4"}, "int4": {"to": "int4_group", "block": (1, 64)}}
CALIBRATION_TOKENS, JUDGED_TOKENS = 32768, 30208
_FUSED = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}


class Bench:
    def __init__(self, arguments):
        self.model, self.folder, self.peer_python = arguments.model, arguments.folder, arguments.peer_python
        self.folder.mkdir(parents=True, exist_ok=True)
        self.results, self.texts = Results(arguments.json), write_texts(arguments.prose, self.folder)
        self._sampling_seconds = None

    def _is_made(self, row):
        return self.results.has(row, "prose") or (self.results.has(row, "made") and (self.folder / row).exists())

    def _timed(self, command):
        started = time.perf_counter()
        output = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout
        return time.perf_counter() - started, output

    def _calibrate(self, row, to, *words, is_timed=False):
        if self._is_made(row):
            return
        if is_timed and self._sampling_seconds is None:
            (self.folder / "sampled.pt").unlink(missing_ok=True)
        seconds, output = self._timed(
            ours.command(self.folder, "convert", self.model, self.folder / row, "--to", to, *words)
        )
        report = json.loads(output)
        found = report["calibration"]
        raised = {name: report["tensors"][name]["to"].split()[0] for name in found["raised"]}
        times = self._times(seconds, found["seconds"]) if is_timed else {}
        self.results.record(row, made=True, bits=found["bits"], raised=raised, **times)

    def _times(self, seconds, steps):
        """Every scheme has the same text. It is sampled once, and that time counts for each."""
        self._sampling_seconds = self._sampling_seconds or steps["sampling"]
        whole = seconds - steps["sampling"] + self._sampling_seconds
        steps = steps | {"sampling": self._sampling_seconds}
        return {"seconds": whole, **{f"{step} seconds": each for step, each in steps.items()}}

    def make(self, scheme):
        options, row = OPTIONS[scheme], f"{scheme}, default rule"
        if not self._is_made(row):
            rule = rules_for(nc.get_scheme(options["to"]))[0]
            nc.convert(self.model, self.folder / row, rule=rule, overwrite=True, **options)
            self.results.record(row, made=True)
        words = ["--calibrate", *(["--block", "1x64"] if "block" in options else [])]
        self._calibrate(f"{scheme}, calibrated", options["to"], *words, is_timed=bool(self.peer_python))
        row = f"{scheme}, llm-compressor"
        if self.peer_python and not self._is_made(row):
            script, text = Path(__file__).with_name("gptq_peer.py"), self.texts["calibration"]
            # With -P, the modules beside the script cannot hide those that it imports.
            command = [self.peer_python, "-P", script, self.model, self.folder / row, scheme, text, CALIBRATION_TOKENS]
            seconds, output = self._timed(command)
            self.results.record(row, made=True, seconds=seconds, **json.loads(output.splitlines()[-1]))

    def make_mixes(self):
        """The other two raise as many weights to each scheme as `--bits` did, and are calibrated just as it is."""
        self._calibrate(targets.BITS, "nvfp4", "--bits", 5)
        if all(self._is_made(row) for row in targets.OTHER_RAISES):
            return
        mix = self.results.rows[targets.BITS]["raised"]
        schemes = sorted(set(mix.values()), key=lambda scheme: -nc.get_scheme(scheme).element.bits)
        for scheme in schemes:
            self._calibrate(scheme, scheme, "--calibrate")
        narrow = self._decoded("nvfp4, calibrated")
        weights = nc.load_file(narrow / "model.safetensors")
        wider = {scheme: nc.load_file(self._decoded(scheme) / "model.safetensors") for scheme in schemes}
        errors = nc.compare(self.model, self.folder / "nvfp4, default rule")["tensors"]
        layers = defaultdict(list)
        for name in sorted(name for name, error in errors.items() if error):
            *parents, module, _ = name.split(".")
            layers[*parents, _FUSED.get(module, module)].append(name)
        orders = (
            sorted(layers.values(), key=lambda names: -max(errors[name] for name in names)),
            random.Random(0).sample(list(layers.values()), len(layers)),
        )
        for row, order in zip(targets.OTHER_RAISES, orders, strict=True):
            raised = {}
            for scheme in schemes:
                spare = sum(weights[name].size for name in mix if mix[name] == scheme)
                for names in order:
                    if names[0] not in raised and (size := sum(weights[name].size for name in names)) <= spare:
                        spare, raised = spare - size, raised | dict.fromkeys(names, scheme)
            nc.convert(narrow, self.folder / row, to="bf16", overwrite=True)
            changed = {name: wider[scheme][name] for name, scheme in raised.items()}
            nc.save_file(weights | changed, self.folder / row / "model.safetensors")
            self.results.record(row, made=True, raised=raised)

    def _decoded(self, row):
        nc.convert(self.folder / row, self.folder / f"{row}, decoded", to="bf16", overwrite=True)
        return self.folder / f"{row}, decoded"

    def judge(self):
        """All at once, so that the reference runs only once."""
        rows = [row for row in self.results.rows if row not in nc.SCHEMES and not self.results.has(row, "prose")]
        if not rows:
            return
        source, device = LanguageModel(open_model(self.model)), chosen_device()
        models = [source, *(LanguageModel(open_model(self._decoded(row))) for row in rows)]
        with ExitStack() as stack:
            dtype = quick_dtype(source.dtype, device)
            reference, *others = (stack.enter_context(Runner(model.load(), device, dtype)) for model in models)
            for text in ("code", "prose"):
                runs = runs_of_text(source, self.texts[text], JUDGED_TOKENS, JUDGED_TOKENS, spreads=True)
                for row, figures in zip(rows, divergences(reference, others, runs), strict=True):
                    self.results.record(row, **{text: figures}, dtype=str(dtype))


def main():
    parser = model_parser(__doc__)
    parser.add_argument("--peer-python", type=Path)
    parser.add_argument("--schemes", nargs="*", default=list(OPTIONS), choices=list(OPTIONS))
    parser.add_argument("--no-bits", action="store_true", help="leave out --bits")
    parser.add_argument("--no-judging", action="store_true", help="only make the models")
    arguments = parser.parse_args()
    bench = Bench(arguments)
    for scheme in arguments.schemes:
        bench.make(scheme)
    if not arguments.no_bits:
        bench.make_mixes()
    if not arguments.no_judging:
        bench.judge()
    sys.exit(targets.report(targets.of_calibration(bench.results.rows)))


if __name__ == "__main__":
    main()
