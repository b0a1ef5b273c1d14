"""Many small tensors are read and written together, and come out as they would one at a time."""

import numpy as np
import pytest

import narrowcast as nc
from narrowcast._checkpoint.containers.base import Entry
from narrowcast._checkpoint.containers.safetensors import Safetensors
from narrowcast._checkpoint.containers.writing import file_checksum, writing
from narrowcast._checkpoint.convert import shard
from narrowcast._checkpoint.tensors import batches
from tests.checkpoint import files
from tests.checkpoint.files import contents, write

NAMES = [f"model.layers.0.mlp.experts.{expert}.{name}_proj.weight" for expert in range(19) for name in ("gate", "up")]


def experts(rows=6, columns=64):
    """Each has values of its own size, so that a neighbour's scale would show."""
    return {name: files.weights(rows, columns, seed=seed) * files.BF16(1 + seed) for seed, name in enumerate(NAMES)}


def fp8_experts(tile):
    """With tiles that are cut short at both edges. Returns the entries, and the values that they stand for."""
    entries, values = {}, {}
    for seed, name in enumerate(NAMES):
        codes = np.roll(files.fp8_codes(6, 64), seed)
        scales = np.abs(files.weights(*((2, 2) if tile else (1, 1)), seed=seed, dtype=np.float32))
        entries |= {name: codes, f"{name}_scale_inv": scales if tile else scales.reshape(())}
        values[name] = codes.astype(np.float32) * files.spread(scales, *(tile or codes.shape), codes.shape)
    return entries, values


@pytest.fixture
def batched(monkeypatch):
    """The names of the tensors that are read in batches, which hold seven tensors at most."""
    names, read_batches = set(), shard.read_batches

    def recording(found):
        names.update(tensor.name for batch in found for tensor in batch)
        return read_batches(found)

    monkeypatch.setattr(batches, "USUAL_VALUES", 7 * 6 * 64)
    monkeypatch.setattr(shard, "read_batches", recording)
    return names


@pytest.mark.parametrize("tile", [(4, 48), None])
def test_each_tensor_is_decoded_with_its_own_scales(tmp_path, decoded, batched, tile):
    entries, values = fp8_experts(tile)
    config = files.quantized_config("fp8", weight_block_size=tile and list(tile))
    # With two shards, a weight and its scales lie in different files.
    result = decoded(write(tmp_path / "source", entries, config, shards=2))
    assert batched == set(NAMES)
    for name in NAMES:
        files.assert_same(result[name], values[name])


@pytest.mark.parametrize(
    ("stored", "to", "options"),
    [
        (None, "nvfp4", {}),
        (None, "fp8_tensor", {}),
        (None, "int4_group", {"block": (1, 32)}),
        (None, "e2m1", {}),
        ("fp8_tensor", "nvfp4", {}),
        ("fp8_tensor", "fp8_tensor_fnuz", {}),
        ("mxfp4", "bf16", {}),
        ("fp8_channel", "mxfp4", {}),
    ],
)
def test_batches_change_no_byte_and_no_error(tmp_path, monkeypatch, converted, batched, stored, to, options):
    # Fused tensors are neighbours, so they lie in different shards.
    source = write(tmp_path / "source", experts(), shards=2)
    source = converted(source, stored) if stored else source
    batched.clear()
    together = contents(converted(source, to, **options)), converted.report["tensors"]
    assert batched == set(NAMES)
    monkeypatch.setattr(shard, "batches_of", lambda _: [])
    assert (contents(converted(source, to, **options)), converted.report["tensors"]) == together


@pytest.mark.parametrize(("stored", "options"), [("nvfp4", {}), ("int4_group", {"block": (1, 32)})])
def test_other_storage_is_read_one_at_a_time(tmp_path, converted, decoded, batched, stored, options):
    source = converted(write(tmp_path / "source", experts()), stored, **options)
    batched.clear()
    result = decoded(source)
    assert not batched
    assert all(files.relative_error(before, result[name]) < 0.2 for name, before in experts().items())


@pytest.mark.parametrize("to", ["nvfp4", "mxfp4"])
def test_the_faulty_tensor_of_a_batch_is_named(tmp_path, batched, to):
    tensors = experts()
    tensors[NAMES[11]][3, 5] = np.nan
    with pytest.raises(nc.CheckpointError, match=f"{NAMES[11]} holds NaN"):
        nc.convert(write(tmp_path / "source", tensors), tmp_path / "out", to=to)
    assert NAMES[11] in batched and not (tmp_path / "out").exists()


@pytest.mark.parametrize("seed", range(3))
def test_small_and_large_pieces_in_any_order(tmp_path, seed):
    rng = np.random.default_rng(seed)
    edges = np.cumsum([0, *rng.choice([0, 1, 5, 64, 2048, 2049], 10_000)])
    data, entry = files.random_bytes(edges[-1], seed=seed), Entry("a", "uint8", (int(edges[-1]),))
    with writing(path := tmp_path / "a.safetensors", Safetensors(), [entry], {}, durable=False) as writer:
        for index in rng.permutation(len(edges) - 1):
            writer.write(entry, data[edges[index] : edges[index + 1]], int(edges[index]))
    files.assert_same(files.read(path)["a"], data)
    assert writer.finish() == file_checksum(path)
