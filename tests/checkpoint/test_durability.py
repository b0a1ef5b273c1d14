"""Output is on the disk before it gets its name, and is as private as what it replaces."""

import errno
import os
import stat
import sys

import numpy as np
import pytest

import narrowcast as nc
from narrowcast._checkpoint.containers.writing import Writer
from narrowcast._checkpoint.disk import flushing
from tests.checkpoint import files
from tests.checkpoint.files import write


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def events(monkeypatch):
    """Each flush, by inode, and each rename and deletion, by name."""
    events = []

    def record(name, subject):
        function = getattr(os, name)

        def call(*arguments, **options):
            events.append((name, subject(*arguments)))
            return function(*arguments, **options)

        monkeypatch.setattr(os, name, call)

    record("fsync", lambda descriptor: os.fstat(descriptor).st_ino)
    record("replace", lambda _, target: str(target))
    record("unlink", os.path.basename)
    return events


def flushes(*paths):
    return {("fsync", path.stat().st_ino) for path in paths}


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_save_file_flushes_the_file_and_then_its_name(tmp_path, events):
    nc.save_file({"a": np.ones(1)}, path := tmp_path / "a.safetensors")
    rename = events.index(("replace", str(path)))
    assert flushes(path) <= set(events[:rename])
    assert flushes(tmp_path) <= set(events[rename:])


@pytest.mark.parametrize("name", ["new/er/out", "out.safetensors", "old"])
def test_convert_flushes_everything_before_the_receipts_go(tmp_path, source, events, name):
    write(source / "inner", {"a": np.ones(1)})
    write(tmp_path / "old", {"a": np.ones(1)})
    out = tmp_path / name
    nc.convert(source / "model.safetensors" if out.suffix else source, out, to="f16", overwrite=True)
    renames = [index for index, (kind, what) in enumerate(events) if kind == "replace" and what.startswith(str(out))]
    (receipt,) = (index for index, (kind, what) in enumerate(events) if kind == "unlink" and what[32:] == ".json")
    everything = [out, *out.rglob("*")]
    assert flushes(*(path for path in everything if path.is_file())) <= set(events[: renames[0]])
    assert flushes(out if name == "old" else out.parent) <= set(events[renames[-1] : receipt])
    assert flushes(*everything, *(tmp_path / folder for folder in out.relative_to(tmp_path).parents)) <= set(
        events[:receipt]
    )


@pytest.mark.parametrize(("code", "is_fatal"), [(errno.EINVAL, False), (errno.EIO, True)])
def test_a_folder_that_cannot_be_flushed(tmp_path, monkeypatch, source, code, is_fatal):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    if is_fatal:
        with pytest.raises(OSError, match="Input/output error"):
            nc.convert(source, tmp_path / "out", to="f16")
    else:
        nc.convert(source, tmp_path / "out", to="f16")
    assert (tmp_path / "out").exists() != is_fatal


def test_windows_flushes_only_files(monkeypatch, source, events):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        flushing.flush_tree(source)
    assert set(events) == flushes(*source.iterdir())


@pytest.mark.parametrize("old_mode", [0o600, 0o640, 0o400, 0o666])
@pytest.mark.parametrize("name", ["a.safetensors", "link.safetensors"])
def test_save_file_keeps_the_mode_and_is_never_more_open(tmp_path, monkeypatch, old_mode, name):
    (old := tmp_path / "a.safetensors").write_text("old")
    old.chmod(old_mode)
    (tmp_path / "link.safetensors").symlink_to(old)
    seen = []
    monkeypatch.setattr(Writer, "write", lambda *_: seen.extend(map(mode, tmp_path.glob(".*"))))
    nc.save_file({"a": np.ones(1)}, tmp_path / name)
    assert len(seen) == 1 and not seen[0] & ~old_mode & 0o077
    assert mode(tmp_path / name) == old_mode
    assert name == old.name or old.read_text() == "old"


def test_new_files_follow_the_umask(tmp_path, source, converted):
    nc.save_file({}, tmp_path / "a.safetensors")
    out = converted(source, "f16")
    assert [mode(path) for path in (tmp_path / "a.safetensors", out / "model.safetensors", out)] == [
        0o644,
        0o644,
        0o755,
    ]


def test_the_owner_and_group_are_kept(tmp_path):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    (path := tmp_path / "a.safetensors").touch(0o640)
    os.chown(path, 1234, 5678)
    nc.save_file({}, path)
    assert (path.stat().st_uid, path.stat().st_gid, mode(path)) == (1234, 5678, 0o640)


@pytest.mark.parametrize("private", ["folder", "files", "lone file"])
def test_overwrite_keeps_the_modes_and_hides_the_work(tmp_path, source, private):
    out = write(tmp_path / "out", files.llama(), shards=2)
    out.chmod(0o700 if private == "folder" else 0o755)
    file_mode = 0o644 if private == "folder" else 0o600
    for path in out.iterdir():
        path.chmod(file_mode)
    if private == "lone file":
        source, out = source / "model.safetensors", out / "model-00001-of-00002.safetensors"
    before, seen = mode(out), set()

    def progress(*_):
        seen.add(mode(out.with_name(f".{out.name}.partial")))

    nc.convert(source, out, to="f16", overwrite=True, progress=progress)
    assert seen == {0o700}
    assert mode(out) == before
    model_files = [path for path in (tmp_path / "out").iterdir() if path.name not in files.RECORDS]
    assert {mode(path) for path in model_files} == {file_mode}
