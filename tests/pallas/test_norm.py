import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgdn.pallas import norm
from jgdn.pallas.activation import Activation
from jgdn.pallas.common import norm as common
from tests.pallas.conftest import lower_for_cuda, needs_mosaic, relative_error, run_kernel, unmet

pytestmark = needs_mosaic

BF16, FP8 = 5e-3, 3.2e-2  # e4m3 keeps three bits, so its rounding alone is about 2.7%


def noise(*shape, seed=0):
    """Every token and every group of columns has a size of its own, so that a misplaced scale shows."""
    random = np.random.default_rng(seed)
    size = np.repeat(random.uniform(0.1, 3, (*shape[:-1], shape[-1] // 128)), 128, axis=-1)
    return jnp.asarray(random.normal(size=shape) * size, jnp.bfloat16)


def exact(reference, *inputs, **options):
    return reference(*(x.astype(jnp.float32) for x in inputs), fp8=False, **options)


@pytest.mark.parametrize("shape", [(8, 384), (3, 8, 1024)])
def test_add_norm_sums_split_k_partials_and_keeps_nan_to_its_token(shape):
    x, residual = noise(*shape).at[..., 7, :].set(jnp.nan), noise(*shape[-2:], seed=1)
    weight = noise(shape[-1], seed=2).astype(jnp.float32)
    got, total = run_kernel(functools.partial(common.add_norm, eps=0.5, fp8=True), x, residual, weight)
    want, want_total = exact(norm.add_norm_reference, x, residual, weight, eps=0.5)
    assert relative_error(total[:7], want_total[:7]) < BF16
    assert relative_error(got.values[:7], want.values[:7]) < BF16
    assert relative_error(got.rounded()[:7], want.values[:7]) < FP8
    alone, _ = run_kernel(functools.partial(common.add_norm, eps=0.5, fp8=True, values=False), x, residual, weight)
    assert alone.values is None and (alone.rounded()[:7] == got.rounded()[:7]).all()


@pytest.mark.parametrize(("fp8", "tolerance"), [(False, BF16), (True, FP8)])
def test_gated_norm_replaces_the_blocks_that_are_owned(fp8, tolerance):
    o = noise(128, 256).at[:64].set(jnp.nan).at[67].set(0)  # a group of zeros must not get a scale of zero
    qkvz, weight = noise(128, 768, seed=1), noise(128, seed=2).astype(jnp.float32)
    out = (Activation(None, True) if fp8 else Activation(o)).holding(noise(128, 256, seed=3))
    got = run_kernel(functools.partial(common.gated_norm, eps=0.5), o, qkvz, weight, jnp.array([-1, 0]), out)
    assert (got.fp8 is not None) == fp8 and (got.rounded()[:64] == out.rounded()[:64]).all()
    assert relative_error(got.rounded()[64:], norm.gate_heads(o.astype("f"), qkvz, weight, 0.5)[64:]) < tolerance


def test_the_gate_may_be_a_sigmoid():
    o, qkvz, weight = noise(8, 256), noise(8, 768, seed=1), noise(128, seed=2).astype(jnp.float32)
    got = run_kernel(functools.partial(common.gated_heads, eps=0.5, fp8=False, gate="sigmoid"), o, qkvz, weight)
    with_silu = norm.gate_heads(o.astype("f"), qkvz, weight, 0.5)
    assert relative_error(got.values, with_silu / qkvz[:, -256:].astype("f")) < BF16


def test_gated_output():
    inputs = noise(8, 512), noise(8, 1536, seed=1)
    got = run_kernel(functools.partial(common.gated_output, head_dim=256, fp8=True), *inputs)
    assert relative_error(got.rounded(), exact(norm.gated_output_reference, *inputs, head_dim=256).values) < FP8


@pytest.mark.parametrize("width", [256, 2560, 5120])
def test_add_norm_lowers(width):
    x, weight = jax.ShapeDtypeStruct((72, width), jnp.bfloat16), jax.ShapeDtypeStruct((width,), jnp.float32)
    lower_for_cuda(functools.partial(common.add_norm, eps=1e-6, fp8=True), x, x, weight)


def test_ragged_width_is_refused():
    x = jnp.zeros((8, 192), jnp.bfloat16)
    assert "128 columns" in unmet(norm.add_norm, x, x, jnp.zeros(192))
