"""Several steps with rollback, against the layer's definition run in float64 on the accepted tokens alone."""

from functools import cache, partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgdn.common.sizes import MAX_ACCEPTED
from jgdn.model.delta import GatedDeltaNet
from jgdn.pallas.common.delta_decode import FEW_ROWS
from jgdn.pallas.delta_decode import delta_decode, delta_decode_reference
from jgdn.pallas.delta_state import DeltaWeights
from jgdn.pallas.hopper.delta_decode import delta_decode as delta_decode_kernel
from jgdn.pallas.kernels import REFERENCES
from jgdn.pallas.portable.delta_decode import delta_decode as portable_kernel
from jgdn.pallas.rows import DecodeRows
from jgdn.pallas.tree import TreeRows
from tests.pallas.conftest import (
    SECOND,
    TREE,
    delta_shapes,
    kernel_runner,
    lower_for_cuda,
    needs_mosaic,
    paths_of,
    portable,
    relative_error,
    start_up_error,
    unmet,
)

EPS = 1e-6


def silu(x):
    return x / (1 + np.exp(-x))


def definition(weights, history, recurrent, qkvz, ba):
    """The outputs, and (history, recurrent state) after each number of tokens."""
    (heads, dim, _), channels = recurrent.shape, history.shape[1]
    outputs, states = [], [(history, recurrent)]
    for token, gates in zip(qkvz.astype(np.float64), ba.astype(np.float64), strict=True):
        inputs = np.vstack([history, token[:channels]])
        qk, v = np.split(silu((weights.conv * inputs).sum(0)).reshape(-1, dim), [-heads])
        qk = qk.repeat(2 * heads // len(qk), axis=0).reshape(2, heads, dim)
        q, k = qk / np.sqrt((qk**2).sum(-1, keepdims=True) + 1e-6)
        decay = np.exp(-np.exp(weights.A_log) * np.logaddexp(0, gates[heads:] + weights.dt_bias))
        recurrent, beta = recurrent * decay[:, None, None], 1 / (1 + np.exp(-gates[:heads, None]))
        recurrent = recurrent + (beta * (v - np.einsum("hvk,hk->hv", recurrent, k)))[..., None] * k[:, None]
        o = np.einsum("hvk,hk->hv", recurrent, q) / np.sqrt(dim)
        outputs.append(
            (o / np.sqrt((o**2).mean(-1, keepdims=True) + EPS) * weights.norm).ravel() * silu(token[channels:])
        )
        states.append((history := inputs[1:], recurrent))
    return np.array(outputs), states


def play(op, heads, dtype, width, script, tolerance, *, head=128, log_rate=-2.0, equal_keys=False, tree=False):
    """Each step of the script gives each row (slot, count, accepted), or None. All that is not live holds NaN.

    The engine's own rule says when a row folds. Returns whether each did: only then was its recurrent state written.
    With `tree`, rows are the first nodes of TREE, and what they accept is the path to the last step's n-th node.
    """
    random, tokens = np.random.default_rng(0), -(-len(script[0]) * width // 8) * 8
    *shapes, weights, state = delta_shapes(*heads, width, tokens, dtype, head)
    weights = DeltaWeights(
        *(random.normal(mean, 0.5, w.shape).astype("f") for w, mean in zip(weights, (0, log_rate, 0, 1), strict=True))
    )
    state = jax.tree.map(lambda x: np.full(x.shape, np.nan, x.dtype), state.replace(layer=None)).replace(layer=SECOND)
    (ring, channels), capacity, keys = state.window.shape[2:], state.decay.shape[3], 2 * heads[0] * head
    repeated, position, pending, after = random.normal(size=keys), {}, {}, {}
    for slot in sorted({row[0] for step in script for row in step if row}):
        history = random.normal(size=(3, channels))
        history[:, :keys] = repeated if equal_keys else history[:, :keys]
        position[slot], pending[slot] = slot + 1, 0
        state.window[1, slot, np.arange(slot - 2, slot + 1) % ring] = history
        state.recurrent[1, slot] = random.normal(0, 0.1, state.recurrent.shape[2:])
        after[slot] = [(np.float64(history.astype(dtype)), np.float64(state.recurrent[1, slot]))]

    paths = paths_of(TREE[: width - 1] if tree else range(width - 1))
    ancestors = np.int32([[sum(1 << node for node in path[:-1]) for path in paths]] * len(script[0]))
    folds, last_rows = [], {}
    for step in script:
        qkvz, ba = (np.full(x.shape, np.nan, dtype) for x in shapes)
        live, table = [], np.array([(-1, 70, width, capacity, 1)] * len(step), np.int32)
        for r, (slot, count, accepted) in ((r, row) for r, row in enumerate(step) if row):
            span = slice(r * width, r * width + count)
            qkvz[span], ba[span] = random.normal(size=qkvz[span].shape), random.normal(size=ba[span].shape)
            if equal_keys:
                qkvz[span, :keys], ba[span, : heads[1]] = repeated, 8
            path = paths[accepted - 1] if accepted else []
            if tree and path:
                kept = GatedDeltaNet.keep_path(REFERENCES, jax.device_put(state), last_rows[slot], jnp.array([path]))
                state = jax.tree.map(np.asarray, kept)
            position[slot], waiting = position[slot] + len(path), pending[slot] + len(path)
            fold, left = GatedDeltaNet.fold(state, DecodeRows(slot, position[slot], count, waiting, None, width))
            folds.append(bool(fold))
            table[r], pending[slot] = (slot, position[slot], count, waiting, folds[-1]), int(left)
            last_rows[slot] = SimpleNamespace(decode=DecodeRows(*table[r, :, None].copy(), width))
            live.append((span, slot, after[slot][accepted], folds[-1]))
        before, rows = state, DecodeRows(*table.T, width, TreeRows(table[:, 1], ancestors) if tree else None)
        out, state = jax.tree.map(np.asarray, op(qkvz, ba, weights, state, rows))

        idle = np.setdiff1d(np.arange(9), table[:, 0])
        for old, new in zip(*(jax.tree.leaves(x.replace(layer=None)) for x in (before, state)), strict=True):
            assert old[0].tobytes() == new[0].tobytes() and old[1, idle].tobytes() == new[1, idle].tobytes()
        for span, slot, (history, recurrent), folded in live:
            if folded:
                assert relative_error(state.recurrent[1, slot], recurrent) < tolerance
            else:
                assert state.recurrent[1, slot].tobytes() == before.recurrent[1, slot].tobytes()
            own = paths[: span.stop - span.start]
            ends = [definition(weights, history, recurrent, qkvz[span][path], ba[span][path]) for path in own]
            want, after[slot] = [out[-1] for out, _ in ends], [(history, recurrent), *(each[-1] for _, each in ends)]
            if len(want):
                assert relative_error(out.rounded()[span], want) < (tolerance if out.fp8 is None else 3.2e-2)
    assert any(folds) and (width > MAX_ACCEPTED or not all(folds))
    return folds


def every_accepted_length(width):
    """Slot 0 is live only at first and at last, slot 1 never, and the rows trade places."""
    script = [[(2, width, 0), None, (0, width, 0)]]
    for n in range(width // 2 + 1):
        script.append([None, (2, width, n), (3, width, width + 1 - n if n else 0)])
    script.append([(3, 0, (width + 1) // 2), (2, 1, width), None])  # no tokens, and no drafts
    script.append([(2, width, 1), (0, width, width), (3, width, 0)])
    assert {row[2] for step in script for row in step if row} == set(range(width + 1))
    return script


A_FULL_LIST = [[(0, 9, 0), None, None], [(3, 0, 0), (0, 9, 7), None], [None, None, (0, 9, 9)]]
EXTREMES = [{"log_rate": 5.0}, {"log_rate": -30.0, "equal_keys": True}]
reference = jax.jit(partial(delta_decode_reference, eps=EPS, fp8=False))


@pytest.mark.parametrize("width", [1, 9, 16])
def test_reference_follows_the_definition(width):
    play(reference, (2, 6), np.float32, width, every_accepted_length(width), 1e-5, head=16)


def through_a_tree(width):
    """To a node off the first path, to the last node with a shorter row beside it, and to none."""
    return [
        [(0, width, 0), None, (2, width, 0)],
        [(2, 5, width), (0, width, 8), None],
        [(0, width, width - 1), None, (2, 0, 4)],
    ]


@pytest.mark.parametrize("width", [10, 20])
def test_reference_follows_the_definition_along_each_path_of_a_tree(width):
    play(reference, (2, 6), np.float32, width, through_a_tree(width), 1e-5, head=16, tree=True)


def test_without_drafts_the_recurrent_state_is_written_once_in_sixteen_steps():
    written = play(reference, (1, 2), np.float32, 1, [[(0, 1, int(step > 0))] for step in range(50)], 1e-5, head=16)
    assert np.flatnonzero(written).tolist() == [16, 32, 48]


@pytest.mark.parametrize("extreme", EXTREMES)
def test_reference_at_extreme_gates(extreme):
    play(reference, (1, 2), np.float32, 9, A_FULL_LIST, 1e-5, head=16, **extreme)


@cache
def kernel(fp8=False):
    return kernel_runner(partial(delta_decode_kernel, eps=EPS, fp8=fp8))


@needs_mosaic
@pytest.mark.parametrize(("width", "heads", "fp8"), [(1, (2, 4), True), (9, (1, 2), False), (16, (1, 1), True)])
def test_kernel_follows_the_definition(width, heads, fp8):
    script = every_accepted_length(width)
    play(kernel(fp8), heads, jnp.bfloat16, width, script if width < 16 else script[:4], 1e-2)


@needs_mosaic
@pytest.mark.parametrize("extreme", EXTREMES)
def test_kernel_at_extreme_gates(extreme):
    play(kernel(), (1, 2), jnp.bfloat16, 9, A_FULL_LIST, 1e-2, **extreme)


@needs_mosaic
@pytest.mark.parametrize(("width", "script"), [(9, A_FULL_LIST), (1, [[(0, 1, int(step > 0))] for step in range(17)])])
def test_portable_kernel_follows_the_definition(width, script):
    play(kernel_runner(portable(portable_kernel, eps=EPS, fp8=False)), (1, 2), jnp.bfloat16, width, script, 1e-2)


@needs_mosaic
@pytest.mark.parametrize(("width", "is_portable"), [(20, False), (10, False), (20, True)])
def test_kernels_follow_the_definition_along_each_path_of_a_tree(width, is_portable):
    run = kernel_runner(portable(portable_kernel, eps=EPS, fp8=False)) if is_portable else kernel(True)
    play(run, (1, 2 if width < 20 else 1), jnp.bfloat16, width, through_a_tree(width), 1e-2, tree=True)


@needs_mosaic
@pytest.mark.parametrize(("width", "tree"), [(20, True), (7, False)])
def test_a_team_of_warpgroups_follows_the_definition(width, tree):
    """There are few rows. One is dead at first, and the other fills its list."""
    script = [[None, (0, width, 0)], [(0, width, width), (2, 3, 0)], [(2, width, 2), (0, width, width - 1)]]
    assert len(script[0]) <= FEW_ROWS
    play(kernel(True), (1, 2 if width < 20 else 1), jnp.bfloat16, width, script, 1e-2, tree=tree)


def arguments(heads, width, **shape):
    return *delta_shapes(*heads, width, 8 * width, **shape), DecodeRows(
        *[jax.ShapeDtypeStruct((8,), jnp.int32)] * 5, width
    )


@needs_mosaic
@pytest.mark.slow
@pytest.mark.parametrize("gate", ["silu", "sigmoid"])
def test_start_up_check_passes(gate):
    heads = (16, 48) if jax.default_backend() == "gpu" else (1, 1)
    assert start_up_error(delta_decode, *arguments(heads, 4), eps=EPS, fp8=False, gate=gate) < 1e-2


@needs_mosaic
@pytest.mark.parametrize(("heads", "width"), [((16, 48), 9), ((16, 16), 1), ((2, 6), 5), ((2, 6), 2)])
def test_kernel_lowers_in_place(heads, width):
    text = lower_for_cuda(partial(delta_decode_kernel, eps=EPS, fp8=True), *arguments(heads, width))
    assert text.count("stablehlo.output_operand_alias<") == 4


@pytest.mark.parametrize(
    ("width", "shape", "need"), [(9, {"head": 64}, "heads"), (21, {}, "tokens a row"), (9, {"dtype": "f"}, "bfloat16")]
)
def test_kernel_refuses_what_it_cannot_serve(width, shape, need):
    assert need in unmet(delta_decode, *arguments((1, 2), width, **shape))
