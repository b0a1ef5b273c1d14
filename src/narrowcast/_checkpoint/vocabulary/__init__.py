"""Tokenizers, between the files of a Hugging Face folder and the `tokenizer.*` keys of a GGUF file."""
