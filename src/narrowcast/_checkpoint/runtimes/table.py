"""What each runtime loads. This table drives `--for`, the end of every report, and the tables in docs/runtimes.md.

What holds for only some models is in models/architectures.toml.
"""

from narrowcast._checkpoint.models.model import ModelKind
from narrowcast._checkpoint.runtimes import engines, hugging_face
from narrowcast._checkpoint.runtimes.comfyui import COMFYUI
from narrowcast._checkpoint.runtimes.layer_rules import (
    equal_tiles,
    fused_tiles,
    rotary_rows,
    unpadded_marlin,
    unpadded_marlin_experts,
    whole_tiles,
)
from narrowcast._checkpoint.runtimes.llama_cpp import LLAMA_CPP
from narrowcast._checkpoint.runtimes.mlx import MLX
from narrowcast._checkpoint.runtimes.records import ONLY_EXPERTS, ONLY_FOR_GPT_OSS, Row, Runtime, fails, runs, unknown
from narrowcast._checkpoint.tensors.shared_schemes import integer_scheme
from narrowcast._spec.formats import BFLOAT16, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, FLOAT32
from narrowcast._spec.schemes import Scheme

CT, DEEPSEEK, GPT_OSS, GPTQ, MODELOPT = "compressed-tensors", "deepseek", "gpt-oss", "gptq", "modelopt"

_TILES = ((128, 128),)
_MARLIN_GROUPS = ((1, 32), (1, 64), (1, 128))
_FP8_FORMATS = (E4M3, E5M2, E4M3FNUZ, E5M2FNUZ)

# Smaller groups cost more bits, so they are for models whose widths are no multiples of 128.
_ENCODINGS: dict[str, tuple[str | Scheme, ...]] = {
    "fp8": ("fp8_channel", "fp8_block", "fp8_tensor"),
    "fp4": ("nvfp4", "mxfp4"),
    # Zero points come last, so they are chosen only to keep a source's codes.
    "int4": tuple(
        integer_scheme(4, (1, size), FLOAT32, has_zero_points=has_zero_points)
        for has_zero_points in (False, True)
        for size in (128, 64, 32)
    ),
}

_NO_KERNEL = fails("it has no kernel for this scheme")
_NEEDS_ACTIVATIONS = fails("it refuses these FP8 weights unless activations are declared too")
_NOT_STATIC = fails("it has no kernel for this scheme with static activations")
_NOT_BY_TOKEN = fails("its kernels for experts cannot pair one weight scale with a scale for each token")
_SCALE_NAME = fails("without tiles it looks for weight_scale, and this layout has weight_scale_inv")
_FNUZ = fails("it expects E4M3FN, and rounds FNUZ codes to that; on MI300 it makes FNUZ by itself")
_UNTRACED = unknown("its kernel for this scheme checks shapes in compiled code, which was not read")
_ONLY_SYMMETRIC = fails("its GPTQ kernels take only symmetric weights; compressed-tensors may have zero points")
_NEEDS_INPUT_SCALES = fails("in this layout it needs each layer's input scale, which only calibration gives")
_NEEDS_GPTQMODEL = unknown("it hands this layout to the packages optimum and gptqmodel, which were not run")

