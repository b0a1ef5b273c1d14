"""The options of a conversion to or from GGUF, and the codes that it keeps."""

import json
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

import narrowcast as nc
from narrowcast._cli import main
from tests.checkpoint import files as safetensors_files
from tests.checkpoint.test_hub import FIRST, hub  # noqa: F401 (a fixture)
from tests.gguf import files, llama_cpp, models
from tests.gguf.files import relative_error
from tests.gguf.models import TEXT


def test_globs_take_either_name_and_the_last_option_wins(model, tmp_path):
    overrides = {"*.ffn_*": "q8_0", "*.mlp.up_proj.weight": "q5_1", "blk.1.ffn_gate.weight": "keep", "output.*": "f16"}
    report = nc.convert(
        model("llama"), tmp_path / "a.gguf", to="q4_k", overrides=overrides, skip=["*.1.mlp.down*", "x"]
    )
    expected = {"blk.0.ffn_down": "Q8_0", "blk.0.ffn_up": "Q5_1", "blk.1.ffn_gate": "BF16", "blk.1.ffn_down": "BF16"}
    expected |= {"blk.0.ffn_norm": "F32", "blk.1.attn_v": "Q4_K", "token_embd": "Q4_K", "output": "F16"}
    types = files.types_of(tmp_path / "a.gguf")
    assert {name: types[f"{name}.weight"] for name in expected} == expected
    assert report["warnings"] == ["x matches no tensor (a glob must match a whole name)"]

    report = nc.convert(tmp_path / "a.gguf", tmp_path / "b.gguf", to="q4_0", only="*.ffn_down.*")
    assert files.types_of(tmp_path / "b.gguf") == types | {f"blk.{n}.ffn_down.weight": "Q4_0" for n in (0, 1)}
    before, after = (files.tensors_of(tmp_path / name)["blk.0.attn_q.weight"].data for name in ("a.gguf", "b.gguf"))
    np.testing.assert_array_equal(after, before)
    assert "quantized already" in report["warnings"][0]


def test_a_later_option_reaches_a_router_that_an_earlier_one_named(model, tmp_path):
    overrides = {"*.ffn_gate_inp.weight": "q8_0", "blk.1.*": "f16"}
    nc.convert(model("qwen3_moe"), tmp_path / "a.gguf", to="q8_0", overrides=overrides, skip="blk.0.*")
    types = files.types_of(tmp_path / "a.gguf")
    assert [types[f"blk.{layer}.ffn_gate_inp.weight"] for layer in (0, 1)] == ["F32", "F16"]


def test_globs_take_ggufs_names_on_the_way_back(model, tmp_path):
    nc.convert(model("qwen3_moe"), tmp_path / "a.gguf", to="f32")
    report = nc.convert(tmp_path / "a.gguf", tmp_path / "back", to="bf16", only=["blk.0.attn_q.weight", "*.1.ffn_up_*"])
    cast = {name for name, array in safetensors_files.read(tmp_path / "back").items() if array.dtype != np.float32}
    experts = {f"model.layers.1.mlp.experts.{number}.up_proj.weight" for number in range(4)}
    assert (cast, report["warnings"]) == ({"model.layers.0.self_attn.q_proj.weight", *experts}, [])


@pytest.mark.parametrize(("scheme", "type"), [("uint4_affine", "q4_1"), ("mxfp4", "mxfp4")])
def test_a_quantized_head_and_embedding_keep_their_codes_too(model, tmp_path, scheme, type):
    nc.convert(model("llama"), tmp_path / "source", to=scheme, runtime="mlx")
    report = nc.convert(tmp_path / "source", tmp_path / "a.gguf", to=type)
    assert {tensor["action"] for name, tensor in report["tensors"].items() if "norm" not in name} == {"keep codes"}
    nc.convert(tmp_path / "source", tmp_path / "decoded", to="f32")
    tokens, logits = llama_cpp.last_logits(tmp_path / "a.gguf", TEXT)
    assert relative_error(logits, models.last_logits(tmp_path / "decoded", tokens)) < 0.05


