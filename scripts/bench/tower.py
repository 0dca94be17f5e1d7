"""An engine with a random vision tower, and transformers' tower with the same weights."""

import json
import shutil
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tokenizers
from PIL import Image

from jgdn.checkpoint.locate import DEMO
from jgdn.common.transfers import EncodeImage
from jgdn.engine.engine import Engine
from jgdn.model.config import ModelConfig
from jgdn.model.vision_config import VisionConfig
from jgdn.text import image_files
from jgdn.text.tags import IMAGE_TAGS
from scripts.bench.text_config import text_config
from scripts.bench.timing import relative_error

_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    f"{{{{ '{''.join(IMAGE_TAGS)}' if 'image' in part else part.text }}}}"
    "{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


@dataclass(frozen=True)
class Comparison:
    error: float  # relative, against transformers in float32
    their_error: float  # of transformers in bfloat16
    seconds: float  # from the host's patches to rows on the device
    their_seconds: float  # from patches that are on the device already


def write_shape(folder: Path, config: ModelConfig, vision: VisionConfig) -> Path:
    """A checkpoint without weights, for `load_format="dummy"`. It has the tokenizer of `demo`, with an image's tags."""
    tokenizer = tokenizers.Tokenizer.from_file(str(DEMO / "tokenizer.json"))
    tokenizer.add_special_tokens(list(IMAGE_TAGS))
    tokenizer.save(str(folder / "tokenizer.json"))
    shutil.copy(DEMO / "tokenizer_config.json", folder)
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    text = text_config(config)
    text["vocab_size"] = max(config.vocab_size, -(-tokenizer.get_vocab_size() // 128) * 128)
    top = {"text_config": text, "vision_config": asdict(vision), "image_token_id": tokenizer.token_to_id(IMAGE_TAGS[1])}
    (folder / "config.json").write_text(json.dumps(top))
    return folder


def screenshot(width: int, height: int, seed: int) -> Image.Image:
    """Flat panels with lines of specks, which take about as long to decode as text does."""
    rng = np.random.default_rng(seed)
    panels = np.asarray(Image.fromarray(rng.integers(256, size=(6, 8, 3), dtype=np.uint8)).resize((width, height), 0))
    specks = (rng.random((height, width, 1)) < 0.1) & (np.arange(height) % 24 < 12)[:, None, None]
    return Image.fromarray(np.where(specks, 255 - panels, panels))


def median_seconds(call: Callable[[], Any], repeats: int = 5) -> float:
    times = []
    for _ in range(repeats + 2):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def compare(engine: Engine, picture: Image.Image) -> Comparison:
    """Runs the tower's own program, so the engine must be idle and must not have read an image yet."""
    import torch
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    runner = engine._loop.runner
    vision, device = runner.shapes.config.vision, "cuda" if jax.default_backend() == "gpu" else "cpu"
    assert vision and not engine.stats().images_encoded
    image = image_files.decode(picture, "the picture", vision)

    def ours() -> Any:
        runner.transfer(EncodeImage(image.patches, (image.rows * image.merge, image.columns * image.merge)))
        return jax.block_until_ready(runner.encoded)

    got, seconds = np.asarray(ours())[: image.tokens], median_seconds(ours)
    settings = ("min_pixels", "max_pixels", "patch_size", "image_mean", "image_std")
    inputs = Qwen2VLImageProcessorPil(**{name: getattr(vision, name) for name in settings})(picture)
    pixels, grid = (torch.tensor(inputs[name], device=device) for name in ("pixel_values", "image_grid_thw"))

    def theirs(model: Any) -> Any:
        with torch.inference_mode():
            rows = model(pixels.to(model.dtype), grid).pooler_output
        torch.get_device_module(device).synchronize()
        return rows

    exact, rounded = (_their_tower(engine, dtype, device) for dtype in (torch.float32, torch.bfloat16))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # the patches go through a convolution
        want, peer = (theirs(model).float().cpu().numpy() for model in (exact, rounded))
    errors = relative_error(got, want), relative_error(peer, want)
    return Comparison(*errors, seconds, median_seconds(lambda: theirs(rounded)))


def _their_tower(engine: Engine, dtype: Any, device: str) -> Any:
    import torch
    import transformers

    runner = engine._loop.runner
    assert runner.shapes.config.vision and runner.tower
    fields: dict[str, Any] = asdict(runner.shapes.config.vision) | {"out_hidden_size": engine.config.hidden_size}
    with torch.device(device):
        model = transformers.AutoModel.from_config(transformers.Qwen3_5VisionConfig(**fields), dtype=dtype).eval()
    params = jax.device_get(runner.tower)
    for name, parameter in model.named_parameters():
        first, *rest = name.split(".")
        values = (
            params[first]["_".join(rest[1:])][int(rest[0])] if first == "blocks" else params["_".join([first, *rest])]
        )
        parameter.data.copy_(torch.from_numpy(values.astype(np.float32)).reshape(parameter.shape))
    return model
