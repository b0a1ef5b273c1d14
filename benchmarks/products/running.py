"""Where jobs run. Processes compile at once, then time in turns. A crash loses only the job that caused it."""

import traceback
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

from benchmarks.processes import Process
from benchmarks.products.cases import HUMMING
from benchmarks.products.measuring import measure


def _key(job):
    return job.cases[0]


def _group(job):
    """The layers of a scheme share some of what they compile, so one process takes them all."""
    case = job.cases[0]
    return case.scheme, case.contender == HUMMING


class Runner:
    def __init__(self, count):
        self._processes = [Process() for _ in range(count)]
        self._owners = defaultdict(lambda: self._processes[0])
        self._crashes = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with ThreadPoolExecutor() as threads:
            threads.map(Process.stop, self._processes)

    def rehearse(self, jobs):
        """Compile everything. A process keeps what it compiles, and so later times the jobs that it rehearsed."""
        groups = defaultdict(list)
        for job in jobs:
            groups[_group(job)].append(job._replace(is_rehearsal=True))
        idle = SimpleQueue()
        for process in self._processes:
            idle.put(process)

        def rehearse_group(group):
            self._owners[group] = idle.get()
            for job in groups[group]:
                self.figures(job)
            idle.put(self._owners[group])

        # Humming is the slowest to compile. It goes first, so that the processes finish together.
        order = sorted(groups, key=lambda group: not group[1])
        with ThreadPoolExecutor(len(self._processes)) as threads:
            list(threads.map(rehearse_group, order))

    def figures(self, job):
        """For each of the job's cases, its figures or its failure."""
        if _key(job) not in self._crashes:
            try:
                return self._owners[_group(job)].call(measure, job)
            except Exception:
                self._crashes[_key(job)] = traceback.format_exc(limit=0)
        return [{"failure": self._crashes[_key(job)]}] * len(job.cases)
