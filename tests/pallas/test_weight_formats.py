"""The portable matmul for each format of weight, and the ops that are made of it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgdn.pallas import linear
from jgdn.pallas.activation import Activation
from jgdn.pallas.cards import SHARED_BYTES
from jgdn.pallas.experts import experts_reference
from jgdn.pallas.grouped import E2M1, E4M3, INT4, INT8, ROUNDED_INT4, ROUNDED_INT8, Scheme
from jgdn.pallas.hopper import linear as hopper
from jgdn.pallas.hopper import tilings
from jgdn.pallas.hopper.pipeline import Operands
from jgdn.pallas.noise import Noise
from jgdn.pallas.op import random_like
from jgdn.pallas.portable import experts
from jgdn.pallas.portable import linear as any_card
from jgdn.pallas.weights import FP8, BlockFP8, Dense, Experts, Mlp
from tests.pallas.conftest import lower_for_cuda, needs_mosaic, portable, relative_error, run_kernel, start_up_error

pytestmark = needs_mosaic
BF16 = 8e-3  # the scale, the weight and the result are each rounded
array, F16, F32 = jax.ShapeDtypeStruct, np.dtype(np.float16), np.dtype(np.float32)
FORMATS = {
    "dense": lambda shape: Dense(array(shape, jnp.bfloat16)),
    "block fp8": lambda shape: BlockFP8(array(shape, FP8), array((*shape[:-2], *(n // 128 for n in shape[-2:])), F32)),
    "int4": ROUNDED_INT4.abstract,
    "int4 in activation order": Scheme(INT4, 32, F16, order=True).abstract,
    "int8": Scheme(INT8, 64, F16, zeros=True).abstract,
    "fp8 by row": Scheme(E4M3, 128, F32).abstract,
    "nvfp4": Scheme(E2M1, 16, np.dtype(FP8), factor=True).abstract,
}


def tokens(*shape):
    return Activation(array(shape, jnp.bfloat16))


@pytest.mark.parametrize("name", FORMATS)
def test_each_format(name):
    assert (
        start_up_error(linear.linear, tokens(8, 768), FORMATS[name]((256, 768)), kernel=portable(any_card.linear))
        < BF16
    )


@pytest.mark.parametrize("name", ["fp8 by row", "nvfp4"])
def test_every_small_float_is_widened_exactly(name):
    w = FORMATS[name]((64, 128)).random(Noise())
    every = np.resize(np.delete(np.arange(256), [127, 255]).astype(np.uint8), (64, 128))
    scales = np.resize(np.arange(127, dtype=np.uint8).view(FP8), w.scales.shape) if w.code == E2M1 else 0 * w.scales + 1
    w = w.replace(q=w.code.pack(every % np.uint16(1 << w.code.bits)), scales=jnp.asarray(scales), factor=None)
    got = run_kernel(portable(any_card.head_logits), jnp.eye(128, dtype=jnp.bfloat16), w)
    np.testing.assert_array_equal(got.T, w.dense(jnp.float32))


def lowered_within_the_least_shared_memory(scheme, count):
    from jax.experimental.mosaic.gpu.core import artificial_shared_memory_limit

    with artificial_shared_memory_limit(SHARED_BYTES):
        lower_for_cuda(portable(any_card.swiglu, fp8=False), tokens(count, 256), scheme.abstract((256, 256)))


@pytest.mark.parametrize("group", [16, 32])
def test_8_bits_in_small_groups_lower_with_many_tokens(group):
    lowered_within_the_least_shared_memory(Scheme(INT8, group, F16), 512)


@pytest.mark.slow
@pytest.mark.parametrize("count", [32, 384, 512], ids=lambda count: f"{count} tokens")  # the largest of each tiling
@pytest.mark.parametrize("group", [16, 32, 64, 128])
@pytest.mark.parametrize(
    ("code", "scales", "zeros"),
    [(INT4, F32, True), (INT8, F32, True), (INT8, F16, True), (E4M3, F32, False), (E2M1, np.dtype(FP8), False)],
    ids=["int4", "int8", "int8 with float16 scales", "e4m3", "e2m1"],
)
def test_every_grouped_format_lowers_at_every_size(code, scales, zeros, group, count):
    scheme = Scheme(code, group, scales, zeros)
    lowered_within_the_least_shared_memory(scheme, count)
    if count == 512:
        lower_for_cuda(hopper.linear, tokens(count, 1024), scheme.abstract((16_384, 1024)))


def test_split_k_of_an_uneven_inner_dimension():
    arguments = random_like(Noise(), tokens(40, 17 * 128), FORMATS["int4"]((128, 17 * 128)))
    got = run_kernel(portable(any_card.output_projection), *arguments)
    assert len(got) == 2 and relative_error(got.astype(F32).sum(0), linear.linear_reference(*arguments)) < BF16


@pytest.mark.parametrize(("name", "count"), [("nvfp4", 8), ("block fp8", 112)])
def test_swiglu(name, count):
    kernel = portable(any_card.swiglu)
    assert (
        start_up_error(linear.swiglu, tokens(count, 256), FORMATS[name]((256, 256)), kernel=kernel, fp8=False)
        < 2 * BF16
    )


def test_tiles_past_the_length_are_skipped():
    """The interpreter starts a result as NaN."""
    a, w = random_like(Noise(0), tokens(192, 128), FORMATS["int4"]((64, 128)))
    got = run_kernel(portable(any_card.linear), a.replace(length=jnp.array([64])), w)
    assert relative_error(got[:96], linear.linear_reference(a, w)[:96]) < BF16 and np.isnan(got[96:]).all()


def test_the_gates_share_the_launch():
    weights = FORMATS["int4"]((128, 256)), FORMATS["dense"]((64, 256))
    kernel = portable(any_card.delta_projection)
    assert "portable_matmul_pair" in lower_for_cuda(kernel, tokens(8, 256), *weights)
    assert start_up_error(linear.delta_projection, tokens(8, 256), *weights, kernel=kernel) < BF16


@pytest.mark.parametrize("name", list(FORMATS)[2:])
def test_each_grouped_format_on_hopper(name):
    assert start_up_error(linear.output_projection, tokens(40, 256), FORMATS[name]((256, 256))) < BF16


@pytest.mark.parametrize(
    ("scheme", "count", "rows", "depth"),
    [
        (ROUNDED_INT4, 40, 128, 2),
        (ROUNDED_INT4, 8, 256, 2),
        (ROUNDED_INT8, 40, 256, 1),
        (Scheme(E4M3, 128, F32), 8, 128, 2),
    ],
)
def test_with_few_tokens_hopper_scales_the_sums(monkeypatch, scheme, count, rows, depth):
    monkeypatch.setattr(tilings, "LARGE_MATRIX", 0)
    monkeypatch.setattr(tilings, "PROCESSORS", 1)
    a, w = tokens(count, 512), scheme.abstract((rows, 512))
    tiling = tilings.for_matmul(Operands(w, np.empty(a.shape)))
    assert (tiling.scales_sums, tiling.rows, tiling.depth) == (True, rows, depth)
    assert start_up_error(linear.linear, a, w) < BF16


def test_the_last_tile_of_a_grouped_swiglu_is_split(monkeypatch):
    monkeypatch.setattr(tilings, "LARGE_MATRIX", 0)
    monkeypatch.setattr(tilings, "PROCESSORS", 2)
    a, w = tokens(8, 2560), ROUNDED_INT4.abstract((768, 2560))
    tiling = tilings.for_gated_matmul(Operands(w, np.empty(a.shape)), False)
    assert (tiling.scales_sums, tiling.whole, tiling.split) == (True, 2, 2)
    assert start_up_error(linear.swiglu, a, w, fp8=False) < 2 * BF16


@pytest.mark.parametrize(("count", "kernel"), [(8, portable(any_card.head_logits)), (80, hopper.head_logits)])
def test_the_head_that_int4_rounds_to_8_bits(count, kernel):
    hidden, head = tokens(count, 256).values, ROUNDED_INT8.abstract((768, 256))
    assert start_up_error(linear.head_logits, hidden, head, kernel=kernel) < BF16


@pytest.mark.parametrize(("name", "count", "depth"), [("nvfp4", 144, 128), ("int4", 40, 2048)], ids=["gated", "apart"])
def test_grouped_swiglu_on_hopper(name, count, depth):
    a, w = tokens(count, depth), FORMATS[name]((256, depth))
    assert bool(tilings.for_gate_apart(Operands(w, np.empty(a.shape)))) == (depth > 128)
    assert start_up_error(linear.swiglu, a, w, fp8=False) < 2 * BF16


@pytest.mark.parametrize("name", ["int4 in activation order", "nvfp4", "block fp8"])
def test_experts_beside_a_dense_shared_one_and_dead_tokens(name):
    routed, shared = (
        Mlp(make((*e, 256, 128)), make((*e, 128, 128))) for make, e in [(FORMATS[name], [32]), (FORMATS["dense"], [])]
    )
    a, moe = random_like(
        Noise(), tokens(8, 128), Experts(*(array((n, 128), jnp.bfloat16) for n in (32, 1)), routed, shared)
    )
    live = np.arange(8) % 3 == 0
    got = run_kernel(
        portable(experts.experts, top_k=2), Activation(jnp.where(live[:, None], a.values, jnp.nan)), moe, live
    )
    assert relative_error(got.astype(F32).sum(0)[live], experts_reference(a, moe, live, top_k=2)[0][live]) < 2 * BF16


def test_the_gates_share_the_launch_on_hopper(rewritten):
    weights = FORMATS["int4"]((256, 384)), FORMATS["dense"]((128, 384))
    assert "grouped_matmul_pair" in lower_for_cuda(linear.delta_projection.candidates[0].run, tokens(40, 384), *weights)
    assert start_up_error(linear.delta_projection, tokens(40, 384), *weights) < BF16
    if jax.default_backend() != "gpu":
        assert sum(rewritten) == 8 * 128  # the gates' tiles of 16 tokens start at 0, 16 and 24
