"""Times the work of `training` in transformers with flash-linear-attention. It runs in the peer's own Python.

The argument is JSON: the `config` of transformers, `batch`, `tokens`, the `parts` to time, and the `report` to write.
The model keeps all its activations. It is timed plain, and then with a fused loss, convolution and gate, and Liger's
norms and SwiGLU.
"""

import importlib.util
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from fla.modules import FusedLinearCrossEntropyLoss, FusedRMSNormGated
from fla.modules.causal_conv1d import causal_conv1d
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from transformers.models.qwen3_5 import modeling_qwen3_5


def milliseconds(call: Callable[[], Any], calls: int = 1) -> float:
    """The median of five batches."""

    def batch() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    batch()
    return 1e3 * statistics.median(batch() for _ in range(5))


def delta(config: Any, batch: int, tokens: int) -> dict[str, Any]:
    """It gets q, k and v apart and its gates ready made, and is replayed as a CUDA graph."""
    heads, keys = config.linear_num_value_heads, (config.linear_num_key_heads, config.linear_key_head_dim)
    shapes = keys, keys, (heads, config.linear_value_head_dim), (heads,), (heads,)
    q, k, v, a, b = (torch.randn(batch, tokens, *shape, dtype=torch.bfloat16) for shape in shapes)
    inputs = [x.requires_grad_() for x in (q, k, v, -0.05 * a.float().exp(), b.sigmoid())]

    def forward() -> torch.Tensor:
        return chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True)[0]

    def replayed(call: Callable[[], Any]) -> float:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.stream(stream):
            call()  # Triton tunes its kernels
        with torch.cuda.graph(graph, stream=stream):
            call()
        return milliseconds(graph.replay, 10)

    def both() -> Any:
        return torch.autograd.grad(out := forward(), inputs, out)

    return {"Kernels": "fla", "Forward, ms": replayed(forward), "Forward and backward, ms": replayed(both)}


def fuse() -> None:
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3_5

    def convolve(x: torch.Tensor, weight: torch.Tensor, bias: Any, activation: str, **_: Any) -> torch.Tensor:
        return causal_conv1d(x.transpose(1, 2), weight, bias, activation=activation)[0].transpose(1, 2)

    apply_liger_kernel_to_qwen3_5(fused_linear_cross_entropy=False)  # with this vocabulary its chunks are tiny
    vars(modeling_qwen3_5).update(causal_conv1d_fn=convolve, Qwen3_5RMSNormGated=FusedRMSNormGated)


def model(config: Any, batch: int, tokens: int, fused: bool) -> dict[str, Any]:
    module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    ids = torch.randint(config.vocab_size, (batch, tokens))

    def step() -> None:
        module.zero_grad()
        if fused:
            hidden = module.model(ids, use_cache=False).last_hidden_state
            FusedLinearCrossEntropyLoss()(hidden, ids.roll(-1, 1), module.lm_head.weight).backward()
        else:
            module(ids, labels=ids, use_cache=False).loss.backward()

    step()  # Triton tunes its kernels
    return {"Kernels": "transformers, fla" + ", fused" * fused, "Forward and backward, ms": milliseconds(step)}


def main(job: dict[str, Any]) -> None:
    torch.set_default_device("cuda")
    work, rows = (transformers.AutoConfig.for_model(**job["config"]), job["batch"], job["tokens"]), []
    if "delta" in job["parts"]:
        rows.append({"Of": "delta", **delta(*work)})
    if "model" in job["parts"]:
        rows.append({"Of": "model", **model(*work, fused=False)})
        if importlib.util.find_spec("liger_kernel"):
            fuse()
            rows.append({"Of": "model", **model(*work, fused=True)})
    Path(job["report"]).write_text(json.dumps(rows))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
