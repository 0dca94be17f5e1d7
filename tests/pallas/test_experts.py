"""The block against its definition, a token at a time in float64."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgdn.pallas.activation import Activation
from jgdn.pallas.common.expert_routing import Tokens, choose
from jgdn.pallas.common.expert_sort import Sorted, Tiles, dispatch
from jgdn.pallas.experts import apply_mlp, experts, experts_reference
from jgdn.pallas.hopper import crowded_experts, deterministic
from jgdn.pallas.hopper.experts import experts as experts_kernel
from jgdn.pallas.hopper.matmul import matmul
from jgdn.pallas.hopper.pipeline import Operands, Tiling
from jgdn.pallas.noise import Noise
from jgdn.pallas.op import random_like
from jgdn.pallas.sequences import experts_sequences_reference
from jgdn.pallas.weights import BlockFP8, Experts
from scripts.bench.kernels.experts import abstract_experts
from tests.pallas.conftest import (
    lower_for_cuda,
    needs_mosaic,
    relative_error,
    run_kernel,
    start_up_error,
    unmet,
)
from tests.pallas.test_linear import BF16, case


def matrix(weight, *expert):
    w = weight.w[expert].astype(np.float64)
    return w * np.kron(weight.scale[expert], np.ones((128, 128))) if isinstance(weight, BlockFP8) else w


def random_experts(*shape, fp8):
    """With `fp8` "routed", the shared expert is dense."""
    moe = random_like(Noise(), *abstract_arguments(8, *shape, fp8=fp8)[1])
    return Experts(*(gate * shape[1] ** -0.5 for gate in moe[:2]), *moe[2:])


def definition(x, moe, top_k):
    """One token's output, and the experts that it chose."""

    def mlp(weights, *expert):
        gate, up = np.split(matrix(weights.gate_up, *expert) @ x, 2)
        return matrix(weights.down, *expert) @ (gate / (1 + np.exp(-gate)) * up)

    odds = np.exp(moe.router.astype(np.float64) @ x)
    chosen = np.argsort(-odds, kind="stable")[:top_k]
    routed = sum(odds[e] / odds[chosen].sum() * mlp(moe.routed, e) for e in chosen)
    return routed + mlp(moe.shared) / (1 + np.exp(-moe.shared_gate[0].astype(np.float64) @ x)), chosen


def compare(run, op, shape, fp8, tokens, live, top_k, dtype, tolerance, poison=True):
    """Dead tokens and experts that nobody chose hold NaN. Every other live token is alike, to share experts."""
    moe = jax.tree.map(np.array, jax.jit(functools.partial(random_experts, *shape, fp8=fp8))())
    x, normal = np.full((tokens, shape[1]), np.nan, dtype), np.random.default_rng(0).standard_normal
    x[live] = normal((len(live), shape[1]))
    x[live[::2]] = normal(shape[1]) + 0.1 * x[live[::2]]
    want, chosen = zip(*(definition(x[t].astype(np.float64), moe, top_k) for t in live), strict=True)
    for weight in moe.routed if poison else ():
        weight.w[np.setdiff1d(np.arange(shape[0]), chosen)] = np.nan

    got = run(functools.partial(op, top_k=top_k), Activation(x), moe, np.isin(np.arange(tokens), live))
    got = np.asarray(got, np.float32).reshape(-1, *x.shape).sum(0)
    for token, expected in zip(live, want, strict=True):
        assert relative_error(got[token], expected) < tolerance


@pytest.mark.parametrize(("shape", "fp8"), [((6, 24, 8), False), ((5, 256, 128), True)])
def test_reference_follows_the_definition(shape, fp8):
    live = [t for t in range(40) if t % 7]
    compare(lambda f, *args: jax.jit(f)(*args), experts_reference, shape, fp8, 40, live, 2, np.float32, 1e-5)


def test_the_differentiable_form_follows_the_definition():
    def op(a, moe, live, top_k):
        return experts_sequences_reference(a.values, moe, top_k=top_k)[0]

    compare(lambda f, *args: jax.jit(f)(*args), op, (6, 24, 8), False, 40, [*range(40)], 2, np.float32, 1e-5, False)


