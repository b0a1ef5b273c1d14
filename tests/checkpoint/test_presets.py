"""The engines cannot run here. They load what compressed-tensors' presets write, so ours must be the same."""

import pytest

from tests.checkpoint import files
from tests.checkpoint.models import tiny

torch = pytest.importorskip("torch")
quantization = pytest.importorskip("compressed_tensors.quantization")
compressors = pytest.importorskip("compressed_tensors.compressors")

PRESETS = {
    "fp8_channel": "FP8_DYNAMIC",
    "fp8_block": "FP8_BLOCK",
    "int8_channel": "W8A8",
    "mxfp8": "MXFP8",
    "nvfp4": "NVFP4A16",
    "mxfp4": "MXFP4A16",
    "int4_group": "W4A16",
}
DTYPES = {"torch.bfloat16": "BF16", "torch.float32": "F32", "torch.float8_e4m3fn": "F8_E4M3"}
DTYPES |= {"torch.uint8": "U8", "torch.int8": "I8", "torch.int32": "I32", "torch.int64": "I64"}


def as_modules(tensors):
    """A checkpoint as a tree of torch modules, with each expert linear modules of its own, as llm-compressor has it."""
    root = torch.nn.Module()
    for name, array in tensors.items():
        *parents, last = name.removesuffix(".weight").split(".")
        module = root
        for parent in parents:
            if not hasattr(module, parent):
                module.add_module(parent, torch.nn.Module())
            module = getattr(module, parent)
        is_linear = array.ndim == 2 and "embed" not in name
        leaf = torch.nn.Linear(*array.shape[::-1], bias=False) if is_linear else torch.nn.Module()
        leaf.weight = torch.nn.Parameter(torch.tensor(array.astype("f")).bfloat16(), requires_grad=False)
        module.add_module(last, leaf)
    return root


def written_by_preset(tensors, preset):
    model = as_modules(tensors)
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head", r"re:.*\.gate$"])
    quantization.apply_quantization_config(model, config, show_progress=False)
    for name, parameter in model.named_parameters():
        if not name.endswith(".weight"):
            parameter.data.fill_(0 if name.endswith("zero_point") else 1)
    compressor = compressors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    described = {name: (DTYPES[str(x.dtype)], list(x.shape)) for name, x in model.state_dict().items()}
    return described, compressor.quantization_config


@pytest.mark.parametrize(
    ("kind", "runtime", "to"),
    [
        *((kind, "vllm", to) for kind in ("untied", "moe") for to in PRESETS),
        *(("untied", "sglang", to) for to in PRESETS if to != "mxfp8"),
        *(("moe", "sglang", to) for to in ("fp8_channel", "fp8_block", "nvfp4", "int4_group")),
    ],
)
def test_config_and_tensors_equal_the_presets(tmp_path, converted, kind, runtime, to):
    tiny(kind, **({"moe_intermediate_size": 256} if kind == "moe" else {})).save_pretrained(tmp_path / "source")
    output = converted(tmp_path / "source", to, runtime=runtime)
    assert converted.report["runtimes"][runtime]["loads"] is True
    tensors, theirs = written_by_preset(files.read(tmp_path / "source"), PRESETS[to])
    assert {name: (x["dtype"], x["shape"]) for name, x in files.read_raw(output).items()} == tensors

    ours = quantization.QuantizationConfig.model_validate(files.config_of(output)["quantization_config"])
    assert (ours.format, ours.quantization_status) == (theirs.format, "compressed")
    assert [group.model_dump() for group in ours.config_groups.values()] == [
        group.model_dump() for group in theirs.config_groups.values()
    ]


@pytest.mark.parametrize(
    ("to", "preset"), [("fp8_tensor", "FP8_DYNAMIC"), ("mxfp4", "MXFP4"), ("mxfp6_e2m3", "MXFP6A8")]
)
def test_other_dynamic_activations_are_the_presets(source, converted, to, preset):
    (group,) = files.config_of(converted(source, to, activations="dynamic"))["quantization_config"][
        "config_groups"
    ].values()
    expected = quantization.preset_name_to_scheme(preset, ["Linear"]).input_activations
    assert quantization.QuantizationArgs(**group["input_activations"]).model_dump() == expected.model_dump()
