"""Model folders, single files and the Hub's cache, sound and damaged."""

import json
import os

import huggingface_hub
import pytest
from safetensors.numpy import save_file

import narrowcast as nc
from narrowcast._checkpoint.comparison import compare
from tests.checkpoint import files
from tests.checkpoint.files import contents, read_raw, weights, write

INDEX, SECOND = "model.safetensors.index.json", "model-00002-of-00003.safetensors"


@pytest.fixture
def sharded(tmp_path):
    return write(tmp_path / "sharded", files.llama(), shards=3)


def test_shards_get_a_new_index_and_hold_what_one_file_would(source, sharded, converted):
    output = converted(sharded, "nvfp4")
    assert read_raw(output) == read_raw(converted(source, "nvfp4"))
    index = json.loads((output / INDEX).read_text())
    assert index["weight_map"] == {name: path.name for path in output.glob("*.safetensors") for name in read_raw(path)}
    assert len(set(index["weight_map"].values())) == 3
    assert index["metadata"]["total_size"] == sum(len(fields["data"]) for fields in read_raw(output).values())


def test_other_files_are_copied_but_not_other_weights(source, converted):
    kept = ["tokenizer.json", ".gitattributes", "1_Pooling/config.json", "2_Dense/model.safetensors", "a b [é].txt"]
    left = ["consolidated.safetensors", "onnx/model.onnx", "original/params.json", "pytorch_model.bin"]
    for name in (*kept, *left, ".git/HEAD"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    result = contents(converted(source, "bf16"))
    assert result.keys() == {*kept, "config.json", "model.safetensors", *files.RECORDS}
    assert all(result[name] == name.encode() for name in kept)
    assert converted.report["left_out_files"] == left


def test_a_model_id_resolves_to_the_caches_links(tmp_path, monkeypatch, sharded, converted):
    (sharded / "tokenizer.json").write_text("{}")
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for path in sharded.iterdir():
        (snapshot / path.name).symlink_to(os.path.relpath(path, snapshot))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **_: {"some/model": str(snapshot)}[name])
    output = converted("some/model", "mxfp4")
    assert files.model_contents(output) == files.model_contents(converted(sharded, "mxfp4"))
    assert not any(path.is_symlink() for path in output.iterdir())
    with pytest.raises(nc.CheckpointError, match="other/model is no file or folder here, and cannot be fetched"):
        converted("other/model", "mxfp4")
    with pytest.raises(nc.CheckpointError, match="is or holds the source"):
        nc.convert("some/model", sharded, to="mxfp4", overwrite=True)


@pytest.mark.parametrize(("to", "options"), [("fp8_block", {"block": (48, 48)}), ("nvfp4", {}), ("mxint8", {})])
def test_a_lone_file_describes_itself(tmp_path, converted, decoded, to, options):
    path, output = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    save_file({"a.weight": weights(128, 128)}, path, {"author": "someone"})
    nc.convert(path, output, to=to, **options)
    assert b'"author":"someone"' in output.read_bytes()
    assert compare(output, converted(path, to, **options))["relative_error"] == 0
    assert 0 < files.relative_error(weights(128, 128), decoded(output)["a.weight"]) < 0.1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(source, converted, encoding):
    (source / "config.json").write_text(json.dumps(files.CONFIG, indent=2).replace("\n", "\r\n"), encoding=encoding)
    assert files.config_of(converted(source, "bf16")) == files.CONFIG


def point_index(folder, tensor, shard):
    index = json.loads((folder / INDEX).read_text())
    (folder / INDEX).write_text(json.dumps({"weight_map": {**index["weight_map"], tensor: shard}}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / SECOND).unlink(), f"{SECOND} is missing"),
        (lambda folder: [(folder / name).unlink() for name in (SECOND, INDEX)], f"{SECOND} is missing"),
        (lambda folder: os.truncate(folder / SECOND, 9000), f"{SECOND}: tensor .* truncated"),
        (lambda folder: point_index(folder, "x", "../other.safetensors"), "points outside its folder"),
        (lambda folder: point_index(folder, "x", str(folder / SECOND)), "points outside its folder"),
        (lambda folder: point_index(folder, "x", SECOND), f"{SECOND} lacks the tensor x"),
        (lambda folder: (folder / INDEX).write_text("{}"), "no weight_map"),
        (lambda folder: (folder / "config.json").write_text("{,}"), "config.json is not valid JSON"),
        (lambda folder: (folder / "config.json").write_text("[]"), "config.json must hold a JSON object"),
        (lambda folder: (folder / "vocab.txt").symlink_to("gone"), "vocab.txt is a link to a file that is missing"),
        (lambda folder: save_file(files.llama(), folder / SECOND), "is also in"),
        (lambda folder: [path.unlink() for path in folder.glob("model*")], "holds no .safetensors file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(tmp_path, sharded, damage, message):
    damage(sharded)
    with pytest.raises(nc.CheckpointError, match=message):
        nc.convert(sharded, tmp_path / "out", to="e4m3")
    assert list(tmp_path.iterdir()) == [sharded]


@pytest.mark.parametrize("destination", ["source", "source/out", "source/model.safetensors", ".", "link"])
def test_the_source_is_never_the_destination(tmp_path, source, destination):
    (tmp_path / "link").symlink_to(source)
    before = contents(source)
    given = tmp_path / destination
    with pytest.raises(nc.CheckpointError, match="source"):
        nc.convert(given if given.is_file() else source, given, to="e4m3", overwrite=True)
    assert contents(source) == before


@pytest.mark.parametrize("bad", [{"src": None}, {"dst": 3}, {"layout": ["deepseek"]}, {"progress": True}], ids=str)
def test_an_argument_of_the_wrong_type_is_named(source, tmp_path, bad):
    with pytest.raises(TypeError, match=f"{next(iter(bad))} must be"):
        nc.convert(**{"src": source, "dst": tmp_path / "out", "to": "nvfp4", **bad})
