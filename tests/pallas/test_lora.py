"""The LoRA kernels, against each token's own adapter merged into the weight."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgdn.pallas import lora
from jgdn.pallas.activation import Activation
from jgdn.pallas.common import lora as common
from jgdn.pallas.common.norm import gated_heads
from jgdn.pallas.hopper import linear as hopper
from jgdn.pallas.norm import gate_heads
from jgdn.pallas.portable import experts as any_card
from jgdn.pallas.weights import FP8, WITH_VALUES, Adapted, BlockFP8, Dense, Mlp, Shrunk, Updates
from tests.pallas.conftest import lower_for_cuda, needs_mosaic, portable, relative_error, run_kernel, start_up_error

pytestmark = needs_mosaic
RANK = 16


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def abstract_updates(tokens, parts, inner, width, *experts):
    b = array(*experts, -(-sum(parts) // 128) * 128, width)
    return Updates(array(*experts, len(parts) * width, inner), b, parts, array(tokens, width))


def fp8_weight(rows, inner):
    return BlockFP8(array(rows, inner, dtype=FP8), array(rows // 128, inner // 128, dtype=jnp.float32))


@pytest.mark.parametrize(
    ("tokens", "parts", "width", "splits", "gated", "on_any_card"),
    [
        (8, (256, 128, 128), 64, (1, 2), False, False),
        (48, (128,), 192, (3, 1), False, True),
        (16, (48, 48), 64, (1, 2), False, False),
        (64, (128, 128), 128, (1, 1), True, False),
    ],
    ids=["three modules", "split, with B beyond the registers", "narrow", "gated, in a loop"],
)
def test_each_token_gets_its_own_adapters_update(tokens, parts, width, splits, gated, on_any_card, monkeypatch):
    monkeypatch.setattr(common, "BLOCKS", 1)
    rng, rows = np.random.default_rng(0), sum(parts)
    shapes = (splits[0], tokens, rows), (splits[1], tokens, len(parts), width), (-(-rows // 128) * 128, width)
    y, h, b = (rng.normal(size=shape).astype(jnp.bfloat16) for shape in shapes)
    adapter = rng.integers(-1, width // RANK, tokens)  # -1 is none
    columns = np.arange(width) // RANK == adapter[:, None]
    h, want = np.where(columns[:, None], h, np.nan).astype(h.dtype), y.astype(np.float32).sum(0)
    for token in np.flatnonzero(adapter >= 0):
        own = h[:, token][..., columns[token]].astype(np.float32).sum(0)
        want[token] += (np.repeat(own, parts, axis=0) * b[:rows, columns[token]].astype(np.float32)).sum(1)

    kernel = partial(common.lora_swiglu, fp8=True) if gated else common.lora_expand
    shrunk = Shrunk(y, h.reshape(*h.shape[:2], -1), Updates(None, b, parts, columns.astype(y.dtype)))
    got = run_kernel(portable(kernel) if on_any_card else kernel, shrunk)
    if gated:
        want = jax.nn.silu(want[:, : rows // 2]) * want[:, rows // 2 :]
        assert relative_error(got.rounded(), want) < 4e-2
    assert relative_error(got.values if gated else got[0], want) < 6e-3


def test_the_delta_rules_two_projections_share_an_expand():
    shapes = [(128, 128), (16, 16)]
    both = [Shrunk(array(1, 8, sum(parts)), array(2, 8, 128), abstract_updates(8, parts, 128, 64)) for parts in shapes]
    assert start_up_error(lora.lora_expand, *both) < 6e-3


@pytest.mark.parametrize(("tokens", "gates"), [(8, 32), pytest.param(128, 64, marks=pytest.mark.slow)])
def test_the_factors_share_the_bases_launch(tokens, gates, rewritten):
    x = jax.eval_shape(lambda x: Activation(x, x).holding(x), array(tokens, 512))
    arguments = x, (fp8_weight(128, 512), Dense(array(gates, 512))), (Dense(array(64, 512)),) * 2
    assert lower_for_cuda(partial(hopper.lora_shrink, split=False), *arguments).count("@mosaic_gpu") == 1
    assert start_up_error(lora.lora_shrink, *arguments, split=False) < lora.lora_shrink.tolerance


@pytest.mark.slow
def test_routed_experts_with_factors_of_their_own():
    tokens, count, kernel = 8, 32, portable(any_card.lora_experts)
    routed = (Adapted(array(count, n, 128), abstract_updates(tokens, (n,), 128, 64, count)) for n in (256, 128))
    arguments = Activation(array(tokens, 128)), array(tokens, count, dtype=jnp.float32), Mlp(*routed)
    assert start_up_error(lora.lora_experts, *arguments, array(tokens, dtype=bool), kernel=kernel, top_k=1) < 2e-2


def test_what_feeds_an_adapted_weight_gives_both_forms():
    o, gates = (np.random.default_rng(seed).normal(size=(8, 128)).astype(jnp.bfloat16) for seed in range(2))
    got = run_kernel(partial(gated_heads, eps=1e-6, fp8=WITH_VALUES), o, gates, np.ones(128, np.float32))
    want = gate_heads(o, gates, np.ones(128, np.float32), 1e-6)
    assert relative_error(got.values, want) < 6e-3 < relative_error(got.rounded(), want) < 4e-2
