"""The kernels of sparse attention: the index's write, the choice of groups, and attention over those."""

from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgdn.common.sizes import BLOCK
from jgdn.pallas.attention import attention_decode, attention_prefill
from jgdn.pallas.common import attend_groups as attending
from jgdn.pallas.common import choose_groups as choosing
from jgdn.pallas.common import direct
from jgdn.pallas.common.indexed import lane_runs, thread_rows, thread_runs
from jgdn.pallas.common.mosaic import plgpu
from jgdn.pallas.hopper import attend_groups as hopper
from jgdn.pallas.index import choose_groups, first_sparse_position, index_write
from jgdn.pallas.noise import Noise
from jgdn.pallas.pages import IndexedPages, Pages
from jgdn.pallas.recent import Places
from jgdn.pallas.rows import DecodeRows, Row, prefill_rows
from jgdn.pallas.sparse_attention import attend_groups
from tests.pallas.conftest import SECOND, as_second, needs_mosaic, portable, relative_error, run_kernel, start_up_error

pytestmark = needs_mosaic
array = partial(jax.ShapeDtypeStruct, dtype=jnp.bfloat16)


@pytest.mark.parametrize("only_decodes", [False, True])
def test_the_index_is_written_as_the_start_up_check_expects(only_decodes):
    pages = IndexedPages(None, SECOND, array((2, 9, 16, 128)), array((2, 9, 74, 192)))
    norm, angles = array((128,), dtype=jnp.float32), array((8, 32))
    arguments = array((8, 3 * 128)), (norm, norm), angles, angles, None, Places(*[None] * 5, only_decodes), pages
    assert start_up_error(index_write, *arguments, eps=1e-6) < 5e-3


def test_a_chunk_longer_than_the_ring_reads_it_before_it_overwrites_it():
    noise, token = Noise(), jnp.arange(16)
    places = Places(token + 7, 0 * token, token, 15 - token, 0 * token - 1)
    ring = noise((2, 1, 6, 192)).astype(jnp.float32)
    pages, norm = IndexedPages(None, SECOND, jnp.zeros((2, 1, 16, 128), jnp.bfloat16), ring), jnp.zeros(128)
    arguments = noise((16, 256)), (norm, norm), *noise((2, 16, 32), jnp.float32), places.position, places, pages
    got = run_kernel(portable(index_write.candidates[1].run, eps=1e-6), *arguments)[1]
    want = index_write.reference(*arguments, eps=1e-6)[1]
    assert relative_error(got.index, want.index) < 5e-3
    np.testing.assert_array_equal(got.recent, want.recent)


