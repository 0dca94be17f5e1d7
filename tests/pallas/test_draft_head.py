from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgdn.pallas.draft_head import rough_logits, rough_logits_reference
from jgdn.pallas.hopper.draft_head import rough_logits as rough_logits_kernel
from jgdn.pallas.weights import TwoBit
from tests.pallas.conftest import lower_for_cuda, needs_mosaic, relative_error, start_up_error


@pytest.mark.parametrize("width", [48, 1024])
def test_two_bits_give_logits_of_the_right_size_with_the_least_error_that_they_can(width):
    random = np.random.default_rng(0)
    w = random.normal(size=(512, width)) * random.uniform(0.1, 3, (512, 1))
    head = TwoBit.of(jnp.asarray(w))
    np.testing.assert_allclose(np.diag(rough_logits_reference(jnp.asarray(w), head)), (w * w).sum(1), rtol=1e-4)
    x = random.normal(size=(64, width))
    assert relative_error(rough_logits_reference(jnp.asarray(x), head), x @ w.T) < 0.38  # 0.367 for normal weights


def arguments(tokens, rows, width):
    head = jax.eval_shape(TwoBit.of, jax.ShapeDtypeStruct((rows, width), jnp.bfloat16))
    return jax.ShapeDtypeStruct((tokens, width), jnp.bfloat16), head


@needs_mosaic
@pytest.mark.parametrize("shape", [(8, 576, 1024), pytest.param((40, 128, 256), marks=pytest.mark.slow)])
def test_kernel_matches_the_reference(shape):
    """The tokens are rounded to FP8, which costs about 2.7%."""
    assert start_up_error(rough_logits, *arguments(*shape), kernel=partial(rough_logits_kernel, blocks=1)) < 3.2e-2


@needs_mosaic
@pytest.mark.parametrize(("tokens", "width"), [(8, 5120), (128, 5120), (32, 1024)])
def test_kernel_lowers(tokens, width):
    lower_for_cuda(rough_logits_kernel, *arguments(tokens, 248_320, width))
