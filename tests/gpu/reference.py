"""Checkpoints of the published widths and a few layers, saved by transformers, and what transformers makes of them."""

import contextlib
from dataclasses import asdict, replace

import numpy as np
import torch
import transformers

from jgdn.model.config import SHAPES, interleave_layers
from tests import torch_reference
from tests.checkpoints import END_OF_TEXT, FP8_CONFIG

VOCAB = 16_384
DEVICE = "cuda"


def is_quantised(name, weight):
    """As in Qwen's FP8 releases."""
    return "proj" in name and not name.endswith(("in_proj_a.weight", "in_proj_b.weight")) and weight.ndim > 1


def to_fp8(x, rows):
    """FP8 values, and a scale for each block of so many rows and 128 columns."""
    blocks = x.float().unflatten(-1, (-1, 128)).unflatten(-3, (-1, rows))
    scale = blocks.abs().amax(dim=(-3, -1), keepdim=True).clamp(min=1e-30) / 448
    return (blocks / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def rounded(x, rows):
    values, scale = to_fp8(x, rows)
    return (values.float() * scale).reshape(x.shape).to(x.dtype)


class RoundingInputs(torch.overrides.TorchFunctionMode):
    """What an FP8 matmul does to its input."""

    def __init__(self, shapes):
        super().__init__()
        self.shapes, self.count = shapes, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear and args[1].shape in self.shapes:
            args, self.count = (rounded(args[0], 1), *args[1:]), self.count + 1
        return function(*args, **kwargs or {})


class Reference:
    def __init__(self, shape, fp8, folder):
        config = replace(SHAPES[shape], layer_types=interleave_layers(4), vocab_size=VOCAB)
        kind = transformers.Qwen3_5MoeTextConfig if config.num_experts else transformers.Qwen3_5TextConfig
        fields = {name: value for name, value in asdict(config).items() if name in kind().to_dict()}
        fields |= {"num_hidden_layers": 4, "layer_types": list(config.layer_types), "eos_token_id": END_OF_TEXT}
        how = {"experts_implementation": "eager"} if config.num_experts else {}
        with torch.device(DEVICE):
            model = transformers.AutoModelForCausalLM.from_config(kind(**fields), dtype=torch.bfloat16, **how)
            torch_reference.randomise(model, seed=0)
            head = torch_reference.MTPHead(model).to(torch.bfloat16)
        self.model, self.fp8 = model, fp8
        self.quantised = {name: w for name, w in model.named_parameters() if fp8 and is_quantised(name, w)}
        tensors = model.state_dict()
        for name, weight in self.quantised.items():
            values, scale = to_fp8(weight, 128)
            tensors |= {name: values.reshape(weight.shape), f"{name}_scale_inv": scale.squeeze((-3, -1))}
        if fp8:
            model.config.quantization_config = FP8_CONFIG
        self.folder = torch_reference.save(model, folder, head, state_dict=tensors, save_original_format=False)
        del tensors, head
        torch.cuda.empty_cache()

    def set_weights(self, arrays):
        for name, array in arrays.items():
            self.model.get_parameter(name).data = torch.tensor(array, device=DEVICE)

    def logprobs(self, sequences):
        """For each sequence, [tokens, vocab]: in float32, and at the engine's own precision."""
        for name, weight in self.model.named_parameters():
            weight.data = rounded(weight.float(), 128) if name in self.quantised else weight.float()
        rounding = RoundingInputs({weight.shape[-2:] for weight in self.quantised.values()})

        def run(tokens):
            logits = self.model(input_ids=torch.tensor([tokens], device=DEVICE), use_cache=False).logits[0]
            return np.asarray(logits.float().log_softmax(-1).cpu())

        want = [run(tokens) for tokens in sequences]
        for weight in self.model.parameters():
            weight.data = weight.to(torch.bfloat16)
        with rounding if self.fp8 else contextlib.nullcontext():
            peer = [run(tokens) for tokens in sequences]
        assert bool(rounding.count) == self.fp8
        return want, peer
