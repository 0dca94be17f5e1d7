"""A card that another process is using too."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

import jgdn
from jgdn.model.config import SHAPES, interleave_layers

HELD = 30 << 30


def fill_the_card_and_generate():
    SHAPES["0.8B"] = replace(SHAPES["0.8B"], layer_types=interleave_layers(4), max_position_embeddings=2**20)
    with jgdn.Engine("0.8B", load_format="dummy", kernels="xla", num_speculative_tokens=0, warmup=False) as engine:
        assert len(engine.generate([1, 2, 3], max_tokens=5, ignore_eos=True).token_ids) == 5
        print(engine._memory.pages * engine._memory.page_size)


def test_the_defaults_take_what_is_free_and_no_more(gpu):
    torch = pytest.importorskip("torch")
    held = torch.empty(HELD, dtype=torch.uint8, device="cuda")
    free, _ = torch.cuda.mem_get_info()
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}
    done = subprocess.run([sys.executable, "-m", __name__], env=environment, capture_output=True, text=True)
    del held
    torch.cuda.empty_cache()
    print(f"\n{free / 2**30:.1f} GiB free; KV pages take {done.stdout}{done.stderr}")
    assert done.returncode == 0 and "Other programs hold part of the GPU" in done.stderr
    assert "memory" not in done.stderr.lower() and 0.6 * free < int(done.stdout) < free


if __name__ == "__main__":
    fill_the_card_and_generate()
