"""Small multimodal checkpoints that transformers saves, and its answers on them."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests import torch_reference
from tests.checkpoints import text_config
from tests.pictures import END, PAD, SETTINGS, START, VIDEO_PAD, add_image_files

_VISION = {"depth": 2, "hidden_size": 40, "intermediate_size": 56, "num_heads": 2, "num_position_embeddings": 25}
# Every pair turns fast enough to matter, and the last turns by time because the width's section has run out.
_ROPE = {"rope_type": "default", "rope_theta": 100, "partial_rotary_factor": 0.375, "mrope_section": [3, 2, 1]}


def build(moe=False, **shape):
    text = text_config(moe=moe, rope_parameters=_ROPE, num_hidden_layers=2, full_attention_interval=2) | shape
    model_type = text.pop("model_type").removesuffix("_text")
    vision = {**_VISION, "patch_size": 4, "out_hidden_size": text["hidden_size"]}
    ids = {"image_token_id": PAD, "vision_start_token_id": START, "vision_end_token_id": END}
    ids["video_token_id"] = VIDEO_PAD
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision, **ids)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    torch_reference.randomise(model, seed=0)
    model.model.visual.patch_embed.proj.weight.data /= 5  # its last axis is not its whole input
    return model


def save(model, folder: Path, head=None) -> Path:
    torch_reference.save(model, folder, head)
    add_image_files(folder, SETTINGS)
    return folder


def inputs(messages, **bounds):
    """What transformers' model takes for a chat of `user` messages and text, made without jgdn."""
    processor, ids, images = Qwen2VLImageProcessorPil(**json.loads(json.dumps(SETTINGS)), **bounds), [], []
    for message in messages:
        ids += [257, *f"{message['role']}\n".encode()]
        for part in [message["content"]] if isinstance(message["content"], str) else message["content"]:
            if isinstance(part, str):
                ids += part.encode()
            else:
                images.append(part["image"])
                ids += [START, *[PAD] * (int(processor(images[-1])["image_grid_thw"].prod()) // 4), END]
        ids += [258, *b"\n"]
    return [*ids, 257, *b"assistant\n"], dict(processor(images, return_tensors="np"))


def arguments(prompt, pixels, reply=()):
    ids = torch.tensor([[*prompt, *reply]])
    kinds = ((ids == PAD) + 2 * (ids == VIDEO_PAD)) * (torch.arange(ids.shape[1]) < len(prompt))
    assert PAD not in reply, "transformers would take it for an image's"
    return {"input_ids": ids, "mm_token_type_ids": kinds.int(), **{k: torch.tensor(v) for k, v in pixels.items()}}


def logprobs(model, prompt, pixels, reply=()):
    """[tokens, vocab]"""
    return model(**arguments(prompt, pixels, reply), use_cache=False).logits[0].log_softmax(-1).numpy()


def draft_logits(model, head, prompt, pixels, reply, drafts):
    """[drafts, vocab], as `MTPHead.draft_logits`. The head reads the tower's rows, and turns as the model does."""
    seen, target = {}, model.model.language_model
    hook = target.register_forward_pre_hook(lambda _, __, given: seen.update(given), with_kwargs=True)
    hidden = model.model(**arguments(prompt, pixels, [*reply, *drafts]), use_cache=False).last_hidden_state
    hook.remove()
    hidden, rows = hidden[:, : len(prompt) + len(reply) - 1], []
    for _ in drafts:
        length = hidden.shape[1]
        following = head.pre_fc_norm_embedding(seen["inputs_embeds"][:, 1 : length + 1])
        x = head.fc(torch.cat([following, head.pre_fc_norm_hidden(hidden)], dim=-1))
        turns = target.rotary_emb(x, seen["position_ids"][-3:, :, :length])
        causal = torch.full((length, length), -torch.inf).triu(1)[None, None]
        last = head.norm(head.layers[0](x, position_embeddings=turns, attention_mask=causal))[:, -1:]
        rows.append(model.lm_head(last)[0, 0].numpy())
        hidden = torch.cat([hidden, last], dim=1)
    return np.stack(rows)
