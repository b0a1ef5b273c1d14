"""Where jobs run. Processes compile at once, then time in turns. A crash loses only the job that caused it."""

import traceback
from collections import defaultdict

from benchmarks.processes import Processes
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
        self._processes = Processes(count)
        self._crashes = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._processes.stop()

    def rehearse(self, jobs):
        """Compile everything. A process keeps what it compiles, and so later times the jobs that it rehearsed."""
        groups = defaultdict(list)
        # Humming is the slowest to compile. It goes first, so that the processes finish together.
        for job in sorted(jobs, key=lambda job: job.cases[0].contender != HUMMING):
            groups[_group(job)].append(job._replace(is_rehearsal=True))
        self._processes.share_out(groups, self.figures)

    def figures(self, job):
        """For each of the job's cases, its figures or its failure."""
        if _key(job) not in self._crashes:
            try:
                return self._processes.owner(_group(job)).call(measure, job)
            except Exception:
                self._crashes[_key(job)] = traceback.format_exc(limit=0)
        return [{"failure": self._crashes[_key(job)]}] * len(job.cases)
