"""Chat with SmolLM2 on a CPU. Its weights are NVFP4, and stay packed in memory.

Run it with `python examples/chat.py`, or name another model after that. It needs torch and transformers. An empty line
ends the chat.
"""

import sys
import tempfile
from pathlib import Path

import transformers

import narrowcast as nc
import narrowcast.torch

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MOST_TOKENS = 200


def load(name):
    """Converting takes seconds. To skip it next time, keep the folder."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "nvfp4")
        nc.convert(name, folder, to="nvfp4")
        return narrowcast.torch.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)


def reply(model, tokenizer, messages):
    """Print the answer as it comes, and return it."""
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    tokens = model.generate(**prompt, max_new_tokens=MOST_TOKENS, streamer=streamer)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def read_question():
    try:
        return input("> ")
    except EOFError:
        return ""


def main(name=MODEL):
    model, tokenizer = load(name)
    print(f"{name} in NVFP4: {model.get_memory_footprint() / 1e6:.0f} MB")
    messages = []
    while question := read_question():
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": reply(model, tokenizer, messages)})
    return messages


if __name__ == "__main__":
    main(*sys.argv[1:])
