"""A source that changes gives one version throughout, or an error."""

import multiprocessing
import os
import platform
import shutil
import time
from concurrent.futures import ProcessPoolExecutor

import pytest

import narrowcast as nc
from narrowcast._checkpoint import comparison, save_and_load
from narrowcast._checkpoint.disk import stamps
from tests.checkpoint import files
from tests.checkpoint.files import contents, write
from tests.checkpoint.test_interruptions import stop_midway

FIRST, LAST = "model-00001-of-00004.safetensors", "model-00004-of-00004.safetensors"


@pytest.fixture
def sharded(tmp_path):
    folder = write(tmp_path / "source", files.llama(layers=8), shards=4)
    (folder / "tokenizer.json").write_text("{}")
    time.sleep(0.02)  # File times advance in ticks.
    return folder


def rewrite(path):
    """Changes one bit, which lies in no sampled piece of a large file."""
    with path.open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(-2, os.SEEK_END)
        file.write(bytes([byte ^ 1]))


def rewrite_keeping_times(path):
    before = path.stat()
    rewrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def rename_over(path):
    new = shutil.copy2(path, path.with_name("new"))
    new.chmod(0o600)
    rewrite_keeping_times(new)
    new.replace(path)


def swap_folder(path):
    path.parent.rename(old := path.parent.with_name("old"))
    shutil.copytree(old, path.parent)
    rewrite_keeping_times(path)


CHANGES = [rewrite, rewrite_keeping_times, rename_over, swap_folder, os.unlink]


def once(action):
    """A progress function that acts when it is first called, which is after the plan is made."""
    actions = [action]
    return lambda *_: actions and actions.pop()()


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", [LAST, "config.json", "model.safetensors.index.json", "tokenizer.json"])
def test_a_change_during_a_run_is_an_error(tmp_path, sharded, change, name):
    with pytest.raises(
        (nc.CheckpointError, FileNotFoundError), match=r"while it was being read|stay in place|tokenizer\.json"
    ):
        nc.convert(sharded, tmp_path / "out", to="f32", progress=once(lambda: change(sharded / name)))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("change", CHANGES)
def test_compare_and_load_file_see_a_change_too(monkeypatch, sharded, change):
    def changing_first(function):
        act = once(lambda: change(sharded / LAST))
        return lambda *arguments: (act(), function(*arguments))[1]

    monkeypatch.setattr(comparison, "for_each_window", changing_first(comparison.for_each_window))
    monkeypatch.setattr(save_and_load, "read_whole", changing_first(save_and_load.read_whole))
    kept = (sharded / LAST).read_bytes()
    with pytest.raises(nc.CheckpointError, match="while it was being read"):
        comparison.compare(sharded, sharded)
    shutil.rmtree(sharded.with_name("old"), ignore_errors=True)
    (sharded / LAST).write_bytes(kept)
    time.sleep(0.02)
    with pytest.raises(nc.CheckpointError, match="while it was being read"):
        nc.load_file(sharded / LAST)


@pytest.mark.parametrize(
    "event",
    [
        lambda path: path.chmod(0o400),
        lambda path: os.link(path, path.parent.with_name("backup")),
        lambda path: path.with_name("log.txt").touch(),
        lambda path: path.read_bytes(),
    ],
    ids=["chmod", "hard link", "new file", "read"],
)
def test_a_harmless_event_does_not_fail_a_run(sharded, converted, event):
    expected = contents(converted(sharded, "f32"))
    assert contents(converted(sharded, "f32", progress=once(lambda: event(sharded / LAST)))) == expected


def test_a_rerun_sees_a_rewrite_that_kept_the_size_and_times(tmp_path, sharded, converted):
    stop_midway(sharded, tmp_path / "out", to="f32", threads=1)
    rewrite_keeping_times(sharded / FIRST)
    assert nc.convert(sharded, tmp_path / "out", to="f32")["reused_shards"] == 1
    assert contents(tmp_path / "out") == contents(converted(sharded, "f32"))


def test_a_rerun_sees_new_weights_where_there_is_no_ctime(tmp_path, monkeypatch, sharded, converted):
    status = stamps._status
    monkeypatch.setattr(stamps, "_status", lambda file: status(file)._replace(changed=0, modified=0))
    stop_midway(sharded, tmp_path / "out", to="f32", threads=1)
    with (sharded / FIRST).open("r+b") as file:
        file.seek(-20_000, os.SEEK_END)
        file.write(bytes(20_000))
    nc.convert(sharded, tmp_path / "out", to="f32")
    assert contents(tmp_path / "out") == contents(converted(sharded, "f32"))


def become_another_machine():
    status = stamps._status
    stamps._status = lambda file: status(file)._replace(inode=1, changed=2, mount=(f"not {platform.node()}", 3))


def test_workers_on_another_machine(sharded, converted):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), become_another_machine) as executor:
        assert contents(converted(sharded, "f32", executor=executor)) == contents(converted(sharded, "f32"))
        for change in (rewrite, rewrite_keeping_times, rename_over):
            with pytest.raises(nc.CheckpointError, match=f"{LAST} changed while"):
                converted(sharded, "f32", executor=executor, progress=once(lambda c=change: c(sharded / LAST)))