@needs_mosaic
@pytest.mark.parametrize(("shared", "run"), [(False, 8), (True, 2)])
@pytest.mark.parametrize("chosen", [[[0, 31]] * 12, [[0, 2], [-1, -1], [5, 2], [2, 7]], [[-1, -1]] * 4])
def test_every_choice_gets_its_own_row_in_its_experts_tiles(chosen, shared, run):
    chosen, x = np.array(chosen), Noise()((len(chosen), 128))
    live, logits = chosen[:, 0] >= 0, 2 * jax.nn.one_hot(chosen[:, 0], 32) + jax.nn.one_hot(chosen[:, 1], 32)

    def sort(logits, x, live):
        return dispatch(Tokens(x), choose(logits[None], x, x[:1], live, 2), 2, 8, run, shared=shared)

    (moved, _), rows, (owners, starts, runs, (used,)), _ = run_kernel(sort, logits, x, live)
    want = np.pad(chosen, ((0, 0), (0, int(shared))), constant_values=32)[live]
    assert (rows[~live] == -1).all() and len(set(rows[live].ravel())) == want.size
    assert (moved[rows[live]] == np.asarray(x)[live, None]).all()
    assert (owners[used:] == -1).all() and (starts[:used] * run + 8 <= len(moved)).all()
    assert (starts[:used] == np.cumsum(runs[:used]) - runs[:used]).all() and (runs[:used] * run <= 8).all()
    run_owners = np.repeat(owners[:used], runs[:used])
    assert (run_owners[rows[live] // run] == want).all()
    assert set(rows[live].ravel() // run) == set(range(len(run_owners)))


@needs_mosaic
@pytest.mark.parametrize(
    "tiling",
    [Tiling(128, 16, 5, blocks=2, halves=True), Tiling(256, 16, 2, depth=2, blocks=4)],
    ids=["a ring longer than a tile, and half tiles", "more blocks than tiles"],
)
def test_a_tile_takes_its_experts_weights_and_writes_only_its_rows(tiling):
    a, w = case(48, 3 * 256, 256)
    w = BlockFP8(w.w.reshape(3, 256, 256), w.scale.reshape(3, 2, 2))
    tiles = Tiles(*(np.array(x, np.int32) for x in ([2, 0, 1, -1], [0, 1, 3, -1], [1, 2, 1, -1], [3])))
    source = Operands(w.w[2], a.fp8, w.scale[2], a.scale, BlockFP8(w.w[:2], w.scale[:2]), tiles)
    (got,) = run_kernel(lambda source: matmul(source, replace(tiling, computed_weights=True)), source)
    for expert, rows in [(2, slice(0, 8)), (0, slice(8, 24)), (1, slice(24, 32))]:
        assert relative_error(got[rows], a.rounded()[rows] @ matrix(jax.tree.map(np.asarray, w), expert).T) < BF16


@needs_mosaic
@pytest.mark.parametrize("processors", [1, 5], ids=["several tiles in a block", "more blocks than tiles"])
def test_crowded_experts_gather_their_tokens_and_write_only_their_rows(monkeypatch, processors):
    """The shared expert's tile takes one consumer and a run of the other's, and the next is not half full."""
    monkeypatch.setattr(crowded_experts, "PROCESSORS", processors)
    moe, x = random_experts(2, 256, 128, fp8=True), Noise()((24, 256))
    a, origin = Activation(x, x).holding(x), np.random.default_rng(0).integers(0, 24, 288, np.int32)
    origin[70:72] = 1 << 30, -5  # rows that no choice has
    tiles = Tiles(*(np.array(x, np.int32) for x in ([2, 1, 0, -1], [0, 9, 12, -1], [9, 3, 8, -1], [3])))
    got = run_kernel(crowded_experts.crowded_matmuls, Sorted(Tokens(a.fp8, a.scale), None, tiles, origin), moe)
    mlps = [jax.tree.map(lambda w, expert=expert: w[expert], moe.routed) for expert in (1, 0)]
    for mlp, rows in zip((moe.shared, *mlps), (slice(0, 70), slice(72, 96), slice(96, 160)), strict=True):
        assert relative_error(got[rows], apply_mlp(a.rounded()[origin[rows]], mlp)) < 4e-2


@needs_mosaic
@pytest.mark.slow
def test_crowded_experts_follow_the_definition(monkeypatch):
    monkeypatch.setattr(crowded_experts, "PROCESSORS", 2)
    monkeypatch.setattr("jgdn.pallas.hopper.experts.CROWDED", 0)
    compare(run_kernel, experts_kernel, (64, 256, 128), True, 40, [3, 4, 39], 2, jnp.bfloat16, 7e-2)


# FP8 rounds the tokens and then the hidden values to three bits, which costs about 3% each time.
@needs_mosaic
@pytest.mark.parametrize(
    ("shape", "fp8", "tokens", "live", "tolerance"),
    [
        ((64, 256, 128), True, 8, [1, 2, 6], 7e-2),
        pytest.param((128, 512, 64), False, 16, [0, 9, 15], 1e-2, marks=pytest.mark.slow),
        pytest.param((64, 256, 128), True, 40, [3, 4, 39], 7e-2, marks=pytest.mark.slow),
        pytest.param((64, 128, 64), False, 40, [*range(1, 20), 39], 1e-2, marks=pytest.mark.slow),
        pytest.param((64, 128, 128), "routed", 8, [1, 6], 7e-2, marks=pytest.mark.slow),
        pytest.param((64, 256, 128), "routed", 40, [3, 39], 7e-2, marks=pytest.mark.slow),
    ],
    ids=["few-fp8", "few-bf16", "many-fp8", "many-bf16", "few-mixed", "many-mixed"],
)
def test_kernel_follows_the_definition(shape, fp8, tokens, live, tolerance):
    compare(run_kernel, experts_kernel, shape, fp8, tokens, live, 2, jnp.bfloat16, tolerance)


@needs_mosaic
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="too large to interpret")
@pytest.mark.parametrize(("inner", "fp8"), [(512, True), (128, True), (512, False), (64, False), (512, "routed")])
@pytest.mark.parametrize("tokens", [8, 32, 64, 288, 1024, 4096])
def test_start_up_check(tokens, inner, fp8):
    assert start_up_error(experts, *abstract_arguments(tokens, 256, 2048, inner, fp8=fp8), top_k=8) < 6e-2


@needs_mosaic
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="too large to interpret")
@pytest.mark.parametrize("fp8", [True, False])
def test_no_bit_depends_on_the_size_of_a_tile(fp8):
    moe = jax.jit(functools.partial(random_experts, 256, 2048, 512, fp8=fp8))()
    x, kernel = Noise()((4096, 2048)).astype(jnp.bfloat16), functools.partial(deterministic.experts, top_k=8)
    first, *others = (
        run_kernel(kernel, Activation(x[:tokens]), moe, np.ones(tokens, bool))[0, :64].astype(np.float32)
        for tokens in (64, 128, 288, 1024, 2048, 4096)
    )
    assert np.isfinite(first).all() and first.any() and all((other == first).all() for other in others)


def abstract_arguments(tokens, *shape, fp8):
    moe = abstract_experts(*shape, fp8=bool(fp8))
    if fp8 == "routed":
        moe = moe._replace(shared=abstract_experts(*shape, fp8=False).shared)
    return (
        Activation(jax.ShapeDtypeStruct((tokens, shape[1]), jnp.bfloat16)),
        moe,
        jax.ShapeDtypeStruct((tokens,), bool),
    )


@needs_mosaic
@pytest.mark.parametrize(("tokens", "inner", "fp8"), [(8, 512, True), (2048, 512, True), (24, 64, False)])
def test_kernel_lowers(tokens, inner, fp8):
    text = lower_for_cuda(
        functools.partial(experts_kernel, top_k=8), *abstract_arguments(tokens, 256, 2048, inner, fp8=fp8)
    )
    assert "stablehlo.sort" not in text


@needs_mosaic
@pytest.mark.slow
@pytest.mark.parametrize("tokens", [72, 128, 288, 1024, 2048, 4096])
@pytest.mark.parametrize(
    ("width", "inner", "fp8"), [(4096, 1024, True), (3072, 128, True), (2048, 512, False), (2048, 64, False)]
)
def test_every_size_of_tile_fits_shared_memory(tokens, width, inner, fp8):
    arguments = abstract_arguments(tokens, 256, width, inner, fp8=fp8)
    assert "expert_linear" in lower_for_cuda(functools.partial(experts_kernel, top_k=8), *arguments)


@pytest.mark.parametrize(("shape", "need"), [((8, 128, 64), "64 experts"), ((64, 128, 32), "whole tiles")])
def test_kernel_refuses_what_it_cannot_serve(shape, need):
    assert need in unmet(experts, *abstract_arguments(8, *shape, fp8=False), top_k=2)
