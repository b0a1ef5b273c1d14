"""Time narrowcast beside the copy rate and its peers. It exits with 1 if a row fails or misses its target."""

import argparse
import re
import sys
import time
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import torch

import narrowcast as nc
from benchmarks.provenance import provenance
from benchmarks.published import is_published
from benchmarks.recorded import write
from benchmarks.rows import figure, is_missed, target
from benchmarks.suites import SUITES
from benchmarks.timing import Bench
from benchmarks.workers import Job, Workers


def describe(row):
    value = "no peer" if row["value"] is None else figure(row)
    notes = [f"{name} {seconds / row['seconds']:.3g}" for name, seconds in row.get("peers", {}).items()]
    notes += [f"{name} failed" for name in row.get("failures", {})]
    if "peer_seconds" in row:
        notes.append(f"{row['seconds'] * 1e6:.3g} us beside {row['peer_seconds'] * 1e6:.3g} us")
    verdict = "MISSED" if is_missed(row) else ""
    return f"{row['name']:<64} {value:>7} {target(row):<9} {verdict:<6} {', '.join(notes)}".rstrip()


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", action="append", choices=["cpu", "cuda"], help="default: all that are here")
    parser.add_argument("--threads", action="append", type=int, help="default: one, and all")
    parser.add_argument("--suite", action="append", choices=SUITES, help="default: all")
    parser.add_argument("--match", default="", help="only the rows whose names match this regular expression")
    parser.add_argument("--published", action="store_true", help="only the rows of docs/performance.md")
    parser.add_argument("--processes", type=int, default=1, help="compile in this many first, and then time in turns")
    parser.add_argument("--label", default="cpu", help="what to call the processor in the results")
    parser.add_argument("--json", type=Path, help="write the rows here")
    parser.add_argument("--commit", help="the commit to record, for a copy that has no .git")
    return parser.parse_args()


def chosen_jobs(options):
    devices = options.device or [*["cuda"] * torch.cuda.is_available(), "cpu"]
    counts = options.threads or sorted({1, nc.get_num_threads()})
    for device in devices:
        for threads in counts if device == "cpu" else counts[-1:]:
            bench = Bench(device, threads, options.label)
            for suite in options.suite or SUITES:
                for name, _ in SUITES[suite](bench):
                    if re.search(options.match, name) and (not options.published or is_published(bench, suite, name)):
                        yield Job(bench, suite, name)


def measured(workers, jobs):
    """Each job with its figures, or with the text of its error."""
    start = time.monotonic()
    workers.rehearse(jobs)
    for bench, of_machine in groupby(jobs, lambda job: job.bench):
        bench = replace(bench, copy_rate=workers.copy_rate(bench))
        for suite, of_suite in groupby(of_machine, lambda job: job.suite):
            heading = f"{bench.label}, copy {bench.copy_rate / 1e9:.1f} GB/s, at {time.monotonic() - start:.0f} s."
            print(f"\n{heading} {SUITES[suite].__doc__}", flush=True)
            yield from workers.measure([job._replace(bench=bench) for job in of_suite])


def main():
    options = parse()
    run = provenance(options.commit) if options.json else None
    jobs = list(chosen_jobs(options))
    if not jobs:
        sys.exit("no row matches these options")
    rows, failed = [], 0
    with Workers(min(options.processes, len(jobs))) as workers:
        for (bench, suite, name), figures in measured(workers, jobs):
            if isinstance(figures, str):
                print(f"{name} FAILED\n{figures}", flush=True)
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
