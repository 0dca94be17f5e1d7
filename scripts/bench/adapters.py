"""Random LoRA adapters, as PEFT saves them."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

from jgdn.checkpoint import Checkpoint
from jgdn.checkpoint.adapter import CONFIG, WEIGHTS, all_targets
from jgdn.model.config import ModelConfig

RANK = 16


def write_adapter(folder: Path, config: ModelConfig, seed: int = 0, routed: bool = False) -> Path:
    """For every linear module, and if `routed` also for the routers and their experts."""
    rng, tensors = np.random.default_rng(seed), {}
    for target in all_targets(Checkpoint(config)).values():
        if routed or not (target.is_experts or target.is_router):
            (*experts, rows, columns), key = target.shape, f"base_model.model.model.{target.name}"
            rank = RANK * (experts or [1])[0]
            tensors[f"{key}.lora_A.weight"] = rng.standard_normal((rank, columns), np.float32) * columns**-0.5
            tensors[f"{key}.lora_B.weight"] = rng.standard_normal((rows, rank), np.float32) * 0.15
    folder.mkdir(exist_ok=True)
    (folder / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))
    save_file({name: values.astype(jnp.bfloat16) for name, values in tensors.items()}, folder / WEIGHTS)
    return folder
