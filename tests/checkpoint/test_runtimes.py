"""`--for`, and what the report says of each runtime."""

import re
import shlex

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import narrowcast as nc
from narrowcast._checkpoint.tensors.scheme_names import CHECKPOINT_SCHEMES
from tests.checkpoint import engine_model, files
from tests.checkpoint.files import BF16, config_of, read, weights, write

ENGINES = ("vllm", "sglang")
LAYER = "model.layers.0"


def moe(layers=1, width=128, inner=128):
    tensors = {name: x for name, x in files.llama(layers, width).items() if ".mlp." not in name}
    for layer in range(layers):
        tensors[f"model.layers.{layer}.mlp.gate.weight"] = weights(2, width)
        for expert in range(2):
            stem = f"model.layers.{layer}.mlp.experts.{expert}"
            tensors |= {f"{stem}.{part}_proj.weight": weights(inner, width, seed=expert) for part in ("gate", "up")}
            tensors[f"{stem}.down_proj.weight"] = weights(width, inner, seed=expert)
    return tensors


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return {
        "dense": write(folder / "dense", files.llama(2)),
        "qwen3": write(folder / "qwen3", files.llama(2), {"model_type": "qwen3"}),
        "narrow": write(folder / "narrow", files.llama(2, width=192)),
        "moe": write(folder / "moe", moe(2), {"model_type": "qwen3_moe"}),
    }


def planned(source, to, **options):
    return nc.convert(source, source.with_name("unwritten"), to=to, dry_run=True, **options)


def loads(report):
    return {name: verdict["loads"] for name, verdict in report["runtimes"].items()}


def scaled(report):
    return {name for name, tensor in report["tensors"].items() if tensor["action"] in ("quantize", "keep codes")}


@pytest.mark.parametrize(
    ("to", "layout", "dense", "experts"),
    [
        ("fp8_tensor", None, (True, True), (False, False)),
        ("fp8_channel", None, (True, True), (False, False)),
        ("fp8_block", None, (False, False), (False, False)),
        ("fp8_group", None, (False, False), (False, False)),
        ("int8_channel", None, (True, True), (True, True)),
        ("int4_group", None, (True, True), (True, True)),
        ("nvfp4", None, (True, True), (True, True)),
        ("mxfp4", None, (True, True), (True, False)),
        ("mxfp8", None, (True, False), (True, False)),
        ("mxfp6_e2m3", None, (True, False), (False, False)),
        ("fp8_block", "deepseek", (True, False), (True, True)),
        ("fp8_tensor", "deepseek", (False, False), (False, False)),
        ("fp8_channel_fnuz", None, (False, False), (False, False)),
        ("bf16", None, (True, True), (True, True)),
        ("e2m1", None, (False, False), (False, False)),
    ],
)
def test_what_the_engines_make_of_the_default_output(sources, to, layout, dense, experts):
    for kind, expected in (("dense", dense), ("moe", experts)):
        verdicts = loads(planned(sources[kind], to, layout=layout))
        assert (verdicts["vllm"], verdicts["sglang"]) == expected, kind


def test_the_report_has_every_runtime_and_a_line_for_those_that_load(sources):
    report = planned(sources["dense"], "nvfp4", runtime="vllm")
    assert list(report["runtimes"]) == ["vllm", "sglang", "transformers", "diffusers", "comfyui", "llama.cpp", "mlx"]
    assert all(verdict.keys() == {"loads", "reason"} and verdict["reason"] for verdict in report["runtimes"].values())
    assert list(loads(report).values()) == [True, True, True, False, False, False, False]
    assert report["load_lines"].keys() == {"vllm", "sglang", "transformers"}
    assert report["load_lines"]["vllm"] == f"vllm serve {report['destination']}"
    assert "read, not run" in report["runtimes"]["vllm"]["reason"]


def test_paths_and_class_names_stay_text_in_the_lines(tmp_path):
    config = {**files.CONFIG, "architectures": ["X; print('run')"]}
    destination = tmp_path / "it's $(here)"
    lines = nc.convert(write(tmp_path / "source", files.llama(), config), destination, to="nvfp4")["load_lines"]
    assert shlex.split(lines["vllm"]) == ["vllm", "serve", str(destination)]
    assert repr(str(destination)) in lines["transformers"] and "print" not in lines["transformers"]


