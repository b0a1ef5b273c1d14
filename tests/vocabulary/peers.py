"""The programs that say how a text should be tokenized."""

import json
import subprocess

import gguf
import numpy as np
import sentencepiece
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from narrowcast._checkpoint.vocabulary.from_gguf import tokenizer_files
from tests.gguf.llama_cpp import tool


def write_gguf(path, metadata):
    """A file with a vocabulary and no tensors, written by the `gguf` package."""
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in metadata.items():
        if isinstance(value, np.ndarray):
            assert value.dtype in (np.int32, np.float32)
            writer.add_array(key, value.tolist())
        elif isinstance(value, np.uint32):
            writer.add_uint32(key, int(value))
        else:
            {str: writer.add_string, bool: writer.add_bool, list: writer.add_array}[type(value)](key, value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def llama_cpp_ids(path, text):
    command = [tool("llama-tokenize"), "--model", str(path), "--stdin", "--ids", "--no-escape"]
    result = subprocess.run(command, input=text.encode(), capture_output=True, timeout=60)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-2000:]
    return json.loads(result.stdout)


def write_files(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return folder


def rebuilt(folder, metadata, model_type="llama"):
    """What transformers loads from our files. Its choice of a class depends on the model's type."""
    files = tokenizer_files(metadata) | {"config.json": {"model_type": model_type}}
    return AutoTokenizer.from_pretrained(write_files(folder, files))


def original_ids(folder, text):
    """By the folder's tokenizer.json, or else by its tokenizer.model."""
    if (folder / "tokenizer.json").exists():
        return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    return sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode(text, add_bos=True)


def ids_through_gguf(folder, metadata, text):
    return llama_cpp_ids(write_gguf(folder / "vocabulary.gguf", metadata), text)
