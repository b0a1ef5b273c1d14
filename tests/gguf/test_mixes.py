"""GGUF to GGUF, beside llama-quantize."""

import gguf
import numpy as np
import pytest

import narrowcast as nc
from tests.checkpoint import files as safetensors_files
from tests.gguf import files, llama_cpp
from tests.gguf.files import relative_error

MIXES = ["q4_k_m", "q4_k_s", "q5_k_m", "q5_k_s", "q3_k_s", "q3_k_m", "q3_k_l", "q2_k", "iq4_nl", "iq4_xs"]
PLAIN = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q6_k", "f16", "bf16"]
SKELETONS = {
    "dense": ({"layers": 17}, MIXES + PLAIN),
    "tied, with other widths": ({"layers": 9, "width": 96, "is_tied": True, "heads_per_key": 4}, MIXES + PLAIN),
    "eight experts": ({"layers": 9, "experts": 8, "heads_per_key": 4}, [*MIXES, "mxfp4_moe"]),
    "four experts": ({"architecture": "qwen3moe", "layers": 9, "experts": 4}, ["q4_k_m", "q4_k_s", "q3_k_m"]),
    "70B": ({"layers": 80, "heads_per_key": 4}, ["q4_k_m", "q3_k_s"]),
    "falcon": ({"architecture": "falcon", "layers": 17}, MIXES),
    "fused attention": ({"architecture": "phi3", "layers": 9}, ["q4_k_m", "q3_k_m"]),
}


@pytest.mark.parametrize("skeleton", SKELETONS)
def test_each_tensor_gets_the_type_that_llama_quantize_gives_it(skeleton, tmp_path):
    options, targets = SKELETONS[skeleton]
    wide = files.skeleton(tmp_path / "wide.gguf", **options)
    for to in targets:
        llama_cpp.run("llama-quantize", wide, tmp_path / "theirs.gguf", to, 1)
        report = nc.convert(wide, tmp_path / "ours.gguf", to=to, dry_run=True)
        names = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
        planned = {name: names.get(tensor["to"], tensor["to"].upper()) for name, tensor in report["tensors"].items()}
        assert planned == files.types_of(tmp_path / "theirs.gguf"), to


@pytest.mark.parametrize("to", [*MIXES[::2], "q3_k_m", "q2_k", "iq4_xs", *PLAIN, "mxfp4_moe"])
def test_both_tools_files_decode_as_the_gguf_package_decodes_them(to, tmp_path):
    wide, ours, theirs = files.skeleton(tmp_path / "wide.gguf", experts=4), tmp_path / "a.gguf", tmp_path / "b.gguf"
    llama_cpp.run("llama-quantize", wide, theirs, to, 1)
    nc.convert(theirs, tmp_path / "decoded.safetensors", to="f32")
    decoded, expected = safetensors_files.read(tmp_path / "decoded.safetensors"), files.decoded(theirs)
    loaded = nc.load_file(theirs)
    assert decoded.keys() == loaded.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(decoded[name], values)
        np.testing.assert_array_equal(
            nc.dequantize(loaded[name]) if isinstance(loaded[name], nc.Quantized) else loaded[name], values
        )

    nc.convert(wide, ours, to=to)
    assert files.types_of(ours) == files.types_of(theirs)
    assert files.metadata_of(ours) == files.metadata_of(theirs)
    assert ours.stat().st_size == theirs.stat().st_size
    original, by_us, by_them = (
        np.concatenate([values.ravel() for _, values in sorted(files.decoded(path).items())])
        for path in (wide, ours, theirs)
    )
    assert relative_error(by_us, original) <= relative_error(by_them, original)


def test_a_width_that_no_block_fits_gets_float16(tmp_path):
    report = nc.convert(files.skeleton(tmp_path / "a.gguf", width=48), tmp_path / "b.gguf", to="q4_k_m")
    assert set(files.types_of(tmp_path / "b.gguf").values()) == {"F16", "F32"}
    assert "its width, 48" in report["left_wide"]["output.weight"]


def test_a_split_model_converts_as_the_whole_does(model, tmp_path):
    whole, parts = tmp_path / "whole.gguf", tmp_path / "parts"
    nc.convert(model("qwen3"), whole, to="nvfp4")
    parts.mkdir()
    # With so few in each, some weights are parted from their tensor scales.
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", 9, whole, parts / "split")
    first, second, *_ = sorted(parts.iterdir())
    assert nc.inspect(second)["tensors"] == nc.inspect(parts)["tensors"] == nc.inspect(whole)["tensors"]
    for name, source in (("a", whole), ("b", first)):
        for ending in (".gguf", ".safetensors", ""):
            nc.convert(source, tmp_path / (name + ending), to="f32")
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()
    for ending in (".safetensors", ""):
        assert safetensors_files.read_raw(tmp_path / f"a{ending}") == safetensors_files.read_raw(
            tmp_path / f"b{ending}"
        )

    second.write_bytes(first.read_bytes())
    assert "is not file 2 of" in nc.inspect(first)["faults"][0]
    second.unlink()
    assert f"the shard {second} is missing" in nc.inspect(first)["faults"][0]
    assert "whose names must end as" in nc.inspect(first.rename(parts / "renamed.gguf"))["faults"][0]


