"""Tiny tokenizers with each family's real structure, trained here by `tokenizers` and `sentencepiece`.

`write_tokenizer(family, folder)` writes the files. Every id is below VOCABULARY_SIZE.
"""

import base64
import functools
import io
import json
from pathlib import Path

import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.tokenization_utils_base import generate_merges

VOCABULARY_SIZE = 768
BYTE_LEVEL_FAMILIES = ("llama3", "smollm2", "qwen2", "qwen3", "tekken")
SENTENCEPIECE_FAMILIES = ("llama1", "llama2", "mistral", "gemma3")
FAMILIES = BYTE_LEVEL_FAMILIES + SENTENCEPIECE_FAMILIES

# A vocabulary shows a wrong regex only if it has merges that the right one forbids. So the byte-level ones are
# trained on whole lines of the text on which they are tested.
HARD_TEXT = """\
Hello world! It's a test, isn't it? WE'LL SEE, I'M sure they've said he'd go.
 leading, trailing  and   repeated    spaces \n\n\n\ttabs\t\tand\r\nline ends \r\n\r\n  \n
def main(argv):\n    if argv:\n        return 1234567 + 3.14159 * 2024  # 007, 33, 333, 3333 and  42
camelCase PascalCase HTTPServer snake_case path/to/file.txt https://example.org/a?b=c&d=e ...\n/next
naïve café Ünïcödé straße Привет, мир! 日本語のテキスト、中文。 한국어 ٣٤٥ ½ x²
emoji 🦙 👩‍👩‍👧 ✅, $5.00 <tag> (a+b)^2 ~|~ "quoted" ''' !!!!!! ------
the quick brown fox jumps over the lazy dog, and then the other foxes jumped over there"""

CHAT_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message['role'] + ':\n' + message['content'] + eos_token + '\n' }}{% endfor %}"
)

LLAMA3_REGEX = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
QWEN2_REGEX = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN_REGEX = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?"
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
GEMMA_SYMBOLS = ("<start_of_turn>", "<end_of_turn>", "<unused0>", "\n", "\n\n", "\t", "▁▁", "▁▁▁", "▁▁▁▁", "<tag>")


def write_tokenizer(family: str, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in _files(family).items():
        (folder / name).write_bytes(content)
    return folder


def write_tekken(folder: Path) -> Path:
    """A tekken.json, and nothing else. Like the real ones, it lists more tokens than it uses."""
    ids = json.loads(_files("tekken")["tokenizer.json"])["model"]["vocab"]
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    special = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
    merged = [bytes(map(byte_of.get, token)) for token in ids if len(token) > 1 and token not in special]
    tokens = [bytes([byte]) for byte in range(256)] + merged
    config = {"pattern": TEKKEN_REGEX, "default_vocab_size": 600, "default_num_special_tokens": 8, "version": "v7"}
    document = {
        "config": config,
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(token).decode()} for rank, token in enumerate(tokens)],
        "special_tokens": [{"rank": rank, "token_str": text, "is_control": True} for rank, text in enumerate(special)],
    }
    (folder / "tekken.json").write_text(json.dumps(document))
    return folder / "tekken.json"


@functools.cache
def _files(family):
    tokenizer, model, settings = _BUILDERS[family]()
    files = {"tokenizer_config.json": json.dumps({"chat_template": CHAT_TEMPLATE, **settings}).encode()}
    if tokenizer:
        files["tokenizer.json"] = tokenizer.to_str().encode()
    if model:
        files["tokenizer.model"] = model
    return files


