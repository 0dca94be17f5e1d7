"""What a checkpoint's JSON files say about images and video."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from jgdn.checkpoint.errors import CheckpointError
from jgdn.checkpoint.settings import Fields, Positive, Size, read_json, scopes
from jgdn.errors import RequestError
from jgdn.model.config import ModelConfig
from jgdn.model.vision_config import VideoConfig, VisionConfig

PREPROCESSOR, PROCESSOR = "preprocessor_config.json", "processor_config.json"  # transformers 5 saves the second
VIDEO_PREPROCESSOR = "video_preprocessor_config.json"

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
        video_token_id=top.get("video_token_id", Size, VisionConfig.video_token_id),
        mrope_section=rope.get("mrope_section", tuple[int, int, int], VisionConfig.mrope_section),
    )
    if vision.image_token_id >= config.vocab_size:
        raise top.refuse("image_token_id", f"the vocabulary has {config.vocab_size} tokens")
    if vision.hidden_size % (4 * vision.num_heads):
        raise fields.refuse("num_heads", "a head's size must be a multiple of 4")
    if math.isqrt(vision.num_position_embeddings) ** 2 != vision.num_position_embeddings:
        raise fields.refuse("num_position_embeddings", "it must be a square")
    given = _processor(folder, "image_processor", PREPROCESSOR)
    vision = _with_processing(vision.with_bounds(given.values, str(given.file)), given)
    try:
        return replace(vision, video=_video_config(vision, folder))
    except (CheckpointError, RequestError) as error:  # images do not depend on it
        reason = str(error).replace(f"{folder}/", "").rstrip(".")  # clients read this
        return replace(vision, video=f"This checkpoint's video settings cannot be used: {reason}.")


def _processor(folder: Path, section: str, file: str) -> Fields:
    """A processor's settings, from its section of the joint file or else from its own."""
    for name in (PROCESSOR, file):
        values = read_json(folder / name) if (folder / name).exists() else {}
        if values := Fields(name, values).section(section) if name == PROCESSOR else values:
            break
    return Fields(name, values)


def _video_config(vision: VisionConfig, folder: Path) -> VideoConfig:
    given = _processor(folder, "video_processor", VIDEO_PREPROCESSOR)
    given.require({"resample": (3,)})
    if _with_processing(vision, given) != replace(vision, resample=given.values.get("resample", vision.resample)):
        raise CheckpointError(f"{given.file}: pixels must be rescaled and normalised as an image's are")
    video = VideoConfig().with_settings(given.values, str(given.file))
    return replace(video, do_sample_frames=None) if video.do_sample_frames else video  # the default, written out


def _with_processing(vision: VisionConfig, given: Fields) -> VisionConfig:
    given.require({"do_resize": (True,)})
    vision = replace(
        vision,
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
