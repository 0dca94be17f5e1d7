"""Write the trained model in the Hugging Face layout."""

import json
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save
from tokenizers import Tokenizer

from jgdn.checkpoint.huggingface import named_tensors
from jgdn.checkpoint.layout import Tree
from scripts.bench.configs import text_config
from scripts.demo.conversations import TEMPLATE
from scripts.demo.corpus import END_OF_TEXT, END_OF_TURN
from scripts.demo.shape import CONFIG


def config_json() -> dict[str, Any]:
    return text_config(CONFIG) | {"architectures": ["Qwen3_5ForCausalLM"]}


def write_checkpoint(folder: Path, weights: Tree, tokenizer: str) -> None:
    """`tokenizer` is the text of tokenizer.json."""
    end_of_turn, end_of_text = map(Tokenizer.from_str(tokenizer).token_to_id, (END_OF_TURN, END_OF_TEXT))
    settings = {
        "config.json": config_json() | {"eos_token_id": end_of_text},
        "generation_config.json": {
            "do_sample": False,
            "eos_token_id": [end_of_turn, end_of_text],
            "pad_token_id": end_of_text,
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": END_OF_TURN,
            "pad_token": END_OF_TEXT,
            "model_max_length": CONFIG.max_position_embeddings,
            "clean_up_tokenization_spaces": False,
        },
    }
    tensors = {
        name: np.ascontiguousarray(weight).astype(jnp.bfloat16)
        for name, weight in named_tensors(CONFIG, weights).items()
    }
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
