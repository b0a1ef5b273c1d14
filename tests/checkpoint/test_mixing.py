"""`--set`: several schemes in one checkpoint."""

import json

import pytest

import narrowcast as nc
from tests import oracle
from tests.checkpoint import files
from tests.checkpoint.files import assert_same, config_of, read, weights, write

DOWN, UP, OUTPUT = (f"model.layers.0.{name}_proj.weight" for name in ("mlp.down", "mlp.up", "self_attn.o"))


def targets(report):
    return {name: tensor["to"] for name, tensor in report["tensors"].items()}


def test_the_last_match_wins_and_skip_beats_it(source, converted):
    overrides = {"*.mlp.*": "fp8_channel", "*.down_proj.*": "f32", "*.o_proj.*": "mxfp4", "*.gate_proj.*": "keep"}
    output = converted(source, "nvfp4", overrides=overrides, skip="*.o_proj.*")
    kinds = {name.split(".")[-2]: kind for name, kind in targets(converted.report).items()}
    assert kinds == {
        **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "nvfp4"),
        **dict.fromkeys(("embed_tokens", "norm", "o_proj", "gate_proj"), "bfloat16"),
        **{"up_proj": "fp8_channel", "down_proj": "float32"},
    }
    config = config_of(output)["quantization_config"]
    assert (config["format"], len(config["config_groups"])) == ("mixed-precision", 2)
    assert {name: tensor["format"] for name, tensor in nc.inspect(output)["tensors"].items()} == targets(
        converted.report
    )


@pytest.mark.parametrize("to", ["bf16", "nvfp4"])
def test_each_tensor_gets_the_oracles_bytes_for_its_own_scheme(source, converted, to):
    overrides = {DOWN: "mxfp4", UP: nc.get_scheme("mxfp6_e2m3")}
    stored, original = read(converted(source, to, overrides=overrides, only=OUTPUT)), read(source)
    for name, scheme, rule in ((DOWN, "mxfp4", "even"), (UP, "mxfp6_e2m3", "best")):
        assert_same(stored[f"{name}_packed"], oracle.quantize(original[name], scheme, rule=rule).data)


def test_a_rule_holds_for_the_schemes_that_have_it(source, converted):
    stored = read(converted(source, "nvfp4", rule="ceil", overrides={DOWN: "mxfp4"}))
    assert_same(stored[f"{DOWN}_scale"], oracle.quantize(read(source)[DOWN], "mxfp4", rule="ceil").scales)
    assert converted.report["rule"] == "best"


def test_a_broad_glob_passes_over_routers_and_the_head_unless_it_names_them(tmp_path, converted):
    router, head = "model.layers.0.mlp.gate.weight", "lm_head.weight"
    tensors = files.llama() | {router: weights(4, 128), head: weights(40, 128)}
    source = write(tmp_path / "source", tensors, {**files.CONFIG, "tie_word_embeddings": False})
    converted(source, "nvfp4", overrides={"*": "fp8_channel"})
    assert [targets(converted.report)[name] for name in (router, head, UP)] == ["bfloat16", "bfloat16", "fp8_channel"]
    converted(source, "nvfp4", overrides={"lm_head.*": "fp8_channel"}, runtime="vllm")
    assert targets(converted.report)[head] == "fp8_channel"


@pytest.mark.parametrize(("to", "layout"), [("nvfp4", "compressed-tensors"), ("bf16", "deepseek")])
def test_keep_keeps_a_scaled_tensors_codes(source, converted, to, layout):
    first = converted(source, "fp8_block", layout="deepseek")
    output = converted(first, to, overrides={DOWN: "keep"})
    assert (converted.report["layout"], converted.report["tensors"][DOWN]["action"]) == (layout, "keep codes")
    assert_same(read(output)[DOWN], read(first)[DOWN])
    assert nc.compare(first, output)["tensors"][DOWN] == 0


