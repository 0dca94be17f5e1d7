"""Training's kernels and their backward kernels, against their references' gradients in float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgdn.pallas.attention_sequences import attention_sequences
from jgdn.pallas.conv_sequences import conv_sequences
from jgdn.pallas.delta_sequences import delta_forward, delta_keeping, delta_sequences
from jgdn.pallas.delta_state import DeltaWeights
from jgdn.pallas.documents import positions
from jgdn.pallas.gradients import example_gradient, with_gradients
from jgdn.pallas.noise import Noise
from tests.pallas.conftest import kernel_runner, needs_mosaic, portable, relative_error, run_kernel

pytestmark = needs_mosaic

PACKED = positions([(1, 2, 61, 35, 157), (201, 55)])  # more blocks than any kernel has stages


def families(*cases):
    """The two have one body, so without a GPU the portable one takes only the first case."""
    on_gpu = jax.default_backend() == "gpu"
    pairs = [("hopper", case) for case in cases] + [("portable", case) for case in cases[: None if on_gpu else 1]]
    return pytest.mark.parametrize(("family", "case"), pairs, ids=str)


@functools.cache
def passes(op, family, **constants):
    """Runs the two passes by hand, since the interpreter cannot be differentiated or batched."""
    forward, backward = op.candidates[0].gradient

    def both(d_out, *arguments):
        out, kept = forward(*arguments, **constants)
        return out, jax.tree.leaves(backward(kept, d_out, *arguments, **constants))

    return kernel_runner(both if family == "hopper" else portable(both))


def got_and_wanted(op, family, *arguments, **constants):
    """Pairs for the output, and then for each gradient."""

    @jax.jit
    def reference(*arguments):
        wide = jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x, arguments)
        return with_gradients(lambda *x: op.reference(*x, **constants).astype(jnp.bfloat16))(*wide)

    want = reference(*arguments)
    got = passes(op, family, **constants)(example_gradient(want[0]), *arguments)
    return list(zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True))


def worst(got, want, width):
    """The largest error of any block of any head, so that none hides in a larger sum."""
    got, want = (np.float32(x).reshape(PACKED.size // 64, 64, -1, width) for x in (got, want))
    return np.max([relative_error(got[b, :, h], want[b, :, h]) for b, h in np.ndindex(len(got), got.shape[2])])


@families("weak decay", "strong decay", "keys that nearly repeat")
def test_the_delta_rule(family, case):
    A_log, repeats = (1, 2.5) if case == "strong decay" else (-6, -2), "repeat" in case
    random = np.random.default_rng(0)
    qkv = random.normal(size=(*PACKED.shape, 4, 128))
    qkv[:, :, 1] = qkv[:, :, 1] / 4 + qkv[0, 0, 1] if repeats else qkv[:, :, 1] + 0.5
    qkv, ba = qkv.reshape(*PACKED.shape, -1), random.normal(size=(*PACKED.shape, 4)) * [1, 4, 1, 1]
    weights = DeltaWeights(None, np.float32(A_log), np.float32([0.5, -0.5]), np.ones(128, np.float32))
    arguments = jnp.bfloat16(qkv), jnp.bfloat16(ba), weights, PACKED
    out, d_qkv, d_ba, d_A_log, d_dt_bias, _ = got_and_wanted(delta_sequences, family, *arguments, key_dim=128)
    errors = worst(*out, 128), worst(*d_qkv, 128), worst(*d_ba, 1), relative_error(*d_A_log), relative_error(*d_dt_bias)
    print(np.round(errors, 4))
    assert np.max(errors) < 0.015


@families("the model", "a third draft")
def test_attention(family, case):
    kv_heads, group, chain = (2, 1, 0) if case == "the model" else (1, 2, 2)
    noise, shape = Noise(1), (*PACKED.shape, kv_heads)
    keys_and_values = tuple((noise((*shape, 256), size=1.5), noise((*shape, 256))) for _ in range(1 + chain))
    arguments = noise((*shape, group, 256), size=1.5), keys_and_values, PACKED
    errors = [worst(*pair, 256) for pair in got_and_wanted(attention_sequences, family, *arguments)]
    print(np.round(errors, 4))
    assert len(errors) == 4 + 2 * chain and np.max(errors) < 0.01


def test_the_delta_rule_gives_the_same_bits_when_it_keeps_nothing():
    """A rematerialised layer runs one and then the other."""

    def both(*arguments):
        return delta_forward(*arguments, key_dim=128), delta_keeping(*arguments, key_dim=128)[0]

    noise, position = Noise(1), positions([(70, 58)] * 2)
    weights = DeltaWeights(None, np.float32([-4]), np.float32([0]), None)
    plain, kept = map(np.float32, run_kernel(both, noise((2, 128, 384)), noise((2, 128, 2)), weights, position))
    assert np.abs(plain).mean() > 0.01 and np.array_equal(plain, kept)


@pytest.mark.parametrize("family", ["hopper", "portable"])
def test_the_convolution(family):
    noise, position = Noise(1), positions([(1, 2, 3, 57, 3, 62), (128,)])
    qkvz = noise((*position.shape, 384)).at[..., 256:].set(jnp.nan)
    arguments = qkvz, noise((4, 256), jnp.float32, 0.5), position
    out, d_x, d_weight = got_and_wanted(conv_sequences, family, *arguments)
    for got, want in out, d_x:
        np.testing.assert_allclose(np.float32(got), np.float32(want), rtol=0.01, atol=0.01)
    assert relative_error(*d_weight) < 1e-3
