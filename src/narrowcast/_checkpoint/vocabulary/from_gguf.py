"""From GGUF's `tokenizer.*` keys to files with which transformers tokenizes as llama.cpp does."""

from collections.abc import Mapping
from typing import Any

from narrowcast._checkpoint.disk.user_input import shortened
from narrowcast._checkpoint.vocabulary import chat_templates, pre_tokenizers, records
from narrowcast._checkpoint.vocabulary.merges import merges_from_scores
from narrowcast._checkpoint.vocabulary.records import SPACE_MARK, TokenType, Value, Vocabulary
from narrowcast._checkpoint.vocabulary.stored import StoredKeys
from narrowcast._checkpoint.vocabulary.tokenizer_json import MARK_SPACES, PREPEND_SPACE
from narrowcast._errors import CheckpointError

_ADDED_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
# What llama.cpp takes if a SentencePiece vocabulary does not say.
_SENTENCEPIECE_IDS = {"unk": 0, "bos": 1, "eos": 2}


def tokenizer_files(metadata: Mapping[str, Value]) -> dict[str, Any]:
    """Each file's name, and its content: a JSON object, or the text of a text file."""
    records.check_unicode(metadata, "the GGUF file")
    keys = StoredKeys(metadata)
    kind = keys.text(records.MODEL)
    if kind not in (records.BYTE_LEVEL, records.SENTENCEPIECE):
        raise CheckpointError(
            f"{records.MODEL} is {shortened(kind)!r}, and narrowcast knows only "
            f"{records.BYTE_LEVEL!r} (byte-level BPE) and {records.SENTENCEPIECE!r} (SentencePiece)"
        )
    vocabulary = _vocabulary(keys)
    ids = records.token_ids(vocabulary.tokens, "the GGUF file")
    role_ids = _role_ids(keys, vocabulary, _SENTENCEPIECE_IDS if kind == records.SENTENCEPIECE else {})
    role_tokens = {role: vocabulary.tokens[token_id] for role, token_id in role_ids.items()}
    if kind == records.SENTENCEPIECE:
        stages = _sentencepiece_stages(keys, vocabulary, ids, role_tokens.get("unk"))
        adds_bos = keys.flag(records.ADD_BOS, True)
    else:
        pre_tokenizer = pre_tokenizers.named(keys.text(records.PRE_TOKENIZER, "") or "default")
        stages = _byte_level_stages(keys, pre_tokenizer, ids)
        adds_bos = keys.flag(records.ADD_BOS, pre_tokenizer.adds_bos)
    adds_eos = keys.flag(records.ADD_EOS, False)

    tokenizer = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": _added_tokens(vocabulary),
        "post_processor": _post_processor(vocabulary, role_ids, adds_bos, adds_eos),
        **stages,
    }
    settings: dict[str, Any] = {
        # This class takes tokenizer.json as it is. A family's own class would replace some of its steps.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "add_bos_token": adds_bos,
        "add_eos_token": adds_eos,
        "clean_up_tokenization_spaces": keys.flag(records.CLEAN_SPACES, False),
        # Qwen2's class is used whatever the above says, and adds tokens of its own for roles that are not null.
        **{f"{role}_token": role_tokens.get(role) for role in records.ROLE_IDS},
    }
    files: dict[str, Any] = {"tokenizer.json": tokenizer, "tokenizer_config.json": settings}
    if generation := _generation_config(keys, vocabulary, role_ids):
        files[records.GENERATION_FILE] = generation
    templates = _templates(keys)
    if list(templates) == [chat_templates.DEFAULT]:
        files[chat_templates.TEMPLATE_FILE] = templates[chat_templates.DEFAULT]
    elif templates:
        # Not a file for each, whose name would come from the GGUF file.
        settings["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    return files


def _vocabulary(keys: StoredKeys) -> Vocabulary:
    stored = keys.texts(records.TOKENS)
    types = keys.numbers(records.TOKEN_TYPES, len(stored), TokenType.NORMAL)
    # The rows that only pad the embedding were not in the original tokenizer.
    count = len(stored)
    while count and types[count - 1] == TokenType.UNUSED and stored[count - 1] == records.padding_token(count - 1):
        count -= 1
    if count == 0:
        raise CheckpointError(f"the GGUF file's {records.TOKENS} is empty")
    # llama.cpp gives an empty token this name too.
    tokens = [token or f"[EMPTY_{token_id}]" for token_id, token in enumerate(stored[:count])]
    for token_id, token in enumerate(tokens):
        if token in records.ENDS_OF_REPLIES:
            types[token_id] = TokenType.CONTROL
    return Vocabulary(tokens, types[:count], keys.numbers(records.SCORES, count, 0.0))


def _role_ids(keys: StoredKeys, vocabulary: Vocabulary, defaults: Mapping[str, int]) -> dict[str, int]:
    count = len(vocabulary.tokens)
    ids = {}
    for role, key in records.ROLE_IDS.items():
        token_id = keys.token_id(key, count)
        if token_id is None:
            token_id = defaults.get(role)
        if token_id is None or token_id >= count:
            continue
        # A role makes a token special in transformers: padding with id 0 would split every word at a "!".
        # BOS and EOS are kept whatever their type, since chat templates use them.
        if role in ("bos", "eos") or vocabulary.types[token_id] in _ADDED_TYPES:
            ids[role] = token_id
    return ids


def _generation_config(keys: StoredKeys, vocabulary: Vocabulary, role_ids: Mapping[str, int]) -> dict[str, Any]:
    """Empty unless a reply may end at another token than EOS, as Gemma's do. `generate` would run on past that."""
    stated = [role_ids.get("eos"), *(keys.token_id(key, len(vocabulary.tokens)) for key in records.FURTHER_END_IDS)]
    named = [token_id for token_id, token in enumerate(vocabulary.tokens) if token in records.ENDS_OF_REPLIES]
    ends = [token_id for token_id in dict.fromkeys(stated + named) if token_id is not None]
    if set(ends) <= {role_ids.get("eos")}:
        return {}
    return {"bos_token_id": role_ids.get("bos"), "eos_token_id": ends, "pad_token_id": role_ids.get("pad")}


def _added_tokens(vocabulary: Vocabulary) -> list[dict[str, Any]]:
    exact_match = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return [
        {"id": token_id, "content": token, **exact_match, "special": token_type != TokenType.USER_DEFINED}
        for token_id, (token, token_type) in enumerate(zip(vocabulary.tokens, vocabulary.types, strict=True))
        if token_type in _ADDED_TYPES
    ]


def _byte_level_stages(
    keys: StoredKeys, pre_tokenizer: pre_tokenizers.PreTokenizer, ids: dict[str, int]
) -> dict[str, Any]:
    # Of a merge that is listed twice, llama.cpp takes the first rank and `tokenizers` the last.
    merges = [merge.split(" ") for merge in dict.fromkeys(keys.texts(records.MERGES))]
    for pair in merges:
        if len(pair) != 2 or pair[0] not in ids or pair[1] not in ids or pair[0] + pair[1] not in ids:
            shown = shortened(" ".join(pair))
            raise CheckpointError(f"the GGUF file's {records.MERGES} has {shown!r}: not two tokens that make a third")
    return {
        "normalizer": {"type": "NFC"} if keys.flag(records.NFC, False) else None,
        "pre_tokenizer": pre_tokenizers.splitting_by(pre_tokenizer.regexes),
        "decoder": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False},
        "model": {"type": "BPE", "ignore_merges": pre_tokenizer.ignore_merges, "vocab": ids, "merges": merges},
    }