def advised_options(text):
    words = shlex.split(re.search(r"use (--to [^,]*?--for \S+?)(,|$| \()", text)[1])
    options = {name.removeprefix("--"): value for name, value in zip(words[::2], words[1::2], strict=True)}
    if "block" in options:
        options["block"] = tuple(map(int, options["block"].split("x")))
    return {"runtime": options.pop("for"), **options}


@pytest.mark.parametrize("runtime", [*ENGINES, "transformers"])
@pytest.mark.parametrize("kind", ["dense", "narrow", "moe"])
def test_every_target_loads_or_is_refused_with_one_that_does(sources, kind, runtime):
    for to in (*CHECKPOINT_SCHEMES, "e2m1", "int8"):
        try:
            report = planned(sources[kind], to, runtime=runtime)
        except nc.CheckpointError as error:
            report = planned(sources[kind], **advised_options(str(error)))
        assert loads(report)[runtime] is True, to


def test_each_failure_in_a_report_names_options_that_mend_it(sources):
    report = planned(sources["moe"], "fp8_block")
    for runtime in (*ENGINES, "transformers"):
        assert loads(report)[runtime] is False
        options = advised_options(report["runtimes"][runtime]["reason"])
        assert options["to"] == "fp8_block"
        assert loads(planned(sources["moe"], **options))[runtime] is True


@pytest.mark.parametrize(
    ("kind", "to", "runtime", "target", "layout", "activations"),
    [
        ("dense", "fp8", "vllm", "fp8_channel", "compressed-tensors", "dynamic"),
        ("dense", "fp8", "transformers", "fp8_channel", "compressed-tensors", "none"),
        ("dense", "FP4", "sglang", "nvfp4", "compressed-tensors", "none"),
        ("dense", "int4", "vllm", "int4_group", "compressed-tensors", "none"),
        ("narrow", "int4", "vllm", "int4 1x64 blocks, float32 scales", "compressed-tensors", "none"),
        ("moe", "fp4", "transformers", "mxfp4", "compressed-tensors", "none"),
        ("moe", "fp8_block", "transformers", "fp8_block", "deepseek", "dynamic"),
        ("moe", "int8_channel", "vllm", "int8_channel", "compressed-tensors", "dynamic"),
        ("moe", "int8_channel", "sglang", "int8_channel", "compressed-tensors", "none"),
    ],
)
def test_what_a_runtime_picks(sources, kind, to, runtime, target, layout, activations):
    report = planned(sources[kind], to, runtime=runtime)
    assert (report["target"], report["layout"], report["activations"]) == (target, layout, activations)
    assert not report["left_wide"]


def test_a_kind_of_scheme_prefers_the_sources_codes(sources, converted):
    converted(converted(sources["qwen3"], "fp8_block", layout="deepseek"), "fp8", runtime="vllm")
    assert (converted.report["target"], converted.report["relative_error"]) == ("fp8_block", 0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"to": "fp8"}, ValueError, "such as fp8_channel, or add --for"),
        ({"to": "fp4"}, ValueError, "such as nvfp4"),
        ({"to": "nvfp4", "runtime": "tgi"}, ValueError, "runtime must be one of 'vllm'"),
        ({"to": "nvfp4", "runtime": 3}, TypeError, "runtime must be"),
        ({"to": "nvfp4", "runtime": "llama.cpp"}, nc.CheckpointError, "ends in .gguf"),
        ({"to": "fp8_block", "runtime": "mlx"}, nc.CheckpointError, "use --to mxfp8 --for mlx"),
        ({"to": "nvfp4", "runtime": "comfyui"}, nc.CheckpointError, "this is a transformers model"),
        ({"to": "e4m3", "runtime": "diffusers"}, nc.CheckpointError, "this is a transformers model"),
        ({"to": "fp8_group", "runtime": "vllm"}, nc.CheckpointError, "use --to fp8_channel --for vllm"),
        ({"to": "fp8_block", "runtime": "vllm", "activations": "none"}, nc.CheckpointError, "without --activations"),
        ({"to": "nvfp4", "runtime": "vllm", "layout": "narrowcast"}, nc.CheckpointError, "only narrowcast reads"),
        ({"to": "nvfp4", "runtime": "vllm", "only": "*embed*"}, nc.CheckpointError, "the embedding.*without --only"),
        ({"to": "mxfp4", "runtime": "vllm", "block": (1, 64)}, nc.CheckpointError, "nvfp4 --for vllm, without --block"),
        ({"to": "mxfp8", "runtime": "sglang", "rule": "floor"}, nc.CheckpointError, "--for sglang, without --rule"),
        ({"to": "nvfp4", "activations": "dynamic"}, ValueError, "need calibration"),
        ({"to": "nvfp4", "activations": "static"}, ValueError, "activations must be one of"),
        ({"to": "bf16", "activations": "dynamic"}, ValueError, "applies only to a scheme"),
        ({"to": "fp8_block", "activations": "none", "layout": "deepseek"}, ValueError, "always declares"),
        ({"to": "mxfp8", "activations": "dynamic", "layout": "narrowcast"}, ValueError, "no place"),
    ],
    ids=str,
)
def test_a_refusal_writes_nothing(tmp_path, options, error, message):
    source = write(tmp_path / "source", files.llama(), {**files.CONFIG, "tie_word_embeddings": False})
    with pytest.raises(error, match=message):
        nc.convert(source, tmp_path / "out", **options)
    assert list(tmp_path.iterdir()) == [source]


