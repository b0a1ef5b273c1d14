"""What mlx-lm loads."""

import shlex
from collections.abc import Iterator

from narrowcast._checkpoint.layouts.outcome import Outcome
from narrowcast._checkpoint.models.model import ModelKind, Role
from narrowcast._checkpoint.runtimes.records import ONLY_EXPERTS, ONLY_FOR_GPT_OSS, Row, Runtime, Verdict, fails, runs
from narrowcast._checkpoint.tensors.shared_schemes import affine_scheme
from narrowcast._spec.formats import FLOAT32


def _findings(outcome: Outcome) -> Iterator[Verdict]:
    model = outcome.model
    if not model.architecture.has("stacks_experts", "mlx"):
        return
    # Where it stacks the experts itself, it looks for them one by one, under the names of the published model.
    is_numbered = model.architecture.has("numbered_experts")
    for tensor in (*outcome.unscaled, *(outcome.scaled if is_numbered else ())):
        if model.role(tensor) == Role.EXPERTS and ".switch_mlp." not in tensor.name:
            yield fails(f"it does not look for experts in {tensor.name}: save the model in its original format")


MLX = Runtime(
    name="mlx",
    title="MLX",
    version="0.32",
    was_run=True,
    kinds=(ModelKind.TRANSFORMERS,),
    quantizes_vocabulary=True,
    layouts=("mlx", "gpt-oss"),
    layout_conditions=ONLY_FOR_GPT_OSS,
    # MLX's NVFP4 has no tensor scale, so small weights lose more in it than in MXFP4.
    encodings={"fp8": ("mxfp8",), "fp4": ("mxfp4", "nvfp4"), "int4": ("uint4_affine", affine_scheme(4, 32, FLOAT32))},
    rows=(Row("mlx", "*", runs(), runs()), Row("gpt-oss", "mxfp4", ONLY_EXPERTS, runs())),
    otherwise=fails("it reads other tools' layouts for only a few models"),
    findings=_findings,
    load_line=lambda outcome, path: f"mlx_lm.generate --model {shlex.quote(path)} --prompt Hello",
)
