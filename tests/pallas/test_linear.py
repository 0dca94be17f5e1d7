import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgdn.pallas import linear
from jgdn.pallas.activation import SCALE_RUN, Activation
from jgdn.pallas.hopper import linear as hopper
from jgdn.pallas.hopper import tilings
from jgdn.pallas.hopper.matmul import gated_matmul, matmul
from jgdn.pallas.hopper.pipeline import Operands, Tiling
from jgdn.pallas.weights import FP8, BlockFP8, Dense
from tests.pallas.conftest import lower_for_cuda, needs_mosaic, relative_error, run_kernel, unmet

pytestmark = needs_mosaic
slow = functools.partial(pytest.param, marks=pytest.mark.slow)

BF16, ROUNDED = 5e-3, 3.2e-2  # e4m3 keeps three bits, so its rounding alone is about 2.7%


def case(tokens, rows, width):
    """An activation that is already FP8, so that the matmul has no excuse. Every scale is different."""
    random = np.random.default_rng(0)
    fp8, w = (jnp.asarray(random.normal(size=(n, width)) * 50, FP8) for n in (tokens, rows))
    scale = np.full((width // 128, tokens + SCALE_RUN), np.nan, np.float32)
    scale[:, :tokens] = random.uniform(0.2, 2, (width // 128, tokens)) / 50
    w_scale = random.uniform(0.2, 2, (rows // 128, width // 128)) / 50 / width**0.5
    a = Activation(None, fp8, jnp.asarray(scale))
    return a.replace(values=a.rounded().astype(jnp.bfloat16)), BlockFP8(w, jnp.asarray(w_scale, jnp.float32))


def exact(a):
    return Activation(a.rounded())


def operands(a, w):
    return Operands(w.w, a.fp8, w.scale, a.scale)


@pytest.mark.parametrize(
    ("shape", "tiling"),
    [
        pytest.param((8, 128, 1280), Tiling(128, 8, 2, depth=2, split=2, batch=4), id="uneven splits"),
        slow((48, 512, 384), Tiling(256, 24, 2, batch=2, blocks=3), id="persistent"),
        slow((128, 256, 640), Tiling(256, 128, 2, split=2, blocks=1, tokens_left=True), id="tokens on the left"),
    ],
)
def test_matmul(shape, tiling):
    a, w = case(*shape)
    got = run_kernel(lambda source: matmul(source, tiling), operands(a, w))
    assert len(got) == tiling.split
    assert relative_error(got.astype(np.float32).sum(0), linear.linear_reference(exact(a), w)) < BF16


@pytest.mark.parametrize(
    ("shape", "tiling", "fp8"),
    [
        pytest.param((16, 512, 384), Tiling(128, 16, 2, batch=2), True, id="streaming"),
        slow((48, 512, 256), Tiling(128, 24, 2, blocks=2), False, id="persistent"),
        pytest.param((128, 512, 256), Tiling(128, 128, 2, blocks=1, tokens_left=True), True, id="tokens on the left"),
        pytest.param((16, 768, 512), Tiling(128, 8, 2, split=2, batch=2, blocks=3, whole=1), True, id="a split end"),
        slow((128, 512, 512), Tiling(128, 128, 2, split=2, blocks=2, tokens_left=True, whole=1), True, id="both"),
    ],
)
def test_gated_matmul(shape, tiling, fp8):
    a, w = case(*shape)
    got = run_kernel(lambda source: gated_matmul(source, tiling, fp8), operands(a, w))
    want = linear.swiglu_reference(exact(a), w, fp8=False).values
    assert relative_error(got.rounded(), want) < (ROUNDED if fp8 else BF16)


@pytest.mark.parametrize("gated", [False, slow(True)])
def test_tiles_past_the_length_are_skipped(gated):
    """The interpreter starts a result as NaN. The gated matmul has both whole and split tiles."""
    a, w = case(32, 512, 256)
    source = operands(a, w)._replace(length=jnp.array([9]))
    if gated:
        tiling = Tiling(128, 8, 2, split=2, blocks=3, whole=1)
        got = run_kernel(lambda source: gated_matmul(source, tiling, False), source).values
        want = linear.swiglu_reference(exact(a), w, fp8=False).values
    else:
        got = run_kernel(lambda source: matmul(source, Tiling(256, 8, 2, blocks=5)), source)[0]
        want = linear.linear_reference(exact(a), w)
    assert relative_error(got[:16], want[:16]) < BF16 and np.isnan(got[16:]).all()


@pytest.mark.parametrize(("live", "length"), [([], 64), ([0], 64), ([3, 64], 128), ([70, 511], 512)])
def test_a_long_buffer_ends_with_its_last_live_block(live, length):
    a, live = Activation(jnp.zeros((512, 128))), np.isin(np.arange(512), live)
    assert a.up_to_last(live).length.tolist() == [length]
    assert a.up_to_last(live[:256]).length is None


def test_a_gate_apart_from_its_matmul(monkeypatch):
    assert tilings.for_gate_apart(abstract(16, 34816, 5120)) and not tilings.for_gate_apart(abstract(16, 24576, 4096))
    monkeypatch.setattr(tilings, "for_gate_apart", lambda _: Tiling(128, 8, 2))
    a, w = case(8, 512, 256)
    got = run_kernel(functools.partial(hopper.swiglu, fp8=True), a, w)
    assert relative_error(got.rounded(), linear.swiglu_reference(exact(a), w, fp8=False).values) < ROUNDED


def test_linear_rounds_a_plain_activation_and_keeps_nan_to_its_token():
    a, w = case(8, 128, 384)
    got = run_kernel(hopper.linear, Activation(a.values.at[7].set(jnp.nan)), w)
    assert relative_error(got[:7], linear.linear_reference(exact(a), w)[:7]) < ROUNDED


@pytest.mark.parametrize("rows", [64, 32])
def test_delta_projection_is_one_launch(rows):
    a, w = case(8, 128, 256)
    ba = Dense(w.dense(jnp.bfloat16)[::-1][:rows])
    assert "dot_general" not in lower_for_cuda(hopper.delta_projection, a, w, ba)
    got = run_kernel(hopper.delta_projection, a, w, ba)
    for mine, want in zip(got, linear.delta_projection_reference(exact(a), w, ba), strict=True):
        assert relative_error(mine, want) < BF16


@pytest.mark.parametrize("rows", [64, 96])
def test_a_side_matmul_beside_persistent_blocks(rows):
    a, w = case(16, 128, 256)
    ba, tiling = Dense(w.dense(jnp.bfloat16)[::-1][:rows]), Tiling(128, 16, 2, blocks=1)
    side = Operands(ba.w, a.values)
    got = run_kernel(lambda x, y: matmul(x, tiling, y, tilings.for_side(y, tiling)), operands(a, w), side)
    for mine, want in zip(got, linear.delta_projection_reference(exact(a), w, ba), strict=True):
        assert relative_error(mine[0], want) < BF16


@pytest.mark.slow
def test_bf16_mlp():
    a, up = case(8, 256, 256)
    up, down = (Dense(w.dense(jnp.bfloat16)) for w in (up, case(8, 128, 128)[1]))

    def mlp(swiglu, project, a):
        return project(swiglu(a, up, fp8=False), down).sum(0)

    got = run_kernel(functools.partial(mlp, hopper.swiglu, hopper.output_projection), a)
    assert relative_error(got, mlp(linear.swiglu_reference, linear.output_projection_reference, exact(a))) < 2 * BF16


def test_partial_blocks_are_refused():
    a, w = Activation(jnp.zeros((8, 128), jnp.bfloat16)), BlockFP8(jnp.zeros((192, 128), FP8), jnp.ones((2, 1)))
    assert "whole tiles" in unmet(linear.linear, a, w)


def abstract(tokens, rows, width):
    shapes = (rows, width), (tokens, width), (rows // 128, width // 128), (width // 128, tokens + SCALE_RUN)
    return Operands(*map(jax.ShapeDtypeStruct, shapes, (FP8, FP8, jnp.float32, jnp.float32)))


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [8, 40, 72, 128, 144, 288, 2048])
@pytest.mark.parametrize(("width", "inner"), [(5120, 17408), (5120, 17408 // 8), (256, 1024)])
def test_chosen_tilings_lower(tokens, width, inner):
    """Lowering also checks that the stages fit in shared memory."""
    up, down = abstract(tokens, 2 * inner, width), abstract(tokens, width, inner)
    lower_for_cuda(lambda source: gated_matmul(source, tilings.for_gated_matmul(source, True, True), True), up)
    lower_for_cuda(lambda source: matmul(source, tilings.for_matmul(source, may_split=True)), down)


@pytest.mark.parametrize("tokens", [8, 24, 32])
def test_a_small_models_bf16_tilings_fit_shared_memory(tokens):
    def dense(rows, width):
        return Operands(*(jax.ShapeDtypeStruct((n, width), jnp.bfloat16) for n in (rows, tokens)))

    up, down = dense(18432, 2560), dense(2560, 9216)
    gated, plain = tilings.for_gated_matmul(up, False), tilings.for_matmul(down, may_split=True)
    assert gated.depth == 2 and plain.rows == (64 if tokens == 32 else 128)
    lower_for_cuda(lambda up, down: (gated_matmul(up, gated, False), matmul(down, plain)), up, down)
