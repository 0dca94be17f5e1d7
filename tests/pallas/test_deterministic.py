"""A twin's kernels match its reference, and give eight tokens the bits that they give them among many."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgdn.model.batch import ForwardBatch
from jgdn.model.config import SHAPES
from jgdn.model.deterministic import delta_rule
from jgdn.pallas.activation import Activation
from jgdn.pallas.conv_open import conv_open
from jgdn.pallas.delta_chunk import delta_open
from jgdn.pallas.delta_state import HISTORY, OpenBlockState, open_capacity
from jgdn.pallas.deterministic import TWINS
from jgdn.pallas.noise import Noise
from jgdn.pallas.op import ROUNDED
from jgdn.pallas.pages import Pages
from jgdn.pallas.rows import DecodeRows, Row, prefill_rows
from jgdn.pallas.weights import BlockFP8, Dense
from scripts.bench.kernels.experts import abstract_experts
from tests.pallas.conftest import (
    SECOND,
    delta_shapes,
    kernel_runner,
    lower_for_cuda,
    needs_mosaic,
    portable,
    relative_error,
    run_kernel,
    start_up_error,
)
from tests.pallas.paged_cases import run_attention

pytestmark = [needs_mosaic, pytest.mark.slow]


def few_bits(*shape):
    """Sums of their products are exact. The interpreter's own order, which follows the shapes, then hides nothing."""
    return jnp.asarray(np.random.default_rng(shape).integers(-8, 9, shape) / 8, jnp.bfloat16)


def both_sizes(name, hopper, x, arguments, **constants):
    """Each output of the call on all of `x`, with tokens on the axis before the last. `arguments` takes a count."""
    op = TWINS[name]
    kernel = op.candidates[0 if hopper else 1].run
    kernel = partial(kernel, **constants) if hopper else portable(kernel, **constants)
    few, many = (run_kernel(kernel, Activation(x[-count:]), *arguments(count)) for count in (8, len(x)))
    for first, second in zip(jax.tree.leaves(few), jax.tree.leaves(many), strict=True):
        np.testing.assert_array_equal(first.astype(np.float32), second[..., -8:, :].astype(np.float32))
    want = op.reference(Activation(x), *arguments(len(x)), **constants)
    for got, expected in zip(jax.tree.leaves(many), jax.tree.leaves(want), strict=True):
        summed = (np.asarray(y, np.float32).reshape(-1, *y.shape[-2:]).sum(0) for y in (got, expected))
        assert relative_error(*summed) < ROUNDED
    return many


@pytest.mark.parametrize("hopper", [True, False], ids=["hopper", "portable"])
def test_a_matmul_is_split_alike(hopper):
    w = BlockFP8(few_bits(128, 2048).astype(jnp.float8_e4m3fn), jnp.ones((1, 16)))
    assert len(both_sizes("output_projection", hopper, few_bits(160, 2048), lambda _: (w,))) == 2


@pytest.mark.parametrize("hopper", [True, False], ids=["hopper", "portable"])
def test_dense_weights_and_the_gates_take_no_library_call(hopper):
    weights = Dense(few_bits(128, 128)), Dense(few_bits(12, 128))
    x, kernel = few_bits(192, 128), TWINS["delta_projection"].candidates[not hopper].run
    for count in (8, len(x)):
        assert "dot_general" not in lower_for_cuda(
            kernel if hopper else portable(kernel), Activation(x[:count]), *weights
        )
    both_sizes("delta_projection", hopper, x, lambda _: weights)


def test_the_gate_is_rounded_alike():
    both_sizes("swiglu", True, few_bits(80, 128), lambda _: (Dense(few_bits(256, 128)),), fp8=False)


@pytest.mark.parametrize("hopper", [True, False], ids=["hopper", "portable"])
def test_experts_take_one_route(hopper):
    moe = jax.tree.map(lambda x: few_bits(*x.shape) / 8, abstract_experts(64, 128, 128, fp8=False))
    x, op = few_bits(72, 128), TWINS["experts"]
    kernel = partial(op.candidates[0].run, top_k=2) if hopper else portable(op.candidates[1].run, top_k=2)
    few, many = (run_kernel(kernel, Activation(x[-n:]), moe, np.arange(n) >= n - 2)[:, -2:] for n in (8, 72))
    np.testing.assert_array_equal(few, many)
    want = op.reference(Activation(x[-2:]), moe, jnp.ones(2, bool), top_k=2)[0]
    assert relative_error(many.astype(np.float32).sum(0), want) < 1e-2


