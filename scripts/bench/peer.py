"""transformers and vLLM on the same card: the same shape, with random weights made on the device."""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from jgdn.model.config import FP8_BLOCK, ModelConfig
from scripts.bench.measure import SAMPLING
from scripts.bench.text_config import text_config

ROOT = Path(__file__).resolve().parents[2]
_STAY_LOCAL = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}


def published_config(config: ModelConfig, fp8: bool = False) -> dict[str, Any]:
    """A config.json as Qwen would publish this shape. The tower is left to the reader's defaults."""
    kind, name = ("qwen3_5_moe", "Qwen3_5Moe") if config.num_experts else ("qwen3_5", "Qwen3_5")
    text = text_config(config) | {"mamba_ssm_dtype": "float32"}
    top = {"architectures": [f"{name}ForConditionalGeneration"], "model_type": kind, "text_config": text}
    return top | {"tie_word_embeddings": config.tie_word_embeddings} | (_block_fp8(config) if fp8 else {})


def _block_fp8(config: ModelConfig) -> dict[str, Any]:
    layers = ["mtp.layers.0", *(f"model.language_model.layers.{index}" for index in range(config.num_hidden_layers))]
    small = {"linear_attn": ("conv1d", "in_proj_a", "in_proj_b"), "mlp": ("gate", "shared_expert_gate")}
    kept = [f"{layer}.{part}.{name}" for layer in layers for part, names in small.items() for name in names]
    quantization = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [FP8_BLOCK, FP8_BLOCK],
        "modules_to_not_convert": [*kept, "mtp.fc", "lm_head"],
    }
    return {"quantization_config": quantization}


def vllm_report(python: str, config: ModelConfig, fp8: bool, **job: Any) -> dict[str, Any]:
    """Runs `vllm_peer` in that Python, with these fields of its `Job`."""
    with tempfile.TemporaryDirectory() as folder:
        job_file, report_file = Path(folder, "job.json"), Path(folder, "report.json")
        Path(folder, "config.json").write_text(json.dumps(published_config(config, fp8)))
        job_file.write_text(json.dumps(job | {"folder": folder, "sampling": SAMPLING}))
        command = [python, "-m", "scripts.bench.vllm_peer", str(job_file), str(report_file)]
        subprocess.run(command, cwd=ROOT, env=os.environ | _STAY_LOCAL, stdout=sys.stderr, check=True)
        return json.loads(report_file.read_text())


def transformers_seconds(config: ModelConfig, prompt_tokens: int) -> tuple[float, float]:
    """The time to read a prompt, and of a decode step after it."""
    import torch
    import transformers

    kind = transformers.Qwen3_5MoeTextConfig if config.num_experts else transformers.Qwen3_5TextConfig
    known = kind().to_dict()
    shape = {name: value for name, value in dataclasses.asdict(config).items() if name in known}
    shape |= {"num_hidden_layers": config.num_hidden_layers, "layer_types": list(config.layer_types)}
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(kind(**shape), dtype=torch.bfloat16).eval()

    @torch.inference_mode()
    def timed(length: int, cache: object = None) -> tuple[float, object]:
        ids = torch.randint(config.vocab_size, (1, length), device="cuda")
        torch.cuda.synchronize()
        start = time.perf_counter()
        output = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
        torch.cuda.synchronize()
        return time.perf_counter() - start, output.past_key_values

    timed(prompt_tokens)
    prefill, cache = timed(prompt_tokens)
    return prefill, sorted(timed(1, cache)[0] for _ in range(11))[5]