@pytest.mark.parametrize(("values", "family"), [("tied", 0), ("close", 0), ("close", 1), ("zero", 1)])
def test_the_choice_is_exact(monkeypatch, values, family):
    """A decode row of two runs with three levels of maxima, and a prompt that crosses the budget, in several turns.
    Scores are exact in float32, and groups that are not complete hold NaN."""
    monkeypatch.setattr(choosing, "SCORE_BYTES", 2**23)
    monkeypatch.setattr(choosing, "IN_REGISTERS", choosing.IN_REGISTERS._replace(blocks=24))
    rng, count, first = np.random.default_rng(0), 128, first_sparse_position(128, 4)
    lengths, most = (4 * 8203 + 2, first + 3), {"tied": 1, "close": 120, "zero": 0}[values]
    queries, keys = (rng.integers(-most, most + 1, shape).astype("f") for shape in [(2 * BLOCK, 2, 64), (2, 8320, 64)])
    tables, pool = rng.permutation(1040).reshape(2, -1).astype("i"), np.empty((1040, 16, 64), "f")
    for own, table, length in zip(keys, tables, lengths, strict=True):
        pool[table] = np.where(np.arange(8320)[:, None] < length // 4, own, np.nan).reshape(-1, 16, 64)
    none, width = jnp.zeros(2, jnp.int32), 9 if values == "tied" else 2
    decode = DecodeRows(jnp.array([0, -1]), none + lengths[0] - width, none + width, none, none, 9)
    prefill = prefill_rows(2, [Row(0, 0, -1, -1), Row(block=1, length=12, source=1, slot=1, position=first - 9)])[0]
    pages = IndexedPages(None, SECOND, jnp.array(as_second(pool), jnp.bfloat16))
    arguments = jnp.array(queries, jnp.bfloat16), pages, tables, decode, prefill
    chosen = run_kernel(partial(choose_groups.candidates[family].run, count=count), *arguments)

    sparse = [(0, i, lengths[0] - width + i) for i in range(width)] + [(1, BLOCK + 9 + i, first + i) for i in range(3)]
    for row, token, position in sparse:
        scores = np.maximum(queries[token] @ keys[row, : (position + 1) // 4].T, 0).sum(axis=0)
        assert chosen[token].tolist() == sorted(np.argsort(-scores, kind="stable")[:count])


@pytest.mark.parametrize(
    ("kernel", "kv_heads", "group", "dtype"),
    [(attending.attend_groups, 2, 2, jnp.bfloat16), (attending.attend_groups_unsplit, 1, 12, jnp.uint8)],
    ids=["split", "unsplit on FP8 pages"],
)
def test_attention_matches_the_reference_and_leaves_other_tokens_alone(kernel, kv_heads, group, dtype):
    """The pages hold NaN past each row's end. Without an unfinished group, the last split has no keys."""
    q, pages = array((10, kv_heads * group * 256)), Pages(array((2, 9, 2, kv_heads, BLOCK, 256), dtype=dtype))
    arguments = attend_groups.example(Noise(), q, pages, None, None, None, array((10, 16)), q, None, None).arguments
    got, want = run_kernel(partial(kernel, group_size=4), *arguments), attend_groups.reference(*arguments, group_size=4)
    position, before = np.asarray(arguments[4]), np.asarray(arguments[6])
    assert set(position[position >= 0] % 4) == {0, 1, 2, 3} and (position < 0).any()
    assert max(map(relative_error, got, want)) < 1e-2
    np.testing.assert_array_equal(got[position < 0], before[position < 0])


def without_gathering(*arguments, group_size):
    """What Hopper's kernel has when it comes to the gathering, and the positions that it leaves to that."""
    with mock.patch.object(attending, "attend_groups", lambda *own, **_: (own[6], own[4])):
        return hopper.attend_groups(*arguments, group_size=group_size)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, pytest.param(jnp.uint8, marks=pytest.mark.slow)])
def test_on_hopper_the_start_of_a_prompt_is_masked_and_the_rest_gathered(monkeypatch, dtype):
    """One prompt crosses the budget within a block. The other lies beyond what is masked."""
    monkeypatch.setattr(hopper, "ALONE_BUDGETS", 2)
    noise, rng, count, size, starts = Noise(), np.random.default_rng(0), 128, 2, (250, 510)
    pages, tables = Pages(array((2, 9, 2, 1, BLOCK, 256), dtype=dtype)).example(noise, (starts[0] + 40, starts[1] + 3))
    rows, owned = prefill_rows(2, [Row(0, 40, 0, 0, starts[0]), Row(1, 3, 1, 1, starts[1])])
    row, q = np.repeat(np.int32([0, 1]), BLOCK), noise((2 * BLOCK, 2 * 256), size=2)
    position = np.concatenate([start + np.arange(BLOCK, dtype="i") for start in starts])
    chosen = np.int32([rng.permutation(max((own + 1) // size, count))[:count] for own in position])
    position = np.where(owned & (position >= first_sparse_position(count, size)), position, -1)
    arguments = (
        q,
        pages,
        tables,
        row,
        position,
        chosen,
        attention_prefill.reference(q, pages, tables, rows, q),
        None,
        rows,
    )

    got, left = run_kernel(partial(without_gathering, group_size=size), *arguments)
    assert max(map(relative_error, got[:40], attend_groups.reference(*arguments, group_size=size)[:40])) < 1e-2
    assert position[0] < 0 <= position[39] and left[left >= 0].tolist() == [510, 511, 512]


def test_on_hopper_a_long_prompt_attends_to_the_union_of_a_runs_groups(monkeypatch):
    """Beside a decode row, two prompts end within a run. One's pages take two steps to count, and NaN follows each."""
    monkeypatch.setattr(hopper, "PREFILL_BUDGETS", 1)
    noise, rng, count = Noise(), np.random.default_rng(0), 128
    starts, counts = np.int32([600, 701, 1024 * BLOCK + 6]), np.int32([1, 11, 2])
    pages, tables = Pages(array((2, 9, 2, 2, BLOCK, 256))).example(noise, (601, 712, 1032))
    tables = jnp.concatenate([jnp.tile(tables[:, :16], 64), tables[:, 16:]], axis=1)  # a long row repeats its pages
    row, ahead = np.indices((3, BLOCK), "i").reshape(2, -1)
    position, q = np.where(ahead < counts[row], starts[row] + ahead, -1), noise((3 * BLOCK, 2 * 3 * 256), size=2)
    chosen = np.int32([rng.permutation(max((own + 1) // 4, count))[:count] for own in position])
    decode = DecodeRows(np.int32([0, -1, -1]), starts, counts, 0 * starts, 0 * starts, 1)
    prefill = prefill_rows(3, [Row(0, 0, -1, -1), *(Row(i, counts[i], i, i, starts[i]) for i in (1, 2))])[0]
    arguments = q, pages, tables, row, position, chosen, q, decode, prefill

    got, left = run_kernel(partial(without_gathering, group_size=4), *arguments)
    want, prompts = attend_groups.reference(*arguments, group_size=4), np.flatnonzero(position >= 0)[1:]
    assert max(map(relative_error, got[prompts], want[prompts])) < 1e-2
    np.testing.assert_array_equal(got[:BLOCK], q[:BLOCK])
    assert left[left >= 0].tolist() == [600]


def test_on_hopper_drafts_on_a_short_context_are_masked_and_the_others_left_alone(monkeypatch):
    """Rows of two tiles of queries: one crosses the budget, one is sparse, one too long to mask and one still dense."""
    monkeypatch.setattr(hopper, "DECODE_BUDGETS", 2)
    monkeypatch.setattr(hopper, "LEAST_TOKENS", 0)
    monkeypatch.setattr(hopper, "attention_decode", partial(hopper.attention_decode, blocks=6))
    noise, rng, count, size, width = Noise(), np.random.default_rng(0), 128, 2, 5
    starts, counts = np.int32([255, 400, 510, 30]), np.int32([5, 4, 5, 5])
    pages, tables = Pages(array((2, 9, 2, 1, BLOCK, 256))).example(noise, tuple(starts + counts))
    rows = DecodeRows(np.arange(4, dtype="i"), starts, counts, 0 * starts, 0 * starts, width)
    row, ahead, q = *np.indices((4, width), "i").reshape(2, -1), noise((4 * width, 16 * 256), size=2)
    position, owned = starts[row] + ahead, ahead < counts[row]
    chosen = np.int32([rng.permutation(max((own + 1) // size, count))[:count] for own in position])
    position = np.where(owned & (position >= first_sparse_position(count, size)), position, -1)
    dense = attention_decode.reference(q, pages, tables, rows)
    arguments = q, pages, tables, row, position, chosen, dense, rows, None

    got, left = run_kernel(partial(without_gathering, group_size=size), *arguments)
    want = attend_groups.reference(*arguments, group_size=size)
    assert max(map(relative_error, got[:9], want[:9])) < 1e-2 < min(map(relative_error, dense[5:9], want[5:9]))
    np.testing.assert_array_equal(got[10:], dense[10:])
    assert position[0] < 0 <= position[4] and left[left >= 0].tolist() == list(range(510, 515))


def held(x, layout):
    """[warp, lane, value]: what each thread has of an array, in the order of its registers."""
    layout = layout.to_mgpu()
    tiled = np.lib.stride_tricks.as_strided(x, layout.tiling.tile_shape(x.shape), layout.tiling.tile_strides(x.strides))
    threads = [axis for axis in (*layout.warp_dims, *layout.lane_dims) if isinstance(axis, int)]
    warps = 4 if isinstance(layout.warp_dims[0], int) else 1
    return np.moveaxis(tiled, threads, range(len(threads))).reshape(warps, 32, -1)


@pytest.mark.parametrize("shape", [(128, 64), (4, 16, 64)])
def test_direct_operands_lie_where_the_inline_code_takes_them(shape):
    """The interpreter takes that on trust. By PTX's `mma`, lane 4 g + t has the rows g and g + 8 of the left operand
    and the row g of the right, the same columns of each, and the columns 2 t and 2 t + 1 of the result."""
    rng = np.random.default_rng(0)
    a, b = rng.integers(-9, 9, shape), rng.integers(-9, 9, (16, 64))
    left = held(a, direct.left_layout(a.ndim)).reshape(4, 8, 4, -1, 2, 2, 8)
    right = held(b, direct.right_layout()).reshape(8, 4, 2, 2, 8)
    result = np.einsum("wgtmkhi,ctnki->wgcmnh", left, right).reshape(4, 8, 4, 2, -1, 2, 2)
    want = held(a.reshape(-1, 64) @ b.T, plgpu.Layout.WGMMA)
    np.testing.assert_array_equal(np.moveaxis(result, 3, -1).reshape(want.shape), want)


def test_for_wgmma_no_value_leaves_its_thread():
    x = np.arange(64 * 64).reshape(64, 64)
    ordered = x.reshape(64, -1, 4, 4, 2).swapaxes(2, 3).reshape(x.shape)
    pairs = held(x, direct.left_layout()).reshape(4, 32, -1, 2, 4, 2).swapaxes(3, 4)
    np.testing.assert_array_equal(pairs.reshape(4, 32, -1), held(ordered, plgpu.Layout.WGMMA))


def test_a_prefix_sums_threads_have_neighbouring_runs():
    shapes = [(2048,), (256,), (512, 8), (512, 2), (128, 8)]
    layouts = thread_runs(16), lane_runs(8), thread_rows(4, 8), thread_rows(4, 2), thread_rows(1, 8)
    for shape, layout in zip(shapes, layouts, strict=True):
        values = np.arange(np.prod(shape))
        np.testing.assert_array_equal(held(values.reshape(shape), layout).ravel(), values)