def test_the_experts_of_a_stack_move_together(model, tmp_path):
    report = nc.convert(model("qwen3_moe"), tmp_path / "a.gguf", to="q8_0", skip="*.0.mlp.experts.2.up_proj.weight")
    types = files.types_of(tmp_path / "a.gguf")
    assert [types[f"blk.0.ffn_{name}.weight"] for name in ("up_exps", "gate_exps", "gate_inp")] == [
        "BF16",
        "Q8_0",
        "F32",
    ]
    assert report["moved_together"] == [f"model.layers.0.mlp.experts.{number}.up_proj.weight" for number in (0, 1, 3)]


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "stacked qwen3_moe"])
@pytest.mark.parametrize(
    ("scheme", "block", "kind", "type"),
    [("nvfp4", None, "fp4", "nvfp4"), ("mxfp4", None, "fp4", "mxfp4"), ("int4_group", (1, 32), "int4", "q4_0")],
)
def test_codes_are_kept_to_gguf_and_back(model, tmp_path, name, scheme, block, kind, type):
    source, path, back = tmp_path / "source", tmp_path / "a.gguf", tmp_path / "back"
    nc.convert(model(name), source, to=scheme, block=block)
    report = nc.convert(source, path, to=kind, runtime="llama.cpp")
    assert report["target"] == type
    assert {tensor["action"] for tensor in report["tensors"].values() if tensor["to"] == type} == {"keep codes"}
    assert files.types_of(path)["token_embd.weight"] == "BF16"
    nc.convert(path, back, to=scheme, block=block)
    before, after = safetensors_files.read_raw(source), safetensors_files.read_raw(back)
    packed = [name for name in before if name.endswith("weight_packed")]
    assert len(packed) >= 14 and all(after[name] == before[name] for name in packed)
    assert nc.compare(source, back)["relative_error"] < 1e-6
    nc.convert(source, tmp_path / "decoded", to="f32")
    tokens, logits = llama_cpp.last_logits(path, TEXT)
    assert relative_error(logits, models.last_logits(tmp_path / "decoded", tokens)) < 0.05


@pytest.mark.parametrize(
    ("scheme", "layout", "type", "action"),
    [
        ("int4_group", None, "q4_0", "keep codes"),
        ("int8_channel", None, "q8_0", "keep codes"),
        ("int4_group", "gptq", "q4_0", "keep codes"),
        ("nvfp4", "modelopt", "nvfp4", "keep codes"),
        ("nvfp4", "mlx", "nvfp4", "keep codes"),
        ("uint4_affine", "mlx", "q4_1", "keep codes"),
        ("q5_k", "narrowcast", "q5_k", "keep codes"),
        ("uint4_group", "gptq", "q8_0", "quantize"),
        ("fp8_block", "deepseek", "q8_0", "quantize"),
    ],
)
def test_other_quantized_sources(model, tmp_path, scheme, layout, type, action):
    nc.convert(model("qwen3"), tmp_path / "source", to=scheme, layout=layout)
    report = nc.convert(tmp_path / "source", tmp_path / "a.gguf", to=type)
    name = "model.layers.1.mlp.down_proj.weight"
    assert report["tensors"][name]["action"] == action
    nc.convert(tmp_path / "source", tmp_path / "decoded", to="f32")
    expected = safetensors_files.read(tmp_path / "decoded")[name]
    error = relative_error(files.decoded(tmp_path / "a.gguf")["blk.1.ffn_down.weight"], expected)
    assert error < (5e-4 if action == "keep codes" else 0.01)


def test_nvfp4_keeps_its_input_scales_only_with_its_codes(model, tmp_path):
    nc.convert(model("llama"), tmp_path / "plain", to="nvfp4")
    tensors = safetensors_files.read(tmp_path / "plain")
    tensors["model.layers.0.mlp.up_proj.input_global_scale"] = np.float32([8])
    source = models.with_config(tmp_path / "plain", tmp_path / "source")
    (source / "model.safetensors").unlink()
    safetensors_files.write(source, tensors, None)
    nc.convert(source, tmp_path / "a.gguf", to="nvfp4")
    llama_cpp.last_logits(tmp_path / "a.gguf", TEXT)
    nc.convert(tmp_path / "a.gguf", tmp_path / "b.gguf", to="q8_0", only="*.attn_q.weight")
    assert files.tensors_of(tmp_path / "b.gguf")["blk.0.ffn_up.input_scale"].data.tolist() == [1 / 8]
    expected, actual = (files.decoded(tmp_path / name) for name in ("a.gguf", "b.gguf"))
    assert actual.keys() == expected.keys()
    np.testing.assert_array_equal(actual["blk.0.ffn_up.weight"], expected["blk.0.ffn_up.weight"])
    report = nc.convert(tmp_path / "a.gguf", tmp_path / "c.gguf", to="f16")
    assert not any(name.endswith("scale") for name in files.types_of(tmp_path / "c.gguf"))
    assert "dropped: blk.0.ffn_up.input_scale" in report["warnings"][0]


