from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgdn.pallas.draft_head import rough_logits, stripe_winners, stripe_winners_reference, two_bit_matmul_reference
from jgdn.pallas.hopper import draft_head as hopper
from jgdn.pallas.noise import Noise
from jgdn.pallas.weights import DraftHead, TwoBit
from tests.pallas.conftest import (
    lower_for_cuda,
    needs_mosaic,
    portable,
    relative_error,
    run_kernel,
    start_up_error,
    unmet,
)


@pytest.mark.parametrize("width", [48, 1024])
def test_two_bits_give_logits_of_the_right_size_with_the_least_error_that_they_can(width):
    random = np.random.default_rng(0)
    w = random.normal(size=(512, width)) * random.uniform(0.1, 3, (512, 1))
    head = TwoBit.of(jnp.asarray(w))
    np.testing.assert_allclose(np.diag(two_bit_matmul_reference(jnp.asarray(w), head)), (w * w).sum(1), rtol=1e-4)
    x = random.normal(size=(64, width))
    assert relative_error(two_bit_matmul_reference(jnp.asarray(x), head), x @ w.T) < 0.38  # 0.367 for normal weights


def arguments(tokens, rows, width):
    array = jax.ShapeDtypeStruct
    residual = jax.eval_shape(TwoBit.of, array((rows, width), jnp.bfloat16))
    low_rank = array((16, width), jnp.bfloat16), array((rows, 16), jnp.bfloat16)
    head = DraftHead(*low_rank, residual, array((width,), jnp.float32), array((rows,), jnp.int32))
    return (
        array((tokens, width), jnp.bfloat16),
        head,
        (array((tokens,), jnp.uint32),) * 2,
        array((tokens,), jnp.float32),
    )


@needs_mosaic
@pytest.mark.parametrize(
    ("shape", "stripes", "blocks"),
    [
        ((8, 600, 1024), 2, 2),  # a stripe's last tile overlaps, and one warpgroup has two
        pytest.param((40, 128, 512), 1, 1, marks=pytest.mark.slow),  # some have none
        pytest.param((8, 1024, 512), 2, 4, marks=pytest.mark.slow),  # two blocks share a stripe
    ],
)
def test_kernel_finds_the_best_row_of_each_stripe(shape, stripes, blocks):
    """The tokens are rounded to FP8, which may swap two rows that are within 3% of a deviation."""
    kernel = partial(hopper.stripe_winners, blocks=blocks)
    assert start_up_error(stripe_winners, *arguments(*shape), kernel=kernel, stripes=stripes) < 5e-3


@needs_mosaic
def test_the_portable_matmul_finds_them_too():
    assert start_up_error(stripe_winners, *arguments(8, 128, 768), kernel=portable(rough_logits), stripes=8) < 1e-4


@needs_mosaic
def test_a_token_that_is_not_finite_gets_rows_of_the_head_and_changes_no_other():
    hidden, head, keys, temperature = stripe_winners.example(Noise(), *arguments(8, 200, 512)).arguments
    inputs = hidden.at[3].set(jnp.nan), head, keys, 0 * temperature
    rows, want = (
        run_kernel(partial(hopper.stripe_winners, stripes=2), *inputs),
        stripe_winners_reference(*inputs, stripes=2),
    )
    assert (rows // 100 == [0, 1]).all()
    assert (np.delete(rows == want, 3, axis=0)).mean() > 0.9


@needs_mosaic
@pytest.mark.parametrize(("tokens", "width", "stripes"), [(8, 5120, 128), (128, 5120, 128), (32, 1024, 32)])
def test_kernel_lowers(tokens, width, stripes):
    call = arguments(tokens, 1940 * stripes, width)
    assert not unmet(stripe_winners, *call, stripes=stripes)
    lower_for_cuda(partial(hopper.stripe_winners, stripes=stripes), *call)
