from functools import partial

import jax
import jax.numpy as jnp
import pytest

from jgdn.pallas.attention import attention_decode, attention_decode_reference
from jgdn.pallas.hopper.attention_decode import attention_decode as attention_decode_kernel
from jgdn.pallas.portable import attention as any_card
from jgdn.pallas.rows import DecodeRows
from tests.pallas.conftest import TREE, lower_for_cuda, needs_mosaic, portable, start_up_error, unmet
from tests.pallas.paged_cases import SMALL, abstract_pages, decode_case, run_attention

slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize("fp8", [False, True])
def test_reference_matches_dense_attention(fp8):
    boundaries = [(position, count) for position in range(252, 258) for count in (1, 2, 3)]
    case = decode_case([(0, 1), None, (600, 3), (5, 0), *boundaries], 3, **SMALL, fp8=fp8)
    assert case.error(jax.jit(attention_decode_reference)(case.q, case.pages, case.tables, case.rows)) < 1e-5


@needs_mosaic
@pytest.mark.parametrize(
    ("spans", "width", "heads", "kv_heads", "blocks"),
    [
        pytest.param([(0, 1), None, (250, 9), (5, 0), (60, 4)], 9, 6, 1, 3, id="splits-cross-rows"),
        pytest.param([(126, 9)], 9, 8, 1, 6, id="two-tiles-and-a-part-that-early-queries-cannot-see"),
        slow([(70, 1), (0, 1)], 1, 4, 2, 4, id="two-kv-heads"),
        slow([(64 - before, 9) for before in range(11)], 9, 3, 1, 2, id="page-boundary-after-every-query"),
        slow([(61, count) for count in range(1, 6)], 5, 2, 1, 2, id="page-boundary-at-every-count"),
        slow([(400, 1), *[None] * 6, (3, 1)], 1, 2, 1, 8, id="more-parts-than-one-batch"),
        slow([(64 * 7, 2)], 2, 1, 1, 1, id="one-block-takes-all"),
        slow([(100, 17)], 17, 8, 1, 3, id="wide"),
    ],
)
def test_kernel_matches_dense_attention(spans, width, heads, kv_heads, blocks):
    case = decode_case(spans, width, heads=heads, kv_heads=kv_heads)
    got = run_attention(partial(attention_decode_kernel, blocks=blocks), case.q, case.pages, case.tables, case.rows)
    assert case.error(got) < 1e-2


TREES = [
    pytest.param([(50, 30), None, (0, 11)], 30, id="across-a-page"),
    pytest.param([(26, 4), (66, 4)], 4, id="last-nodes-of-a-tree-that-is-mostly-cached"),
]


@pytest.mark.parametrize(("spans", "width"), TREES)
def test_reference_follows_a_tree(spans, width):
    case = decode_case(spans, width, TREE, **SMALL)
    assert case.error(jax.jit(attention_decode_reference)(case.q, case.pages, case.tables, case.rows)) < 1e-5


@needs_mosaic
@pytest.mark.parametrize(("spans", "width"), TREES)
@pytest.mark.parametrize(
    "kernel", [partial(attention_decode_kernel, blocks=4), portable(any_card.attention_decode)], ids=["hopper", "any"]
)
def test_kernels_follow_a_tree(spans, width, kernel):
    case = decode_case(spans, width, TREE, heads=3)
    assert case.error(run_attention(kernel, case.q, case.pages, case.tables, case.rows)) < 1e-2


@needs_mosaic
def test_kernel_reads_fp8_pages():
    case = decode_case([(0, 1), None, (250, 9), (60, 4)], 9, heads=6, fp8=True)
    assert (
        case.error(
            run_attention(partial(attention_decode_kernel, blocks=2), case.q, case.pages, case.tables, case.rows)
        )
        < 1e-2
    )


@needs_mosaic
@pytest.mark.parametrize(
    ("spans", "width", "shape"),
    [
        pytest.param([(0, 1), None, (250, 9), (5, 0), (28, 9)], 9, {"heads": 6}, id="splits-cross-rows"),
        pytest.param([(126, 9), (30, 2)], 9, {"heads": 16, "kv_heads": 2, "fp8": True}, id="two-tiles-two-heads-fp8"),
    ],
)
def test_portable_kernel_matches_dense_attention(spans, width, shape):
    case, kernel = (
        decode_case(spans, width, **shape),
        portable(any_card.attention_decode, 3 * shape.get("kv_heads", 1) ** 2),
    )
    assert case.error(run_attention(kernel, case.q, case.pages, case.tables, case.rows)) < 1e-2


@needs_mosaic
@pytest.mark.slow
def test_start_up_check_passes():
    kernel = partial(attention_decode_kernel, blocks=2)
    assert start_up_error(attention_decode, *arguments(2, 1, 3, 4), run=run_attention, kernel=kernel) < 1e-2


def arguments(heads, kv_heads, rows, width, page_size=64):
    table = jax.ShapeDtypeStruct((rows,), jnp.int32)
    return (
        jax.ShapeDtypeStruct((-(-rows * width // 8) * 8, heads * 256), jnp.bfloat16),
        abstract_pages(kv_heads, page_size=page_size),
        jax.ShapeDtypeStruct((rows, 4096), jnp.int32),
        DecodeRows(*[table] * 5, width),
    )


@needs_mosaic
@pytest.mark.parametrize(
    ("heads", "kv_heads", "rows", "width"),
    [(24, 4, 32, 9), slow(24, 4, 1, 1), slow(16, 2, 8, 9), slow(8, 2, 4, 5), slow(3, 1, 1, 9), slow(2, 1, 32, 1)],
)
def test_kernel_lowers_for_a_gpu(heads, kv_heads, rows, width):
    lower_for_cuda(attention_decode_kernel, *arguments(heads, kv_heads, rows, width))


def test_kernel_refuses_other_pages():
    assert "pages of 64" in unmet(attention_decode, *arguments(8, 2, 1, 1, page_size=16))