@pytest.mark.parametrize(
    ("layout", "ending", "power"), [(None, "input_global_scale", 1), ("modelopt", "input_scale", -1)]
)
def test_input_scales_come_back_with_the_codes(model, tmp_path, layout, ending, power):
    nc.convert(model("qwen3_moe"), tmp_path / "source", to="nvfp4")
    tensors = safetensors_files.read(tmp_path / "source")
    modules = [name.removesuffix(".weight_packed") for name in tensors if name.endswith("_packed")]
    scales = {module: 2.0**number for number, module in enumerate(modules)}
    tensors |= {f"{module}.input_global_scale": np.float32([scale]) for module, scale in scales.items()}
    safetensors_files.write(tmp_path / "source", tensors, None)
    nc.convert(tmp_path / "source", tmp_path / "a.gguf", to="nvfp4")
    assert nc.convert(tmp_path / "a.gguf", tmp_path / "back", to="nvfp4", layout=layout)["activations"] == "static"
    back = safetensors_files.read(tmp_path / "back")
    assert {module: back[f"{module}.{ending}"].item() ** power for module in modules} == scales


def test_a_stack_gets_input_scales_only_if_each_expert_has_one(model, tmp_path):
    nc.convert(model("qwen3_moe"), tmp_path / "source", to="nvfp4")
    tensors = safetensors_files.read(tmp_path / "source")
    for expert in range(4):
        tensors[f"model.layers.0.mlp.experts.{expert}.up_proj.input_global_scale"] = np.float32([2**expert])
    tensors["model.layers.0.mlp.experts.0.down_proj.input_global_scale"] = np.float32([1])
    safetensors_files.write(tmp_path / "source", tensors, None)
    nc.convert(tmp_path / "source", tmp_path / "a.gguf", to="nvfp4")
    written = files.tensors_of(tmp_path / "a.gguf")
    scales = {name: tensor.data.tolist() for name, tensor in written.items() if name.endswith("input_scale")}
    assert scales == {"blk.0.ffn_up_exps.input_scale": [1, 1 / 2, 1 / 4, 1 / 8]}


@pytest.mark.parametrize(
    ("name", "type", "options"),
    [
        ("llama", "q4_0", {"to": "int4_group", "block": (1, 32), "layout": "gptq"}),
        ("qwen3_moe", "q4_1", {"to": "uint4_affine", "block": (1, 32), "layout": "mlx"}),
        ("gemma3", "q4_k", {"to": "q4_k"}),
    ],
)
def test_the_way_back_keeps_codes_in_other_layouts(model, tmp_path, name, type, options):
    nc.convert(model(name), tmp_path / "a.gguf", to=type)
    report = nc.convert(tmp_path / "a.gguf", tmp_path / "back", **options)
    assert report["tensors"]["model.layers.0.self_attn.q_proj.weight"]["action"] == "keep codes"
    errors = nc.compare(tmp_path / "a.gguf", tmp_path / "back")["tensors"]
    assert {error for tensor, error in errors.items() if ".layers." in tensor} == {0}


def test_tensor_scales_that_llama_cpp_may_ignore(model, tmp_path):
    options = {"dst": tmp_path / "out.gguf", "dry_run": True}
    report = nc.convert(model("qwen2"), to="nvfp4", **options)
    assert report["tensors"]["model.layers.0.mlp.up_proj.weight"]["to"] == "q4_k"
    assert "--set '*.ffn_*=nvfp4'" in report["warnings"][0]
    falcon = files.skeleton(tmp_path / "falcon.gguf", "falcon")
    nc.convert(model("qwen2"), scaled := tmp_path / "scaled.gguf", to="nvfp4", overrides={"*.ffn_*": "nvfp4"})
    for source, overrides in ((model("qwen2"), {"*.ffn_*": "nvfp4"}), (scaled, None), (falcon, None)):
        report = nc.convert(source, to="nvfp4", overrides=overrides, **options)
        (warning,) = report["warnings"]
        assert "wrong values" in warning and report["runtimes"]["llama.cpp"]["loads"] is None
        with pytest.raises(nc.CheckpointError, match="wrong values"):
            nc.convert(source, to="nvfp4", overrides=overrides, runtime="llama.cpp", **options)
    assert nc.convert(falcon, to="fp4", runtime="llama.cpp", **options)["target"] == "mxfp4"


