"""What fits a card of 24 GiB. JAX takes its share of a card once, so each model gets a process."""

import os
import subprocess
import sys

import pytest

import jgdn
from jgdn.engine.options import Options
from jgdn.model.config import SHAPES
from jgdn.model.vision_config import VisionConfig
from scripts.bench import images
from tests.engine.driver import prompt_of

CARD = 24 * 1024  # MiB


def ask_the_driver(query):
    lines = subprocess.check_output(["nvidia-smi", query, "--format=csv,noheader,nounits"], text=True).splitlines()
    return [list(map(int, line.split(","))) for line in lines]


def serve_a_long_prompt_and_an_image(folder):
    share = Options().gpu_memory_utilization * CARD / ask_the_driver("--query-gpu=memory.total")[0][0]
    with jgdn.Engine(folder, load_format="dummy", quantization="int4", gpu_memory_utilization=share) as engine:
        reply = engine.generate(prompt_of(32_768), max_tokens=50, ignore_eos=True)
        content = [{"type": "image", "image": images.screenshot(1920, 1080, seed=0)}]
        engine.generate([{"role": "user", "content": content}], max_tokens=1)
        held = dict(ask_the_driver("--query-compute-apps=pid,used_memory"))[os.getpid()]
        print(f"{engine.max_num_seqs} requests, {engine.max_model_len} tokens, {held} MiB in all")
        assert len(reply.token_ids) == 50 and engine.stats().images_encoded == 1 and held < CARD
        assert engine.backend == "pallas" and engine.num_speculative_tokens > 2


@pytest.mark.parametrize("shape", ["27B", "35B-A3B"])
def test_int4_serves_32768_tokens_on_the_defaults(gpu, shape, tmp_path):
    folder = images.write_shape(tmp_path, SHAPES[shape], VisionConfig())
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}
    subprocess.run([sys.executable, "-m", __name__, folder], env=environment, check=True)


if __name__ == "__main__":
    serve_a_long_prompt_and_an_image(sys.argv[1])
