"""GGUF files that are not one plain model, and folders that hold GGUF beside other weights."""

import gguf
import numpy as np
import pytest

import narrowcast as nc
from tests.checkpoint import files as safetensors_files
from tests.gguf import files
from tests.gguf.files import TYPES, relative_error

MATRIX = safetensors_files.weights(32, 256, dtype=np.float32)


def test_an_adapter(tmp_path):
    tensors = {"blk.0.attn_q.weight.lora_a": MATRIX, "blk.0.attn_q.weight.lora_b": MATRIX.T.copy()}
    source = files.write(tmp_path / "a.gguf", tensors, values=[("general.type", "adapter", gguf.GGUFValueType.STRING)])
    report = nc.convert(source, tmp_path / "b.gguf", to="q8_0")
    assert files.types_of(tmp_path / "b.gguf") == dict.fromkeys(tensors, "Q8_0")
    assert report["runtimes"]["llama.cpp"]["loads"] is None
    assert report["load_lines"]["llama.cpp"].endswith(f"--lora {tmp_path / 'b.gguf'}")
    with pytest.raises(nc.CheckpointError, match=r"is an adapter.*convert it to a \.gguf or \.safetensors file"):
        nc.convert(source, tmp_path / "back", to="bf16")


def test_a_peft_adapter_is_sent_to_its_own_converter(tmp_path):
    written = safetensors_files.write(tmp_path / "peft", {"base_model.model.q_proj.lora_A.weight": MATRIX}, None)
    (written / "model.safetensors").rename(written / "adapter_model.safetensors")
    (written / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(nc.CheckpointError, match=r"is an adapter.*convert_lora_to_gguf\.py"):
        nc.convert(written, tmp_path / "a.gguf", to="f16")


def test_a_projector_is_loaded_beside_a_model(tmp_path):
    source = files.write(tmp_path / "a.gguf", {"mm.0.weight": MATRIX}, "clip")
    report = nc.convert(source, tmp_path / "b.gguf", to="q8_0")
    assert report["load_lines"]["llama.cpp"].endswith(f"--mmproj {tmp_path / 'b.gguf'}")


def test_mixtral_is_named_on_the_way_back(tmp_path):
    with pytest.raises(nc.CheckpointError, match="with experts, as Mixtral is"):
        nc.convert(files.skeleton(tmp_path / "a.gguf", experts=8), tmp_path / "back", to="bf16")


def test_a_wide_target_decodes_tensors_of_any_name(tmp_path):
    records = {
        name: (gguf.quantize(values, TYPES.Q8_0), TYPES.Q8_0) for name, values in (("w", MATRIX), ("v", MATRIX[0]))
    }
    source = files.write(tmp_path / "a.gguf", records)
    nc.convert(source, tmp_path / "b.gguf", to="f16")
    assert files.types_of(tmp_path / "b.gguf") == {"w": "F32", "v": "F32"}
    np.testing.assert_equal(files.decoded(tmp_path / "b.gguf"), files.decoded(source))


def test_the_advice_for_matrices_of_other_names_works(tmp_path):
    source = files.write(tmp_path / "a.gguf", {"w": MATRIX, "v": MATRIX[0]})
    with pytest.raises(nc.CheckpointError, match=r"such as --only '\*'"):
        nc.convert(source, tmp_path / "b.gguf", to="q8_0")
    nc.convert(source, tmp_path / "b.gguf", to="q8_0", only="*")
    assert files.types_of(tmp_path / "b.gguf") == {"w": "Q8_0", "v": "F32"}
    assert relative_error(files.decoded(tmp_path / "b.gguf")["w"], MATRIX) < 0.01


def test_gguf_beside_other_weights_is_read_only_if_it_is_asked_for(tmp_path):
    for name in ("Q8_0", "m-Q8_0", "m-Q4_0"):
        files.write(tmp_path / f"{name}.gguf", {name: MATRIX})
    (tmp_path / "pytorch_model.bin").write_bytes(b"PK\3\4")
    assert "pytorch_model.bin" in nc.inspect(tmp_path)["faults"][0]
    safetensors_files.write(tmp_path, {"original": MATRIX}, None)
    for variant, name in ((None, "original"), ("q4_0", "m-Q4_0"), ("Q8_0", "Q8_0"), ("m-Q8_0.gguf", "m-Q8_0")):
        assert list(nc.inspect(tmp_path, variant=variant)["tensors"]) == [name]
    assert "has no variant fp16" in nc.inspect(tmp_path, variant="fp16")["faults"][0]
