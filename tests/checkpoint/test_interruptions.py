"""Failures midway, reruns, and executors."""

import dataclasses
import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest

import narrowcast as nc
from narrowcast._backends.cpu.threads import Pool
from narrowcast._checkpoint.destination import lock
from narrowcast._cli import main
from tests.checkpoint import files
from tests.checkpoint.files import contents, write

# Stops itself once two and a half of four shards are written.
STOPPED_RUN = """
import os, resource, signal, sys, time
import narrowcast as nc

# A shell starts a background job with SIGINT ignored, and its children inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
source, destination, how = sys.argv[1:]
done = 0

def progress(count, total):
    global done
    done += count
    if done > 0.6 * total:
        done = -total
        if how == "full":
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        else:
            os.kill(os.getpid(), int(how))
            time.sleep(0.5)

nc.convert(source, destination, to="nvfp4", overwrite=True, threads=1, progress=progress)
"""


class Stop(Exception):
    pass


@pytest.fixture
def sharded(tmp_path):
    return write(tmp_path / "source", files.llama(layers=4), shards=4)


def stop_midway(source, destination, **options):
    done = []

    def progress(count, total):
        done.append(count)
        if sum(done) > 0.6 * total:
            raise Stop

    with pytest.raises(Stop):
        nc.convert(source, destination, progress=progress, **options)


@pytest.mark.parametrize("how", [str(signal.SIGKILL.value), str(signal.SIGINT.value), "full"])
def test_the_old_destination_survives_and_a_rerun_reuses_shards(tmp_path, sharded, converted, how):
    destination = write(tmp_path / "out", {"old": files.weights(3)})
    old, original = contents(destination), contents(sharded)
    run = subprocess.run([sys.executable, "-c", STOPPED_RUN, sharded, destination, how], capture_output=True, text=True)
    assert run.returncode != 0
    assert how != "full" or f"File too large: '{destination}'" in run.stderr
    assert (contents(destination), contents(sharded)) == (old, original)

    report = nc.convert(sharded, destination, to="nvfp4", overwrite=True)
    assert report["reused_shards"] == 2
    assert sorted(tmp_path.iterdir()) == [destination, sharded]
    assert contents(destination) == contents(converted(sharded, "nvfp4"))
    assert report["tensors"] == converted.report["tensors"]


@pytest.mark.parametrize("change", ["rule", "fused source", "lost bytes"])
def test_a_shard_is_not_reused_if_it_could_differ(tmp_path, sharded, converted, change):
    destination = tmp_path / "out"
    stop_midway(sharded, destination, to="nvfp4", rule="amax")
    assert not destination.exists()
    if change == "fused source":
        last = sharded / "model-00004-of-00004.safetensors"
        files.save_file({name: array * 2 for name, array in files.read(last).items()}, last)
    if change == "lost bytes":
        for path in tmp_path.glob(".out.partial/*/*.safetensors"):
            path.write_bytes(path.read_bytes()[:-4096] + bytes(4096))
    rule = "best" if change == "rule" else "amax"
    assert nc.convert(sharded, destination, to="nvfp4", rule=rule)["reused_shards"] == 0
    assert contents(destination) == contents(converted(sharded, "nvfp4", rule=rule))


def test_a_failure_while_replacing_restores_the_old_destination(tmp_path, monkeypatch, sharded, converted):
    destination = write(tmp_path / "out", {"old": files.weights(3)})
    old, replace = contents(destination), Path.replace

    def fail(path, target):
        if target == destination / "model-00003-of-00004.safetensors":
            raise Stop
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(Stop):
        patch.setattr(Path, "replace", fail)
        nc.convert(sharded, destination, to="e4m3", overwrite=True)
    assert contents(destination) == old

    assert nc.convert(sharded, destination, to="e4m3", overwrite=True)["reused_shards"] == 4
    assert contents(destination) == contents(converted(sharded, "e4m3"))


def test_progress_starts_at_what_was_reused_and_ends_at_the_total(tmp_path, sharded):
    stop_midway(sharded, tmp_path / "out", to="e4m3", threads=1)
    calls = []
    report = nc.convert(sharded, tmp_path / "out", to="e4m3", progress=lambda *call: calls.append(call))
    counts, totals = zip(*calls, strict=True)
    assert set(totals) == {report["source_bytes"]}
    assert counts[0] / totals[0] == pytest.approx(0.5, abs=0.05)
    assert sum(counts) == pytest.approx(totals[0])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"version": "0.0.1"}, nc.BackendError, "every machine needs 0.0.1"),
        ({"path": Path("elsewhere/shard.safetensors")}, nc.CheckpointError, "workers must share the file system"),
    ],
)
def test_a_worker_that_differs_says_so(tmp_path, sharded, change, error, message):
    class Elsewhere(ThreadPoolExecutor):
        def submit(self, run):
            return super().submit(dataclasses.replace(run.__self__, **change).run)

    with Elsewhere(1) as executor, pytest.raises(error, match=message):
        nc.convert(sharded, tmp_path / "out", to="e4m3", executor=executor)


