"""The ways in which quantised matrices are published. Each module's own tensors say which it has."""

from jgdn.checkpoint.formats import awq, compressed, gptq, modelopt
from jgdn.checkpoint.formats.module import Module
from jgdn.checkpoint.packed import Packed
from jgdn.checkpoint.tensor import Tensor

# Activations are not rounded as the checkpoint's maker rounded them, and the FP8 cache is not scaled.
UNUSED = {f"{of}_{what}" for of in ("input", "q", "k", "v") for what in ("scale", "zero_point")}
UNUSED |= {"input_global_scale", "weight_shape"}


def find(module: Module) -> Tensor | Packed | None:
    """None for a plain weight, or for FP8 blocks as Qwen publishes them."""
    if "qweight" in module:
        is_awq = module.peek("qweight").shape[:1] == module.shape[-1:]
        return awq.read(module) if is_awq else gptq.read(module)
    if "weight_packed" in module:
        return compressed.read_packed(module)
    if "weight_scale_2" in module:
        return modelopt.read_nvfp4(module)
    return compressed.read_bytes(module) if "weight_scale" in module else None
