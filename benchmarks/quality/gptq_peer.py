"""llm-compressor's GPTQ, with its default settings. It pins other versions than ours, so it has a Python of its own.

python gptq_peer.py MODEL OUTPUT SCHEME TEXT TOKENS
"""

import json
import sys
import time
from importlib import metadata
from pathlib import Path

import datasets
import llmcompressor
import transformers
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor.modifiers.gptq import GPTQModifier, base

_PRESETS = {"nvfp4": "NVFP4A16", "mxfp4": "MXFP4A16", "int4": "W4A16"}
_RUN_TOKENS = 512


def main(model_name, output, scheme_name, text, tokens):
    rounding, seconds = base.quantize_weight, []

    def timed_rounding(*arguments, **options):
        started = time.perf_counter()
        result = rounding(*arguments, **options)
        seconds.append(time.perf_counter() - started)
        return result

    base.quantize_weight = timed_rounding
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype="auto")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    ids, count = tokenizer(Path(text).read_text(encoding="utf-8"), verbose=False).input_ids, int(tokens) // _RUN_TOKENS
    runs = [ids[index * (len(ids) // count) :][:_RUN_TOKENS] for index in range(count)]
    dataset = datasets.Dataset.from_dict({"input_ids": runs, "attention_mask": [[1] * _RUN_TOKENS] * count})
    scheme = preset_name_to_scheme(_PRESETS[scheme_name], ["Linear"])
    if scheme_name == "int4":
        scheme.weights.group_size = 64
    recipe = GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"])
    sizes = {"max_seq_length": _RUN_TOKENS, "num_calibration_samples": count}
    llmcompressor.oneshot(model=model, processor=tokenizer, dataset=dataset, recipe=recipe, **sizes)
    model.save_pretrained(output, save_compressed=True)
    tokenizer.save_pretrained(output)
    print(json.dumps({"rounding seconds": sum(seconds), "version": metadata.version("llmcompressor")}))


if __name__ == "__main__":
    main(*sys.argv[1:])
