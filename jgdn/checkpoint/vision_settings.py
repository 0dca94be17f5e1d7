"""What a checkpoint's JSON files say about images."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from jgdn.checkpoint.errors import CheckpointError
from jgdn.checkpoint.settings import Fields, read_json, scopes
from jgdn.errors import validate
from jgdn.model.config import ModelConfig
from jgdn.model.vision_config import VisionConfig

PREPROCESSOR, PROCESSOR = "preprocessor_config.json", "processor_config.json"  # transformers 5 saves the second

_SIZES = (
    *("depth", "hidden_size", "intermediate_size", "num_heads", "num_position_embeddings"),
    *("patch_size", "temporal_patch_size", "spatial_merge_size"),
)
_Positive = Annotated[float, Meta(gt=0)]


class _Processor(Struct):
    resample: Literal[0, 1, 2, 3, 4, 5] = 3
    do_resize: bool = True
    do_rescale: bool = True
    do_normalize: bool = True
    rescale_factor: _Positive = VisionConfig.rescale_factor
    image_mean: tuple[float, float, float] = VisionConfig.image_mean
    image_std: tuple[_Positive, _Positive, _Positive] = VisionConfig.image_std


def read_vision_config(folder: Path, config: ModelConfig, overrides: Mapping[str, Any] | None) -> VisionConfig | None:
    """None for a text-only model. What the files leave out is as in the published models."""
    top, text = scopes(folder, overrides)
    if not (section := top.section("vision_config")):
        return None
    fields = Fields(top.file, section)
    fixed = {"hidden_act": ("gelu_pytorch_tanh",), "in_channels": (3,), "deepstack_visual_indexes": ([],)}
    fields.require({**fixed, "out_hidden_size": (config.hidden_size,)})
    rope = {**text.section("rope_parameters"), **text.section("rope_scaling")}
    sizes: dict[str, Any] = {name: fields.size(name, getattr(VisionConfig, name)) for name in _SIZES}
    vision = VisionConfig(
        **sizes,
        image_token_id=top.size("image_token_id", VisionConfig.image_token_id),
        mrope_section=validate(
            rope.get("mrope_section", VisionConfig.mrope_section), tuple[int, int, int], "mrope_section"
        ),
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
    name, values = (PROCESSOR, newer["image_processor"]) if "image_processor" in newer else (PREPROCESSOR, older)
    values = {key: value for key, value in validate(values, dict, name).items() if value is not None}
    given: _Processor = validate(values, _Processor, name)
    if not given.do_resize:
        raise CheckpointError(f"{name}: do_resize is false; jgdn supports only true")
    return replace(
        vision.with_bounds(values, name),
        resample=given.resample,
        rescale_factor=given.rescale_factor if given.do_rescale else 1.0,
        image_mean=given.image_mean if given.do_normalize else (0.0, 0.0, 0.0),
        image_std=given.image_std if given.do_normalize else (1.0, 1.0, 1.0),
    )
