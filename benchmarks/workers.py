"""Where rows run. Compiling takes longer than timing, so several processes can compile at once, then time in turns."""

import traceback
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import torch

from benchmarks import timing
from benchmarks.processes import Processes
from benchmarks.suites import SUITES

PEERS_AT_ONCE = 4
"""On one thread some peers take seconds for a call, so this many of their rows run at once, in separate processes."""


class Job(NamedTuple):
    bench: timing.Bench
    suite: str
    name: str

    @property
    def group(self):
        """The rows of a group share what they compile, so one process takes them all."""
        work = "" if self.suite == "overheads" else self.name.rpartition(": ")[2].removesuffix(" within the cache")
        return self.bench.device, self.bench.threads, self.suite, work


def _measure(job):
    """The row's figures, or the text of its error: a run is long, so one broken row must not lose the rest."""
    job.bench.activate()
    try:
        figures = dict(SUITES[job.suite](job.bench))[job.name]()
    except Exception:
        figures = traceback.format_exc()
    # This raises if the row has left CUDA unusable. The other processes need the memory.
    job.bench.wait()
    torch.cuda.empty_cache()
    return figures


def _copy_rate(bench):
    bench.activate()
    return timing.copy_rate(bench)


class Workers:
    """With a count of one, everything runs in this process."""

    def __init__(self, count):
        self._processes = Processes(count if count > 1 else 0)
        self._crashes = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._processes.stop()

    def rehearse(self, jobs):
        """Compile everything. A process keeps what it compiles, and so later times the rows that it rehearsed."""
        if not self._processes:
            return
        groups = defaultdict(list)
        # The slowest to compile go first, so that the processes finish together.
        for job in sorted(jobs, key=lambda job: job.suite not in ("overheads", "peers", "activations")):
            groups[job.group].append(job._replace(bench=replace(job.bench, is_rehearsal=True)))
        self._processes.share_out(groups, self._figures)

    def copy_rate(self, bench):
        return self._processes.owner().call(_copy_rate, bench) if self._processes else _copy_rate(bench)

    def _figures(self, job):
        key = job.group, job.name
        if key not in self._crashes:
            try:
                return self._processes.owner(job.group).call(_measure, job) if self._processes else _measure(job)
            except Exception:
                self._crashes[key] = traceback.format_exc()
        return self._crashes[key]

    def measure(self, jobs):
        """Each job of one suite and machine, with its figures or the text of its error."""
        if self._processes and jobs[0].bench.is_one_thread and jobs[0].suite == "peers":
            with ThreadPoolExecutor(PEERS_AT_ONCE) as threads:
                yield from zip(jobs, threads.map(self._figures, jobs), strict=True)
        else:
            yield from zip(jobs, map(self._figures, jobs), strict=True)
