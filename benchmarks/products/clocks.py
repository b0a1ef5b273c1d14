"""The time of one call, among calls that each have their own copy of the weight."""

import math
import statistics
import time
from functools import cache

import torch

from benchmarks.timing import ROUNDS

LEAST_GPU_ROUND = 0.002
CPU_WARM_UP = 0.02
LEAST_CPU_TIME = 0.05
LEAST_CPU_CALLS = 2


@cache
def _capture_stream():
    return torch.cuda.Stream()


def _graph_of(calls):
    """Captured by hand, because `torch.cuda.graph` first frees memory, which takes longer than the timing."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        # A library may set up a workspace for each stream, and cannot do so during a capture.
        calls[0]()
        torch.cuda.synchronize()
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    return graph


def _replay_seconds(graph, times):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(times):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / times


def gpu_seconds(calls, rows):
    """The median of several rounds of a CUDA graph."""
    # The gap between two replays is longer than that between two kernels, so a graph holds many short calls.
    least_calls = 32 if rows <= 256 else 1
    calls = calls * math.ceil(least_calls / len(calls))
    graph = _graph_of(calls)
    times = math.ceil(LEAST_GPU_ROUND / _replay_seconds(graph, 1))
    return statistics.median(_replay_seconds(graph, times) for _ in range(ROUNDS)) / len(calls)


def wait_for_idle_threads():
    """OpenMP's workers, OpenBLAS's and ours all spin after a job, and would take cores from the next contender."""
    pause = 0.01
    for _ in range(50):
        before = time.process_time()
        time.sleep(pause)
        if time.process_time() - before < pause / 5:
            return


def _call_times(next_call, least_calls, least_seconds):
    times = []
    while len(times) < least_calls or sum(times) < least_seconds:
        call = next_call()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def cpu_seconds(next_call):
    """The median call, once the contender's threads are awake and the system has spread them over the cores."""
    wait_for_idle_threads()
    _call_times(next_call, 1, CPU_WARM_UP)
    return statistics.median_low(_call_times(next_call, LEAST_CPU_CALLS, LEAST_CPU_TIME))
