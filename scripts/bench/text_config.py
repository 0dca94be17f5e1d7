"""A `ModelConfig` as Hugging Face's text config, for the scripts that write one."""

from dataclasses import asdict
from typing import Any

from jgdn.model.config import ModelConfig
from jgdn.model.vision_config import VisionConfig


def text_config(config: ModelConfig) -> dict[str, Any]:
    """Without YaRN, which no script's shape has."""
    own = {name: value for name, value in asdict(config).items() if value and name not in ("mtp", "rope", "vision")}
    return own | {
        "model_type": "qwen3_5_moe_text" if config.num_experts else "qwen3_5_text",
        "dtype": "bfloat16",
        "num_hidden_layers": config.num_hidden_layers,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": config.rope.theta,
            "partial_rotary_factor": config.rope.partial_rotary_factor,
            "mrope_interleaved": True,
            "mrope_section": list(VisionConfig.mrope_section),
        },
        "mtp_num_hidden_layers": int(config.mtp),
    }