def _sentencepiece_stages(
    keys: StoredKeys, vocabulary: Vocabulary, ids: dict[str, int], unknown_token: str | None
) -> dict[str, Any]:
    normalizers: list[Mapping[str, Any]] = [MARK_SPACES]
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if keys.flag(records.ADD_SPACE_PREFIX, True):
        # Like llama.cpp, and unlike Metaspace, this also adds a space after an added token, and before another space.
        normalizers.insert(0, PREPEND_SPACE)
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "unk_token": unknown_token,
            "fuse_unk": True,
            "byte_fallback": True,
            "vocab": ids,
            "merges": merges_from_scores(vocabulary),
        },
    }


def _post_processor(vocabulary: Vocabulary, ids: Mapping[str, int], adds_bos: bool, adds_eos: bool) -> dict[str, Any]:
    added = {}
    for role, is_added in (("bos", adds_bos), ("eos", adds_eos)):
        if not is_added:
            continue
        if role not in ids:
            raise CheckpointError(
                f"the GGUF file adds a token to every text, but has no valid {records.ROLE_IDS[role]}"
            )
        added[role] = vocabulary.tokens[ids[role]]

    def template(sequence: str, type_id: int) -> list[dict[str, Any]]:
        tokens = {role: [{"SpecialToken": {"id": token, "type_id": type_id}}] for role, token in added.items()}
        return [*tokens.get("bos", []), {"Sequence": {"id": sequence, "type_id": type_id}}, *tokens.get("eos", [])]

    return {
        "type": "TemplateProcessing",
        "single": template("A", 0),
        "pair": template("A", 0) + template("B", 1),
        "special_tokens": {
            token: {"id": token, "ids": [ids[role]], "tokens": [token]} for role, token in added.items()
        },
    }


def _templates(keys: StoredKeys) -> dict[str, str]:
    templates = {}
    for key in keys.metadata:
        if key == chat_templates.TEMPLATE:
            templates[chat_templates.DEFAULT] = keys.text(key)
        elif key.startswith(f"{chat_templates.TEMPLATE}."):
            templates[key.removeprefix(f"{chat_templates.TEMPLATE}.")] = keys.text(key)
    return templates