VLLM = Runtime(
    name="vllm",
    title="vLLM",
    version="0.35.0",
    kinds=(ModelKind.TRANSFORMERS, ModelKind.MISTRAL),
    is_engine=True,
    layouts=(CT, DEEPSEEK, GPT_OSS),
    encodings=_ENCODINGS,
    layout_conditions=ONLY_FOR_GPT_OSS,
    rows=(
        Row(CT, "fp8_tensor fp8_channel", runs(75), _NEEDS_ACTIVATIONS, ("none",)),
        Row(CT, "fp8_tensor", runs(75, rocm=True), _NOT_BY_TOKEN, ("dynamic",)),
        Row(CT, "fp8_tensor", runs(75, rocm=True), runs(75, rocm=True), ("static",)),
        Row(CT, "fp8_channel", runs(75, rocm=True), runs(75, rocm=True), ("dynamic",)),
        Row(CT, "fp8_channel", runs(75, rocm=True), _NOT_STATIC, ("static",)),
        Row(CT, "fp8_block", _NEEDS_ACTIVATIONS, _NEEDS_ACTIVATIONS, ("none",)),
        Row(
            CT,
            "fp8_block",
            runs(75, rocm=True, rule=fused_tiles),
            runs(75, rocm=True, rule=whole_tiles),
            ("dynamic",),
            _TILES,
        ),
        Row(CT, "int8_channel", runs(75, rocm=True), runs(75, rocm=True), ("dynamic",)),
        Row(CT, "int8_channel int8_tensor", runs(75, rocm=True), _NOT_STATIC, ("static",)),
        Row(CT, "int[48]_channel", runs(75), runs(75), ("none",)),
        Row(CT, "int[48]_group", runs(75, rocm=True), runs(75, rocm=True), ("none",), _MARLIN_GROUPS),
        Row(CT, "uint4_group", runs(75), runs(75), ("none",), _MARLIN_GROUPS),
        Row(CT, "*int?_group *int?_channel", _UNTRACED, _UNTRACED),
        Row(CT, "nvfp4", runs(75), runs(75)),
        Row(CT, "mxfp4", runs(80, rocm=True), runs(80)),
        Row(CT, "mxfp8", runs(75, rocm=True), runs(75, rocm=True)),
        Row(CT, "mxfp6_e2m3", runs(75, rocm=True), _NO_KERNEL),
        Row(
            DEEPSEEK,
            "fp8_block fp8_block_ue8m0",
            runs(75, rocm=True, rule=fused_tiles),
            runs(75, rocm=True, rule=whole_tiles),
            blocks=_TILES,
        ),
        Row(DEEPSEEK, "*_fnuz", _FNUZ, _FNUZ),
        Row(DEEPSEEK, "fp8_tensor", _SCALE_NAME, _SCALE_NAME),
        Row(GPT_OSS, "mxfp4", ONLY_EXPERTS, runs(80, rocm=True)),
        Row(GPTQ, "int[48]_group", runs(75), runs(75), blocks=_MARLIN_GROUPS),
        Row(GPTQ, "int[48]_channel", runs(75), _UNTRACED),
        Row(GPTQ, "uint*", _ONLY_SYMMETRIC, _ONLY_SYMMETRIC),
        Row(MODELOPT, "nvfp4", runs(75), runs(75)),
        Row(MODELOPT, "fp8_tensor", runs(80), runs(80), ("static",)),
        Row(MODELOPT, "fp8_tensor", _NEEDS_INPUT_SCALES, _NEEDS_INPUT_SCALES),
        Row(MODELOPT, "fp8_channel mxfp8", runs(80), unknown("its loader for such experts was not traced")),
    ),
    otherwise=_NO_KERNEL,
    casts=_FP8_FORMATS,
    layer_rule=rotary_rows,
    findings=engines.vllm_findings,
    load_line=engines.command_line("vllm serve"),
)

SGLANG = Runtime(
    name="sglang",
    title="SGLang",
    version="1.0.1",
    kinds=(ModelKind.TRANSFORMERS, ModelKind.MISTRAL),
    is_engine=True,
    layouts=(CT, DEEPSEEK, GPT_OSS),
    encodings=_ENCODINGS,
    layout_conditions=ONLY_FOR_GPT_OSS,
    rows=(
        Row(CT, "fp8_tensor fp8_channel", runs(80, rule=unpadded_marlin), _NEEDS_ACTIVATIONS, ("none",)),
        # From 8.0 to 8.6 it falls back to a kernel that takes only some shapes, and no experts.
        Row(CT, "fp8_tensor", runs(89, rocm=True), _NOT_BY_TOKEN, ("dynamic",)),
        Row(CT, "fp8_tensor", runs(89, rocm=True), runs(89, rocm=True), ("static",)),
        Row(CT, "fp8_channel", runs(89, rocm=True), runs(89, rocm=True), ("dynamic",)),
        Row(CT, "fp8_channel", runs(89, rocm=True), _NOT_STATIC, ("static",)),
        Row(CT, "fp8_block", _NEEDS_ACTIVATIONS, _NEEDS_ACTIVATIONS, ("none",)),
        Row(
            CT,
            "fp8_block",
            runs(89, rocm=True, rule=fused_tiles),
            runs(89, rocm=True, rule=whole_tiles),
            ("dynamic",),
            _TILES,
        ),
        Row(CT, "int8_channel", runs(80), fails("it has no int8 arithmetic for experts"), ("dynamic", "static")),
        Row(CT, "int[48]_channel", runs(80, rule=unpadded_marlin), runs(80), ("none",)),
        Row(CT, "int[48]_group", runs(80, rule=unpadded_marlin), runs(80, rocm=True), ("none",), _MARLIN_GROUPS),
        Row(CT, "uint4_group", runs(80, rule=unpadded_marlin), runs(80), ("none",), _MARLIN_GROUPS),
        Row(CT, "nvfp4", runs(80), runs(80, rule=unpadded_marlin_experts)),
        Row(CT, "mxfp4", runs(80), unknown("it leaves such experts as zeros in most models")),
        Row(
            DEEPSEEK,
            "fp8_block fp8_block_ue8m0",
            runs(80, rocm=True, rule=fused_tiles),
            runs(89, rocm=True, rule=whole_tiles),
            blocks=_TILES,
        ),
        Row(DEEPSEEK, "*_fnuz", _FNUZ, _FNUZ),
        Row(DEEPSEEK, "fp8_tensor", _SCALE_NAME, _SCALE_NAME),
        Row(GPT_OSS, "mxfp4", ONLY_EXPERTS, runs(80)),
        Row(
            GPTQ,
            "int[48]_group",
            runs(80, rule=unpadded_marlin),
            runs(80, rule=unpadded_marlin_experts),
            blocks=_MARLIN_GROUPS,
        ),
        Row(GPTQ, "int[48]_channel", runs(80, rule=unpadded_marlin), _UNTRACED),
        Row(GPTQ, "uint*", _ONLY_SYMMETRIC, _ONLY_SYMMETRIC),
        Row(MODELOPT, "nvfp4", runs(80), runs(80, rule=unpadded_marlin_experts)),
        Row(MODELOPT, "fp8_tensor", runs(89), runs(89), ("static",)),
        Row(MODELOPT, "fp8_tensor", _NEEDS_INPUT_SCALES, _NEEDS_INPUT_SCALES),
        Row(MODELOPT, "mxfp8", _UNTRACED, _UNTRACED),
    ),
    otherwise=_NO_KERNEL,
    casts=_FP8_FORMATS,
    findings=engines.sglang_findings,
    load_line=engines.command_line("python -m sglang.launch_server --model-path"),
)

