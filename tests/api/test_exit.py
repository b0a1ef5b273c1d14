"""The program ends with status 0 whatever its daemon threads are doing."""

import pytest

from tests.api.harness import only
from tests.api.test_process import run_script

ENDS_WHILE_BUSY = """
    import itertools, threading, time
    import numpy as np
    import narrowcast as nc

    x = np.ones({size}, np.float32)
    if {device!r}:
        import torch
        x = torch.from_numpy(x).to({device!r})
    started = threading.Event()

    def work():
        for bias in itertools.cycle(range({kernels})):
            nc.round(x, nc.FloatFormat(4, 3, specials="finite", bias=bias), **{options})
            started.set()

    nc.set_num_threads(3)
    threading.Thread(target=work, daemon=True).start()
    assert started.wait(100)
    time.sleep(0.02)
"""


@only("cpu", "cpu-torch", "webgpu", "cuda")
@pytest.mark.parametrize(
    ("kernels", "size"), [(100, 64), (1, 64), (1, 2**20)], ids=["compiling", "small calls", "large calls"]
)
def test_the_program_ends_while_a_daemon_thread_works(backend, kernels, size):
    device = getattr(backend, "device", None)
    run_script(ENDS_WHILE_BUSY.format(size=size, kernels=kernels, device=device, options=backend.options))


def test_the_end_waits_for_the_compiler():
    """A crash needs bad luck, so this checks the order of events that rules it out."""
    script = """
        import os, threading, time
        import narrowcast as nc
        from narrowcast._backends.cpu.compiler import Compiler

        nc.round([1.0], "e4m3")
        inside, compile = threading.Event(), Compiler.addresses

        def compile_slowly(*arguments):
            inside.set()
            time.sleep(1)
            addresses = compile(*arguments)
            os.write(1, b"compiled ")
            return addresses

        def work():
            for format in ("e5m2", "e3m2"):
                nc.round([1.0], format)

        Compiler.addresses = compile_slowly
        threading.Thread(target=work, daemon=True).start()
        inside.wait()
    """
    assert run_script(script).startswith("compiled")


def test_exit_handlers_and_their_threads_can_still_make_calls():
    script = """
        import atexit, threading

        def finish():
            asked.set()
            worker.join()
            print(nc.round([500.0], "e2m1"))

        # Registered before narrowcast is imported, so it runs after any handler of narrowcast's.
        atexit.register(finish)
        import narrowcast as nc

        nc.round([1.0], "e4m3")
        asked = threading.Event()
        worker = threading.Thread(target=lambda: asked.wait() and print(nc.round([500.0], "e3m2")), daemon=True)
        worker.start()
    """
    assert run_script(script).split() == ["[28.]", "[6.]"]


def test_dropping_the_exit_handlers_stops_no_thread():
    """Newer Pythons do this in each process that multiprocessing forks."""
    script = """
        import atexit
        from concurrent.futures import ThreadPoolExecutor
        import narrowcast as nc

        nc.round([1.0], "e4m3")
        atexit._clear()
        print(ThreadPoolExecutor(1).submit(nc.round, [500.0], "e3m2").result(60))
    """
    assert run_script(script) == "[28.]"