def _byte_level(steps, first_tokens=(), ignore_merges=False):
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=740,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=list(first_tokens),
        max_token_length=6,
        show_progress=False,
    )
    tokenizer.train_from_iterator([HARD_TEXT, *HARD_TEXT.split()], trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _split_by(regex):
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return [pre_tokenizers.Split(Regex(regex), "isolated"), to_bytes]


def _prefix_with(tokenizer, bos):
    return processors.TemplateProcessing(
        single=f"{bos} $A", pair=f"{bos} $A {bos}:1 $B:1", special_tokens=[(bos, tokenizer.token_to_id(bos))]
    )


def _llama3():
    tokenizer = _byte_level(_split_by(LLAMA3_REGEX), ignore_merges=True)
    tokenizer.add_special_tokens(["<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|eot_id|>"])
    steps = [processors.ByteLevel(trim_offsets=False), _prefix_with(tokenizer, "<|begin_of_text|>")]
    tokenizer.post_processor = processors.Sequence(steps)
    roles = {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"}
    return tokenizer, None, {"tokenizer_class": "PreTrainedTokenizerFast", **roles}


def _smollm2():
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer = _byte_level(steps, ["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    roles = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "unk_token": "<|endoftext|>"}
    return tokenizer, None, {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": False, **roles}


def _qwen(plain_tokens):
    tokenizer = _byte_level(_split_by(QWEN2_REGEX))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in plain_tokens])
    roles = {"bos_token": None, "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "unk_token": None}
    return tokenizer, None, {"tokenizer_class": "Qwen2Tokenizer", "add_bos_token": False, **roles}


def _tekken():
    tokenizer = _byte_level(_split_by(TEKKEN_REGEX), ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"], ignore_merges=True)
    tokenizer.post_processor = _prefix_with(tokenizer, "<s>")
    return tokenizer, None, {"tokenizer_class": "PreTrainedTokenizerFast", **_LLAMA_ROLES}


def train_sentencepiece(**options) -> bytes:
    """A tokenizer.model with Llama's options, except for those given."""
    llama = {
        "model_type": "bpe",
        "vocab_size": 640,
        "byte_fallback": True,
        "split_digits": True,
        "allow_whitespace_only_pieces": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "hard_vocab_limit": False,
    }
    # The line of emoji is left out, so that some text needs the byte fallback.
    lines = [line for line in HARD_TEXT.splitlines() if line and not line.startswith("emoji")]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, minloglevel=2, num_threads=1, **llama | options
    )
    return model.getvalue()


def _converted(model, bos, special_tokens):
    """The tokenizer.json that transformers derives from a tokenizer.model, short of the steps that mark spaces."""
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    ids = {processor.id_to_piece(token_id): token_id for token_id in range(len(processor))}
    merges = generate_merges(ids, {piece: processor.get_score(token_id) for piece, token_id in ids.items()})
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.add_special_tokens(special_tokens)
    tokenizer.post_processor = _prefix_with(tokenizer, bos)
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


def _llama1():
    """Only a tokenizer.model."""
    return None, train_sentencepiece(), {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, **_LLAMA_ROLES}


def _llama2():
    model = train_sentencepiece()
    tokenizer = _converted(model, "<s>", ["<unk>", "<s>", "</s>"])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return tokenizer, model, {"tokenizer_class": "LlamaTokenizer", **_LLAMA_ROLES}


def _mistral():
    model = train_sentencepiece(control_symbols=["[INST]", "[/INST]"])
    tokenizer = _converted(model, "<s>", ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return tokenizer, model, {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": True, **_LLAMA_ROLES}


def _gemma3():
    ids = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>"}
    model = train_sentencepiece(add_dummy_prefix=False, user_defined_symbols=["<mask>", *GEMMA_SYMBOLS], **ids)
    tokenizer = _converted(model, "<bos>", ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *GEMMA_SYMBOLS[:2]])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in GEMMA_SYMBOLS[2:]])
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    roles = {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad")}
    return tokenizer, model, {"tokenizer_class": "GemmaTokenizer", **roles}


_LLAMA_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_BUILDERS = {
    "llama1": _llama1,
    "llama2": _llama2,
    "llama3": _llama3,
    "smollm2": _smollm2,
    "mistral": _mistral,
    "tekken": _tekken,
    "qwen2": lambda: _qwen([]),
    "qwen3": lambda: _qwen(["<think>", "</think>", "<tool_call>", "<|fim_prefix|>"]),
    "gemma3": _gemma3,
}