def test_a_runtime_needs_a_folder(source, tmp_path):
    with pytest.raises(nc.CheckpointError, match="give a folder as DST"):
        nc.convert(source / "model.safetensors", tmp_path / "out.safetensors", to="nvfp4", runtime="vllm")


def test_only_narrowcast_reads_its_layout(sources):
    report = planned(sources["dense"], "nvfp4", layout="narrowcast")
    assert set(loads(report).values()) == {False}
    line = f"import narrowcast.torch; model = narrowcast.torch.from_pretrained({report['destination']!r})"
    assert report["load_lines"] == {"transformers": line}
    assert "only narrowcast reads" in report["runtimes"]["transformers"]["reason"]


def test_an_unknown_architecture_is_said_to_be_so(tmp_path):
    report = planned(write(tmp_path / "source", files.llama(), {"model_type": "novel"}), "nvfp4", runtime="vllm")
    assert [loads(report)[name] for name in (*ENGINES, "transformers")] == [None, None, None]
    assert any("architecture novel is unknown" in warning for warning in report["warnings"])


def test_layers_that_a_runtimes_kernel_cannot_take_are_not_quantized(tmp_path):
    tensors = files.llama() | {f"{LAYER}.self_attn.{x}_proj.weight": weights(64, 128) for x in "kv"}
    tensors[f"{LAYER}.mlp.down_proj.weight"] = weights(128, 192)
    source = write(tmp_path / "source", tensors)
    report = planned(source, "fp8_block", runtime="vllm")
    assert {name.split(".")[-2] for name in report["left_wide"]} == {"q_proj", "k_proj", "v_proj", "down_proj"}
    assert loads(planned(source, "fp8_block", activations="dynamic"))["vllm"] is False


def test_advice_does_not_leave_most_of_a_model_unquantized(tmp_path):
    tensors = files.llama(width=192) | {f"{LAYER}.mlp.down_proj.weight": weights(192, 256)}
    reason = planned(write(tmp_path / "source", tensors), "fp8_block")["runtimes"]["vllm"]["reason"]
    assert advised_options(reason) == {"to": "fp8_channel", "runtime": "vllm"}


def test_a_width_that_fits_nowhere_is_given_as_the_cause(sources):
    with pytest.raises(nc.CheckpointError, match=r"multiple of 128, not 192; use --to fp8_channel"):
        planned(sources["narrow"], "fp8_block", runtime="vllm")


def test_a_part_of_a_fused_layer_that_the_source_did_not_quantize_moves_the_rest_only_for_an_engine(sources, converted):
    source = converted(sources["dense"], "fp8_channel", skip="*.k_proj.*")
    assert attention(*"qv") <= scaled(planned(source, "fp8_channel"))
    assert not attention(*"qkv") & scaled(planned(source, "fp8_channel", runtime="vllm"))


def attention(*parts, layer=0):
    return {f"model.layers.{layer}.self_attn.{part}_proj.weight" for part in parts}


