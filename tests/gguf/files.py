"""GGUF files, written and read with the `gguf` package and never with narrowcast."""

import gguf
import numpy as np

from tests.checkpoint.files import weights

TYPES = gguf.GGMLQuantizationType


def write(path, tensors, architecture="llama", values=(), **options):
    """A tensor is an array, or its records and their type. `values` has keys, values and their types."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, *value in values:
        if key == "general.alignment":
            writer.add_custom_alignment(value[0])
        else:
            writer.add_key_value(key, *value)
    for name, tensor in tensors.items():
        data, type = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def types_of(path):
    return {name: tensor.tensor_type.name for name, tensor in tensors_of(path).items()}


def metadata_of(path):
    fields = gguf.GGUFReader(path).fields
    return {key: (field.types, field.contents()) for key, field in fields.items() if not key.startswith("GGUF.")}


def decoded(path):
    """In float32, with NVFP4's tensor scales applied."""
    tensors = tensors_of(path)
    values = {name: gguf.dequantize(tensor.data, tensor.tensor_type) for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        if tensor.tensor_type == TYPES.NVFP4:
            values.pop(name.replace(".weight", ".input_scale"), None)
            scale = values.pop(name.replace(".weight", ".scale"), np.ones(1, np.float32))
            values[name] = values[name] * scale.reshape(-1, *[1] * (values[name].ndim - 1))
    return values


def random_records(type, *shape):
    length, size = gguf.GGML_QUANT_SIZES[type]
    return np.random.default_rng(0).integers(0, 256, (*shape[:-1], shape[-1] // length * size), np.uint8), type


def skeleton(path, architecture="llama", layers=2, width=256, experts=0, heads_per_key=1, is_tied=False):
    """Enough of a model for llama-quantize, which looks at names, widths and a few settings."""
    is_fused = architecture in ("falcon", "phi3")
    names = ["attn_output", *(["attn_qkv"] if is_fused else ["attn_q", "attn_k", "attn_v"])]
    shapes = {"token_embd": (2, width), "output_norm": (width,), **({} if is_tied else {"output": (2, width)})}
    for layer in range(layers):
        own = {"attn_norm": (width,), **dict.fromkeys(names, (2, width))}
        for name in ("ffn_up", "ffn_down"):
            own |= {f"{name}_exps": (experts, 2, width)} if experts else {name: (2, width)}
        if experts:
            own |= {"ffn_gate_inp": (experts, width), "ffn_down_shexp": (2, width)}
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in own.items()}
    counts = {"block_count": layers, "context_length": 64, "embedding_length": width, "feed_forward_length": width}
    counts |= {"attention.head_count": 4, "attention.head_count_kv": 4 // heads_per_key, "vocab_size": 2}
    counts |= {"expert_count": experts, "expert_used_count": 2} if experts else {}
    values = [(f"{architecture}.{key}", count, gguf.GGUFValueType.UINT32) for key, count in counts.items()]
    for key in ("layer_norm_rms_epsilon", "layer_norm_epsilon"):
        values.append((f"{architecture}.attention.{key}", 1e-5, gguf.GGUFValueType.FLOAT32))
    tensors = {
        f"{name}.weight": weights(*shape, seed=seed, dtype=np.float32)
        for seed, (name, shape) in enumerate(shapes.items())
    }
    return write(path, tensors, architecture, values)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def rewritten(path, copy, keep=lambda key: True, values=(), tensors=None):
    """A copy of a float32 file, with some of its keys, further `values`, and other `tensors`. None removes one."""
    changed = {key for key, *_ in values}
    metadata = {key: value for key, value in metadata_of(path).items() if keep(key) and key not in changed}
    _, architecture = metadata.pop("general.architecture")
    kept = [(key, value, *types) for key, (types, value) in metadata.items()]
    arrays = {name: tensor.data for name, tensor in tensors_of(path).items()} | (tensors or {})
    return write(
        copy, {name: data for name, data in arrays.items() if data is not None}, architecture, [*kept, *values]
    )


def without_keys(path, copy, start="narrowcast."):
    """By default, the file as another converter would have written it."""
    return rewritten(path, copy, lambda key: not key.startswith(start))
