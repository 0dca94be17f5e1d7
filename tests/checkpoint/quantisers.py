"""Quantises checkpoints with each format's own library. A writer gives a module's tensors, and what they stand for."""

import json
import re

import compressed_tensors.compressors as compressors
import compressed_tensors.quantization as ct
import torch
from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.quantization.qtensor import FP8QTensor, INT8QTensor, MXFP8QTensor, NVFP4QTensor
from safetensors.torch import load_file, save_file

MATRICES = "proj|lm_head|embed_tokens|attn.qkv|linear_fc"


def _linear(w):
    layer = torch.nn.Linear(w.shape[1], w.shape[0], bias=False)
    layer.weight.data = w
    return layer


def _grid(w, bits, group, symmetric):
    """Scales and zero points [N, groups]. As in AutoRound, a symmetric scale has the sign of its group's peak."""
    groups = w.view(len(w), -1, w.shape[1] if group == -1 else group)
    if symmetric:
        peak = groups.gather(2, groups.abs().argmax(2, keepdim=True))[..., 0]
        return (-peak / 2 ** (bits - 1)).half().float(), torch.full(peak.shape, 2.0 ** (bits - 1))
    scales = ((groups.amax(2) - groups.amin(2)) / (2**bits - 1)).half().float()
    return scales, (-groups.amin(2) / scales).round()


def gptq(bits=4, group=128, symmetric=True, true_zeros=False, shuffled=False):
    def write(w):
        rows, columns = w.shape
        kind = qlinear_torch if true_zeros else qlinear_torch_zp
        module = kind.QuantLinear(bits, group, columns, rows, bias=False, g_idx=True)
        module.device = "cpu"
        order = torch.randperm(columns, generator=torch.Generator().manual_seed(columns))  # alike for a shared input
        scales, zeros = _grid(w[:, order] if shuffled else w, bits, group, symmetric)
        if shuffled:  # the library packs by position, so it is given weights that round to the levels wanted
            plain, module.g_idx = module.g_idx, module.g_idx[order.argsort()]
            w = (w / scales[:, module.g_idx] + zeros[:, module.g_idx] - zeros[:, plain]) * scales[:, plain]
        module.pack(_linear(w), scales, zeros, device="cpu")
        tensors = module.state_dict()
        # The library reads g_idx rightly only for as many outputs as inputs, so it unpacks each group's version of all.
        groups, versions = module.g_idx.long(), []
        del module.g_idx
        for index in range(len(tensors["scales"])):
            module.scales = tensors["scales"][index].float().expand_as(tensors["scales"])
            module.qzeros = tensors["qzeros"][index].expand_as(tensors["qzeros"])
            versions.append(module(torch.eye(columns)))
        return tensors, torch.stack(versions)[groups, range(columns)].T

    return write


def awq(group=128):
    def write(w):
        scales, zeros = (x.T.contiguous() for x in _grid(w, 4, group, symmetric=False))
        module = WQLinear_GEMM.from_linear(_linear(w), 4, group, scales=scales, zeros=zeros, device="cpu")
        return module.state_dict(), dequantize_gemm(module.qweight, module.qzeros, module.scales.float(), 4, group).T

    return write


def compressed(layout, **settings):
    weights = ct.QuantizationArgs(**settings)
    scheme, compressor = ct.QuantizationScheme(targets=["Linear"], weights=weights), getattr(compressors, layout)

    def write(w):
        height, width = weights.block_structure or (1, weights.group_size or w.shape[1])
        blocks = (
            w.view(1, len(w), 1, -1) if weights.strategy == "tensor" else w.view(-1, height, w.shape[1] // width, width)
        )
        whole = {"weight_global_scale": generate_gparam(w.min(), w.max())} if weights.strategy == "tensor_group" else {}
        low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
        scale, zero = calculate_qparams(low, high, weights, global_scale=whole.get("weight_global_scale"))
        if weights.strategy == "tensor":
            scale, zero = scale[0], zero[0]
        tensors = compressor.compress({"weight": w, "weight_scale": scale, "weight_zero_point": zero, **whole}, scheme)
        if not whole:
            return tensors, compressor.decompress(tensors, scheme)["weight"]
        # The library would round the product of the two scales to bfloat16.
        levels = compressor.decompress(tensors | {"weight_global_scale": torch.ones(1)}, scheme)["weight"]
        return tensors | {"input_global_scale": torch.ones(1)}, levels.float() / whole["weight_global_scale"]

    return write


def modelopt_nvfp4(w):
    packed, scale, factor = NVFP4QTensor.quantize(w, 16)
    tensors = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": factor}
    values = packed.dequantize(scale=scale, double_scale=factor, block_sizes={-1: 16})
    return tensors | {"input_scale": torch.tensor(1.0)}, values


def modelopt_fp8(w):
    scale = w.abs().max() / 448
    values = (w / scale).to(torch.float8_e4m3fn)
    return {"weight": values, "weight_scale": scale, "input_scale": torch.tensor(1.0)}, values.float() * scale


def modelopt_fp8_blocks(w):
    blocks = {-1: 128, -2: 128}
    packed, scale = FP8QTensor.quantize(w, block_sizes=blocks)
    values = packed.dequantize(dtype=torch.float32, scale=scale, block_sizes=blocks)
    return {"weight": packed._quantized_data, "weight_scale": scale[:, None, :, None]}, values


def modelopt_int8_groups(w):
    packed, scale = INT8QTensor.quantize(w, block_sizes={-1: 64})
    values = packed.dequantize(dtype=torch.float32, scale=scale, block_sizes={-1: 64})
    return {"weight": packed._quantized_data, "weight_scale": scale}, values


def modelopt_mxfp8(w):
    packed, scale = MXFP8QTensor.quantize(w)
    return {"weight": packed._quantized_data, "weight_scale": scale}, packed.dequantize(torch.float32, scale=scale)


def renamed(write, **names):
    def write_renamed(w):
        tensors, values = write(w)
        return {names.get(part, part): tensor for part, tensor in tensors.items()}, values

    return write_renamed


def quantise(folder, declared, writer_of):
    """Rewrites a checkpoint in place. `writer_of(name)` is None for a module that is left out. Returns the tensors of
    its dequantised twin."""
    stored, twin = {}, load_file(folder / "model.safetensors")
    for name, tensor in twin.items():
        module = name.removesuffix(".weight")
        if not (write := (tensor.ndim == 2 and re.search(MATRICES, name)) and writer_of(module)):
            stored[name] = tensor
            continue
        parts, values = write(tensor.clone())
        assert 0 < (values - tensor).norm() < 0.5 * tensor.norm(), name
        twin[name] = values.float().contiguous()
        stored |= {f"{module}.{part}": value.clone().contiguous() for part, value in parts.items() if value is not None}
    save_file(stored, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": declared}))
    return twin
