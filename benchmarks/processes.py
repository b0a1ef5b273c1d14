"""A process that runs one call at a time, and outlives a crash or a hang."""

import faulthandler
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor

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
