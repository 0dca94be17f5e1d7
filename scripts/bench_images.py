"""Times an image on random weights: the tower against transformers', the first token, and the cost to text.

python -m scripts.bench_images            # the 27B shape, on a GPU with PyTorch
python -m scripts.bench_images --small    # `demo` with a small tower, on anything
"""

import argparse
import io
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that it also runs as a file

from jgdn.checkpoint import open_checkpoint
from jgdn.engine.engine import Engine
from jgdn.model.config import SHAPES
from jgdn.model.vision_config import VisionConfig
from scripts.bench import measure, timing, tower

SMALL = VisionConfig(depth=2, hidden_size=144, intermediate_size=200, num_heads=2)
REPEATS = 5


def first_token_seconds(engine: Engine, size: tuple[int, int]) -> tuple[float, int]:
    """From a PNG file and a short question, and the prompt's tokens. Each image is new, so nothing is cached."""
    files, lengths = [io.BytesIO() for _ in range(REPEATS + 2)], []
    for seed, file in enumerate(files):
        tower.screenshot(*size, seed).save(file, "PNG")

    def ask() -> None:
        content = [{"type": "image", "image": files.pop().getvalue()}, "What does the error say?"]
        usage = engine.generate([{"role": "user", "content": content}], max_tokens=1, **measure.SAMPLING).usage
        assert not usage.cached_tokens
        lengths.append(usage.prompt_tokens)

    return tower.median_seconds(ask, REPEATS), lengths[0]


def step_seconds(engine: Engine) -> float:
    with measure.decoding(engine, rows=1, context=128) as updates:
        return measure.step_seconds(engine, updates, rows=1)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true", help="only to show that this script runs")
    parser.add_argument("--quantization", help="of the text model")
    args = parser.parse_args(argv)
    config, vision, size = SHAPES["27B"], VisionConfig(), (1920, 1080)
    options: dict[str, Any] = {"load_format": "dummy", "quantization": args.quantization, "dtype": "bfloat16"}
    options |= {"max_num_seqs": 1, "max_model_len": 8192, "gpu_memory_utilization": 0.85}  # PyTorch needs the rest
    if args.small:
        config, vision, size = open_checkpoint("demo").config, SMALL, (320, 240)
        options |= {"num_speculative_tokens": 0, "max_num_batched_tokens": 128, "warmup": False}

    with tempfile.TemporaryDirectory() as name:
        folder = tower.write_shape(Path(name), config, vision)
        with Engine(folder, **options) as engine:
            print(f"{timing.card()}, kernels: {engine.backend}, an image of {size[0]} × {size[1]}")
            both = tower.compare(engine, tower.screenshot(*size, seed=100))
            print(f"error against float32: {both.error:.4f}, transformers in bfloat16 {both.their_error:.4f}")
            if not both.error < 2 * both.their_error:
                raise AssertionError("the tower's answer is wrong, so it is not worth timing")
            _report("tower", both.seconds, "transformers", both.their_seconds)
            seconds, tokens = first_token_seconds(engine, size)
            _report("first token", seconds, f"{tokens} tokens of text", measure.prefill_seconds(engine, tokens))
            loaded = step_seconds(engine)
        with Engine(folder, language_model_only=True, **options) as engine:
            _report("decode step", loaded, "without the tower", step_seconds(engine))


def _report(what: str, seconds: float, other: str, its_seconds: float) -> None:
    print(f"{what}: {seconds * 1e3:.2f} ms, {other} {its_seconds * 1e3:.2f} ms, ratio {seconds / its_seconds:.2f}")


if __name__ == "__main__":
    main()
