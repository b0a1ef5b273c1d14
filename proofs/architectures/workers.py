"""Forked processes, so that one architecture's crash, hang or global state reaches no other."""

import multiprocessing
import resource
import signal
from multiprocessing.connection import wait

SECONDS = 300
MEMORY_BYTES = 6 * 2**30


class Died(str):
    """In place of a result: why the process gave none."""


def each_in_a_process(function, items, jobs):
    """Pairs of an item and the function's result for it, as they finish."""
    context = multiprocessing.get_context("fork")
    waiting, working = list(items), {}
    while waiting or working:
        while waiting and len(working) < jobs:
            item = waiting.pop(0)
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=_work, args=(function, item, sender), daemon=True)
            process.start()
            sender.close()
            working[receiver] = item, process
        for receiver in wait(working):
            item, process = working.pop(receiver)
            yield item, _result(receiver, process)


def _work(function, item, sender):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    signal.alarm(SECONDS)
    sender.send(function(item))


def _result(receiver, process):
    try:
        return receiver.recv()
    except EOFError:
        process.join()
        if process.exitcode == -signal.SIGALRM:
            return Died(f"it took more than {SECONDS} s")
        return Died(f"its process ended with status {process.exitcode}")
    finally:
        receiver.close()
        process.join()
