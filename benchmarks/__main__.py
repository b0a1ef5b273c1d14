"""Time narrowcast beside the copy rate and its peers. It exits with 1 if a row fails or misses its target."""

import argparse
import json
import re
import sys
import traceback
from pathlib import Path

import torch

import narrowcast as nc
from benchmarks.provenance import provenance
from benchmarks.rows import figure, is_missed, target
from benchmarks.suites import SUITES
from benchmarks.timing import Bench


def describe(row):
    value = "no peer" if row["value"] is None else figure(row)
    notes = [f"{name} {seconds / row['seconds']:.3g}" for name, seconds in row.get("peers", {}).items()]
    notes += [f"{name} failed" for name in row.get("failures", {})]
    verdict = "MISSED" if is_missed(row) else ""
    return f"{row['name']:<48} {value:>7} {target(row):<9} {verdict:<6} {', '.join(notes)}".rstrip()


def write(path, run, rows):
    """JSON with a row on each line, so that a diff of two runs can be read."""
    lines = ",\n".join(map(json.dumps, rows))
    path.write_text(f'{{"run": {json.dumps(run, indent=1)},\n"rows": [\n{lines}\n]}}\n')


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", action="append", choices=["cpu", "cuda"], help="default: all that are here")
    parser.add_argument("--threads", action="append", type=int, help="default: one, and all")
    parser.add_argument("--suite", action="append", choices=SUITES, help="default: all")
    parser.add_argument("--match", default="", help="only the rows whose names match this regular expression")
    parser.add_argument("--label", default="cpu", help="what to call the processor in the results")
    parser.add_argument("--json", type=Path, help="write the rows here")
    parser.add_argument("--commit", help="the commit to record, for a copy that has no .git")
    options = parser.parse_args()
    run = provenance(options.commit) if options.json else None
    devices = options.device or ["cpu", *["cuda"] * torch.cuda.is_available()]
    counts = options.threads or sorted({1, nc.get_num_threads()})
    rows, failed = [], 0
    for device, threads in [(kind, n) for kind in devices for n in (counts if kind == "cpu" else counts[-1:])]:
        bench = Bench(device, threads, options.label)
        for suite in options.suite or SUITES:
            print(f"\n{bench.label}, copy {bench.copy_rate / 1e9:.1f} GB/s. {SUITES[suite].__doc__}")
            for name, measure in SUITES[suite](bench):
                if not re.search(options.match, name):
                    continue
                try:
                    figures = measure()
                except Exception:  # A run is long, so one broken row must not lose the rest.
                    print(f"{name} FAILED\n{traceback.format_exc()}", flush=True)
                    failed += 1
                    continue
                rows.append({"machine": bench.label, "copy": bench.copy_rate, "suite": suite, "name": name, **figures})
                print(describe(rows[-1]), flush=True)
                if options.json:
                    write(options.json, run, rows)
    missed = sum(map(is_missed, rows))
    print(f"\n{len(rows)} rows, {missed} missed, {failed} failed")
    return int(missed > 0 or failed > 0)


sys.exit(main())
