"""What a conversion replaces in an existing DST, what it leaves, and what it refuses."""

import itertools
import json
import os
import shutil
import subprocess
import sys

import pytest

import narrowcast as nc
from narrowcast._checkpoint.destination.checks import destination_path
from narrowcast._checkpoint.destination.staging import Staging
from tests.checkpoint import files
from tests.checkpoint.files import contents, weights, write

MODEL_CONFIG = json.dumps(files.CONFIG)


def fill(folder, texts):
    """Files with the given texts, or that hold their own names."""
    for name in texts:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(texts[name] if isinstance(texts, dict) else name)
    return folder


def index_of(*shards):
    return json.dumps({"weight_map": dict(enumerate(shards))})


def publish(destination, texts):
    """Publishes any files as a conversion would."""
    staging = Staging(destination_path(destination, True), list(texts), True)
    with staging.held(), staging.writing({}):
        fill(staging.output, texts)
        staging.publish()


@pytest.fixture
def out(tmp_path):
    return write(tmp_path / "out", {"old": weights(3), "older": weights(3)}, shards=2)


def test_the_checkpoint_is_replaced_and_all_else_survives(tmp_path, source, out, converted):
    stale = [
        *("model.fp16.safetensors", "model.fp16-00001-of-00002.safetensors", "model.safetensors.index.fp16.json"),
        *("model-00007-of-00009.safetensors", "model.safetensors-00001-of-00002.safetensors"),
        *("pytorch_model.bin", "pytorch_model-00001-of-00002.bin", "pytorch_model.bin.index.json", "tf_model.h5"),
        *("consolidated.safetensors", "params.json", "hf_quant_config.json", "quantize_config.json", "tokenizer.json"),
    ]
    own = [
        *("notes.txt", ".git/HEAD", "style.safetensors", "model.backup.safetensors", "model_lora.safetensors"),
        *("adapter_model.safetensors", "adapter_config.json", "training_args.bin", "model.gguf"),
        *("model.1.safetensors", "model.5000.safetensors", "pytorch_model.500.bin"),
        *("checkpoint-500/model.safetensors", "checkpoint-500/config.json", "1_Pooling/mine.txt"),
    ]
    fill(source, {"tokenizer.json": "new", "1_Pooling/config.json": "{}"})
    fill(out, stale + own)
    (out / "empty").mkdir()
    (out / "data").symlink_to(source)
    (out / "broken").symlink_to("nowhere")
    inode = out.stat().st_ino

    nc.convert(source, out, to="f16", overwrite=True)
    assert contents(out) == contents(converted(source, "f16")) | {name: name.encode() for name in own}
    assert (out / "empty").is_dir() and (out / "data").is_symlink() and (out / "broken").is_symlink()
    assert out.stat().st_ino == inode
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(
    ("old", "own"),
    [
        ({"model.safetensors": ""}, {"params.json": '{"learning_rate": 1}'}),
        ({"config.json": MODEL_CONFIG, "gptq-4bit.safetensors": ""}, {"notes.txt": ""}),
        ({"a.safetensors.index.json": index_of("x/1.safetensors"), "x/1.safetensors": ""}, {"x/2.safetensors": ""}),
        ({"model.safetensors.index.json": index_of("odd.safetensors", "a.txt"), "odd.safetensors": ""}, {"a.txt": ""}),
        ({"model.safetensors.index.json": "{", "model-00001-of-00002.safetensors": ""}, {}),
        ({"adapter_model.safetensors": "", "adapter_config.json": ""}, {"style.safetensors": ""}),
        ({"consolidated.safetensors": "", "params.json": "{}"}, {"tekken.json": ""}),
        ({"consolidated.00.pth": "", "consolidated.01.safetensors": "", "params.json": "{}"}, {}),
        ({"model.safetensors": "", "quantization_map.json": "{}"}, {}),
        ({"modular_model_index.json": '{"unet": []}', "unet/diffusion_pytorch_model.safetensors": ""}, {"a.txt": ""}),
    ],
)
def test_each_kind_of_checkpoint_is_replaced(tmp_path, source, converted, old, own):
    out = fill(tmp_path / "out", old | own)
    with pytest.raises(nc.CheckpointError, match="replace it with --overwrite"):
        nc.convert(source, out, to="f16")
    nc.convert(source, out, to="f16", overwrite=True)
    assert contents(out) == contents(converted(source, "f16")) | {name: text.encode() for name, text in own.items()}


@pytest.mark.parametrize("name", ["lone.safetensors", "."])
def test_our_own_output_with_no_config_is_a_checkpoint(tmp_path, name):
    (tmp_path / "in").mkdir()
    files.save_file({"a": weights(4)}, tmp_path / "in" / "lone.safetensors")
    nc.convert(tmp_path / "in" / name, tmp_path / "out", to="f16")
    nc.convert(tmp_path / "in" / name, tmp_path / "out", to="f32", overwrite=True)
    assert files.read_raw(tmp_path / "out")["a"]["dtype"] == "F32"


