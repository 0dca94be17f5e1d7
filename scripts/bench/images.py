"""Times an image on random weights: the vision tower beside transformers', the first token, and the cost to text."""

import argparse
import io
import json
import shutil
import statistics
import tempfile
import timeit
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tokenizers
from PIL import Image

from jgdn.checkpoint import open_checkpoint
from jgdn.checkpoint.locate import DEMO
from jgdn.engine.engine import Engine
from jgdn.model.config import ModelConfig
from jgdn.model.vision_config import VisionConfig
from jgdn.text import image_files
from jgdn.text.tags import IMAGE_TAGS
from scripts.bench import Row, measure
from scripts.bench.configs import text_config
from scripts.bench.timing import relative_error

TOWER, SIZE, REPEATS = VisionConfig(), (1920, 1080), 7
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    f"{{{{ '{''.join(IMAGE_TAGS)}' if 'image' in part else part.text }}}}"
    "{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def write_shape(folder: Path, config: ModelConfig, vision: VisionConfig) -> Path:
    """Writes a checkpoint with no weights, for `load_format="dummy"`. It has `demo`'s tokenizer, with image tags."""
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


def _median_ms(call: Callable[[], Any]) -> float:
    return statistics.median(timeit.repeat(call, number=1, repeat=REPEATS)[2:]) * 1e3


def compare(engine: Engine, picture: Image.Image) -> Row:
    """The tower's time and error against float32, and those of transformers in bfloat16, for a new, idle engine.

    jgdn's time includes copying the patches to the device, and that of transformers does not.
    """
    import torch
    from transformers import AutoModel, Qwen3_5VisionConfig
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    runner = engine._loop.runner
    vision, device = runner.shapes.config.vision, "cuda" if jax.default_backend() == "gpu" else "cpu"
    assert vision and runner.tower and not engine.stats().images_encoded
    image = image_files.decode(picture, "the picture", vision)

    def ours() -> Any:
        runner.transfer(image.transfer())
        return jax.block_until_ready(runner.encoded)

    got, milliseconds = np.asarray(ours())[: image.tokens], _median_ms(ours)
    settings = ("min_pixels", "max_pixels", "patch_size", "image_mean", "image_std")
    inputs = Qwen2VLImageProcessorPil(**{name: getattr(vision, name) for name in settings})(picture)
    pixels, grid = (torch.tensor(inputs[name], device=device) for name in ("pixel_values", "image_grid_thw"))

    config = Qwen3_5VisionConfig(**asdict(vision), out_hidden_size=engine.config.hidden_size)
    with torch.device(device):
        exact, rounded = (
            AutoModel.from_config(config, dtype=dtype).eval() for dtype in (torch.float32, torch.bfloat16)
        )
    params = jax.device_get(runner.tower)
    for name, parameter in (*exact.named_parameters(), *rounded.named_parameters()):
        top, *rest = name.split(".")
        values = params[top]["_".join(rest[1:])][int(rest[0])] if top == "blocks" else params[name.replace(".", "_")]
        parameter.data.copy_(torch.from_numpy(values.astype(np.float32)).reshape(parameter.shape))

    @torch.inference_mode()
    def theirs(model: Any) -> Any:
        rows = model(pixels.to(model.dtype), grid).pooler_output
        torch.get_device_module(device).synchronize()
        return rows

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # the patches go through a convolution
        want, peer = (theirs(model).float().cpu().numpy() for model in (exact, rounded))
    errors = {"Error": relative_error(got, want), "transformers' error": relative_error(peer, want)}
    return {"Tower, ms": milliseconds, "transformers, ms": _median_ms(lambda: theirs(rounded))} | errors


def first_token(engine: Engine, size: tuple[int, int]) -> Row:
    """The time to first token for a PNG file and a short question. Each image is new, so nothing is cached."""
    files, usages = [io.BytesIO() for _ in range(REPEATS)], []
    for seed, file in enumerate(files):
        screenshot(*size, seed).save(file, "PNG")

    def ask() -> None:
        content = [{"type": "image", "image": files.pop().getvalue()}, "What does the error say?"]
        usages.append(engine.generate([{"role": "user", "content": content}], max_tokens=1, **measure.SAMPLING).usage)
        assert not usages[-1].cached_tokens

    row = {"First token, ms": _median_ms(ask), "Prompt tokens": usages[0].prompt_tokens}
    return row | {"As many of text, ms": measure.prefill_seconds(engine, usages[0].prompt_tokens) * 1e3}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sizes = {"max_num_seqs": 1, "max_model_len": 8192, "gpu_memory_utilization": 0.85}  # PyTorch needs the rest
    measure.add_engine_arguments(parser, dtype="bfloat16", **sizes)


def run(args: argparse.Namespace) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        args.shape = write_shape(Path(folder), open_checkpoint(args.shape, load_format="dummy").config, TOWER)
        with measure.start(args) as engine:
            yield (row := compare(engine, screenshot(*SIZE, seed=100)))
            assert row["Error"] < 2 * row["transformers' error"], "a wrong answer is not worth timing"
            yield first_token(engine, SIZE)
            loaded = measure.step_seconds(engine, 1, 128)
        with measure.start(args, language_model_only=True) as engine:
            yield {"Decode step, ms": loaded * 1e3, "Without the tower, ms": measure.step_seconds(engine, 1, 128) * 1e3}
