"""What config.json says of a checkpoint's quantisation: enough to refuse it before its weights are fetched."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from jgdn.checkpoint.settings import Fields, scopes
from jgdn.model.config import FP8_BLOCK

BITS = (4, 8)
_COMPRESSED = ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized", "nvfp4-pack-quantized")
_MODELOPT = ("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MIXED_PRECISION")
# Whether each of AutoRound's layouts stores its zero points one too low.
_AUTO_ROUND = {"auto_round:auto_gptq": True, "auto_round": False, "auto_round:gptqmodel": False}
_AUTO_ROUND |= {"auto_round:auto_awq": False, "auto_round:llm_compressor": False}


class Declared(NamedTuple):
    like: str | None = None  # the `quantization` that gives random weights of about its size
    zeros_are_one_low: bool = False  # in GPTQ's layout


def read_declared(folder: Path) -> Declared:
    text = scopes(folder)[1]
    if text.values.get("quantization"):  # MLX's field
        raise text.refuse("quantization", "jgdn does not read MLX's formats")
    if not (section := text.section("quantization_config")):
        return Declared()
    scheme = Fields(text.file, section)
    if not isinstance(method := scheme.values.get("quant_method"), str) or method not in _METHODS:
        raise scheme.refuse("quant_method", f"jgdn reads {', '.join(_METHODS)}")
    return _METHODS[method](scheme)


def _parts(scheme: Fields, name: str) -> list[Fields]:
    """The objects in a section that has one for each module or group of them."""
    return [Fields(scheme.file, part) for part in scheme.section(name).values() if isinstance(part, dict)]


def _like(bits: Any) -> str:
    return "fp8" if bits == 8 else "int4"


def _fp8(scheme: Fields) -> Declared:
    if scheme.values.get("weight_block_size") != [FP8_BLOCK, FP8_BLOCK]:
        raise scheme.refuse("weight_block_size", f"with this quant_method jgdn reads blocks of {FP8_BLOCK}×{FP8_BLOCK}")
    scheme.require({"fmt": ("e4m3",), "activation_scheme": ("dynamic",)})
    return Declared("fp8")


def _gptq(scheme: Fields) -> Declared:
    layouts = ("gptq", "gptq_v2")
    scheme.require({"checkpoint_format": layouts, "format": layouts, "pack_dtype": ("int32",)})
    scheme.require({"is_marlin_format": (False,), "rotation": (None,), "adapter": (None,)})
    for part in (scheme, *_parts(scheme, "dynamic")):
        part.require({"bits": BITS})
    true_zeros = "gptq_v2" in (scheme.values.get("checkpoint_format"), scheme.values.get("format"))
    return Declared(_like(scheme.values.get("bits")), not true_zeros)


def _auto_round(scheme: Fields) -> Declared:
    scheme.require({"packing_format": tuple(_AUTO_ROUND), "data_type": ("int", "int_sym", "int_asym", "nv_fp")})
    scheme.require({"bits": BITS, "rotation_config": ({},), "hadamard_config": ({},)})
    for part in _parts(scheme, "extra_config"):
        part.require({"bits": (*BITS, 16, 32)})
    layout = scheme.values.get("packing_format", "auto_round:auto_gptq")
    return Declared(_like(scheme.values.get("bits")), _AUTO_ROUND[layout])


def _awq(scheme: Fields) -> Declared:
    scheme.require({"version": ("gemm", "GEMM"), "format": ("gemm", "GEMM"), "bits": (4,)})
    return Declared("int4")


def _compressed(scheme: Fields) -> Declared:
    scheme.require({"format": (*_COMPRESSED, "mixed-precision", "dense"), "transform_config": ({},)})
    Fields(f"{scheme.file}: sparsity_config", scheme.section("sparsity_config")).require({"format": ("dense",)})
    bits = []
    for group in _parts(scheme, "config_groups"):
        group.require({"format": (*_COMPRESSED, "dense")})
        (weights := Fields(scheme.file, group.section("weights"))).require({"num_bits": BITS})
        bits.append(weights.values.get("num_bits", 8))
    return Declared(_like(min(bits, default=8)))


def _modelopt(scheme: Fields) -> Declared:
    for part in (scheme, *_parts(scheme, "quantized_layers")):
        part.require({"quant_algo": _MODELOPT})
    return Declared("fp8" if str(scheme.values.get("quant_algo")).startswith("FP8") else "int4")


_METHODS: dict[str, Callable[[Fields], Declared]] = {
    "fp8": _fp8,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "awq": _awq,
    "compressed-tensors": _compressed,
    "modelopt": _modelopt,
}
