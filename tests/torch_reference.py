"""Checkpoints that transformers saves, and the MTP head, which transformers leaves out, from its own decoder layer."""

import copy
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

from tests.checkpoints import random_tensor, text_config, write_tokenizer

_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_position_embeddings": 4}
_ROPE = {"rope_type": "default", "rope_theta": 10_000, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}


def randomise(module: torch.nn.Module, seed: int) -> None:
    """transformers starts every norm at its neutral value, which would hide a missing `1 +` or a swapped pair."""
    rng = np.random.default_rng(seed)
    for name, parameter in module.named_parameters():
        if parameter.numel() > 2**20:  # NumPy would take minutes at real widths
            generator = torch.Generator(parameter.device).manual_seed(int(rng.integers(2**31)))
            parameter.data.normal_(0, parameter.shape[-1] ** -0.5, generator=generator)
        else:
            parameter.data.copy_(torch.from_numpy(random_tensor(name, tuple(parameter.shape), rng)))
    module.eval().requires_grad_(False)


def build(model_type: str, *, tied: bool = False, rope: dict[str, Any] | None = None) -> Any:
    text = text_config(moe=model_type not in ("qwen3_5", "qwen3_5_text"), tie_word_embeddings=tied)
    text["rope_parameters"] = {**_ROPE, **(rope or {})}
    del text["model_type"]
    if model_type in ("qwen3_5", "qwen3_5_moe"):
        vision = {**_VISION, "out_hidden_size": text["hidden_size"]}
        config = transformers.AutoConfig.for_model(
            model_type, text_config=text, vision_config=vision, tie_word_embeddings=tied
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **text))
    randomise(model, seed=0)
    return model


def save(model: Any, folder: Path, head: "MTPHead | None" = None, **how: Any) -> Path:
    model.save_pretrained(folder, **how)
    write_tokenizer(folder)
    if head is not None:
        tensors = {f"mtp.{name}": tensor for name, tensor in head.state_dict().items()}
        save_file(tensors, folder / "mtp.safetensors")
        if (index := folder / "model.safetensors.index.json").exists():
            content = json.loads(index.read_text())
            content["weight_map"] |= dict.fromkeys(tensors, "mtp.safetensors")
            index.write_text(json.dumps(content))
    return folder


def text_model(model: Any) -> Any:
    return getattr(model.model, "language_model", model.model)


def logits(model: Any, tokens: list[int]) -> np.ndarray:
    """[tokens, vocab]"""
    return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].numpy()


class MTPHead(torch.nn.Module):
    """Keeps no cache: each draft runs over the whole sequence, so there is nothing to roll back or to get wrong."""

    def __init__(self, model: Any):
        super().__init__()
        target = text_model(model)
        width = target.config.hidden_size
        self.fc = torch.nn.Linear(2 * width, width, bias=False)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (copy.deepcopy(target.norm) for _ in range(3))
        attention_layer = target.layers[target.config.layer_types.index("full_attention")]
        self.layers = torch.nn.ModuleList([copy.deepcopy(attention_layer)])
        randomise(self, seed=1)

    def draft_logits(self, model: Any, known: list[int], drafts: list[int]) -> np.ndarray:
        """[drafts, vocab]: the logits that each of `drafts` was to be chosen from, given those before it."""
        target = text_model(model)
        hidden = target(input_ids=torch.tensor([known[:-1]]), use_cache=False).last_hidden_state  # after the final norm
        following, rows = known[1:], []
        for draft in drafts:
            embedded = self.pre_fc_norm_embedding(target.embed_tokens(torch.tensor([following])))
            x = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(hidden)], dim=-1))
            length = len(following)
            positions = torch.arange(length)[None]
            if model.config.model_type != "qwen3_next":
                positions = positions.expand(3, 1, length)  # time, height and width, which are equal for text
            causal = torch.full((length, length), -torch.inf).triu(1)[None, None]
            x = self.layers[0](x, position_embeddings=target.rotary_emb(x, positions), attention_mask=causal)
            last = self.norm(x)[:, -1:]
            rows.append(model.lm_head(last)[0, 0].numpy())
            hidden, following = torch.cat([hidden, last], dim=1), [*following, draft]
        return np.stack(rows)