def test_a_pipeline_is_replaced_component_by_component(tmp_path):
    elsewhere = fill(tmp_path / "elsewhere", ["diffusion_pytorch_model.safetensors", "config.json"])
    stale = ["unet/diffusion_pytorch_model.fp16.safetensors", "unet/diffusion_pytorch_model.bin", "unet/config.json"]
    stale += ["text_encoder_2/model.safetensors", "text_encoder_2/config.json"]
    own = ["unet/style.safetensors", "loras/model.safetensors", "v1-5-pruned.safetensors", "tokenizer/vocab.json"]
    out = fill(tmp_path / "out", stale + own)
    components = ["unet", "text_encoder_2", "vae", "tokenizer", "../elsewhere", str(elsewhere), "", "\0"]
    fill(out, {"model_index.json": json.dumps(dict.fromkeys(components))})
    (out / "vae").symlink_to(elsewhere)
    new = dict.fromkeys(["model_index.json", "unet/config.json", "unet/diffusion_pytorch_model.safetensors"], "new")
    publish(out, new)
    assert contents(out) == {name: name.encode() for name in own} | dict.fromkeys(new, b"new")
    assert len(contents(elsewhere)) == 2


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize(
    "names",
    [
        ["a.safetensors", "b.safetensors"],
        ["model.1000.safetensors", "model.2000.safetensors"],
        ["a.safetensors", "notes.txt"],
        ["a.safetensors", "config.json"],
        ["llama/model.safetensors", "llama/config.json"],
        ["model.safetensors/notes.txt"],
        ["config.json"],
        [".git/HEAD"],
    ],
    ids=" ".join,
)
def test_a_folder_with_no_checkpoint_is_refused(tmp_path, source, names, dry_run, overwrite):
    fill(tmp_path / "models", names)
    before = contents(tmp_path)
    with pytest.raises(nc.CheckpointError, match="has contents but no checkpoint") as refusal:
        nc.convert(source, tmp_path / "models", to="f16", overwrite=overwrite, dry_run=dry_run, progress=pytest.fail)
    assert "--overwrite" not in str(refusal.value)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", [".", "../link", "../empty"])
def test_an_empty_folder_needs_no_overwrite(tmp_path, monkeypatch, source, converted, name):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    monkeypatch.chdir(tmp_path / "empty")
    nc.convert(source, name, to="f16")
    assert set(os.listdir()) == {"config.json", "model.safetensors", *files.RECORDS}
    nc.convert(source, name, to="f32", overwrite=True)
    assert contents(tmp_path / "empty") == contents(converted(source, "f32"))


@pytest.mark.parametrize("mount", ["mount -t tmpfs none", "mount --bind disk"])
def test_a_mount_point_can_be_filled_and_a_mount_inside_it_survives(tmp_path, source, converted, mount):
    private = ["unshare", "--mount", "--map-root-user", "sh", "-ec"]
    if not shutil.which("unshare") or subprocess.run([*private, "mount -t tmpfs none ."], cwd=tmp_path).returncode:
        pytest.skip("this user cannot mount folders in a namespace of its own")
    script = f"""
        mkdir disk 'my out' data; echo mine > data/file; {mount} 'my out'
        "$0" -m narrowcast convert source 'my out' --to f16
        mkdir 'my out/data'; mount --bind data 'my out/data'
        "$0" -m narrowcast convert source 'my out' --to f32 --overwrite
        cp -r 'my out' copy
    """
    subprocess.run([*private, script, sys.executable], cwd=tmp_path, check=True)
    assert contents(tmp_path / "copy") == contents(converted(source, "f32")) | {"data/file": b"mine\n"}


