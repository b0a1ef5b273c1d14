"""Headers that are too large, and too little memory or too few threads."""

import json
import resource
import subprocess
import sys
import threading

import numpy as np
import pytest

import narrowcast as nc
from narrowcast._checkpoint import inspection
from narrowcast._checkpoint.tensors.parallel import for_each_window
from narrowcast._checkpoint.tensors.windows import Window
from narrowcast._cli import main
from tests.checkpoint import files
from tests.checkpoint.files import contents, write, write_raw

MB = 10**6
EMPTY = b'{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'

# Prints its own peak memory and processor time. Its parent's memory would count in `ru_maxrss`.
MEASURED = """
import atexit, re, time
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], time.process_time()))
from narrowcast._cli import main
main()
"""


def run_capped(cap, *arguments):
    """The command's exit status, standard error, peak bytes and seconds."""
    if sys.platform != "linux":
        pytest.skip("needs Linux's limit on the address space")
    run = subprocess.run(
        ["sh", "-c", f'ulimit -v {cap // 1024}; exec "$@"', "sh", sys.executable, "-c", MEASURED, *map(str, arguments)],
        capture_output=True,
        text=True,
    )
    peak, seconds = run.stdout.split()[-2:]
    return run.returncode, run.stderr, int(peak) * 1024, float(seconds)


def numbered(member, count):
    return b",".join(member % number for number in range(count))


HOSTILE = {
    "long name": (lambda: b'{"%s":%s}' % (b"n" * MB, EMPTY), "a name of more than 4,096"),
    "long names": (lambda: b"{%s}" % numbered(b'"%4000d":' + EMPTY, 24_000), "40 MB of names"),
    "long dtype": (lambda: b'{"a":%s}' % EMPTY.replace(b"U8", b"x" * MB), "lacks a valid dtype"),
    "junk": (lambda: b"\xff" * 99 * MB, "damaged"),
    "lists": (lambda: b'{"a":[%s[]]}' % (b"[]," * 33 * MB), "lists and objects"),
    "objects": (lambda: b"[%s{}]" % (b"{}," * 33 * MB), "lists and objects"),
    "numbers": (lambda: b'{"a":{"shape":[%s0]}}' % (b"0," * 49 * MB), "damaged"),
    "strings": (lambda: b'{"a":{"shape":[%s0]}}' % (b'"",' * 33 * MB), "damaged"),
    "nesting": (lambda: b'{"a":' * 100_000 + b"0" + b"}" * 100_000, "damaged"),
    "nested shape": (lambda: b'{"a":{"shape":%s}}' % (b"[" * 2000 + b"]" * 2000), "damaged|lacks a valid"),
    "keys": (lambda: b"{%s}" % numbered(b'"%d":0', 2 * MB), "100,000 keys"),
    "tensors": (lambda: b"{%s}" % numbered(b'"%d":' + EMPTY, 1_500_000), "500,000 tensors"),
    "metadata": (lambda: b'{"__metadata__":{"a":"%s"}}' % (b"x" * 99 * MB), "40 MB of metadata"),
    "metadata keys": (lambda: b'{"__metadata__":{%s}}' % numbered(b'"%d":""', 2 * MB), "100,000 keys"),
    "JSON in metadata": (lambda: b'{"__metadata__":{"narrowcast":"[%s[]]"}}' % (b"[]," * 13 * MB), "lists and"),
}


@pytest.mark.parametrize("kind", HOSTILE)
def test_a_hostile_header_is_refused_quickly_in_one_short_line(tmp_path, kind):
    make, words = HOSTILE[kind]
    path = write_raw(tmp_path / "a.safetensors", make())
    status, error, peak, seconds = run_capped(2500 * MB, "convert", path, tmp_path / "out", "--to", "bf16")
    path.unlink()
    assert status == 1
    assert any(word in error for word in words.split("|"))
    assert error.count("\n") == 1 and len(error) < 500
    assert peak < 400 * MB and seconds < 5