def test_fused_layers_move_together_for_an_engine(sources):
    source, everything = sources["dense"], scaled(planned(sources["dense"], "nvfp4"))
    report = planned(source, "nvfp4", runtime="vllm", skip="*.0.*.k_proj.weight")
    assert everything - scaled(report) == attention(*"qkv")
    assert set(report["moved_together"]) == attention(*"qv")
    assert scaled(planned(source, "nvfp4", runtime="sglang", only="*.1.*.v_proj.weight")) == attention(*"qkv", layer=1)
    report = planned(source, "nvfp4", runtime="vllm", overrides={"*.0.*.q_proj.*": "mxfp4", "*.0.*.k_proj.*": "fp8"})
    assert {report["tensors"][name]["to"] for name in attention(*"qkv")} == {"fp8_channel"}
    report = planned(source, "nvfp4", runtime="vllm", overrides={"*.q_proj.*": "fp8"}, skip="*.0.*.v_proj.*")
    assert everything - scaled(report) == attention(*"qkv")


@pytest.mark.parametrize("runtime", [None, "transformers"])
def test_engines_are_said_to_refuse_part_of_a_fused_layer(sources, runtime):
    report = planned(sources["dense"], "nvfp4", runtime=runtime, skip="*.k_proj.weight")
    assert attention(*"qv") <= scaled(report)
    assert [loads(report)[name] for name in (*ENGINES, "transformers")] == [False, False, True]
    assert "fuses" in report["runtimes"]["vllm"]["reason"]


def test_the_experts_of_a_layer_move_together(sources):
    report = planned(sources["moe"], "fp8_channel", runtime="vllm", skip="*.0.mlp.experts.1.down_proj.weight")
    assert {name.split(".")[2] for name in scaled(report) if "experts" in name} == {"1"}
    assert loads(planned(sources["moe"], "nvfp4", skip="*.experts.1.*"))["vllm"] is False


GLOBS = st.sampled_from(["*.0.*", "*.1.self_attn.*", "*.k_proj.*", "*.1.*.o_proj.*", "*.0.mlp.*", "*.1.up_proj.*"])
BITS = {"nvfp4": (4, "tensor_group"), "fp8_channel": (8, "channel"), "fp8_block": (8, "block"), "bfloat16": None}


@given(
    kind=st.sampled_from(["dense", "moe"]),
    engine=st.sampled_from(ENGINES),
    overrides=st.dictionaries(GLOBS, st.sampled_from(["fp8_channel", "fp8_block", "bf16", "keep"]), max_size=3),
    skip=st.lists(st.sampled_from(["*.0.*.q_proj.*", "*.1.mlp.*down_proj.*"]), max_size=2),
)
def test_an_engine_finds_each_layers_own_scheme(sources, tmp_path_factory, kind, engine, overrides, skip):
    output = tmp_path_factory.mktemp("out")
    options = {"runtime": engine, "overrides": {**overrides, "*.1.*.o_proj.weight": "nvfp4"}, "skip": skip}
    report = nc.convert(sources[kind], output, to="nvfp4", rule="amax", **options)
    config = config_of(output)["quantization_config"]
    for name, tensor in report["tensors"].items():
        if "_proj" not in name:
            continue
        if ".experts." in name:
            found = engine_model.expert_weights_of(config, name.split(".experts.")[0] + ".experts", engine)
        else:
            fused = re.sub(r"(gate|up)_proj", "gate_up_proj", re.sub(r"\.[qkv]_proj", ".qkv_proj", name))
            found = engine_model.weights_of(config, "language_model." + fused.removesuffix(".weight"), engine)
        assert (found and (found["num_bits"], found["strategy"])) == BITS[tensor["to"]], name


