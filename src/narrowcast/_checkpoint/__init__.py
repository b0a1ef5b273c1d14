"""Whole checkpoints: safetensors files, the layouts of scaled tensors in them, and conversion between them."""
