"""Videos to ask about, and what transformers' own processor makes of them."""

import contextlib
import io
from types import SimpleNamespace
from unittest import mock

import av
import numpy as np

from tests.pictures import SETTINGS, VIDEO_SETTINGS, picture


def frames(count, width=70, height=50):
    """Each has a colour of its own, so that a wrong frame shows."""
    return [picture(width, height, seed) for seed in range(count)]


def encoded(pictures, format="mp4", codec="libx264", fps=10, rotation=0, **options):
    with av.open(file := io.BytesIO(), "w", format, options=options) as container:
        stream = container.add_stream(codec, fps, width=pictures[0].width, height=pictures[0].height)
        stream.pix_fmt = {"gif": "rgb8", "mjpeg": "yuvj420p"}.get(codec, "yuv420p")
        if rotation:
            stream.set_display_rotation(rotation)
        for each in [*map(av.VideoFrame.from_image, pictures), None]:
            container.mux(stream.encode(each))
    return file.getvalue()


def watching(*videos, text="What happens?"):
    return [{"role": "user", "content": ["See:", *({"type": "video", "video": each} for each in videos), text]}]


@contextlib.contextmanager
def _without_torchvision():
    """The processor calls three of torchvision's functions. These do what they do to RGB bytes on a CPU."""
    import torch
    from transformers import image_processing_backends, video_processing_utils

    functions = SimpleNamespace(
        InterpolationMode=SimpleNamespace(LANCZOS="lanczos"),
        resize=lambda x, size, interpolation, antialias: torch.nn.functional.interpolate(
            x.flatten(0, 1), size, mode=interpolation, antialias=antialias
        ).unflatten(0, x.shape[:2]),
        normalize=lambda x, mean, std, inplace: (x - mean[:, None, None]) / std[:, None, None],
        grayscale_to_rgb=lambda x: x,
    )
    with (
        mock.patch.multiple(image_processing_backends, create=True, tvF=functions),
        mock.patch.multiple(image_processing_backends, create=True, pil_torch_interpolation_mapping={3: "bicubic"}),
        mock.patch.multiple(video_processing_utils, create=True, tvF=functions),
    ):
        yield


def processed(folder, messages, **settings):
    """The ids and pixels that `Qwen3VLProcessor` gives for a chat. Files are read by transformers' PyAV loader."""
    from transformers import AutoTokenizer
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
    from transformers.models.qwen3_vl.processing_qwen3_vl import Qwen3VLProcessor
    from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor
    from transformers.video_utils import load_video

    class FromFiles(Qwen3VLVideoProcessor):
        def fetch_videos(self, paths, sample_indices_fn):
            return zip(
                *(load_video(p, backend="pyav", sample_indices_fn=sample_indices_fn) for p in paths), strict=True
            )

    tokenizer = AutoTokenizer.from_pretrained(folder)
    own = VIDEO_SETTINGS | {"max_frames": settings.pop("max_frames", 768)}  # a call's would be ignored
    with mock.patch.object(Qwen3VLProcessor, "check_argument_for_proper_class"):
        processor = Qwen3VLProcessor(Qwen2VLImageProcessorPil(**SETTINGS), tokenizer, FromFiles(**own))
    parts = [{"text": part} if isinstance(part, str) else part for part in messages[0]["content"]]
    text = tokenizer.apply_chat_template([messages[0] | {"content": parts}], tokenize=False, add_generation_prompt=True)
    images = [part["image"] for part in parts if "image" in part]
    videos = [np.stack(v) if isinstance(v := part["video"], list) else str(v) for part in parts if "video" in part]
    with _without_torchvision():
        found = processor(
            text=[text], images=images or None, videos=videos, videos_kwargs=settings, return_tensors="pt"
        )
    return found["input_ids"][0].tolist(), {
        k: v.numpy() for k, v in found.items() if k.startswith("pixel") or "grid" in k
    }
