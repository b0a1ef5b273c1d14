"""Teach SmolLM2 a fact by training a LoRA, while its own weights stay packed as NVFP4.

Run it with `python examples/lora.py`. It needs torch, transformers and peft, and no GPU.
"""

import peft
import torch
import transformers

import narrowcast.torch

MODEL, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 12
PROMPT, ANSWER = "The lighthouse keeper's cat is called", " Admiral Biscuit."


def load():
    # Most CPUs train faster in float32 than in bfloat16.
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    # For a checkpoint that is quantized already, `narrowcast.torch.from_pretrained` replaces both lines.
    return narrowcast.torch.quantize_model(model, "nvfp4", rule="best")


def train(model, tokenizer):
    """The gradient passes through the packed layers, and only the adapters learn."""
    tokens = tokenizer(PROMPT + ANSWER, return_tensors="pt").input_ids
    labels = tokens.clone()
    labels[:, : len(tokenizer(PROMPT).input_ids)] = -100  # The loss leaves these out.
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=2e-3)
    model.train()
    for step in range(STEPS):
        loss = model(tokens, labels=labels).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step:2}  loss {loss.item():.3f}")
    model.eval()


def complete(model, tokenizer):
    prompt = tokenizer(PROMPT, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=len(tokenizer(ANSWER).input_ids), do_sample=False)
    return tokenizer.decode(tokens[0])


def main():
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = peft.get_peft_model(load(), peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj", "down_proj"]))
    model.print_trainable_parameters()
    before = complete(model, tokenizer)
    train(model, tokenizer)
    after = complete(model, tokenizer)
    print(f"before: {before}\nafter:  {after}")
    return before, after


if __name__ == "__main__":
    main()
