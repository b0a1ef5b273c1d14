"""The process around `linear`: threads, floating-point state, streams and graphs."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import narrowcast as nc
from tests import oracle
from tests.api.harness import HOST, covering, only
from tests.api.products import DTYPES, MANY_ROWS, check_linear
from tests.api.test_streams import capture
from tests.oracle.inputs import normal
from tests.oracle.weights import random_weight

SHAPE = (80, 512)
WEIGHT, BIAS = random_weight("nvfp4", SHAPE), normal(80, "float16", seed=2)
ROWS = (1, 8, MANY_ROWS)
# The second has too few rows to go round, which tempts a schedule to split each sum.
LARGE_SHAPES = ((1021, 2051), (24, 2**16))


@pytest.fixture(autouse=True)
def restore_thread_count():
    before = nc.get_num_threads()
    yield
    nc.set_num_threads(before)


@covering({"cpu": 4, "cpu-haswell": 1}, shape=LARGE_SHAPES, rows=(1, 5), scheme=("nvfp4", "fp8_block"))
def test_any_thread_count_gives_the_same_bytes(backend, shape, rows, scheme):
    x, weight = normal((rows, shape[1])), random_weight(scheme, shape)
    nc.set_num_threads(1)
    expected = check_linear(backend, x, weight)
    for count in (2, 3, 7):
        nc.set_num_threads(count)
        oracle.assert_same(backend.call("linear", x, weight), expected)


_WITH_TORCHS_THREADS = """
import os, signal, torch, narrowcast as nc
torch.set_num_threads(3)
x, weight = torch.randn(2, 2048), torch.randn(1024, 2048)
weight.exp()
nc.set_num_threads(1)
weight = nc.quantize(weight, "nvfp4")
expected = nc.linear(x, weight).numpy().tobytes()
threads = len(os.listdir("/proc/self/task"))
for count in (2, 3, 8):
    nc.set_num_threads(count)
    assert nc.linear(x, weight).numpy().tobytes() == expected
assert len(os.listdir("/proc/self/task")) == threads, "it started threads of its own"
if os.fork() == 0:
    signal.alarm(20)
    os._exit(nc.linear(x, weight).numpy().tobytes() != expected)