def test_any_architecture_keeps_its_metadata(tmp_path):
    kinds = gguf.GGUFValueType
    values = [(f"own.{kind.name}", 1, kind) for kind in kinds if kind not in (kinds.STRING, kinds.ARRAY)]
    values += [(f"own.{kind.name}s", [1, 0], kinds.ARRAY, kind) for _, _, kind in list(values)]
    values += [("own.words", ["", "é", "[red]"], kinds.ARRAY), ("general.alignment", 256, kinds.UINT32)]
    stale = [("general.file_type", 1, kinds.UINT32), ("quantize.imatrix.file", "old", kinds.STRING)]
    tensors = {
        "odd.weight": safetensors_files.weights(3, 64, dtype=np.float16),
        "odd.table": np.arange(6, dtype=np.int32).reshape(2, 3),
    }
    source = files.write(tmp_path / "a.gguf", tensors, "invented", values + stale)
    report = nc.convert(source, tmp_path / "b.gguf", to="q8_0")
    expected = files.metadata_of(source) | {"general.file_type": ([kinds.UINT32], gguf.LlamaFileType.MOSTLY_Q8_0)}
    expected |= {"general.quantization_version": ([kinds.UINT32], gguf.GGML_QUANT_VERSION)}
    del expected["quantize.imatrix.file"]
    assert files.metadata_of(tmp_path / "b.gguf") == expected
    written = files.tensors_of(tmp_path / "b.gguf")
    np.testing.assert_array_equal(written["odd.table"].data, tensors["odd.table"])
    assert relative_error(gguf.dequantize(written["odd.weight"].data, files.TYPES.Q8_0), tensors["odd.weight"]) < 0.01
    assert report["runtimes"]["llama.cpp"]["loads"] is None
    with pytest.raises(nc.CheckpointError, match=r"architecture invented.*\.safetensors file"):
        nc.convert(source, tmp_path / "folder", to="bf16")


@pytest.mark.parametrize("type", [files.TYPES.MXFP4, files.TYPES.NVFP4], ids=lambda type: type.name)
def test_every_scale_code_of_the_4_bit_floats_means_what_it_does_to_ggml(type, tmp_path):
    records, _ = files.random_records(type, 256, 64)
    records[:, 0] = np.arange(256)
    source = files.write(tmp_path / "a.gguf", {"a.weight": (records, type)})
    nc.convert(source, tmp_path / "b.safetensors", to="f32")
    with np.errstate(over="ignore"):
        expected = gguf.dequantize(records, type)
    # Beyond float32's range, ggml gives infinity, and `dequantize` the largest number.
    actual = safetensors_files.read(tmp_path / "b.safetensors")["a.weight"]
    np.testing.assert_array_equal(np.nan_to_num(actual, nan=1), np.nan_to_num(expected))
    with pytest.raises(nc.CheckpointError, match="scale code 255"):
        nc.load_file(source)


def test_a_type_that_cannot_be_decoded_is_copied_or_refused_by_name(tmp_path):
    records = files.random_records(files.TYPES.IQ2_XXS, 4, 256)
    wide = safetensors_files.weights(4, 256, dtype=np.float32)
    source = files.write(tmp_path / "a.gguf", {"odd.weight": records, "wide.weight": wide})
    assert nc.inspect(source)["tensors"]["odd.weight"].items() >= {"format": "iq2_xxs", "bytes": 4 * 66}.items()
    for call in (
        lambda: nc.convert(source, tmp_path / "b.gguf", to="q8_0", dry_run=True),
        lambda: nc.convert(source, tmp_path / "b.safetensors", to="f32"),
        lambda: nc.compare(source, source),
        lambda: nc.load_file(source),
    ):
        with pytest.raises(nc.CheckpointError, match=r"odd\.weight is IQ2_XXS, which narrowcast cannot decode"):
            call()
    nc.convert(source, tmp_path / "b.gguf", to="q8_0", skip="odd.*")
    assert files.types_of(tmp_path / "b.gguf") == {"odd.weight": "IQ2_XXS", "wide.weight": "Q8_0"}
    np.testing.assert_array_equal(files.tensors_of(tmp_path / "b.gguf")["odd.weight"].data, records[0])


def test_the_sizes_of_all_types_are_the_gguf_packages(tmp_path):
    # The package has a size for Q8_1 that ggml gave up. That type is only ever in memory.
    types = [type for type in files.TYPES if type != files.TYPES.Q8_1]
    source = files.write(tmp_path / "a.gguf", {type.name: files.random_records(type, 3, 256) for type in types})
    expected = {name: int(tensor.n_bytes) for name, tensor in files.tensors_of(source).items()}
    assert {name: tensor["bytes"] for name, tensor in nc.inspect(source)["tensors"].items()} == expected