def test_an_ordinary_large_header_is_read(tmp_path):
    header = {
        f"model.layers.{n // 1000}.mlp.experts.{n % 1000}.down_proj.weight": {
            "dtype": "BF16",
            "shape": [1, 1],
            "data_offsets": [2 * n, 2 * n + 2],
        }
        for n in range(150_000)
    }
    tags = json.dumps({"folder": {f"tag \N{CAT} {n}": n for n in range(300_000)}}, ensure_ascii=False)
    header["__metadata__"] = {"ss_tag_frequency": tags, "modelspec.thumbnail": "A" * 5 * MB}
    path = write_raw(tmp_path / "a.safetensors", header, bytes(300_000))
    status, error, peak, _ = run_capped(2500 * MB, "inspect", path)
    assert (status, error) == (0, "")
    assert peak < 400 * MB


@pytest.mark.parametrize("character", ["n", "\N{CAT}", '"'])
def test_what_is_saved_can_be_loaded(tmp_path, character):
    path = tmp_path / "a.safetensors"
    nc.save_file({character * 4096: np.ones(1)}, path)
    with pytest.raises(nc.CheckpointError, match="more than 4,096 characters"):
        nc.save_file({character * 4097: np.ones(1)}, path)
    with pytest.raises(nc.CheckpointError, match="40 MB of metadata"):
        nc.save_file({}, path, metadata={"a": "x" * 41 * MB})
    assert list(nc.load_file(path)) == [character * 4096]


def test_many_threads_in_a_small_address_space(tmp_path, converted):
    source = write(tmp_path / "source", {f"{n}.weight": files.weights(2048, 2048) for n in range(3)})
    status, error, *_ = run_capped(800 * MB, "convert", source, tmp_path / "out", "--to", "nvfp4", "--threads", 16)
    assert (status, error) == (0, "")
    assert contents(tmp_path / "out") == contents(converted(source, "nvfp4"))


def test_threads_do_not_each_keep_a_large_window(tmp_path):
    """A row of tiles of so wide a matrix takes 16 MB once it is decoded."""
    codes = np.tile(files.fp8_codes(128, 2**15), (24, 1))
    tensors = {"a.weight": codes, "a.weight_scale_inv": np.full((24, 256), 0.3, np.float32)}
    source = write(tmp_path / "source", tensors, files.quantized_config("fp8", weight_block_size=[128, 128]))
    options = "--to", "fp8_block_ue8m0", "--threads", 64
    status, _, peak, _ = run_capped(16_000 * MB, "convert", source, tmp_path / "out", *options)
    assert status == 0
    assert peak < 250 * MB


def test_an_address_space_too_small_for_the_libraries_is_named(tmp_path, source):
    status, error, *_ = run_capped(200 * MB, "convert", source, tmp_path / "out", "--to", "nvfp4")
    assert status == 1
    assert error == "error: out of memory: `ulimit -v` allows 200.0 MB; raise it, or use fewer threads\n"


@pytest.mark.parametrize(("asked", "startable", "expected"), [(1, 99, 1), (64, 99, 20), (16, 2, 3), (16, 0, 1)])
def test_the_threads_that_ran_are_counted(monkeypatch, asked, startable, expected):
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        pytest.skip("the address space is limited")
    start, allowed = threading.Thread.start, iter(range(startable))

    def start_some(thread):
        if next(allowed, None) is None:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_some)
    everyone, done = threading.Barrier(expected, timeout=30), []

    def work(job, window):
        everyone.wait()
        done.append((job, threading.get_ident()))

    assert for_each_window([(job, Window(0, range(1), range(1))) for job in range(60)], work, asked) == expected
    jobs, threads = zip(*done, strict=True)
    assert (sorted(jobs), len(set(threads))) == (list(range(60)), expected)


@pytest.mark.parametrize(("error", "start"), [(MemoryError(), "out of memory"), (ValueError("x" * MB), "xxx")])
def test_any_such_error_is_one_short_line(monkeypatch, capsys, error, start):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(inspection, "inspect", fail)
    with pytest.raises(SystemExit, match="1"):
        main(["inspect", "anything"])
    printed = capsys.readouterr().err
    assert printed.startswith(f"error: {start}")
    assert printed.count("\n") == 1 and len(printed) < 2100
