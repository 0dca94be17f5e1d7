"""The tower in bfloat16 against transformers'. The small case runs anywhere, and keeps this test in working order."""

import shutil
from dataclasses import replace

import pytest

import jgdn
from jgdn.checkpoint import open_checkpoint
from jgdn.model.config import SHAPES, interleave_layers
from jgdn.model.vision_config import VisionConfig
from scripts import bench_images
from scripts.bench import tower

torch = pytest.importorskip("torch")
OPTIONS = {"load_format": "dummy", "dtype": "bfloat16", "max_num_seqs": 1, "max_model_len": 4096}


def compared(engine, size):
    both = tower.compare(engine, tower.screenshot(*size, seed=0))
    print(f"\n{both}")
    assert 0 < both.error <= both.their_error < 0.1


@pytest.mark.slow
def test_a_small_tower_is_as_close_to_float32_as_transformers(tmp_path):
    folder = tower.write_shape(tmp_path, open_checkpoint("demo").config, bench_images.SMALL)
    with jgdn.Engine(folder, warmup=False, num_speculative_tokens=0, **OPTIONS) as engine:
        compared(engine, (320, 240))


@pytest.mark.skipif(not shutil.which("nvidia-smi") or not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("kernels", ["pallas", "portable"])
def test_the_27b_tower_is_as_close_to_float32_as_transformers(tmp_path, kernels):
    config = replace(SHAPES["27B"], layer_types=interleave_layers(4), vocab_size=16_384)
    folder = tower.write_shape(tmp_path, config, VisionConfig())
    with jgdn.Engine(
        folder,
        kernels=kernels,
        num_speculative_tokens=0,
        num_gpu_blocks_override=128,
        gpu_memory_utilization=0.2,
        **OPTIONS,
    ) as engine:
        compared(engine, (1920, 1080))
        assert bench_images.first_token_seconds(engine, (1920, 1080))[1] > 2040
        assert "xla" not in engine.backend and engine.stats().compilations_after_ready == 0
