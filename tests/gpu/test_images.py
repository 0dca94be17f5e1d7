"""The tower in bfloat16 against transformers'. The small case runs anywhere, and keeps this test in working order."""

import shutil
from dataclasses import replace

import pytest

import jgdn
from jgdn.model.config import SHAPES, interleave_layers
from jgdn.model.vision_config import VisionConfig
from scripts.bench import images
from scripts.bench.__main__ import main as bench

torch = pytest.importorskip("torch")
OPTIONS = {"load_format": "dummy", "dtype": "bfloat16", "max_num_seqs": 1, "max_model_len": 4096}


def check(row):
    print(f"\n{row}")
    assert 0 < row["Error"] <= row["transformers' error"] < 0.1


@pytest.mark.slow
def test_a_small_tower_is_as_close_to_float32_as_transformers(monkeypatch):
    monkeypatch.setattr(images, "TOWER", VisionConfig(depth=2, hidden_size=144, intermediate_size=200, num_heads=2))
    monkeypatch.setattr(images, "SIZE", (320, 240))
    flags = "--shape demo --kernels auto --no-warmup --num-speculative-tokens 0 --max-num-batched-tokens 128"
    tower, first_token, step = bench(["images", *flags.split()])
    check(tower)
    assert first_token["Prompt tokens"] > 70 and min(step.values()) > 0


@pytest.mark.skipif(not shutil.which("nvidia-smi") or not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("kernels", ["pallas", "portable"])
def test_the_27b_tower_is_as_close_to_float32_as_transformers(tmp_path, kernels):
    config = replace(SHAPES["27B"], layer_types=interleave_layers(4), vocab_size=16_384)
    folder = images.write_shape(tmp_path, config, VisionConfig())
    with jgdn.Engine(
        folder,
        kernels=kernels,
        num_speculative_tokens=0,
        num_gpu_blocks_override=128,
        gpu_memory_utilization=0.2,
        **OPTIONS,
    ) as engine:
        check(images.compare(engine, images.screenshot(1920, 1080, seed=0)))
        assert images.first_token(engine, (1920, 1080))["Prompt tokens"] > 2040
        assert "xla" not in engine.backend and engine.stats().compilations_after_ready == 0