@pytest.mark.parametrize(
    ("options", "message"), [({"to": "e4m3"}, "plain cast"), ({"to": "bf16", "rule": "bogus"}, "rule must be")]
)
def test_the_schemes_that_are_kept_are_checked_like_those_that_are_named(source, converted, options, message):
    with pytest.raises(ValueError, match=message):
        converted(converted(source, "fp8_channel"), overrides={DOWN: "keep"}, **options)


def test_keeping_a_wide_tensor_keeps_the_scaled_ones_that_are_fused_with_it(source, converted):
    first = converted(source, "fp8_channel", skip="*.k_proj.*")
    with pytest.raises(nc.CheckpointError, match="unless all have one scheme"):
        converted(first, "bf16", overrides={"*.k_proj.*": "keep"}, runtime="vllm")


def test_the_records_name_what_was_written(source, converted):
    output = converted(source, "int4_group", block=(1, 32), overrides={DOWN: "mxfp4"})
    options = json.loads((output / "narrowcast.json").read_text())["options"]
    assert files.model_contents(converted(source, **options)) == files.model_contents(output)
    card = (converted(source, "nvfp4", overrides={"*": "fp8_channel"}) / "README.md").read_text()
    assert "- fp8_channel" in card and "- nvfp4" not in card


def test_a_mix_that_only_our_layout_holds(source, converted):
    output = converted(source, "nvfp4", overrides={DOWN: "mxint8"})
    assert converted.report["layout"] == "narrowcast"
    loaded = nc.load_file(output / "model.safetensors")
    assert (loaded[DOWN].scheme, loaded[UP].scheme) == (nc.get_scheme("mxint8"), nc.get_scheme("nvfp4"))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"overrides": ["*=bf16"]}, TypeError, "overrides must be a dict"),
        ({"overrides": {"*": "fp9"}}, ValueError, "unknown target 'fp9'"),
        ({"overrides": {"*": "fp8"}}, ValueError, "add --for"),
        ({"overrides": {DOWN: "e4m3"}}, ValueError, "plain cast"),
        ({"overrides": {DOWN: "fp8_tensor"}, "layout": "deepseek"}, ValueError, "one at a time"),
    ],
)
def test_bad_overrides_write_nothing(tmp_path, source, options, error, message):
    with pytest.raises(error, match=message):
        nc.convert(source, tmp_path / "out", to="fp8_block", **options)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("kind", "to", "overrides"),
    [
        ("llama", "nvfp4", {"*.down_proj.*": "fp8_channel"}),
        ("llama", "int4_group", {"*.self_attn.*": "int8_channel", "*.o_proj.*": "mxfp4", "*.up_proj.*": "keep"}),
        ("llama", "fp8_block", {"*.k_proj.*": "fp8_tensor"}),
        ("llama", "bf16", {"*.mlp.*": "nvfp4"}),
        ("untied", "nvfp4", {"lm_head.weight": "fp8_channel"}),
        ("moe", "nvfp4", {"*.experts.*": "mxfp4"}),
        ("moe", "int4_group", {"*.self_attn.*": "fp8_channel"}),
        ("stacked moe", "fp8_channel", {"*.experts.*": "int4_group"}),
        ("mixtral", "mxfp4", {"*.self_attn.*": "nvfp4", "*.o_proj.*": "fp8_block"}),
        ("bert", "nvfp4", {"*.intermediate.*": "fp8_channel"}),
    ],
    ids=str,
)
def test_transformers_runs_a_mix(tmp_path, converted, kind, to, overrides):
    from tests.checkpoint.models import assert_line_runs, saved

    converted(saved(tmp_path / "source", kind), to, overrides=overrides, runtime="transformers")
    assert_line_runs(converted.report, converted)


def test_transformers_takes_one_scheme_for_all_experts(tmp_path, converted):
    from tests.checkpoint.models import tiny

    tiny("moe", num_hidden_layers=2).save_pretrained(tmp_path / "source")
    with pytest.raises(nc.CheckpointError, match=r"all experts by one scheme.*without --set"):
        converted(tmp_path / "source", "mxfp4", overrides={"*.1.mlp.*": "fp8_channel"}, runtime="transformers")
