"""Small checkpoints, written and read with the safetensors library and never with narrowcast."""

import json

import ml_dtypes
import numpy as np
import safetensors
from safetensors.numpy import save_file

BF16, E4M3, FNUZ = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz
DTYPES = {
    **{"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": BF16, "BOOL": bool},
    **{"U8": np.uint8, "I8": np.int8, "I32": np.int32, "U32": np.uint32, "I64": np.int64},
    **{"F8_E4M3": E4M3, "F8_E4M3FNUZ": FNUZ, "F8_E5M2": ml_dtypes.float8_e5m2, "F8_E8M0": ml_dtypes.float8_e8m0fnu},
}
FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
CONFIG = {"model_type": "llama", "torch_dtype": "bfloat16", "vocab_size": 40, "tie_word_embeddings": True}
RECORDS = ("README.md", "narrowcast.json")
"""What a converted folder has beside the model. These name the source."""
RULES = {"mxfp4": "even", "int4_group": "amax", "iq4_xs": "fit"}
"""The default rules of `convert` that are not `best`."""
LINEARS = [f"self_attn.{x}_proj" for x in "qkvo"] + [f"mlp.{x}_proj" for x in ("gate", "up", "down")]


def weights(*shape, seed=0, dtype=BF16):
    """Rows and columns of different sizes, so that a scale in the wrong place shows."""
    rng = np.random.default_rng([seed, *shape])
    return np.asarray(rng.normal(0, 0.05, shape) * rng.uniform(0.3, 1, (*shape[:-1], 1)[: len(shape)])).astype(dtype)


def llama(layers=1, width=128):
    tensors = {"model.embed_tokens.weight": weights(40, width), "model.norm.weight": weights(width)}
    for layer in range(layers):
        for seed, name in enumerate(LINEARS, 7 * layer):
            tensors[f"model.layers.{layer}.{name}.weight"] = weights(2 * width, width, seed=seed)
    return tensors


def write(folder, tensors, config=CONFIG, *, shards=1):
    """A model folder. Tensors are dealt to the shards in turn, which parts neighbours."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: np.array(array, order="C") for name, array in tensors.items()}
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    else:
        files = [f"model-{number:05}-of-{shards:05}.safetensors" for number in range(1, shards + 1)]
        weight_map = {name: files[index % shards] for index, name in enumerate(tensors)}
        for file in files:
            save_file({name: tensors[name] for name in tensors if weight_map[name] == file}, folder / file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def quantized_config(method, **fields):
    return {**CONFIG, "quantization_config": {"quant_method": method, **fields}}


def write_raw(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def read_raw(path):
    files = [path] if path.is_file() else sorted(path.glob("*.safetensors"))
    return {name: fields for file in files for name, fields in safetensors.deserialize(file.read_bytes())}


def read(path):
    return {
        name: np.frombuffer(fields["data"], DTYPES[fields["dtype"]]).reshape(fields["shape"])
        for name, fields in read_raw(path).items()
    }


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def model_contents(folder):
    return {name: data for name, data in contents(folder).items() if name not in RECORDS}


def fp4_values(packed):
    packed = packed.view(np.uint8)
    return FP4[np.stack([packed & 15, packed >> 4], -1)].reshape(*packed.shape[:-1], -1)


def spread(scales, rows, columns, shape):
    return scales.astype(np.float32).repeat(rows, -2).repeat(columns, -1)[..., : shape[-2], : shape[-1]]


def random_bytes(*shape, below=256, seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, below, shape, np.uint8)


def fp8_codes(*shape):
    """Every code but the two NaNs."""
    codes = random_bytes(*shape)
    return np.where(codes & 127 == 127, 0x80, codes).astype(np.uint8).view(E4M3)


def relative_error(before, after):
    before, after = before.astype(np.float64), after.astype(np.float64)
    return np.linalg.norm(after - before) / np.linalg.norm(before)


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(
        np.frombuffer(actual.tobytes(), np.uint8), np.frombuffer(expected.tobytes(), np.uint8)
    )
