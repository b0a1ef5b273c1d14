"""auto-round's writers and CPU layers. Importing it patches transformers, so it has a process of its own."""

import gc
from pathlib import Path

import torch
from safetensors.torch import load_file

torch.set_num_threads(1)


def save(folder, format, **options):
    """A tiny model, by rounding to nearest. Returns the folder that holds it."""
    import auto_round
    import tokenizers

    from tests.checkpoint import models

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    tokenizer = models.transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    settings = {"iters": 0, "disable_opt_rtn": True, "bits": 4, "group_size": 64, "sym": False}
    # It collects garbage after every step, which would take most of the time.
    gc.freeze()
    run = auto_round.AutoRound(models.tiny("untied"), tokenizer, **(settings | options))
    run.quantize_and_save(str(folder), format=format)
    return next(Path(folder).rglob("config.json")).parent


def _layers_of(folder):
    tensors = load_file(folder / "model.safetensors")
    for module in (name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")):
        yield module, {name.rpartition(".")[2]: x for name, x in tensors.items() if name.startswith(f"{module}.")}


def gptq_values(folder):
    """Its layer takes `g_idx` only with no more outputs than inputs."""
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    values = {}
    for module, tensors in _layers_of(folder):
        (inputs,), (groups, outputs) = tensors["g_idx"].shape, tensors["scales"].shape
        bits = 32 * len(tensors["qweight"]) // inputs
        layer = QuantLinear(bits, inputs // groups, inputs, outputs, False, g_idx=outputs <= inputs)
        assert not layer.load_state_dict(tensors, strict=False).missing_keys
        values[f"{module}.weight"] = layer(torch.eye(inputs)).T.numpy()
    return values


def awq_values(folder):
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    values = {}
    for module, tensors in _layers_of(folder):
        codes, zeros, scales = tensors["qweight"], tensors["qzeros"], tensors["scales"].float()
        values[f"{module}.weight"] = dequantize_gemm(codes, zeros, scales, 4, len(codes) // len(scales)).T.numpy()
    return values


def logits(folder):
    from tests.checkpoint.models import TOKENS, transformers

    model, findings = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        quantization_config=transformers.AutoRoundConfig(backend="torch"),
        dtype=torch.float32,
        output_loading_info=True,
    )
    assert not findings["missing_keys"]
    with torch.no_grad():
        return model(TOKENS)[0].numpy()


def rounded(weight, *, symmetric):
    from auto_round.data_type.int import quant_tensor_asym, quant_tensor_sym

    encode = quant_tensor_sym if symmetric else quant_tensor_asym
    return encode(torch.from_numpy(weight), bits=4, group_size=64)[0].numpy()
