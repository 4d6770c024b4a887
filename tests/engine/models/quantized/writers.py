"""Quantizes a matrix as each format does, in the plainest way. A writer gives the tensors and the values they mean.

The tensors go by their names within a module. compressed-tensors' come from the library itself.
"""

import numpy as np
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme, dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8 = torch.float8_e4m3fn


def stream(codes, bits, dtype=torch.int32):
    """Each row's codes end to end, lowest bit first."""
    digits = (codes.numpy().astype(np.int64)[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1)
    digits = np.pad(digits, ((0, 0), (0, -digits.shape[1] % (8 * dtype.itemsize))))
    return torch.from_numpy(np.packbits(digits, axis=1, bitorder="little").copy()).view(dtype)


def blocks(weight, rows, inputs, reduce=torch.amax):
    return torch.tensor([[reduce(block) for block in band.split(inputs, 1)] for band in weight.split(rows)])


def spread(factors, weight, rows, inputs):
    return factors.float()[torch.arange(len(weight)) // rows][:, torch.arange(weight.shape[1]) // inputs]


def by_group(weight, group, reduce=torch.amax):
    return torch.stack([reduce(part, 1) for part in weight.split(group, 1)], 1)


def integers(weight, bits, group, symmetric):
    top = (1 << bits) - 1
    low, high = by_group(weight, group, torch.amin).clamp(max=0), by_group(weight, group).clamp(min=0)
    scales = ((2 * high.maximum(-low) if symmetric else high - low) / top).half()
    zeros = torch.full_like(low, 1 << bits - 1) if symmetric else (-low / scales).round().clamp(0, top)
    scale, zero = spread(scales, weight, 1, group), spread(zeros, weight, 1, group)
    codes = (weight / scale + zero).round().clamp(0, top)
    return codes, scales, zeros, (codes - zero) * scale


def awq(weight, group=32):
    codes, scales, zeros, values = integers(weight, 4, group, symmetric=False)

    def pack(by_row):
        return stream(by_row.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    return {"qweight": pack(codes), "qzeros": pack(zeros), "scales": scales.T}, values


def gptq(weight, bits=4, group=32, symmetric=True, act_order=False, v2=False):
    inputs = weight.shape[1]
    group = inputs if group == -1 else group
    order = torch.randperm(inputs) if act_order else torch.arange(inputs)
    codes, scales, zeros, values = integers(weight[:, order], bits, group, symmetric)
    place, words = order.argsort(), stream(zeros.T, bits)
    if not v2:
        words = stream(zeros.T - 1, bits) if bits == 3 else words - stream(torch.ones_like(zeros.T), bits)
    tensors = {"qweight": stream(codes[:, place], bits).T, "qzeros": words, "scales": scales.T}
    return tensors | {"g_idx": (place // group).int()}, values[:, place]


def mlx(weight, bits=4, group=32):
    low, top = by_group(weight, group, torch.amin).half(), (1 << bits) - 1
    scales = ((by_group(weight, group) - low) / top).half()
    scale, bias = spread(scales, weight, 1, group), spread(low, weight, 1, group)
    codes = ((weight - bias) / scale).round().clamp(0, top)
    return {"weight": stream(codes, bits, torch.uint32), "scales": scales, "biases": low}, codes * scale + bias


def fp8(weight, block=None, name="weight_scale", shape=None, exponents=False):
    block = [own or whole for own, whole in zip(block or (None, None), weight.shape, strict=True)]
    scales = blocks(weight.abs(), *block) / 448
    scales = scales.log2().ceil().exp2() if exponents else scales
    codes = (weight / spread(scales, weight, *block)).to(FP8)
    stored = scales.to(torch.float8_e8m0fnu) if exponents else scales
    tensors = {"weight": codes, name: stored if shape is None else stored.view(shape), "input_scale": torch.tensor(7.0)}
    return tensors, codes.float() * spread(scales, weight, *block)


def e2m1(weight, scale):
    codes = ((weight / scale)[..., None] - E2M1).abs().argmin(-1)
    return stream(codes, 4, torch.uint8), E2M1[codes] * scale


def nvfp4(weight):
    whole = weight.abs().max() / 6 / 448
    fine = (by_group(weight.abs(), 16) / 6 / whole).to(FP8)
    codes, values = e2m1(weight, spread(fine, weight, 1, 16) * whole)
    return {"weight": codes, "weight_scale": fine, "weight_scale_2": whole, "input_scale": torch.tensor(7.0)}, values


def mxfp4(weight, name="scales", dtype=torch.uint32):
    exponents = (by_group(weight.abs(), 32) / 6).log2().ceil()
    codes, values = e2m1(weight, spread(exponents.exp2(), weight, 1, 32))
    return {"weight": codes.view(dtype), name: (exponents + 127).to(torch.uint8)}, values


def library_scales(weight, arguments):
    """What llm-compressor's observers would find."""
    rows, inputs = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
    if arguments.strategy == "tensor":
        low, high = weight.min()[None], weight.max()[None]
    elif rows == 1:
        low, high = by_group(weight, inputs, torch.amin), by_group(weight, inputs)
    else:
        low, high = blocks(weight, rows, inputs, torch.amin), blocks(weight, rows, inputs)
    whole = generate_gparam(weight.min(), weight.max()) if arguments.strategy == "tensor_group" else None
    scale, zero = calculate_qparams(low, high, arguments, global_scale=whole)
    return {"weight_scale": scale, "weight_zero_point": zero} | (
        {} if whole is None else {"weight_global_scale": whole}
    )


def library(packing, act_order=False, **weights):
    """A config of compressed-tensors, and its writer."""
    scheme = QuantizationScheme(targets=["Linear"], weights=weights, format=packing)
    compressor = BaseCompressor.get_value_from_registry(packing)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=packing, ignore=["lm_head", r"re:.*\.gate$"])

    def write(weight):
        if act_order:  # the library has stopped writing it: these are the codes of the shuffled inputs, put back
            return shuffled(weight)
        return compress(weight)

    def compress(weight):
        tensors = compressor.compress({"weight": weight} | library_scales(weight, scheme.weights), scheme)
        if "fp4" not in packing:
            return tensors, compressor.decompress(tensors, scheme)["weight"].float()
        numbers = unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape, torch.float32)
        scale = compressor.decompress(tensors, scheme)["weight_scale"].float()  # whose weight is only a bfloat16
        return tensors, dequantize(numbers, scale, args=scheme.weights, global_scale=tensors.get("weight_global_scale"))

    def shuffled(weight):
        order, group = torch.randperm(weight.shape[1]), scheme.weights.group_size
        (tensors, values), place = compress(weight[:, order]), order.argsort()
        codes = (values / spread(tensors["weight_scale"], weight, 1, group)).round() + 8
        own = {"weight_packed": stream(codes[:, place], 4), "weight_g_idx": (place // group).int()}
        return tensors | own, values[:, place]

    return config.model_dump(mode="json"), write
