"""The same work in other libraries, as calls by the library's name. One that is not installed is left out."""

import importlib
import importlib.util
import logging
from functools import partial

import torch
import torch._dynamo
import torch._inductor.config

import narrowcast as nc
from benchmarks.data import TENSOR_SCALE, as_torch, numpy_dtype

_NUMKONG = {"float32": "f32", "bfloat16": "bf16", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}
_TORCHAO_MX = {"mxfp8": torch.float8_e4m3fn, "mxfp6_e3m2": "fp6_e3m2", "mxfp4": torch.float4_e2m1fn_x2}
_COMPRESSED_TENSORS = {"mxfp4": "MXFP4A16", "nvfp4": "NVFP4A16"}

# It logs pages of its own graph for each function that it cannot compile.
logging.getLogger("torch._inductor.scheduler").disabled = True
# One function is compiled for many shapes. Past this limit, torch would run it eagerly under the name of compiled.
torch._dynamo.config.recompile_limit = 256
# Otherwise each of our processes starts a pool of its own, which is still busy while the next row is timed.
torch._inductor.config.compile_threads = 1


def is_installed(package):
    return importlib.util.find_spec(package) is not None


def _optional(module):
    return importlib.import_module(module) if is_installed(module.partition(".")[0]) else None


def _eager_and_compiled(name, function, *arguments):
    compiled = torch.compile(function, dynamic=False)
    return {name: partial(function, *arguments), f"{name} compiled": partial(compiled, *arguments)}


def _comfy_kitchen(tensor):
    """Its CUDA kernels, without its dispatcher. They write and read swizzled scales only."""
    return _optional("comfy_kitchen.backends.cuda") if tensor.is_cuda else None


def casts(x, format):
    source, target = nc.get_format(x.dtype).name, nc.get_format(format).name
    dtype = getattr(torch, target)
    calls = _eager_and_compiled("torch", lambda tensor: tensor.to(dtype), as_torch(x))
    if isinstance(x, torch.Tensor):
        return calls
    calls["ml_dtypes"] = partial(x.astype, numpy_dtype(target))
    if x.flags.c_contiguous and (numkong := _optional("numkong")):
        wrapped = numkong.from_pointer(x.ctypes.data, x.shape, _NUMKONG[source], owner=x)
        calls["NumKong"] = partial(numkong.astype, wrapped, _NUMKONG[target])
    return calls


def _torchao(scheme, tensor, find_scale=False):
    """Two functions: one from a tensor to its scales and codes, and one from those to bfloat16."""
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor
    from torchao.quantization import quant_primitives

    if scheme in _TORCHAO_MX:
        # The scales go in and out as bytes, which lets torch compile `dequantize` for a CPU.
        def quantize(x):
            scales, codes = mx_tensor.to_mx(x.contiguous(), _TORCHAO_MX[scheme], 32)
            return scales.view(torch.uint8), codes

        def dequantize(scales, codes):
            scales = scales.view(torch.float8_e8m0fnu)
            return mx_tensor.to_dtype(codes, scales, _TORCHAO_MX[scheme], 32, torch.bfloat16)

    elif scheme == "nvfp4":
        given = torch.tensor(TENSOR_SCALE, device=tensor.device)

        def quantize(x):
            tensor_scale = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max()) if find_scale else given
            return nvfp4_tensor.nvfp4_quantize(x, 16, tensor_scale)

        def dequantize(scales, codes):
            return nvfp4_tensor.NVFP4Tensor(codes, scales, 16, torch.bfloat16, given).dequantize()

    else:
        block = {"fp8_channel": [1, tensor.shape[1]], "fp8_block": [128, 128]}[scheme]

        def quantize(x):
            scales = quant_primitives._choose_scale_float8(x, block)
            return scales, quant_primitives._quantize_affine_float8(x, scales)

        def dequantize(scales, codes):
            return quant_primitives._dequantize_affine_float8(codes, scales, torch.bfloat16)

    return quantize, dequantize


def _compressed_tensors(tensor, scheme, global_scale):
    from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
    from compressed_tensors.quantization import preset_name_to_scheme, quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    weights = preset_name_to_scheme(_COMPRESSED_TENSORS[scheme], ["Linear"]).weights
    global_scale = global_scale if scheme == "nvfp4" else None
    groups = tensor.reshape(len(tensor), -1, weights.group_size)
    scale, zero_point = calculate_qparams(groups.amin(-1), groups.amax(-1), weights, global_scale)
    return pack_fp4_to_uint8(quantize(tensor, scale, zero_point, weights, global_scale=global_scale)), scale


