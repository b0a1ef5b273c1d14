"""Time `nc.linear` beside its peers. It exits with 1 if a timing fails or misses its target."""

import argparse
import os
import sys
import time
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import narrowcast as nc
from benchmarks.products import cases, ggml_peer, rotation
from benchmarks.products.measuring import Job
from benchmarks.products.running import Runner
from benchmarks.products.targets import Results
from benchmarks.provenance import provenance
from benchmarks.recorded import write

PACKAGES = ("numpy", "llvmlite", "torch", "triton", "humming-kernels")
CONTENDERS = {
    "narrowcast": [cases.OURS],
    "wide": [cases.WIDE],
    "reading": [cases.READING],
    "humming": [cases.HUMMING],
    "int4": [cases.TORCH_INT4],
    "ggml": [cases.GGML, cases.REPACKED_GGML],
}
X_KINDS = {"bf16": cases.BFLOAT16, "f16": cases.FLOAT16, "f32": cases.FLOAT32, "numpy": cases.NUMPY}


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.products", description=__doc__)
    parser.add_argument("device", choices=["gpu", "cpu"])
    parser.add_argument("--schemes", nargs="+", choices=cases.SCHEMES, help="default: all")
    parser.add_argument("--layers", nargs="+", choices=[*cases.LAYERS, cases.SMALL_LAYER], help="default: all")
    parser.add_argument("--rows", nargs="+", type=int, help="which of the suite's numbers of rows; default: all")
    parser.add_argument("--x", nargs="+", choices=X_KINDS, help="which kinds of activations; default: all")
    parser.add_argument("--threads", nargs="+", type=int, help="default: one, and all; many rows take the largest")
    parser.add_argument("--without", nargs="+", choices=CONTENDERS, default=[], help="leave these out")
    parser.add_argument("--ggml", type=Path, help="a natively built libggml-cpu.so; default: leave ggml out")
    parser.add_argument("--processes", type=int, default=1, help="compile in this many first, and then time in turns")
    parser.add_argument("--rotation", type=int, help="MiB of copies of each weight; default: several times the cache")
    parser.add_argument("--json", type=Path, help="write the rows here")
    parser.add_argument("--commit", help="the commit to record, for a copy that has no .git")
    return parser.parse_args()


def is_chosen(case, options):
    x_kinds = [X_KINDS[name] for name in options.x or ()]
    choices = [(case.scheme, options.schemes), (case.layer, options.layers), (case.rows, options.rows)]
    return all(not chosen or value in chosen for value, chosen in [*choices, (case.x, x_kinds)])


def left_out(options):
    names = set(options.without)
    if not options.ggml:
        names.add("ggml")
    if not find_spec("humming"):
        names.add("humming")
    return names


def chosen_jobs(options):
    """In the order of the layers, so that a ratio's two timings are made close together."""
    absent = [contender for name in left_out(options) for contender in CONTENDERS[name]]
    groups = defaultdict(dict)
    for ours in cases.our_cases(options.device, options.threads or sorted({1, nc.get_num_threads()})):
        if is_chosen(ours, options):
            for case in (ours, *cases.rivals(ours).values()):
                if case.contender not in absent:
                    groups[case.contender, case.scheme, case.layer, case.x][case] = None
    rotation_bytes = options.rotation << 20 if options.rotation else rotation.default_bytes(options.device)
    ggml = str(options.ggml.resolve()) if options.ggml else None
    return [Job(list(group), rotation_bytes, ggml) for group in groups.values()]


def describe_run(options, job):
    run = provenance(options.commit, PACKAGES) | {"rotation bytes": job.rotation_bytes}
    if job.ggml:
        run["versions"]["ggml"] = ggml_peer.load(job.ggml).version().decode()
    return run


def describe(comparisons):
    for name, comparison in comparisons.items():
        verdict = f" MISSED {comparison.least:.2f}" if comparison.is_missed else ""
        yield f"{name} {comparison.speed:.2f}{verdict}"


def summarize(rows):
    """Print each of our times, its speed over each rival's, and the failures. It returns the exit status."""
    results, missed, failures = Results(rows), 0, defaultdict(list)
    for ours in results.ours:
        if ours in results.seconds:
            comparisons = results.comparisons(ours)
            missed += sum(comparison.is_missed for comparison in comparisons.values())
            print(f"{ours}: {results.seconds[ours] * 1e6:.1f} us", *describe(comparisons), sep=" | ")
    for row in rows:
        if "failure" in row:
            failures[row["failure"]].append(cases.Case.of(row))
    for failure, (first, *others) in failures.items():
        print(f"{first.contender} FAILED on {first}, and on {len(others)} more\n{failure}")
    failed = sum(map(len, failures.values()))
    print(f"{len(rows)} timings, {missed} missed, {failed} failed")
    return int(missed > 0 or failed > 0)


def main():
    options, start = parse(), time.monotonic()
    jobs = chosen_jobs(options)
    if not jobs:
        sys.exit("no row matches these options")
    print("left out:", ", ".join(sorted(left_out(options))) or "nothing")
    run = describe_run(options, jobs[0]) if options.json else None
    # Each process would start a compiler on every core.
    compilers = max(2, nc.get_num_threads() // options.processes)
    os.environ.setdefault("HUMMING_MAX_PARALLEL_BUILD_WORKERS", str(compilers))
    rows = []
    with Runner(options.processes) as runner:
        if options.processes > 1:
            runner.rehearse(jobs)
            print(f"compiled after {time.monotonic() - start:.0f} s", flush=True)
        for job in jobs:
            rows += [case._asdict() | figures for case, figures in zip(job.cases, runner.figures(job), strict=True)]
            if options.json:
                write(options.json, run, rows)
    status = summarize(rows)
    print(f"finished after {time.monotonic() - start:.0f} s")
    return status


if __name__ == "__main__":
    sys.exit(main())
