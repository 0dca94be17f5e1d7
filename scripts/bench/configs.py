"""A `ModelConfig` written as Hugging Face's config.json."""

from dataclasses import asdict
from typing import Any

from jgdn.model.config import FP8_BLOCK, ModelConfig
from jgdn.model.vision_config import VisionConfig


def text_config(config: ModelConfig) -> dict[str, Any]:
    """The language model's part. It leaves out YaRN, which no script's shape has."""
    own = {name: value for name, value in asdict(config).items() if value and name not in ("mtp", "rope", "vision")}
    rope = {"rope_theta": config.rope.theta, "partial_rotary_factor": config.rope.partial_rotary_factor}
    mrope = {"mrope_interleaved": True, "mrope_section": list(VisionConfig.mrope_section)}
    return own | {
        "model_type": "qwen3_5_moe_text" if config.num_experts else "qwen3_5_text",
        "dtype": "bfloat16",
        "num_hidden_layers": config.num_hidden_layers,
        "rope_parameters": {"rope_type": "default", **rope, **mrope},
        "mtp_num_hidden_layers": int(config.mtp),
    }


def published_config(config: ModelConfig, fp8: bool = False) -> dict[str, Any]:
    """The whole file, as Qwen would publish this shape. The vision tower is left to the reader's defaults."""
    kind, name = ("qwen3_5_moe", "Qwen3_5Moe") if config.num_experts else ("qwen3_5", "Qwen3_5")
    text = text_config(config) | {"mamba_ssm_dtype": "float32"}
    top = {"architectures": [f"{name}ForConditionalGeneration"], "model_type": kind, "text_config": text}
    layers = ["mtp.layers.0", *(f"model.language_model.layers.{index}" for index in range(config.num_hidden_layers))]
    small = {"linear_attn": ("conv1d", "in_proj_a", "in_proj_b"), "mlp": ("gate", "shared_expert_gate")}
    kept = [f"{layer}.{part}.{name}" for layer in layers for part, names in small.items() for name in names]
    blocks = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [FP8_BLOCK, FP8_BLOCK]}
    quantization = {"quantization_config": blocks | {"modules_to_not_convert": [*kept, "mtp.fc", "lm_head"]}}
    return top | {"tie_word_embeddings": config.tie_word_embeddings} | (quantization if fp8 else {})