def quantizers(x, scheme):
    """NVFP4 is given its tensor scale."""
    tensor, calls = as_torch(x), {}
    tensor_scale = torch.tensor([TENSOR_SCALE], device=tensor.device)
    if _optional("torchao"):
        quantize, _ = _torchao(scheme, tensor)
        calls |= _eager_and_compiled("torchao", quantize, tensor)
    if scheme in _COMPRESSED_TENSORS and _optional("compressed_tensors"):
        calls["compressed-tensors"] = partial(_compressed_tensors, tensor, scheme, 1 / tensor_scale)
    return calls | comfy_kitchen_quantizers(x, scheme)


def nvfp4_quantizers_that_find_the_scale(x):
    tensor, calls = as_torch(x), {}
    if _optional("torchao"):
        quantize, _ = _torchao("nvfp4", tensor, find_scale=True)
        calls |= _eager_and_compiled("torchao", quantize, tensor)
    if kitchen := _comfy_kitchen(tensor):
        calls["comfy-kitchen"] = lambda: kitchen.quantize_nvfp4(tensor, tensor.abs().max().float() / (6 * 448))
    return calls


def comfy_kitchen_quantizers(x, scheme):
    """NVFP4 is given its tensor scale."""
    tensor = as_torch(x)
    if scheme not in ("mxfp8", "nvfp4") or not (kitchen := _comfy_kitchen(tensor)):
        return {}
    if scheme == "mxfp8":
        return {"comfy-kitchen": lambda: kitchen.quantize_mxfp8(tensor.contiguous())}
    tensor_scale = torch.tensor([TENSOR_SCALE], device=tensor.device)
    return {"comfy-kitchen": partial(kitchen.quantize_nvfp4, tensor, tensor_scale)}


def comfy_kitchen_dequantizers(x, scheme):
    tensor = as_torch(x)
    if scheme != "nvfp4" or not (kitchen := _comfy_kitchen(tensor)):
        return {}
    tensor_scale = torch.tensor([TENSOR_SCALE], device=tensor.device)
    codes, scales = kitchen.quantize_nvfp4(tensor, tensor_scale)
    return {"comfy-kitchen": partial(kitchen.dequantize_nvfp4, codes, tensor_scale, scales)}


def swizzling_quantizers(x, scheme):
    tensor, calls = as_torch(x), {}
    if utilities := _optional("torchao.prototype.mx_formats.utils"):
        quantize, _ = _torchao(scheme, tensor)

        def quantize_and_swizzle(x):
            scales, codes = quantize(x)
            return utilities.to_blocked(scales.view(torch.uint8)), codes

        calls |= _eager_and_compiled("torchao", quantize_and_swizzle, tensor)
    return calls | comfy_kitchen_quantizers(x, scheme)


def dequantizers(x, scheme):
    tensor, calls = as_torch(x), {}
    if _optional("torchao"):
        quantize, dequantize = _torchao(scheme, tensor)
        calls |= _eager_and_compiled("torchao", dequantize, *quantize(tensor))
    return calls | comfy_kitchen_dequantizers(x, scheme)


def rms_norm(x, weight):
    values = x.float()
    return values * torch.rsqrt(values.square().mean(-1, keepdim=True) + 1e-6) * weight


def silu_gate(gate, up):
    return torch.nn.functional.silu(gate.float()) * up.float()


def _to_fp8(values, length):
    blocks = values.view(len(values), -1, length)
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    return scales, (blocks / scales).clamp(-448, 448).to(torch.float8_e4m3fn)


def compiled_with_quantize(function, scheme, *arrays):
    """`function` and then a quantizer, compiled together. FP8 is plain torch, and the other schemes are torchao's."""
    tensors = list(map(as_torch, arrays))
    lengths = {"fp8_channel": tensors[0].shape[-1], "fp8_group": 128}
    quantize = partial(_to_fp8, length=lengths[scheme]) if scheme in lengths else _torchao(scheme, tensors[0])[0]
    return partial(torch.compile(lambda a, b: quantize(function(a, b)), dynamic=False), *tensors)
