"""bitsandbytes' files, against its own decoders."""

import numpy as np
import pytest

import narrowcast as nc
from tests.checkpoint import files
from tests.layouts.checks import actions, assert_reads_as, assert_runs_packed, assert_values

CASES = [
    ((40, 576), {"quant_type": "nf4"}),
    ((40, 576), {"quant_type": "nf4", "compress_statistics": True}),
    ((40, 576), {"quant_type": "fp4", "compress_statistics": True, "blocksize": 128}),
    ((7, 100), {"quant_type": "nf4", "compress_statistics": True}),
    ((9, 34), {"quant_type": "fp4", "blocksize": 256}),
    ((9, 37), {"quant_type": "nf4"}),
    ((3, 8, 96), {"quant_type": "nf4"}),
    ((8, 64), {"quant_type": "nf4", "quant_storage": "bfloat16"}),
]


def saved_in_4_bits(path, shape, options):
    """Returns the values that bitsandbytes decodes."""
    import torch
    from safetensors.torch import save_file

    functional = pytest.importorskip("bitsandbytes.functional")
    options = options | {"quant_storage": getattr(torch, options.get("quant_storage", "uint8"))}
    codes, state = functional.quantize_4bit(torch.from_numpy(files.weights(*shape, dtype=np.float32)), **options)
    save_file({"a.weight": codes} | {f"a.weight.{key}": x for key, x in state.as_dict(packed=True).items()}, path)
    return {"a.weight": functional.dequantize_4bit(codes, state).numpy()}


def test_4_bit_weights_decode_as_in_bitsandbytes(tmp_path, converted, decoded):
    # One test, so that only one worker pays for the import.
    for number, (shape, options) in enumerate(CASES):
        path = tmp_path / f"{number}.safetensors"
        assert_reads_as(path, saved_in_4_bits(path, shape, options), decoded, "bitsandbytes", rtol=1e-7)

    expected = saved_in_4_bits(path, *CASES[1])
    assert list(nc.inspect(path)["formats"]) == ["nf4"]
    output = converted(path, "nf4")
    assert actions(converted.report) == {"keep codes"}
    assert_values(decoded(output), expected, rtol=1e-7)


@pytest.mark.parametrize("options", [{"load_in_8bit": True}, {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}])
def test_models_that_transformers_saved(tmp_path, converted, decoded, options):
    functional = pytest.importorskip("bitsandbytes.functional")
    from tests.checkpoint import models

    source, folder = tmp_path / "source", tmp_path / "theirs"
    models.tiny("llama", intermediate_size=160).save_pretrained(source)
    model = models.transformers.AutoModelForCausalLM.from_pretrained(
        source,
        quantization_config=models.transformers.BitsAndBytesConfig(**options),
        dtype=models.torch.float32,
        device_map="cpu",
    )
    model.save_pretrained(folder)

    def values(weight):
        if hasattr(weight, "SCB"):
            return functional.int8_vectorwise_dequant(weight.data, weight.SCB)
        return functional.dequantize_4bit(weight.data, weight.quant_state)

    expected = {name: values(weight).numpy() for name, weight in model.named_parameters() if "_proj" in name}
    assert_reads_as(folder, expected, decoded, "bitsandbytes", rtol=2e-7)
    assert decoded(folder).keys() == files.read(source).keys()
    assert_runs_packed(folder, converted)