def test_one_thread_asks_no_other_for_help(tmp_path, monkeypatch, converted):
    source = write(tmp_path / "source", {"a.weight": files.weights(512, 1024)})
    monkeypatch.setattr(Pool, "workers", lambda *_: pytest.fail("a kernel asked for more threads"))
    converted(source, "e4m3", threads=1)


def test_two_runs_cannot_share_a_destination(tmp_path, source):
    runs = []

    def progress(count, total):
        if not count:
            command = [sys.executable, "-m", "narrowcast", "convert", source, tmp_path / "out", "--to", "f16"]
            runs.append(subprocess.run(command, capture_output=True, text=True))

    nc.convert(source, tmp_path / "out", to="bf16", progress=progress)
    assert "another conversion is writing" in runs[0].stderr
    assert files.read_raw(tmp_path / "out") == files.read_raw(source)


def test_a_second_thread_is_refused_and_leaves_the_lock_in_force(tmp_path, source):
    runs = []

    def progress(count, total):
        if not count:
            with ThreadPoolExecutor(1) as thread:
                runs.append(thread.submit(nc.convert, source, tmp_path / "out", to="f16").exception())
            command = [sys.executable, "-m", "narrowcast", "convert", source, tmp_path / "out", "--to", "f16"]
            runs.append(subprocess.run(command, capture_output=True, text=True).stderr)

    nc.convert(source, tmp_path / "out", to="bf16", progress=progress)
    assert isinstance(runs[0], nc.CheckpointError)
    assert all("another conversion is writing" in str(run) for run in runs)
    assert files.read_raw(tmp_path / "out") == files.read_raw(source)


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("kind", ["threads", "processes"])
def test_of_many_runs_at_once_exactly_one_wins(tmp_path, source, converted, kind, exists):
    expected = {to: contents(converted(source, to)) for to in ("f16", "f32", "bf16")}
    spawn = multiprocessing.get_context("spawn")
    with ThreadPoolExecutor(3) if kind == "threads" else ProcessPoolExecutor(3, spawn) as pool:
        for attempt in range(15):
            destination = tmp_path / f"race-{attempt}" / "out"
            if exists:
                destination.mkdir(parents=True)
            runs = {to: pool.submit(nc.convert, source, destination, to=to) for to in expected}
            (winner,) = (to for to, run in runs.items() if not isinstance(run.exception(), nc.CheckpointError))
            runs[winner].result()
            assert contents(destination) == expected[winner]
            assert os.listdir(destination.parent) == ["out"]


def test_a_lock_file_that_its_holder_has_just_deleted_is_not_trusted(tmp_path, monkeypatch, source):
    try_lock = lock._try_lock

    def after_two_other_runs(file):
        os.unlink(file.name)
        Path(file.name).touch()
        return try_lock(file)

    monkeypatch.setattr(lock, "_try_lock", after_two_other_runs)
    with pytest.raises(nc.CheckpointError, match="another conversion is writing"):
        nc.convert(source, tmp_path / "out", to="f16")


def test_a_run_that_finishes_first_is_not_overwritten(tmp_path, monkeypatch, source):
    try_lock = lock._try_lock

    def after_another_run(file):
        write(tmp_path / "out", {"theirs": files.weights(3)})
        return try_lock(file)

    monkeypatch.setattr(lock, "_try_lock", after_another_run)
    with pytest.raises(nc.CheckpointError, match="already exists"):
        nc.convert(source, tmp_path / "out", to="f16")
    assert list(files.read(tmp_path / "out")) == ["theirs"]


@pytest.mark.parametrize(
    "make", [ThreadPoolExecutor, lambda count: ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))]
)
def test_any_executor_writes_the_same_files(sharded, converted, make):
    with make(2) as executor:
        output = converted(sharded, "nvfp4", executor=executor)
    assert contents(output) == contents(converted(sharded, "nvfp4", threads=1))


def test_a_dask_cluster_that_loses_a_worker(tmp_path, capsys, sharded, converted):
    distributed = pytest.importorskip("distributed")
    marker = tmp_path / "killed"

    def die_while_writing():
        """The first worker to get some way into a shard is killed there."""
        from narrowcast._checkpoint.containers.writing import Writer

        write_rows, calls = Writer.write_rows, []

        def write_or_die(*arguments):
            calls.append(write_rows(*arguments))
            if len(calls) == 5:
                try:
                    marker.mkdir()
                except FileExistsError:
                    return
                os.kill(os.getpid(), signal.SIGKILL)

        Writer.write_rows = write_or_die

    local = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster,
        cluster.get_client() as client,
    ):
        command = ["convert", sharded, tmp_path / "out", "--to", "nvfp4", "--dask", cluster.scheduler_address]
        client.run(lambda: sys.modules.update(narrowcast=None))
        with pytest.raises(SystemExit, match="1"):
            main(list(map(str, command)))
        assert "narrowcast is not installed at tcp://127.0.0.1" in capsys.readouterr().err
        client.run(lambda: sys.modules.pop("narrowcast"))

        client.run(die_while_writing)
        subprocess.run([sys.executable, "-m", "narrowcast", *command], check=True, timeout=120)
    assert marker.exists()
    assert contents(tmp_path / "out") == contents(converted(sharded, "nvfp4"))
