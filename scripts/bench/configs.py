"""A `ModelConfig` written as Hugging Face's config.json."""

from dataclasses import asdict
from typing import Any

from jgdn.model.config import FP8_BLOCK, ModelConfig
from jgdn.model.vision_config import VisionConfig
from jgdn.pallas.grouped import ROUNDED_INT4


def model_type(config: ModelConfig) -> str:
    return config.architecture + "_moe" * bool(config.num_experts)


def text_config(config: ModelConfig) -> dict[str, Any]:
    """The language model's part. It leaves out YaRN, which no script's shape has."""
    apart = "mtp", "rope", "vision", "indexer", "ngrams"
    own = {name: value for name, value in asdict(config).items() if value and name not in apart}
    if index := config.indexer:
        own |= {"indexer_n_heads": index.heads, "indexer_kv_heads": 1, "indexer_head_dim": index.head_dim}
        own |= {"indexer_budget": index.budget, "indexer_compress_ratio": index.group_size}
    if ngrams := config.ngrams:
        layers, sizes = [each.layer + 1 for each in ngrams.hashes], ngrams.hashes[0].sizes
        own |= {"ple_layer_ids": layers, "ple_embed_dim": ngrams.embed_dim, "eos_token_id": ngrams.end_token}
        own |= {"ngram_vocab_size_base": sizes[0], "heads_per_ngram": len(sizes) // (ngrams.size - 1)}
        own |= {"ngram_size": ngrams.size, "ple_conv_kernel_size": ngrams.conv_kernel_size}
    rope = {"rope_theta": config.rope.theta, "partial_rotary_factor": config.rope.partial_rotary_factor}
    mrope = {"mrope_interleaved": True, "mrope_section": list(VisionConfig.mrope_section)}
    return own | {
        "model_type": f"{model_type(config)}_text",
        "dtype": "bfloat16",
        "num_hidden_layers": config.num_hidden_layers,
        "rope_parameters": {"rope_type": "default", **rope, **mrope},
        "mtp_num_hidden_layers": int(config.mtp),
    }


def _fp8(config: ModelConfig) -> dict[str, Any]:
    layers = ["mtp.layers.0", *(f"model.language_model.layers.{index}" for index in range(config.num_hidden_layers))]
    small = {"linear_attn": ("conv1d", "in_proj_a", "in_proj_b"), "mlp": ("gate", "shared_expert_gate")}
    kept = [f"{layer}.{part}.{name}" for layer in layers for part, names in small.items() for name in names]
    blocks = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [FP8_BLOCK, FP8_BLOCK]}
    return blocks | {"modules_to_not_convert": [*kept, "mtp.fc", "lm_head"]}


def _gptq(config: ModelConfig) -> dict[str, Any]:
    """The layers that `--quantization int4` rounds, which are more than Qwen's own GPTQ files have in four bits."""
    modules = [f"{name}_proj" for name in ("q", "k", "v", "o", "out", "gate", "up", "down")]
    scheme = {"quant_method": "gptq", "bits": 4, "group_size": ROUNDED_INT4.group, "sym": True, "desc_act": False}
    return scheme | {"modules_in_block_to_quantize": [*modules, "in_proj_qkv", "in_proj_z"]}


def published_config(config: ModelConfig, quantization: str | None = None) -> dict[str, Any]:
    """The whole file, as Qwen would publish this shape. The vision tower is left to the reader's defaults."""
    kind, name = model_type(config), config.architecture.title() + "Moe" * bool(config.num_experts)
    text = text_config(config) | {"mamba_ssm_dtype": "float32"}
    top = {"architectures": [f"{name}ForConditionalGeneration"], "model_type": kind, "text_config": text}
    stored = {"quantization_config": {"fp8": _fp8, "int4": _gptq}[quantization](config)} if quantization else {}
    return top | {"tie_word_embeddings": config.tie_word_embeddings} | stored
