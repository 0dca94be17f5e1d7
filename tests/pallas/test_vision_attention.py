from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgdn.checkpoint.vision import Tower
from jgdn.common.table import Bucket
from jgdn.device.tower import image_buckets, working_bytes
from jgdn.model.config import SHAPES
from jgdn.model.sharding import make_mesh
from jgdn.model.vision_config import VisionConfig
from jgdn.pallas import vision_attention as module
from jgdn.pallas.cards import H100, Card
from jgdn.pallas.kernels import Kernels
from jgdn.pallas.vision_attention import vision_attention, vision_attention_reference
from tests.device.shapes import abstract_programs
from tests.pallas.conftest import kernel_runner, needs_mosaic, portable, relative_error, start_up_error, unmet

HOPPER, PORTABLE = (candidate.run for candidate in vision_attention.candidates)
KERNELS = pytest.mark.parametrize("kernel", [HOPPER, portable(PORTABLE)], ids=["hopper", "portable"])


def case(patches, heads, d, length, dtype):
    """The padding's keys and values are so large that any share of them would show."""
    q, k, v = np.random.default_rng(length).normal(size=(3, patches, heads, d)) * np.reshape([2, 2, 1], (3, 1, 1, 1))
    k[length:], v[length:] = 30 * k[length:], 1e4
    q, k, v = (x.astype(dtype) for x in (q, k, v))
    real = [x[:length].astype(np.float64) for x in (q, k, v)]
    weights = np.exp(np.einsum("qhd,khd->hqk", *real[:2]) * d**-0.5)
    want = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), real[2])
    return (q, k, v, np.array([length], np.int32)), want


def test_reference_matches_dense_attention(monkeypatch):
    monkeypatch.setattr(module, "SCORES", 7 * 3 * 40)  # passes of 7 queries, and a remainder
    arguments, want = case(40, 3, 12, 29, np.float32)
    assert relative_error(vision_attention_reference(*arguments)[:29], want) < 1e-5


@needs_mosaic
@KERNELS
@pytest.mark.parametrize("d", [72, pytest.param(64, marks=pytest.mark.slow)])
def test_kernel_matches_dense_attention(kernel, d):
    run = kernel_runner(kernel)
    for length in (4, 64, 132, 256):
        arguments, want = case(256, 2, d, length, jnp.bfloat16)
        got = run(*arguments).astype(np.float32)
        assert relative_error(got[:length], want) < 5e-3 and np.isfinite(got).all()


@needs_mosaic
@pytest.mark.slow
def test_the_start_up_check_passes_and_would_find_padding_that_is_seen():
    x, length = jax.ShapeDtypeStruct((1024, 1, 72), jnp.bfloat16), jax.ShapeDtypeStruct((1,), jnp.int32)
    assert start_up_error(vision_attention, x, x, x, length) < vision_attention.tolerance / 2

    def careless(q, k, v, length):
        return vision_attention_reference(q, k, v, -(-length // 64) * 64)

    assert vision_attention.error(careless, x, x, x, length) > vision_attention.tolerance
    assert "heads of at most" in unmet(vision_attention, x.update(shape=(1024, 1, 128)))


def largest_program(devices=1):
    tower, mesh = (
        Tower(replace(SHAPES["27B"], layer_types=SHAPES["27B"].layer_types[:4], vision=VisionConfig())),
        make_mesh(devices),
    )
    whole = jax.NamedSharding(mesh, jax.P())
    params = jax.tree.map(lambda leaf: leaf.update(sharding=whole), tower.abstract(jnp.bfloat16))
    sizes = image_buckets(tower.vision.most_tokens, cpu=False)
    programs = abstract_programs(tower.config, [Bucket(128, 1, True, 1)], mesh=mesh, tower=params, image_sizes=sizes)
    assert sizes == (256, 512, 1024, 2048, 4096, 8192, 16_384)
    return tower.config, programs["encode_image", sizes[-1]]


@needs_mosaic
@pytest.mark.parametrize(("card", "kernel"), [(H100, HOPPER), (Card("8.6", 82), PORTABLE)], ids=["H100", "RTX 3090"])
def test_the_published_tower_lowers_on_its_kernel(card, kernel):
    kernels = Kernels(card)
    text = largest_program(min(2, jax.device_count()))[1].trace(kernels).lower(lowering_platforms=("cuda",)).as_text()
    assert "vision_attention" in text and "mosaic_gpu" in text and not kernels.fallbacks and not kernels.failed
    assert [choice.candidate.run for choice in kernels.choices.values()] == [kernel]


@needs_mosaic
@pytest.mark.slow
def test_the_largest_image_needs_no_more_memory_than_is_kept_for_it():
    """As laid out on a CPU by the jax that GPUs use: older ones widen bfloat16 to float32 there, as no GPU does.

    The scores of all its patches at once would be 256 GiB.
    """
    config, program = largest_program()
    needed = program.trace(Kernels()).lower().compile().memory_analysis().temp_size_in_bytes
    assert needed < working_bytes(config, jnp.bfloat16, 16_384, 128)
