"""Tiny random checkpoints in the published layout, written without torch and without the loader's own tables."""

import json
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

Tensors = dict[str, np.ndarray]

PREFIX = "model.language_model."
END_OF_TEXT, IM_START, IM_END, THINK, END_THINK = range(256, 261)  # after the 256 bytes; later ids have no text
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# Four devices can share it, two to a KV head. No two sizes that could be confused are equal.
_SHAPE = {
    "vocab_size": 512,
    "hidden_size": 48,
    "num_hidden_layers": 4,
    "full_attention_interval": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 12,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10_000, "partial_rotary_factor": 0.25},
}
_DENSE = {"intermediate_size": 80}
_MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20, "shared_expert_intermediate_size": 40}

TWO_LAYERS = {"num_hidden_layers": 2, "full_attention_interval": 2}  # one of each kind

# Whole FP8 blocks on one or two devices.
BLOCK_SHAPE = {
    "hidden_size": 128,
    "head_dim": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "intermediate_size": 256,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
}
FP8_CONFIG = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def write_checkpoint(
    folder: Path | str,
    *,
    seed: int = 0,
    moe: bool = False,
    mtp: bool = True,
    tied: bool = False,
    fp8: bool = False,
    **config_overrides: Any,
) -> Path:
    """A float32 multimodal checkpoint with a tokenizer. `fp8` widens it to BLOCK_SHAPE and quantises it."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    text = text_config(
        moe=moe, **{"mtp_num_hidden_layers": int(mtp), **(BLOCK_SHAPE if fp8 else {}), **config_overrides}
    )
    config = {"model_type": text["model_type"].removesuffix("_text"), "tie_word_embeddings": tied, "text_config": text}
    tensors = random_tensors(text, seed=seed, mtp=mtp, tied=tied)
    if fp8:
        config["quantization_config"] = FP8_CONFIG
        tensors = quantize_tensors(tensors)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [IM_END, END_OF_TEXT]}))
    save_file(tensors, folder / "model.safetensors")
    write_tokenizer(folder)
    return folder


def text_config(*, moe: bool = False, **overrides: Any) -> dict[str, Any]:
    model_type = "qwen3_5_moe_text" if moe else "qwen3_5_text"
    return {"model_type": model_type, "eos_token_id": END_OF_TEXT, **_SHAPE, **(_MOE if moe else _DENSE), **overrides}


def tensor_shapes(text: dict[str, Any], *, mtp: bool, tied: bool) -> dict[str, tuple[int, ...]]:
    """Experts are stored one by one."""
    width, head = text["hidden_size"], text["head_dim"]
    heads = text["linear_num_value_heads"]
    values = heads * text["linear_value_head_dim"]
    channels = 2 * text["linear_num_key_heads"] * text["linear_key_head_dim"] + values
    mixers = {
        "linear_attention": {
            "linear_attn.in_proj_qkv.weight": (channels, width),
            "linear_attn.in_proj_z.weight": (values, width),
            "linear_attn.in_proj_b.weight": (heads, width),
            "linear_attn.in_proj_a.weight": (heads, width),
            "linear_attn.conv1d.weight": (channels, 1, 4),
            "linear_attn.A_log": (heads,),
            "linear_attn.dt_bias": (heads,),
            "linear_attn.norm.weight": (text["linear_value_head_dim"],),
            "linear_attn.out_proj.weight": (width, values),
        },
        "full_attention": {
            "self_attn.q_proj.weight": (2 * text["num_attention_heads"] * head, width),
            "self_attn.k_proj.weight": (text["num_key_value_heads"] * head, width),
            "self_attn.v_proj.weight": (text["num_key_value_heads"] * head, width),
            "self_attn.o_proj.weight": (width, text["num_attention_heads"] * head),
            "self_attn.q_norm.weight": (head,),
            "self_attn.k_norm.weight": (head,),
        },
    }
    rest: dict[str, tuple[int, ...]] = {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}
    if experts := text.get("num_experts"):
        rest |= {"mlp.gate.weight": (experts, width), "mlp.shared_expert_gate.weight": (1, width)}
        mlps = {f"mlp.experts.{e}": text["moe_intermediate_size"] for e in range(experts)}
        mlps["mlp.shared_expert"] = text["shared_expert_intermediate_size"]
    else:
        mlps = {"mlp": text["intermediate_size"]}
    for name, inner in mlps.items():
        rest |= {f"{name}.{part}_proj.weight": (inner, width) for part in ("gate", "up")}
        rest[f"{name}.down_proj.weight"] = (width, inner)

    shapes = {f"{PREFIX}embed_tokens.weight": (text["vocab_size"], width), f"{PREFIX}norm.weight": (width,)}
    layer_types = text.get("layer_types") or [
        "linear_attention" if (i + 1) % text["full_attention_interval"] else "full_attention"
        for i in range(text["num_hidden_layers"])
    ]
    for i, kind in enumerate(layer_types):
        shapes |= {f"{PREFIX}layers.{i}.{name}": shape for name, shape in (mixers[kind] | rest).items()}
    if not tied:
        shapes["lm_head.weight"] = (text["vocab_size"], width)
    if mtp:  # last, so that a seed gives the same target with a head and without
        shapes["mtp.fc.weight"] = (width, 2 * width)
        shapes |= {f"mtp.{name}.weight": (width,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
        shapes |= {f"mtp.layers.0.{name}": shape for name, shape in (mixers["full_attention"] | rest).items()}
    return shapes


def random_tensor(name: str, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Decays are slow enough for a wrong state to show many tokens later."""
    if name.endswith("A_log"):
        values = np.log(rng.uniform(0.05, 2, shape))
    elif name.endswith("dt_bias"):
        values = rng.uniform(-3, 0, shape)
    elif "norm" in name:
        values = rng.normal(1.0 if name.endswith("linear_attn.norm.weight") else 0.0, 0.3, shape)
    else:
        values = rng.normal(0, shape[-1] ** -0.5, shape)
    return values.astype(np.float32)


def random_tensors(text: dict[str, Any], *, seed: int = 0, mtp: bool = True, tied: bool = False) -> Tensors:
    rng = np.random.default_rng(seed)
    return {name: random_tensor(name, shape, rng) for name, shape in tensor_shapes(text, mtp=mtp, tied=tied).items()}


def quantize_tensors(tensors: Tensors) -> Tensors:
    """As Qwen publishes FP8: the large projections only, with scales in bfloat16."""
    result = dict(tensors)
    for name, weights in tensors.items():
        if "proj" not in name or name.endswith(("in_proj_a.weight", "in_proj_b.weight", "in_proj_ba.weight")):
            continue
        *experts, rows, columns = weights.shape
        padded = np.pad(weights, [(0, 0)] * len(experts) + [(0, -rows % 128), (0, -columns % 128)])
        largest = np.abs(padded).reshape(*experts, -1, 128, padded.shape[-1] // 128, 128).max(axis=(-3, -1))
        scale = result[f"{name}_scale_inv"] = (largest / 440).astype(ml_dtypes.bfloat16)
        result[name] = (weights / expand_scale(scale, weights.shape)).astype(ml_dtypes.float8_e4m3fn)
    return result


def expand_scale(scale: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.asarray(scale, np.float32).repeat(128, -2).repeat(128, -1)[..., : shape[-2], : shape[-1]]


def write_tokenizer(folder: Path) -> None:
    """A token for each byte, whose id is that byte, and the ChatML tokens."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