@pytest.mark.parametrize(
    ("clash", "message"),
    [
        (lambda out: fill(out, ["tokenizer.json/mine"]), "is a folder, where the output has a file"),
        (lambda out: fill(out, ["extra"]), "is a file, where the output has a folder"),
        (lambda out: (out / "extra").symlink_to("../source/extra"), "would be written through it"),
        (lambda out: (out / "extra").symlink_to("nowhere"), "would be written through it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_clash_is_refused_before_any_work(tmp_path, source, out, clash, message):
    fill(source, ["tokenizer.json", "extra/config.json"])
    clash(out)
    before = contents(tmp_path)
    with pytest.raises(nc.CheckpointError, match=message):
        nc.convert(source, out, to="f16", overwrite=True, dry_run=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("existing", "name"), [("notes.txt", "notes.txt"), ("a.safetensors/model.safetensors", "a.safetensors")]
)
def test_a_file_and_a_folder_never_replace_each_other(tmp_path, source, existing, name):
    before = contents(fill(tmp_path, [existing]))
    with pytest.raises(nc.CheckpointError, match="choose another name"):
        nc.convert(source / "model.safetensors", tmp_path / name, to="f16", overwrite=True)
    assert contents(tmp_path) == before


def test_links_into_the_hubs_cache_are_never_written_through(tmp_path, source, converted):
    snapshot = write(tmp_path / "models--some--model" / "snapshots" / "main", {"old": weights(3)})
    before = contents(snapshot)
    (tmp_path / "out").mkdir()
    for name in before:
        (tmp_path / "out" / name).symlink_to(snapshot / name)
    nc.convert(source, tmp_path / "out", to="f16", overwrite=True)
    assert contents(tmp_path / "out") == contents(converted(source, "f16"))

    (tmp_path / "a.safetensors").symlink_to(snapshot / "model.safetensors")
    nc.convert(source / "model.safetensors", tmp_path / "a.safetensors", to="f16", overwrite=True)

    (tmp_path / "link").symlink_to(snapshot)
    with pytest.raises(nc.CheckpointError, match="in the Hub's cache"):
        nc.convert(source, tmp_path / "link", to="f16", overwrite=True)
    assert contents(snapshot) == before


def test_a_source_that_links_through_the_destination_is_refused(tmp_path, source):
    for folder, target in (("out", source), ("view", tmp_path / "out")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "model.safetensors").symlink_to(target / "model.safetensors")
    with pytest.raises(nc.CheckpointError, match="is or holds the source"):
        nc.convert(tmp_path / "view", tmp_path / "out", to="f16", overwrite=True)


def test_an_old_index_cannot_name_files_elsewhere(tmp_path, source, out):
    theirs = fill(tmp_path / "theirs", ["a.safetensors"])
    (out / "link").symlink_to(theirs)
    shards = "../theirs/a.safetensors", str(theirs / "a.safetensors"), "link/a.safetensors"
    fill(out, {"model.safetensors.index.json": index_of(*shards)})
    nc.convert(source, out, to="f16", overwrite=True)
    assert os.listdir(theirs) == ["a.safetensors"]


class Stop(BaseException):
    pass


def stopped_at(step, killed, monkeypatch, run):
    """Whether `run` was stopped at that change to the disk. A killed one can make no further change."""
    steps = itertools.count()

    def stopping(function):
        def call(*arguments, **options):
            number = next(steps)
            if number == step or (killed and number > step):
                raise Stop
            return function(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir", "mkdir"):
            patch.setattr(os, name, stopping(getattr(os, name)))
        try:
            run()
        except Stop:
            return True
    return False


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize("was_empty", [False, True])
def test_a_stop_at_any_step_leaves_no_mixture_and_loses_nothing(tmp_path, monkeypatch, converted, killed, was_empty):
    source = fill(write(tmp_path / "source", files.llama(width=8), shards=2), ["extra/vocab.txt"])
    old, new = {} if was_empty else contents(converted(source, "f32")), contents(converted(source, "f16"))
    own = {} if was_empty else {"notes.txt": b"mine"}

    def refuse(*_):
        raise Stop

    for step in itertools.count():
        out = tmp_path / str(step) / "out"
        out.mkdir(parents=True)
        for name, content in (old | own).items():
            (out / name).parent.mkdir(exist_ok=True)
            (out / name).write_bytes(content)

        def run(out=out, **options):
            nc.convert(source, out, to="f16", overwrite=not was_empty, **options)

        if not stopped_at(step, killed, monkeypatch, run):
            break
        found = contents(out)
        assert found.items() <= (old | own).items() or found.items() <= (new | own).items()
        if any(name.endswith(".safetensors") for name in found):
            assert found.keys() >= {"config.json", "model.safetensors.index.json", "extra/vocab.txt"}
        if not killed:
            assert found in (old | own, new | own)
        if found != new | own:
            with pytest.raises(Stop):
                run(progress=refuse)
            assert contents(out) == old | own
            run()
            assert contents(out) == new | own
            assert os.listdir(out.parent) == ["out"]
    assert step > 20


def test_what_the_user_mends_after_a_kill_is_not_undone(tmp_path, monkeypatch, source, out):
    for step in itertools.count():
        assert stopped_at(step, True, monkeypatch, lambda: nc.convert(source, out, to="f16", overwrite=True))
        if (
            (out / "config.json").exists()
            and not list(out.glob("model*"))
            and "float16" in files.config_of(out).values()
        ):
            break
        with pytest.raises(ZeroDivisionError):
            nc.convert(source, out, to="f16", overwrite=True, progress=lambda *_: 1 / 0)
    fill(out, {"config.json": "mine"})
    with pytest.raises(nc.CheckpointError, match="already exists"):
        nc.convert(source, out, to="f16")
    assert (out / "config.json").read_text() == "mine"
    assert files.read(out).keys() == {"old", "older"}


def test_a_user_with_no_home_can_overwrite(monkeypatch, source, out):
    pwd = pytest.importorskip("pwd")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    nc.convert(source, out, to="f16", overwrite=True)
    assert files.read(out).keys() == files.read(source).keys()
