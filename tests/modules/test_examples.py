"""The examples that run a packed model, and peft's other uses of one."""

import io
import runpy
from pathlib import Path

import pytest

from tests.checkpoint.models import TOKENS, saved
from tests.frameworks.compiling import DEVICES
from tests.modules.checks import assert_near

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from narrowcast.torch import from_pretrained  # noqa: E402 (this imports torch)

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_chat_answers(smollm2, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("What is the capital of France?\n"))
    _, answer = runpy.run_path(str(EXAMPLES / "chat.py"))["main"](smollm2)
    assert "Paris" in answer["content"]


def test_the_lora_learns_its_fact(smollm2):
    example = runpy.run_path(str(EXAMPLES / "lora.py"))
    before, after = example["main"]()
    assert before != after == example["PROMPT"] + example["ANSWER"]


@DEVICES
@pytest.mark.parametrize("use_dora", [False, True])
def test_an_adapter_acts_as_on_the_decoded_model(backend, tmp_path, converted, use_dora):
    output = converted(saved(tmp_path / "source", "llama"), "nvfp4")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, use_dora=use_dora)
    packed = peft.get_peft_model(from_pretrained(output, device=backend.device, dtype=torch.float32), config)
    packed.save_pretrained(tmp_path / "adapter")
    wide = transformers.AutoModelForCausalLM.from_pretrained(converted(output, "f32"), dtype=torch.float32)
    wide = peft.PeftModel.from_pretrained(wide.to(backend.device), tmp_path / "adapter", is_trainable=True)

    tokens, gradients = TOKENS.to(backend.device), []
    for model in (packed, wide):
        model(tokens, labels=tokens).loss.backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad]))
    assert_near(*gradients)
    with pytest.raises(RuntimeError, match="such as merging an adapter"):
        packed.merge_and_unload()
