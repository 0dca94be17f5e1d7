"""A twin's kernels match its reference, and give eight tokens the bits that they give them among many."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgdn.common.sizes import BLOCK
from jgdn.model.deterministic import delta_rule
from jgdn.pallas.activation import Activation
from jgdn.pallas.attention import attention_prefill_reference
from jgdn.pallas.common.fixed_splits import NEAR, FixedSchedule, first_page, share_splits, split_count
from jgdn.pallas.common.kv_splits import Tiling
from jgdn.pallas.conv_decode import conv_decode
from jgdn.pallas.deterministic import TWINS
from jgdn.pallas.hopper import tilings
from jgdn.pallas.hopper.pipeline import Operands
from jgdn.pallas.op import ROUNDED
from jgdn.pallas.recurrence import recurrence_decode, recurrence_prefill
from jgdn.pallas.rows import DecodeRows
from jgdn.pallas.weights import BlockFP8, Dense
from scripts.bench.kernels.experts import abstract_experts
from tests.pallas.conftest import (
    delta_shapes,
    kernel_runner,
    lower_for_cuda,
    needs_mosaic,
    portable,
    relative_error,
    run_kernel,
    start_up_error,
)
from tests.pallas.exact_cases import AttentionCase, DeltaCase, drafts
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


@pytest.mark.parametrize(("hopper", "groups", "split"), [(True, 26, 3), (False, 16, 2)], ids=["hopper", "portable"])
def test_a_matmul_is_split_alike(hopper, groups, split):
    """On Hopper few tokens take two groups in a step and many take one, and the pieces cannot be equal."""
    w = BlockFP8(few_bits(128, groups * 128).astype(jnp.float8_e4m3fn), jnp.ones((1, groups)))
    assert len(both_sizes("output_projection", hopper, few_bits(160, groups * 128), lambda _: (w,))) == split


def test_the_end_of_a_gated_matmul_is_split_alike(monkeypatch):
    monkeypatch.setattr(tilings, "PROCESSORS", 2)
    w, x = BlockFP8(few_bits(768, 1280).astype(jnp.float8_e4m3fn), jnp.ones((6, 10)) / 16), few_bits(128, 1280)
    for count in (8, len(x)):
        tiling = tilings.gated_with_fixed_split(Operands(w.w, x[:count], w.scale), tokens_left=False)
        assert (tiling.whole, tiling.split) == (2, 2)
    both_sizes("swiglu", True, x, lambda _: (w,), fp8=False)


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


@pytest.mark.parametrize(("hopper", "is_tree", "log_rate"), [(True, True, -4), (False, False, -4), (True, True, 2)])
def test_the_delta_rule_gives_drafts_the_bits_of_a_prompt(hopper, is_tree, log_rate):
    """At the highest rate of decay, the state's scale starts again every few tokens."""

    def run(op, *arguments):
        return TWINS.get(op.name, op).candidates[not hopper].run(*arguments)

    layer = partial(delta_rule, run)
    case = DeltaCase(kernel_runner(layer if hopper else portable(layer)), width=9, log_rate=log_rate)
    (want, whole), (got, state) = case.as_prompt(0, 70), case.in_steps(is_tree)
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(state.recurrent[1], whole.recurrent[1])
    np.testing.assert_array_equal(state.scale[1], whole.scale[1])
    by_references = jax.jit(partial(delta_rule, lambda op, *arguments: op.reference(*arguments)))
    reference = DeltaCase(by_references, width=9, log_rate=log_rate)
    assert relative_error(want, reference.as_prompt(0, 70)[0]) < 1e-2


def test_the_delta_rules_kernels_pass_the_start_up_check():
    (qkvz, ba, weights, _), state = delta_shapes(1, 2, 5, 8), DeltaCase(None, 5, heads=2).empty
    qkv, rows = qkvz.update(shape=(8, 512)), drafts(0, 5, is_tree=True)[0]
    assert start_up_error(conv_decode, qkvz, weights.conv, state, rows) < 4e-3
    assert start_up_error(recurrence_decode, qkv, ba, weights, state, rows) < 4e-3
    many = jax.tree.map(partial(np.repeat, repeats=2, axis=0), rows)  # whose states come by TMA
    assert start_up_error(recurrence_decode, qkv, ba, weights, state, many) < 4e-3
    assert start_up_error(recurrence_prefill, qkv, ba, weights, state, None, qkv.update(shape=(8, 256))) < 4e-3


@pytest.mark.parametrize(
    ("hopper", "first", "fp8"), [(True, 0, True), (True, 520, False), (False, 0, False), (False, 520, True)]
)
def test_attention_gives_drafts_the_bits_of_a_prompt(hopper, first, fp8):
    """Among the drafts is the first token that has far keys at all, or has them in a second split."""
    prefill, decode = (TWINS[name].candidates[not hopper].run for name in ("attention_prefill", "attention_decode"))
    prefill, decode = (partial(run_attention, x if hopper else portable(x)) for x in (prefill, decode))
    case, offset = AttentionCase(first, 24, fp8=fp8), 6 if first else 14
    assert first + offset + 2 - NEAR in (0, first_page(1) * BLOCK)
    want = case.as_prompt(prefill)
    assert relative_error(want, case.as_prompt(jax.jit(attention_prefill_reference))) < 5e-3
    got = case.as_drafts(decode, offset, 10, is_tree=True)
    np.testing.assert_array_equal(got, want[offset:][: len(got)])


@pytest.mark.parametrize("hopper", [True, False], ids=["hopper", "portable"])
def test_the_head_is_read_alike(hopper):
    x, head, kernel = few_bits(160, 128), Dense(few_bits(256, 128)), TWINS["head_logits"].candidates[not hopper].run
    for count in (8, 160):
        got = run_kernel(kernel if hopper else portable(kernel), x[:count], head)
        np.testing.assert_array_equal(got, x[:count].astype(np.float32) @ head.w.astype(np.float32).T)


def pages_by_block(position, slot, blocks):
    """For each block, the (row, page) of all that it reads."""
    rows, how = DecodeRows(slot, position, 0 * slot + 9, slot, slot, 9), Tiling(6, 1, blocks, 1, split_count(2100))
    schedule, taken = FixedSchedule(*share_splits(rows, how)), [[] for _ in range(blocks)]
    for block, own in enumerate(taken):

        def visit(row, split, first, end, _, own=own):
            assert first == first_page(split) < end and split < schedule.part_count[row]
            own += [(int(row), page) for page in range(first, end)]

        with jax.disable_jit():
            assert schedule.each_split(block, how, visit) == len(own)
    return taken


@pytest.mark.parametrize("blocks", [1, 5, 33])
def test_the_blocks_take_each_fixed_split_once_and_about_equal_shares(blocks):
    position, slot = np.array([0, 17, 131_072, 900, 530, 20_000]), np.array([0, 1, 2, -1, 3, 4])
    size, taken = -(-np.maximum(position + 9 - NEAR, 0) // BLOCK) * (slot >= 0), pages_by_block(position, slot, blocks)
    assert sorted(itertools.chain(*taken)) == [(row, page) for row, count in enumerate(size) for page in range(count)]
    assert max(map(len, taken)) <= max(1.1 * size.sum() / blocks, first_page(41) - first_page(40))


@pytest.mark.parametrize("position", [32_768, 65_536, 100_000, 131_072])
def test_one_long_row_waits_for_no_more_than_its_longest_split(position):
    longest = np.diff(np.minimum(first_page(np.arange(50)), position // BLOCK)).max()
    assert max(map(len, pages_by_block(np.array([position]), np.array([0]), 33))) == longest
