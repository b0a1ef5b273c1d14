"""What is downloaded for a model id. The Hub's client is replaced by one that serves local folders."""

import shutil
from fnmatch import fnmatchcase
from types import SimpleNamespace

import huggingface_hub
import pytest

import narrowcast as nc
from narrowcast._checkpoint.sources.location import Origin
from narrowcast._checkpoint.sources.opening import open_model
from tests.checkpoint.test_sources import INDEX, PIPELINE, UNET, fill, index_of

FIRST, SECOND = "1" * 40, "2" * 40


class Hub:
    def __init__(self, folder):
        self.commits, self.snapshots = folder / "commits", folder / "models--some--model" / "snapshots"
        self.branches, self.cached_branches = {}, {}
        self.is_online = True
        self.after_listing = lambda: None

    def push(self, names, documents=None, commit=FIRST, branch="main"):
        fill(self.commits / commit, names, documents)
        self.branches[branch] = commit

    def downloaded(self, commit=FIRST):
        return names_in(self.snapshots / commit)

    def model_info(self, model_id, revision=None):
        if not self.is_online:
            raise ConnectionError("no route")
        return SimpleNamespace(sha=revision if revision in (FIRST, SECOND) else self.branches[revision or "main"])

    def list_repo_files(self, model_id, revision):
        self.after_listing()
        return names_in(self.commits / revision)

    def snapshot_download(self, model_id, revision, allow_patterns, local_files_only):
        if local_files_only:
            return self.snapshots / (revision if revision in (FIRST, SECOND) else self.cached_branches[revision])
        commit = self.cached_branches[revision] = self.model_info(model_id, revision).sha
        for name in names_in(self.commits / commit):
            if any(fnmatchcase(name, pattern) for pattern in allow_patterns):
                (self.snapshots / commit / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(self.commits / commit / name, self.snapshots / commit / name)
        return self.snapshots / commit


def names_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    for name in ("model_info", "list_repo_files", "snapshot_download"):
        monkeypatch.setattr(huggingface_hub, name, getattr(hub, name))
    return hub


def test_only_what_a_conversion_uses_is_downloaded(hub):
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    needed = [*shards, "config.json", "notes [1].txt", "2_Dense/model.safetensors"]
    spare = ["model.fp16.safetensors", "consolidated.safetensors", "params.json", "pytorch_model.bin"]
    spare += ["onnx/model.onnx", "2_Dense/pytorch_model.bin", "2_Dense/model.fp16.safetensors"]
    hub.push([*needed, *spare], {"model.safetensors.index.json": index_of(*shards)})

    assert nc.inspect("some/model")["shards"] == shards
    assert hub.downloaded() == ["config.json", *shards, "model.safetensors.index.json"]
    source = open_model("some/model")
    assert hub.downloaded() == sorted([*needed, "model.safetensors.index.json"])
    assert source.other_files() == (["2_Dense/model.safetensors", "notes [1].txt"], sorted(spare))


def test_a_subfolder_of_a_revision_and_then_its_pipeline(hub):
    hub.push(PIPELINE, {"model_index.json": INDEX}, branch="v2")
    source = open_model("some/model", revision="v2", subfolder="unet", variant="fp16")
    assert source.origin == Origin("some/model", FIRST, "unet", "fp16")
    assert hub.downloaded() == ["unet/config.json", f"unet/{UNET}.fp16.safetensors"]
    assert open_model(source.path).origin == source.origin

    open_model("some/model", revision="v2", variant="fp16")
    assert hub.downloaded() == [
        *("README.md", "images/cat.png", "model_index.json", "safety_checker/config.json"),
        *("safety_checker/pytorch_model.bin", "text_encoder/config.json", "text_encoder/model.safetensors"),
        *("tokenizer/vocab.json", "unet/config.json", f"unet/{UNET}.fp16.safetensors"),
    ]
    # The cache now holds only the variant, and must not be taken for the repository.
    assert open_model("some/model", revision="v2", subfolder="unet").origin.variant is None


def test_a_push_during_the_download_changes_nothing(hub):
    names = ["config.json", "model.safetensors"]
    hub.push(names, {"config.json": {"version": 1}})
    hub.after_listing = lambda: hub.push(names, {"config.json": {"version": 2}}, SECOND)
    source = open_model("some/model")
    assert (source.origin.revision, source.config, hub.downloaded()) == (FIRST, {"version": 1}, names)


def test_the_cache_serves_when_the_hub_does_not(hub):
    hub.push(["config.json", "model.safetensors", "vocab.txt"])
    online = open_model("some/model")
    hub.is_online = False
    offline = open_model("some/model")
    assert (offline.origin, offline.other_files()) == (online.origin, (["vocab.txt"], []))
    with pytest.raises(nc.CheckpointError, match="cannot be fetched from the Hugging Face Hub: no route"):
        open_model("some/model", revision="v2")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["config.json", "pytorch_model.bin"], "some/model holds no .safetensors file: pytorch_model.bin is a PyTorch"),
        (["model_index.json", "unet/model.onnx"], "ONNX"),
        (["config.json", "model.bf16.safetensors", "model.fp16.safetensors"], "variants bf16, fp16"),
    ],
)
def test_a_refusal_comes_before_any_download(hub, names, message):
    hub.push(names)
    with pytest.raises(nc.CheckpointError, match=message):
        open_model("some/model")
    assert hub.downloaded() == []


def test_a_real_model_online_and_offline(smollm2, monkeypatch):
    online = open_model(smollm2)
    assert online.origin.revision == huggingface_hub.model_info(smollm2).sha
    assert open_model(smollm2, revision=online.origin.revision).path == online.path
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    offline = open_model(smollm2)
    assert (offline.path, offline.origin) == (online.path, online.origin)
    assert offline.other_files()[0] == online.other_files()[0]
    assert "tokenizer.json" in offline.other_files()[0]