TRANSFORMERS = Runtime(
    name="transformers",
    title="transformers",
    version="5.27",
    was_run=True,
    kinds=(ModelKind.TRANSFORMERS,),
    layouts=(CT, DEEPSEEK, GPT_OSS),
    encodings=_ENCODINGS,
    layout_conditions=ONLY_FOR_GPT_OSS,
    rows=(
        Row(CT, "fp8_group fp8_block mxfp8", runs(), fails("it takes FP8 experts with at most one scale for a row")),
        Row(CT, "nvfp4", runs(), fails("it leaves out the experts' global scale: wrong values, and no error")),
        Row(CT, "int8_*", runs(), fails("it takes integer experts only if they are packed"), ("dynamic", "static")),
        Row(CT, "uint*", runs(), fails("it cannot load experts with zero points")),
        Row(CT, "*", runs(), runs()),
        Row(GPTQ, "*", _NEEDS_GPTQMODEL, _NEEDS_GPTQMODEL),
        Row(DEEPSEEK, "*", runs(rule=equal_tiles), runs(rule=equal_tiles)),
        Row(GPT_OSS, "mxfp4", ONLY_EXPERTS, runs()),
    ),
    otherwise=fails("it has no loader for this layout"),
    casts=_FP8_FORMATS,
    # It swaps Llama 4's stacks for linear modules, but only for compressed-tensors.
    expert_module_layouts=(CT,),
    model_formats={(CT, family): BFLOAT16 for family in ("nvfp4", "mxfp4", "mxfp6_e2m3", "mxfp8")},
    findings=hugging_face.transformers_findings,
    load_line=hugging_face.transformers_line,
    packed_line=hugging_face.packed_line,
)

DIFFUSERS = Runtime(
    name="diffusers",
    title="diffusers",
    version="0.43",
    was_run=True,
    kinds=(ModelKind.DIFFUSERS,),
    encodings={"fp8": ("e4m3",)},
    otherwise=fails("it reads FP8 only as a plain cast, and none of these layouts of scales"),
    casts=_FP8_FORMATS,
    load_line=hugging_face.diffusers_line,
    pipeline_line=hugging_face.pipeline_line,
    delegates={ModelKind.TRANSFORMERS: TRANSFORMERS},
)

RUNTIMES = {runtime.name: runtime for runtime in (VLLM, SGLANG, TRANSFORMERS, DIFFUSERS, COMFYUI, LLAMA_CPP, MLX)}

DEFAULT_LIMITS = {ModelKind.MISTRAL: VLLM}
"""Without `--for`, layers that this runtime could not load are not quantized. Only engines read Mistral's format."""

SOLE_LOADERS = {ModelKind.DIFFUSERS: DIFFUSERS}
"""Without `--for` or `--layout`, scaled weights that this runtime would not load are refused: nothing else would."""
