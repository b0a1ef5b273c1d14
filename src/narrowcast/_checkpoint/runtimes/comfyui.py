"""What ComfyUI loads. Its source was read, and its decoders, in comfy-kitchen, were run."""

from collections.abc import Iterator, Sequence

from narrowcast._checkpoint.layouts.outcome import Outcome
from narrowcast._checkpoint.models.model import Model, ModelKind, is_in_block, module_of
from narrowcast._checkpoint.runtimes.records import Row, Runtime, Verdict, fails, runs, unknown
from narrowcast._checkpoint.tensors.storage import Storage
from narrowcast._spec.formats import E4M3, E5M2


def _denoiser_blocks(matrices: Sequence[Storage], model: Model) -> str | None:
    for matrix in matrices:
        module = module_of(matrix.name)
        if module.partition(".")[0] in model.architecture.listed("other_models", "comfyui"):
            return "a checkpoint's VAE and text encoders may be renamed or built without their scales"
        is_packed = matrix.data.shape != matrix.shape
        is_measured = is_packed and module.endswith(model.architecture.endings("measured", "comfyui"))
        if is_measured or (model.has_numbered_blocks and not is_in_block(module)):
            return "it recognises a model by layers such as this, and may take their shapes or dtypes for its own"
    return None


def _findings(outcome: Outcome) -> Iterator[Verdict]:
    model = outcome.model
    if len(model.source.shards) > 1:
        yield fails("it loads a model from one file, and this has several")
    if outcome.layout is None:
        yield unknown("it reads these dtypes, but narrowcast has no record of the models that it has")
    elif model.kind == ModelKind.ADAPTER:
        yield fails("it would take an adapter's codes for values")
    elif model.kind == ModelKind.TRANSFORMERS:
        yield unknown("it loads a transformers model only as a text encoder, and narrowcast has no list of those")
    elif model.kind == ModelKind.DIFFUSERS:
        yield unknown(
            "it renames and joins the tensors of most diffusers models: convert the single file that it loads"
        )


COMFYUI = Runtime(
    name="comfyui",
    title="ComfyUI",
    version="0.45",
    kinds=(ModelKind.DIFFUSERS, ModelKind.UNKNOWN, ModelKind.ADAPTER),
    needs_folder=False,
    layouts=("comfyui",),
    encodings={"fp8": ("fp8_tensor",), "fp4": ("nvfp4",)},
    rows=(Row("comfyui", "*", runs(rule=_denoiser_blocks), unknown("its loaders for experts were not read")),),
    otherwise=fails("it reads scales only in its own layout"),
    casts=(E4M3, E5M2),
    findings=_findings,
)