@pytest.mark.parametrize("hopper", [True, False], ids=["hopper", "portable"])
def test_a_step_that_crosses_a_block_gets_the_bits_of_a_prefill(hopper):
    """70 tokens are read at once, and then as 60, 6 and 4, which leaves a full block in the state too."""
    noise, (qkvz, ba, weights, _) = Noise(), delta_shapes(1, 1, 8, 128)
    qkvz, ba, weights, ring = noise.like(qkvz), noise.like(ba), weights.random(noise), HISTORY + open_capacity(8)
    shapes = ((ring, 384), jnp.bfloat16), ((1, 128, 128), jnp.float32), ((ring, 2), jnp.bfloat16)
    empty = OpenBlockState(*(jnp.full((2, 2, *shape), jnp.nan, dtype) for shape, dtype in shapes), SECOND)

    def run(op, *arguments, **constants):
        return op.candidates[0 if hopper else 1].run(*arguments, **constants)

    def layer(qkvz, ba, state, batch):
        return delta_rule(run, qkvz, ba, weights, state, batch)

    run_layer = kernel_runner(layer if hopper else portable(layer))

    def step(state, position, count, pending=None):
        decodes, one = pending is not None, partial(jnp.full, 1)
        rows = DecodeRows(*map(one, (decodes - 1, position, count, pending or 0, int((pending or 0) >= 64))), 8)
        chunk = None if decodes else prefill_rows(2, [Row(0, count, -1, 0)])[0]
        batch = ForwardBatch.of(SHAPES["0.8B"], 8 if decodes else 128, rows, chunk, jnp.zeros((1, 2), int))
        own = (x[position:][: len(batch.live)] for x in (qkvz, ba))
        out, state = run_layer(*own, state, batch)
        return out[:count].astype(np.float32), state

    want, whole = step(empty, 0, 70)
    first, state = step(empty, 0, 60)
    second, state = step(state, 60, 8, pending=60)  # of which two are rejected
    third, state = step(state, 66, 4, pending=66)
    assert np.isfinite(want).all()
    np.testing.assert_array_equal(np.concatenate([first, second[:6], third]), want)
    np.testing.assert_array_equal(state.recurrent[1, 0], whole.recurrent[1, 0])


@pytest.mark.parametrize("hopper", [True, False], ids=["hopper", "portable"])
def test_the_open_blocks_are_convolved_as_the_reference_does(hopper):
    (qkvz, ba, weights, usual), ring = delta_shapes(1, 2, 1, 8), HISTORY + open_capacity(1)
    window, gates = (qkvz.update(shape=(2, 3, ring, n)) for n in (512, 4))
    kernel = conv_open.candidates[0].run if hopper else portable(conv_open.candidates[1].run)
    state = OpenBlockState(window, usual.recurrent, gates, usual.layer)
    assert start_up_error(conv_open, qkvz, weights.conv, state, None, ba, kernel=kernel) < 4e-3


@pytest.mark.parametrize("hopper", [True, False], ids=["hopper", "portable"])
def test_attention_gives_a_decode_row_the_bits_of_a_prefill(hopper):
    """Beside a dead row, three tokens cross into a second page."""
    noise, lengths = Noise(), (0, 66)
    pages, tables = Pages(jax.ShapeDtypeStruct((2, 1, 2, 1, 64, 256), jnp.bfloat16), SECOND).example(noise, lengths)
    q, chunks = noise((128, 512), jnp.bfloat16), prefill_rows(2, [Row(0, 0, -1, -1), Row(0, 66, -1, 0)])[0]
    rows = DecodeRows(*jnp.array([[-1, 0], [0, 63], [0, 3], [0, 0], [0, 0]]), 4)
    prompt, decode = (TWINS[name].candidates[not hopper].run for name in ("attention_prefill", "attention_decode"))
    prompt, decode = (prompt, decode) if hopper else map(portable, (prompt, decode))
    want = run_attention(prompt, q, pages, tables, chunks, 0 * q)[63:66]
    assert np.isfinite(want.astype(np.float32)).all()
    np.testing.assert_array_equal(run_attention(decode, q[59:67], pages, tables, rows)[4:7], want)


@pytest.mark.parametrize("hopper", [True, False], ids=["hopper", "portable"])
def test_the_head_is_read_alike(hopper):
    x, head, kernel = few_bits(160, 128), Dense(few_bits(256, 128)), TWINS["head_logits"].candidates[not hopper].run
    for count in (8, 160):
        got = run_kernel(kernel if hopper else portable(kernel), x[:count], head)
        np.testing.assert_array_equal(got, x[:count].astype(np.float32) @ head.w.astype(np.float32).T)


def test_short_rows_on_hopper_match_the_reference():
    qkvz, ba, weights, state = delta_shapes(1, 2, 1, 64)
    assert start_up_error(delta_open, qkvz.update(shape=(64, 512)), ba, weights, state, None) < 1e-2
