"""What a checkpoint's JSON files say about images."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from jgdn.checkpoint.settings import Fields, Positive, Size, read_json, scopes
from jgdn.model.config import ModelConfig
from jgdn.model.vision_config import VisionConfig

PREPROCESSOR, PROCESSOR = "preprocessor_config.json", "processor_config.json"  # transformers 5 saves the second

_SIZES = (
    *("depth", "hidden_size", "intermediate_size", "num_heads", "num_position_embeddings"),
    *("patch_size", "temporal_patch_size", "spatial_merge_size"),
)


def read_vision_config(folder: Path, config: ModelConfig, overrides: Mapping[str, Any] | None) -> VisionConfig | None:
    """None for a text-only model. What the files leave out is as in the published models."""
    top, text = scopes(folder, overrides)
    if not (section := top.section("vision_config")):
        return None
    fields = Fields(top.file, section)
    fixed = {"hidden_act": ("gelu_pytorch_tanh",), "in_channels": (3,), "deepstack_visual_indexes": ([],)}
    fields.require({**fixed, "out_hidden_size": (config.hidden_size,)})
    rope = Fields(top.file, text.section("rope_parameters"), text.section("rope_scaling"))
    sizes: dict[str, Any] = {name: fields.get(name, Size, getattr(VisionConfig, name)) for name in _SIZES}
    vision = VisionConfig(
        **sizes,
        image_token_id=top.get("image_token_id", Size, VisionConfig.image_token_id),
        mrope_section=rope.get("mrope_section", tuple[int, int, int], VisionConfig.mrope_section),
    )
    if vision.image_token_id >= config.vocab_size:
        raise top.refuse("image_token_id", f"the vocabulary has {config.vocab_size} tokens")
    if vision.hidden_size % (4 * vision.num_heads):
        raise fields.refuse("num_heads", "a head's size must be a multiple of 4")
    if math.isqrt(vision.num_position_embeddings) ** 2 != vision.num_position_embeddings:
        raise fields.refuse("num_position_embeddings", "it must be a square")
    return _with_processor(vision, folder)


def _with_processor(vision: VisionConfig, folder: Path) -> VisionConfig:
    newer, older = (read_json(folder / name) if (folder / name).exists() else {} for name in (PROCESSOR, PREPROCESSOR))
    nested = Fields(PROCESSOR, newer).section("image_processor")
    given = Fields(PROCESSOR, nested) if nested else Fields(PREPROCESSOR, older)
    given.require({"do_resize": (True,)})
    vision = replace(
        vision.with_bounds(given.values, str(given.file)),
        resample=given.get("resample", Literal[0, 1, 2, 3, 4, 5], vision.resample),
        rescale_factor=given.get("rescale_factor", Positive, vision.rescale_factor),
        image_mean=given.get("image_mean", tuple[float, float, float], vision.image_mean),
        image_std=given.get("image_std", tuple[Positive, Positive, Positive], vision.image_std),
    )
    if not given.get("do_rescale", bool, True):
        vision = replace(vision, rescale_factor=1.0)
    if not given.get("do_normalize", bool, True):
        vision = replace(vision, image_mean=(0.0, 0.0, 0.0), image_std=(1.0, 1.0, 1.0))
    return vision