@pytest.mark.parametrize(
    ("dst", "options", "message"),
    [
        ("out", {"to": "q4_k_m"}, "ends in .gguf"),
        ("out", {"to": "q8_0", "runtime": "llama.cpp"}, "ends in .gguf"),
        ("out.gguf", {"to": "nvfp4", "runtime": "vllm"}, "for vLLM, give a folder"),
        ("out.gguf", {"to": "fp8", "runtime": "llama.cpp"}, "no fp8 to GGUF: use --to q4_k_m or --to q8_0"),
        ("out.gguf", {"to": "fp8_block"}, "no fp8_block to GGUF"),
        ("out.gguf", {"to": "iq2_xxs"}, "no iq2_xxs to GGUF"),
        ("out.gguf", {"to": "int4"}, "such as q4_k_m"),
        ("out.gguf", {"to": "q4_0", "layout": "gptq"}, "--layout does not apply"),
        ("out.gguf", {"to": "q4_0", "block": (1, 64)}, "--block does not apply"),
        ("out.gguf", {"to": "q4_0", "rule": "floor"}, "rule must be one of 'fit', 'best'"),
        ("out.gguf", {"to": "f16", "rule": "fit"}, "rule applies only to a scheme"),
        ("out.gguf", {"to": "q4_0", "overrides": {"*": "q4_k_m"}}, "name one type, such as q4_k"),
        ("out.gguf", {"to": "q4_0", "overrides": {"token_embd.weight": "nvfp4"}}, "no place for an NVFP4 tensor scale"),
        ("out.gguf", {"to": "q4_0", "only": "*_norm.weight"}, "nothing to convert"),
        ("wide.gguf", {"to": "q4_0"}, "already exists"),
        ("wide.gguf", {"to": "q4_0", "overwrite": True}, "is or holds the source"),
    ],
)
def test_options_that_cannot_be_met(tmp_path, dst, options, message):
    source = files.skeleton(tmp_path / "wide.gguf")
    with pytest.raises(ValueError, match=message):
        nc.convert(source, tmp_path / dst, **options)
    assert list(tmp_path.iterdir()) == [source]


def test_a_nan_stops_the_run_and_the_old_file_survives(tmp_path):
    source = files.write(tmp_path / "a.gguf", {"a.weight": np.full((2, 256), np.nan, np.float32)})
    (tmp_path / "b.gguf").write_text("old")
    with pytest.raises(nc.CheckpointError, match=r"a\.weight holds NaN"):
        nc.convert(source, tmp_path / "b.gguf", to="q4_k_m", overwrite=True)
    assert (tmp_path / "b.gguf").read_text() == "old"
    assert sorted(os.listdir(tmp_path)) == ["a.gguf", "b.gguf"]


def test_threads_and_processes_give_the_same_bytes_and_the_rule_does_not(model, tmp_path):
    def converted(**options):
        nc.convert(model("llama3"), tmp_path / "a.gguf", to="q4_k_m", overwrite=True, **options)
        return (tmp_path / "a.gguf").read_bytes()

    calls = []
    expected = converted(threads=1, progress=lambda done, total: calls.append((done, total)))
    assert sum(done for done, _ in calls) == pytest.approx(calls[0][1])
    assert converted(threads=3) == expected != converted(rule="fit")
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        assert converted(executor=executor) == expected


def test_one_model_of_a_repository_is_downloaded(hub, tmp_path):  # noqa: F811
    hub.push(["README.md"])
    for name in ("m-Q4_K_M", "m-IQ4_K_M", "m-F16", "mmproj-F16"):
        files.write(hub.commits / FIRST / f"{name}.gguf", {name: np.ones(4, np.float32)})
    assert "choose one of m-F16, m-IQ4_K_M, m-Q4_K_M with --variant" in nc.inspect("some/model")["faults"][0]
    assert "no GGUF model whose name ends in Q8_0" in nc.inspect("some/model", variant="Q8_0")["faults"][0]
    assert list(nc.inspect("some/model", variant="q4_k_m")["tensors"]) == ["m-Q4_K_M"]
    assert hub.downloaded() == ["m-Q4_K_M.gguf"]
    assert list(nc.inspect("some/model", variant="F16")["tensors"]) == ["m-F16"]


def test_the_command(model, tmp_path, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(list(map(str, arguments)))
        assert exit.value.code == 0
        return capsys.readouterr().out

    path = tmp_path / "my model.gguf"
    assert f"Loads in:\n  llama.cpp: llama.cpp b9222 was run\n    llama-cli -m '{path}'" in run(
        "convert", model("llama"), path, "--to", "Q4_K_M"
    )
    summary = json.loads(run("inspect", path, "--json"))
    assert (summary["layout"], summary["formats"].keys()) == ("gguf", {"q4_k", "q6_k", "float32"})
    roles = {"token_embd": "embedding", "output": "output head", "blk.0.attn_output": "linear", "output_norm": "other"}
    assert {name: summary["tensors"][f"{name}.weight"]["role"] for name in roles} == roles
    assert "q4_k_m" in run("formats")
    assert "16 of 21 tensors differ" in run("compare", model("llama"), path)


def test_save_file_names_the_call_that_writes_gguf(tmp_path):
    with pytest.raises(ValueError, match="use convert"):
        nc.save_file({"a": np.ones(4, np.float32)}, tmp_path / "a.gguf")
