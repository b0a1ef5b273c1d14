"""The KL and the weight error of every named scheme under each rule, by which `convert` has its default rules.

    python -m benchmarks.quality.rules --prose FILE --json FILE

Each linear layer of each block is quantized alone, as `nc.quantize` does it. The tokens are half prose, half code.
"""

import argparse
import math
import tempfile
from pathlib import Path

import torch
import transformers

import narrowcast as nc
from benchmarks.quality.results import Results
from benchmarks.quality.texts import write_texts
from narrowcast._spec.schemes import can_search, rules_for

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-160m", "openai-community/gpt2")
SCHEMES = {**nc.SCHEMES, "int4_group 1x64": nc.Scheme("int4", (1, 64), "float32")}
_RUN_TOKENS = 256


def rules_of(scheme):
    """`ceil` is left out: it is `rceil`, with some scales needlessly doubled."""
    rules = [rule for rule in rules_for(scheme) if rule != "ceil"]
    return rules if can_search(scheme, (1024, 1024)) else rules[:1]


def _runs(tokenizer, paths, tokens):
    """From places all over each text."""
    runs, count = [], tokens // _RUN_TOKENS // len(paths)
    for path in paths:
        ids = torch.tensor(tokenizer(path.read_text(encoding="utf-8"), verbose=False).input_ids)
        runs.append(ids.unfold(0, _RUN_TOKENS, len(ids) // count)[:count])
    return torch.cat(runs)


def _matrices(model):
    """Views of the weights as (outputs, inputs)."""
    for name, module in model.base_model.named_modules():
        if isinstance(module, torch.nn.Linear):
            yield module.weight
        elif type(module).__name__ == "Conv1D" and name:
            yield module.weight.T


def _kl(reference, logits):
    pairs = zip(reference.split(16), logits.flatten(0, 1).split(16), strict=True)
    return sum(float((a - b.log_softmax(-1)).mul_(a.exp()).sum()) for a, b in pairs) / len(reference)


def measure(name, schemes, texts, tokens, results):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    runs = _runs(transformers.AutoTokenizer.from_pretrained(name), texts, tokens)
    torch.set_float32_matmul_precision("highest")
    reference = model(runs, use_cache=False).logits.flatten(0, 1).log_softmax(-1)
    pairs = [(matrix, matrix.clone(memory_format=torch.contiguous_format)) for matrix in _matrices(model)]
    norm = sum(float(original.square().sum()) for _, original in pairs)
    for label in schemes:
        scheme = SCHEMES[label]
        # Products in bfloat16 are quicker, and their noise is slight beside that of a narrow scheme.
        torch.set_float32_matmul_precision("medium" if scheme.element.bits <= 4 else "highest")
        for rule in rules_of(scheme):
            if not results.has(f"{label}, {rule}", name):
                error = 0
                for matrix, original in pairs:
                    values = nc.fake_quantize(original, scheme, rule=rule)
                    matrix.copy_(values)
                    error += float(values.sub_(original).square_().sum())
                kl = _kl(reference, model(runs, use_cache=False).logits)
                results.record(
                    f"{label}, {rule}", **{name: {"kl": kl, "error": math.sqrt(error / norm), "tokens": runs.numel()}}
                )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prose", type=Path, required=True, help="WikiText-2's validation text")
    parser.add_argument("--json", type=Path, required=True)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--schemes", nargs="+", default=list(SCHEMES), choices=list(SCHEMES), metavar="SCHEME")
    parser.add_argument("--tokens", type=int, default=2048)
    arguments = parser.parse_args()
    results = Results(arguments.json)
    with tempfile.TemporaryDirectory() as folder:
        texts = write_texts(arguments.prose, Path(folder))
        for name in arguments.models:
            measure(name, arguments.schemes, [texts["prose"], texts["code"]], arguments.tokens, results)


if __name__ == "__main__":
    main()
