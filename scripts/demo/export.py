"""Write the trained model in the Hugging Face layout."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save
from tokenizers import Tokenizer

from scripts.demo import network
from scripts.demo.conversations import TEMPLATE
from scripts.demo.corpus import END_OF_TEXT, END_OF_TURN

CONTEXT = 32768
CONFIG = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "dtype": "bfloat16",
    "vocab_size": network.VOCAB,
    "hidden_size": network.WIDTH,
    "intermediate_size": network.MLP,
    "hidden_act": "silu",
    "num_hidden_layers": len(network.LAYER_TYPES),
    "layer_types": network.LAYER_TYPES,
    "num_attention_heads": network.QUERY_HEADS,
    "num_key_value_heads": 1,
    "head_dim": network.HEAD,
    "attention_bias": False,
    "attn_output_gate": True,
    "linear_num_key_heads": network.DELTA_HEADS,
    "linear_num_value_heads": network.DELTA_HEADS,
    "linear_key_head_dim": network.DELTA_HEAD,
    "linear_value_head_dim": network.DELTA_HEAD,
    "linear_conv_kernel_dim": network.TAPS,
    "rms_norm_eps": network.EPS,
    "max_position_embeddings": CONTEXT,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": network.ROPE_BASE,
        "partial_rotary_factor": network.ROTARY / network.HEAD,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
    "tie_word_embeddings": True,
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
}


def write_checkpoint(folder: Path, weights: network.Weights, tokenizer: str) -> None:
    """`tokenizer` is the text of tokenizer.json."""
    end_of_turn, end_of_text = map(Tokenizer.from_str(tokenizer).token_to_id, (END_OF_TURN, END_OF_TEXT))
    settings = {
        "config.json": CONFIG | {"eos_token_id": end_of_text},
        "generation_config.json": {
            "do_sample": False,
            "eos_token_id": [end_of_turn, end_of_text],
            "pad_token_id": end_of_text,
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": END_OF_TURN,
            "pad_token": END_OF_TEXT,
            "model_max_length": CONTEXT,
            "clean_up_tokenization_spaces": False,
        },
    }
    tensors = {name: np.ascontiguousarray(weight).astype(jnp.bfloat16) for name, weight in weights.items()}
    files = {name: (json.dumps(content, indent=2) + "\n").encode() for name, content in settings.items()} | {
        "tokenizer.json": tokenizer.encode(),
        "chat_template.jinja": TEMPLATE.read_bytes(),
        "model.safetensors": save(tensors, metadata={"format": "pt"}),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():  # renamed into place, so an interrupted save leaves the last one whole
        partial = folder / f"{name}.partial"
        partial.write_bytes(content)
        partial.replace(folder / name)
