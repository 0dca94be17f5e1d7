"""Writes the trained model in the Hugging Face layout, with the built-in model's own settings and template."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save
from tokenizers import Tokenizer

from jgdn.checkpoint.huggingface import named_tensors
from jgdn.checkpoint.locate import DEMO
from jgdn.model.parameter import Params
from scripts.demo.corpus import SPECIAL_TOKENS
from scripts.demo.learning import CONFIG


def write_checkpoint(folder: Path, weights: Params, tokenizer: str) -> None:
    """Writes the whole checkpoint. `tokenizer` is the text of tokenizer.json."""
    new, old = Tokenizer.from_str(tokenizer), Tokenizer.from_file(str(DEMO / "tokenizer.json"))
    assert all(new.token_to_id(t) == old.token_to_id(t) for t in SPECIAL_TOKENS), "the settings name these by id"
    tensors = {
        name: np.ascontiguousarray(weight).astype(jnp.bfloat16)
        for name, weight in named_tensors(CONFIG, weights).items()
    }
    files = {file.name: file.read_bytes() for file in DEMO.iterdir() if file.suffix in (".json", ".jinja")}
    files |= {"tokenizer.json": tokenizer.encode(), "model.safetensors": save(tensors, metadata={"format": "pt"})}
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():  # renamed into place, so an interrupted save leaves the last one whole
        partial = folder / f"{name}.partial"
        partial.write_bytes(content)
        partial.replace(folder / name)
