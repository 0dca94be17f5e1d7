"""A checkpoint's quantisation config: checked before its weights are downloaded."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from jgdn.checkpoint.errors import CheckpointError
from jgdn.checkpoint.settings import Fields, Json, read_json, scopes
from jgdn.model.config import FP8_BLOCK

BITS = (4, 8)
# Files that quantisers write beside config.json, each with the method that it implies.
SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
SETTINGS_FILES |= {"quantization_config.json": "auto-round"}
_COMPRESSED = ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized", "nvfp4-pack-quantized", "dense")
# ModelOpt's algorithms, each with vLLM's name for it.
_MODELOPT = dict.fromkeys(("FP8", "W8A16_FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"), "modelopt_fp8")
_MODELOPT |= {"NVFP4": "modelopt_fp4", "W4A16_NVFP4": "modelopt_fp4", "MIXED_PRECISION": "modelopt_mixed"}
_MODELOPT |= {"INT8_PB_WO": "modelopt_int8", "MXFP8": "modelopt_mxfp8"}
_GPTQ_NAMES = ("gptq", "gptq_marlin", "auto_gptq", "marlin", "moe_wna16")
_AWQ_NAMES = ("awq", "awq_marlin", "auto_awq", "marlin", "moe_wna16")
# AutoRound's layouts, each with the names of the format that it is.
_AUTO_ROUND: dict[str, tuple[str, ...]] = {"auto_round:auto_gptq": _GPTQ_NAMES, "auto_round:auto_awq": _AWQ_NAMES}
_AUTO_ROUND |= dict.fromkeys(("auto_round", "auto_round:gptqmodel", "auto_round:llm_compressor"), ())


class QuantConfig(NamedTuple):
    """What the loader needs of the quantisation config. Each module's own tensors say the rest."""

    names: tuple[str, ...] = ()  # the values of `quantization` that name this format, as in vLLM
    bits: Any = None  # of most weights
    zero_offset: int = 1  # GPTQ's layout stores each zero point this much too low
    symmetric: bool | None = None  # None if the config does not say, or if modules differ

    def rounding(self, quantization: str | None) -> str | None:
        """What the option `quantization` asks to round to. The name of the checkpoint's own format asks nothing."""
        if quantization in (None, "fp8", "int4"):
            return quantization
        if quantization not in self.names:
            stored = f"is in the format {self.names[0]}" if self.names else "declares no quantisation"
            raise CheckpointError(
                f"quantization is {quantization!r}, but the checkpoint {stored}. "
                'Leave it out, or give "fp8" or "int4" to quantise the weights as they load.'
            )
        return None


def read_quant_config(folder: Path) -> QuantConfig:
    """From config.json. A quantiser's own file fills in what that leaves out, unless it is for another method."""
    text = scopes(folder)[1]
    if text.values.get("quantization"):
        raise text.refuse("quantization", "jgdn does not read MLX's formats")
    config = _normalised(text.file, text.section("quantization_config") or text.section("compression_config"), None)
    for name, method in SETTINGS_FILES.items():
        if (folder / name).exists():
            own = _normalised(folder / name, read_json(folder / name), method)
            if not config.values:
                config = own
            elif own.values["quant_method"] == config.values.get("quant_method"):
                config = Fields(f"{config.file} with {name}", own.values, config.values)
    if not config.values:
        return QuantConfig()
    if config.values.get("quant_method") not in _METHODS:
        raise config.refuse("quant_method", f"jgdn reads {', '.join(_METHODS)}")
    return _METHODS[config.values["quant_method"]](config)


def _normalised(file: Path | str, values: Json, default_method: str | None) -> Fields:
    """With one spelling of each method. ModelOpt may nest its settings, and name its method variously or not at all."""
    config = Fields(file, values, Fields(file, values).section("quantization"))
    method = config.get("quant_method", str | None, "modelopt" if "quant_algo" in config.values else default_method)
    method = method and method.lower().replace("_", "-")
    return Fields(file, config.values, {"quant_method": "modelopt" if str(method).startswith("modelopt") else method})


def _parts(config: Fields, name: str) -> list[Fields]:
    """The objects in a section that has one for each module, or group of modules."""
    return [Fields(config.file, part) for part in config.section(name).values() if isinstance(part, dict)]


def _symmetric(config: Fields, overrides: list[Fields]) -> bool | None:
    sym: bool | None = config.get("sym", bool | None, None)
    return sym if all(part.values.get("sym", sym) == sym for part in overrides) else None


def _fp8(config: Fields) -> QuantConfig:
    config.require({"weight_block_size": ([FP8_BLOCK, FP8_BLOCK],), "fmt": ("e4m3", "float8_e4m3fn")})
    return QuantConfig((config.values["quant_method"].replace("-", "_"),), 8)


def _gptq(config: Fields) -> QuantConfig:
    layouts, overrides = ("gptq", "gptq_v2"), _parts(config, "dynamic")
    config.require({"checkpoint_format": layouts, "format": layouts, "pack_dtype": ("int32",)})
    config.require({"is_marlin_format": (False,), "rotation": (None,), "adapter": (None,)})
    for part in (config, *overrides):
        part.require({"bits": BITS})
    is_v1 = "gptq_v2" not in (config.values.get("checkpoint_format"), config.values.get("format"))
    return QuantConfig(_GPTQ_NAMES, config.values.get("bits", 4), int(is_v1), _symmetric(config, overrides))


def _auto_round(config: Fields) -> QuantConfig:
    config.require({"packing_format": tuple(_AUTO_ROUND), "data_type": ("int", "int_sym", "int_asym", "nv_fp")})
    config.require({"bits": BITS, "rotation_config": ({},), "hadamard_config": ({},)})
    for part in (overrides := _parts(config, "extra_config")):
        part.require({"bits": (*BITS, 16, 32)})
    layout = _AUTO_ROUND[config.values.get("packing_format", "auto_round:auto_gptq")]
    names = ("auto-round", "auto_round", "inc", *layout)
    return QuantConfig(names, config.values.get("bits", 4), int("gptq" in layout), _symmetric(config, overrides))


def _awq(config: Fields) -> QuantConfig:
    config.require({"version": ("gemm", "GEMM"), "format": ("gemm", "GEMM"), "bits": (4,)})
    return QuantConfig(_AWQ_NAMES, 4)


def _compressed(config: Fields) -> QuantConfig:
    config.require({"format": (*_COMPRESSED, "mixed-precision"), "transform_config": ({},)})
    Fields(f"{config.file}: sparsity_config", config.section("sparsity_config")).require({"format": ("dense",)})
    bits = [8]
    for group in _parts(config, "config_groups"):
        group.require({"format": _COMPRESSED})
        (weights := Fields(config.file, group.section("weights"))).require({"num_bits": BITS})
        bits.append(weights.values.get("num_bits", 8))
    return QuantConfig(("compressed-tensors",), min(bits))


def _modelopt(config: Fields) -> QuantConfig:
    names = []
    for part in (config, *_parts(config, "quantized_layers")):
        if (algorithm := part.get("quant_algo", str, "FP8").upper()) not in _MODELOPT:
            raise part.refuse("quant_algo", f"jgdn reads {', '.join(_MODELOPT)}")
        names.append(_MODELOPT[algorithm])
    return QuantConfig((*dict.fromkeys(names), "modelopt"), 8 if names[0].endswith("8") else 4)


_METHODS: dict[str, Callable[[Fields], QuantConfig]] = {
    "fp8": _fp8,
    "fbgemm-fp8": _fp8,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "awq": _awq,
    "compressed-tensors": _compressed,
    "modelopt": _modelopt,
}
