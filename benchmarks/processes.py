"""Processes that each run one call at a time, and outlive a crash or a hang."""

import faulthandler
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from queue import SimpleQueue

LONGEST_CALL = 150
"""Seconds after which a call is taken to hang."""


def _call_or_exit(function, argument):
    faulthandler.dump_traceback_later(LONGEST_CALL, exit=True)
    try:
        return function(argument)
    finally:
        faulthandler.cancel_dump_traceback_later()


class Process:
    """A call that fails raises here, and the next one gets a new process."""

    def __init__(self):
        self._lock = threading.Lock()
        self._start()

    def _start(self):
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def call(self, function, argument):
        with self._lock:
            try:
                return self._pool.submit(_call_or_exit, function, argument).result()
            except Exception:
                self.stop()
                self._start()
                raise

    def stop(self):
        self._pool.shutdown()


class Processes:
    """Several that compile at once. A process keeps what it compiles, so a group of jobs stays with its first one."""

    def __init__(self, count):
        self._all = [Process() for _ in range(count)]
        self._owners = {}

    def __len__(self):
        return len(self._all)

    def owner(self, group=None):
        """The first process takes whatever was not shared out."""
        return self._owners.get(group, self._all[0])

    def share_out(self, groups, run):
        """Give each group in turn to an idle process, and call `run(job)` for each of the group's jobs."""
        idle = SimpleQueue()
        for process in self._all:
            idle.put(process)

        def run_group(group):
            self._owners[group] = idle.get()
            for job in groups[group]:
                run(job)
            idle.put(self._owners[group])

        with ThreadPoolExecutor(len(self._all)) as threads:
            list(threads.map(run_group, groups))

    def stop(self):
        with ThreadPoolExecutor() as threads:
            threads.map(Process.stop, self._all)