assert os.wait()[1] == 0, "it hung or went wrong after a fork"
"""


@only("cpu-torch")
@pytest.mark.skipif(sys.platform != "linux", reason="only on Linux does it use torch's threads")
def test_tensors_use_torchs_threads_except_after_a_fork(backend):
    subprocess.run([sys.executable, "-c", _WITH_TORCHS_THREADS], check=True)


@covering({"cpu": 2, "cuda": 9}, rows=(1, 8, 16), dtype=DTYPES, shape=LARGE_SHAPES)
def test_a_repeated_call_gives_the_same_bytes(backend, rows, dtype, shape):
    x, weight = normal((rows, shape[1]), dtype), random_weight("nvfp4", shape)
    expected = check_linear(backend, x, weight)
    placed = backend.put(x), backend.translate(weight)
    for result in [nc.linear(*placed) for _ in range(20)]:
        oracle.assert_same(backend.get(result), expected)


@only("cpu", "cpu-torch", "cuda")
@pytest.mark.parametrize("rows", ROWS)
def test_threads_that_share_a_plan_do_not_share_their_scratch(backend, rows):
    def work(seed):
        x, weight = normal((rows, SHAPE[1]), "float16", seed=seed), random_weight("nvfp4", SHAPE, seed=seed)
        placed = [backend.translate(argument) for argument in (x, weight, BIAS)]
        return [nc.linear(*placed) for _ in range(30)], oracle.linear(x, weight, BIAS)

    nc.set_num_threads(3)
    with ThreadPoolExecutor(4) as pool:
        for results, expected in pool.map(work, range(4)):
            for result in results:
                oracle.assert_close(backend.get(result), expected)


@only("cpu")
def test_a_thread_that_flushes_subnormals_gets_the_same_bytes(backend):
    torch = pytest.importorskip("torch")
    x, weight = normal((1, SHAPE[1]), deviation=2.0**-130), random_weight("mxfp4", SHAPE, largest=2.0**60)
    expected, subnormal = check_linear(backend, x, weight), np.float32(1e-40)
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush subnormals")
    try:
        result = backend.call("linear", x, weight)
        assert (subnormal * np.float32(2)).view(np.uint32) == 0
    finally:
        torch.set_flush_denormal(False)
    oracle.assert_same(result, expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rows", ROWS)
def test_numpy_neither_warns_nor_raises_on_overflow_or_nan(rows):
    x = normal((rows, SHAPE[1]), "float16", deviation=2.0**13)
    x[1:2, 3] = np.inf
    with np.errstate(all="raise"):
        result = HOST.call("linear", x, WEIGHT)
    oracle.assert_close(result, oracle.linear(x, WEIGHT))
    assert np.isinf(result).any()


@covering({"cuda": 9}, rows=ROWS, dtype=DTYPES)
def test_a_replayed_graph_follows_all_its_inputs(backend, rows, dtype):
    placed, q, bias = map(backend.translate, (normal((rows, SHAPE[1]), dtype), WEIGHT, BIAS))
    graph, result = capture(backend.torch, lambda: nc.linear(placed, q, bias))
    # The magnitudes fall, so a sum left over from the last replay would show.
    for seed, largest in enumerate((50, 0.1), 1):
        x, new_bias = normal((rows, SHAPE[1]), dtype, seed=seed), normal(SHAPE[0], "float16", seed=seed)
        weight = random_weight("nvfp4", SHAPE, largest=largest, seed=seed)
        placed.copy_(backend.put(x))
        bias.copy_(backend.put(new_bias))
        for name in ("data", "scales", "tensor_scale"):
            getattr(q, name).copy_(backend.put(getattr(weight, name)))
        graph.replay()
        oracle.assert_close(backend.get(result), oracle.linear(x, weight, new_bias))


@covering({"cuda": 9}, rows=ROWS, dtype=DTYPES)
def test_work_queues_behind_a_side_stream_without_waiting(backend, rows, dtype):
    torch = backend.torch
    x = normal((rows, SHAPE[1]), dtype)
    late, placed, q, bias = map(backend.translate, (x, np.zeros_like(x), WEIGHT, BIAS))
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        # Loading a kernel, and a stream's first allocation, may wait.
        nc.linear(placed, q, bias)
        torch.cuda._sleep(1)
        stream.synchronize()
        torch.cuda._sleep(10**9)
        placed.copy_(late)
        result = nc.linear(placed, q, bias)
        assert not stream.query()
    stream.synchronize()
    oracle.assert_close(backend.get(result), oracle.linear(x, WEIGHT, BIAS))


@covering({"cuda": 6}, rows=ROWS, shape=LARGE_SHAPES, dtype=("float16", "float32"))
def test_streams_that_share_a_plan_do_not_share_their_scratch(backend, rows, shape, dtype):
    torch = backend.torch
    cases = [
        (normal((rows, shape[1]), dtype, seed=seed), random_weight("nvfp4", shape, largest=30**seed, seed=seed))
        for seed in range(2)
    ]
    placed = [[backend.translate(argument) for argument in case] for case in cases]
    streams, results = [torch.cuda.Stream() for _ in cases], [[] for _ in cases]
    nc.linear(*placed[0])
    torch.cuda.synchronize()
    for stream in streams:
        # Both queues fill while they sleep, and then run at once.
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)
    for _ in range(10):
        for stream, arguments, found in zip(streams, placed, results, strict=True):
            with torch.cuda.stream(stream):
                found.append(nc.linear(*arguments))
    torch.cuda.synchronize()
    for case, found in zip(cases, results, strict=True):
        expected = oracle.linear(*case)
        for result in found:
            oracle.assert_close(backend.get(result), expected)


@only("cuda-cupy")
def test_cupys_current_stream_is_used(backend):
    x = normal((8, SHAPE[1]), "float16")
    placed, q, bias, out = map(backend.translate, (np.zeros_like(x), WEIGHT, BIAS, np.zeros((8, SHAPE[0]), x.dtype)))
    with backend.cupy.cuda.Stream(non_blocking=True) as stream:
        backend.cupy.cuda.Device().synchronize()
        nc.linear(placed, q, bias, out=out)
        stream.synchronize()
        stream.begin_capture()
        nc.linear(placed, q, bias, out=out)
        graph = stream.end_capture()
        placed.set(x)
        graph.launch(stream)
        stream.synchronize()
    oracle.assert_close(backend.get(out), oracle.linear(x, WEIGHT, BIAS))
