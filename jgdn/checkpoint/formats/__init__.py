"""The quantisation formats that checkpoints are published in. Each module's own tensors say which it has."""

from jgdn.checkpoint.formats import awq, compressed, gptq, modelopt
from jgdn.checkpoint.formats.module import Module
from jgdn.checkpoint.packed import Packed
from jgdn.checkpoint.tensor import Tensor

# Scales of activations, which jgdn does not quantise as the checkpoint's maker did. The KV cache's are read apart.
_ACTIVATIONS = ("input", "input_global", "output", "activation", "prob", "q", "k", "v", "kv")
UNUSED = {"weight_shape", *(f"{of}_{what}" for of in _ACTIVATIONS for what in ("scale", "zero_point"))}


def find(module: Module) -> Tensor | Packed | None:
    """A module's quantised weight. None if it is plain, or in block FP8 as Qwen publishes it."""
    if "qweight" in module:
        is_awq = module.peek("qweight").shape[:1] == module.shape[-1:]
        return awq.read(module) if is_awq else gptq.read(module)
    if "weight_packed" in module:
        return compressed.read_packed(module)
    if "weight_scale_2" in module:
        return modelopt.read_nvfp4(module)
    if "weight_scale_inv" in module and module.peek("weight_scale_inv").shape in ((), (1,)):  # one for the tensor
        return compressed.read_bytes(module, "weight_scale_inv")
    return compressed.read_bytes(module, "weight_scale") if "weight_scale" in module else None
