"""Several steps with rollback, against the recurrence run on the accepted tokens alone."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgdn.model.config import SHAPES
from jgdn.pallas.delta_recurrent import (
    delta_recurrent_check,
    delta_recurrent_kernel,
    delta_recurrent_reference,
    init_pending,
)
from jgdn.pallas.rows import DecodeRows
from tests.pallas.conftest import kernel_runner, lower_for_cuda, needs_mosaic, relative_error, run_kernel


def shape(key_heads, value_heads, key_dim=128, value_dim=128):
    return dataclasses.replace(
        SHAPES["27B"],
        linear_num_key_heads=key_heads,
        linear_num_value_heads=value_heads,
        linear_key_head_dim=key_dim,
        linear_value_head_dim=value_dim,
    )


def recurrence(config, memory, qkv, ba, A_log, dt_bias):
    """The model's definition, a token at a time in float64. Returns the outputs and the memory after each prefix."""
    heads, key_heads, dim = config.linear_num_value_heads, config.linear_num_key_heads, config.linear_key_head_dim
    outputs, memories = [], [memory]
    for x, gates in zip(qkv.astype(np.float64), ba.astype(np.float64), strict=True):
        qk = x[: 2 * key_heads * dim].reshape(2, key_heads, dim).repeat(heads // key_heads, axis=1)
        q, k = qk / np.sqrt((qk**2).sum(-1, keepdims=True) + 1e-6)
        v, beta = x[2 * key_heads * dim :].reshape(heads, -1), 1 / (1 + np.exp(-gates[:heads, None]))
        memory = memory * np.exp(-np.exp(A_log) * np.logaddexp(0, gates[heads:] + dt_bias))[:, None, None]
        memory = memory + (beta * (v - np.einsum("hvk,hk->hv", memory, k)))[..., None] * k[:, None]
        outputs.append(np.einsum("hvk,hk->hv", memory, q).ravel() / np.sqrt(dim))
        memories.append(memory)
    return np.array(outputs), memories


def play(op, config, dtype, width, script, tolerance, *, log_rate=-2.0, equal_keys=False):
    """Each step of the script gives each row (slot, count, accepted), or None. All that is not live holds NaN."""
    random, heads = np.random.default_rng(0), config.linear_num_value_heads
    A_log, dt_bias = (random.normal(mean, 0.5, heads).astype(np.float32) for mean in (log_rate, 0))
    slots = sorted({row[0] for step in script for row in step if row})
    memory = np.full((slots[-1] + 2, heads, config.linear_value_head_dim, config.linear_key_head_dim), np.nan, "f")
    memory[slots] = random.normal(0, 0.1, memory[slots].shape)
    pending = jax.tree.map(lambda x: np.full(x.shape, np.nan, x.dtype), init_pending(config, len(memory), width, dtype))
    prefixes = {slot: [memory[slot].astype(np.float64)] for slot in slots}
    keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim
    repeated = random.normal(size=keys)

    for step in script:
        tokens = -(-len(step) * width // 8) * 8
        qkv, ba = np.full((tokens, config.conv_channels), np.nan, dtype), np.full((tokens, 2 * heads), np.nan, dtype)
        live = [(slice(r * width, r * width + row[1]), row[0], row[2]) for r, row in enumerate(step) if row]
        for span, _, _ in live:
            qkv[span], ba[span] = random.normal(size=qkv[span].shape), random.normal(size=ba[span].shape)
            if equal_keys:
                qkv[span, :keys], ba[span, :heads] = repeated, 8
        slot, count, accepted = np.array([row or (-1, width, width) for row in step], np.int32).T
        before = jax.tree.leaves((memory, pending))
        rows = DecodeRows(slot, np.zeros_like(slot), count, accepted, width)
        out, memory, pending = jax.tree.map(np.asarray, op(qkv, ba, A_log, dt_bias, memory, pending, rows))

        for old, new in zip(before, jax.tree.leaves((memory, pending)), strict=True):
            idle = np.setdiff1d(np.arange(len(memory)), slot)
            assert old[idle].tobytes() == new[idle].tobytes()
        for span, s, stand in live:
            assert relative_error(memory[s], prefixes[s][stand]) < tolerance
            want, prefixes[s] = recurrence(config, prefixes[s][stand], qkv[span], ba[span], A_log, dt_bias)
            if len(want):
                assert relative_error(out[span], want) < tolerance


def every_accepted_length(width):
    """Slot 0 is live only at first and at last, slot 1 never, and the rows trade places."""
    script = [[(2, width, 0), None, (0, width, 0)]]
    for n in range(width // 2 + 1):
        script.append([None, (2, width, n), (3, width, width + 1 - n if n else 0)])
    script.append([(3, 0, (width + 1) // 2), (2, 1, width), None])  # no tokens, and no drafts
    script.append([(2, width, 1), (0, width, width), (3, width, 0)])
    assert {row[2] for step in script for row in step if row} == set(range(width + 1))
    return script


def two_steps(width):
    return [[(0, width, 0)], [(0, width, width)]]


@pytest.mark.parametrize("width", [1, 9])
def test_reference_follows_the_recurrence(width):
    play(jax.jit(delta_recurrent_reference), shape(2, 6, 16, 8), np.float32, width, every_accepted_length(width), 1e-5)


@pytest.mark.parametrize("extreme", [{"log_rate": 5.0}, {"log_rate": -30.0, "equal_keys": True}])
def test_reference_at_extreme_gates(extreme):
    play(jax.jit(delta_recurrent_reference), shape(1, 2, 16, 8), np.float32, 9, two_steps(9), 1e-5, **extreme)


@pytest.fixture(scope="module")
def kernel():
    return kernel_runner(delta_recurrent_kernel)


@needs_mosaic
@pytest.mark.parametrize(("width", "heads"), [(1, (2, 4)), (9, (1, 2))])
def test_kernel_follows_the_recurrence(kernel, width, heads):
    play(kernel, shape(*heads), jnp.bfloat16, width, every_accepted_length(width), 1e-2)


@needs_mosaic
@pytest.mark.parametrize("extreme", [{"log_rate": 5.0}, {"log_rate": -30.0, "equal_keys": True}])
def test_kernel_at_extreme_gates(kernel, extreme):
    script = [[(0, 9, 0), None, None], [(3, 0, 0), (0, 9, 9), None], [None, None, (0, 9, 9)]]
    play(kernel, shape(1, 2), jnp.bfloat16, 9, script, 1e-2, **extreme)


@needs_mosaic
@pytest.mark.slow
def test_start_up_check():
    config = SHAPES["27B"].shard(1 if jax.default_backend() == "gpu" else 8)
    got, want = run_kernel(lambda: delta_recurrent_check(config, delta_recurrent_kernel))
    assert all(error < 1e-2 for error in jax.tree.leaves(jax.tree.map(relative_error, got, want)))


def abstract_arguments(config, width, dtype=jnp.bfloat16):
    heads, array = config.linear_num_value_heads, jax.ShapeDtypeStruct
    return (
        array((8 * width, config.conv_channels), dtype),
        array((8 * width, 2 * heads), dtype),
        *[array((heads,), jnp.float32)] * 2,
        array((9, heads, config.linear_value_head_dim, config.linear_key_head_dim), jnp.float32),
        jax.eval_shape(lambda: init_pending(config, 9, width, dtype)),
        DecodeRows(*[array((8,), jnp.int32)] * 4, width),
    )


@needs_mosaic
@pytest.mark.parametrize(("config", "width"), [(SHAPES["27B"], 9), (SHAPES["0.8B"], 1), (SHAPES["27B"].shard(8), 5)])
def test_kernel_lowers_in_place(config, width):
    text = lower_for_cuda(delta_recurrent_kernel, *abstract_arguments(config, width))
    assert text.count("stablehlo.output_operand_alias<") == 3


@pytest.mark.parametrize(
    "case", [(shape(1, 2, 64), 9), (shape(1, 2), 33), (shape(1, 2), 9, jnp.float32)], ids=["head", "width", "type"]
)
def test_kernel_refuses_what_it_cannot_serve(case):
    with pytest.raises(ValueError, match="delta_recurrent needs"):
        delta_recurrent_kernel(*abstract_arguments(*case))