@pytest.mark.parametrize("model_type", ["gpt_oss", "qwen3_vl_moe", "gemma4"])
@pytest.mark.parametrize("engine", ENGINES)
def test_unquantized_stacks_are_ignored_under_the_names_that_engines_ask_for(tmp_path, converted, model_type, engine):
    tensors = {name: x for name, x in files.llama().items() if ".mlp." not in name}
    tensors[f"{LAYER}.mlp.experts.gate_up_proj"] = weights(2, 128, 256)
    tensors[f"{LAYER}.mlp.experts.down_proj"] = weights(2, 128, 128)
    output = converted(write(tmp_path / "source", tensors, {"model_type": model_type}), "nvfp4")
    assert f"{LAYER}.mlp.experts.down_proj" in converted.report["left_wide"]
    config = config_of(output)["quantization_config"]
    for module in (f"{LAYER}.mlp.experts", "language_model.layers.0.moe.experts"):
        assert engine_model.expert_weights_of(config, module, engine) is None
        assert engine_model.expert_weights_of(config, module, engine, ("w1", "w3", "w2")) is None
    assert engine_model.weights_of(config, f"{LAYER}.self_attn.qkv_proj", engine)


def test_gpt_oss_gets_its_own_layout(tmp_path):
    tensors = {name: x for name, x in files.llama().items() if ".mlp." not in name}
    tensors |= {
        f"{LAYER}.mlp.experts.gate_up_proj": weights(2, 32, 64),
        f"{LAYER}.mlp.experts.down_proj": weights(2, 32, 32),
    }
    source = write(tmp_path / "source", tensors, {"model_type": "gpt_oss"})
    for runtime in (*ENGINES, "transformers"):
        report = planned(source, "fp4", runtime=runtime)
        assert (report["target"], report["layout"], loads(report)[runtime]) == ("mxfp4", "gpt-oss", True)
    assert loads(planned(source, "fp8_channel"))["sglang"] is False


def tensor_scales(folder):
    suffix = ".weight_global_scale"
    return {name.removesuffix(suffix): 2688 / x[0] for name, x in read(folder).items() if name.endswith(suffix)}


@pytest.mark.parametrize(
    ("config", "sizes", "expected"),
    [
        (None, {"in_proj_qkv": 2, "in_proj_z": 1, "in_proj_b": 0.5, "in_proj_a": 0.25}, [2, 2, 0.5, 0.5]),
        (
            {"model_type": "qwen3_5_text"},
            {"in_proj_qkv": 1, "in_proj_z": 2, "in_proj_b": 4, "in_proj_a": 8},
            [2, 2, 8, 8],
        ),
        ({"model_type": "olmo_hybrid"}, {"q_proj": 1, "v_proj": 2, "g_proj": 4, "o_proj": 8}, [4, 4, 4, 8]),
        ({"model_type": "llama"}, {"q_proj": 1, "v_proj": 2, "g_proj": 4}, [2, 2, 4]),
        ({"model_type": "qwen"}, {"w1": 1, "w2": 2}, [2, 2]),
    ],
)
def test_an_architectures_fused_layers_share_a_tensor_scale(tmp_path, converted, config, sizes, expected):
    tensors = {f"layers.0.linear_attn.{name}.weight": np.full((4, 16), size, BF16) for name, size in sizes.items()}
    scales = tensor_scales(converted(write(tmp_path / "source", tensors, config), "nvfp4"))
    assert [scales[f"layers.0.linear_attn.{name}"] for name in sizes] == expected


def test_kept_codes_with_different_tensor_scales_are_quantized_again_for_an_engine(tmp_path, converted):
    parts = {}
    for name, size in (("q", 1), ("k", 4)):
        alone = write(tmp_path / name, {f"{LAYER}.self_attn.{name}_proj.weight": np.full((64, 64), size, BF16)})
        parts |= read(converted(alone, "nvfp4"))
    source = write(tmp_path / "source", parts, config_of(converted(alone, "nvfp4")))
    assert sorted(tensor_scales(converted(source, "nvfp4")).values()) == [1, 4]
    assert loads(converted.report)["vllm"] is False
    assert sorted(tensor_scales(converted(source, "nvfp4", runtime="vllm")).values()) == [4, 4]


def test_the_report_says_what_ran(source, converted):
    converted(source, "int4_group", block=(1, -1), rule="best", threads=64)
    assert (converted.report["rule"], converted.report["threads"]) == ("best", 20)
    wide = write(source.with_name("wide"), {"a.weight": weights(8, 512)})
    converted(wide, "int4_group", block=(1, 256), rule="best")
    assert converted.report["rule"] == "amax"
    assert "searches only blocks of up to 128" in converted.report["warnings"][0]
