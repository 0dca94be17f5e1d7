from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgdn.common.sizes import BLOCK
from jgdn.pallas.attention import attention_prefill, attention_prefill_reference
from jgdn.pallas.hopper.attention_prefill import attention_prefill as attention_prefill_kernel
from jgdn.pallas.portable import attention as any_card
from jgdn.pallas.rows import PrefillRows
from tests.pallas.conftest import lower_for_cuda, needs_mosaic, portable, start_up_error, unmet
from tests.pallas.paged_cases import SMALL, abstract_pages, prefill_case, run_attention

slow = partial(pytest.param, marks=pytest.mark.slow)


def check(run, op, case, tolerance):
    got = np.asarray(run(op, case.q, case.pages, case.tables, case.rows, jnp.full_like(case.q, 7)))
    assert case.error(got) < tolerance
    assert (got[np.repeat(case.rows.owner < 0, BLOCK)] == 7).all(), "a block of decode rows was overwritten"


def test_reference_matches_dense_attention():
    case = prefill_case([(0, 1), (3, 0), (600, 130), (254, 64), (0, 63), (7, 65)], 1, 1, **SMALL)
    check(lambda op, *args: jax.jit(op)(*args), attention_prefill_reference, case, 1e-5)


@needs_mosaic
@pytest.mark.parametrize(
    ("spans", "heads", "kv_heads"),
    [
        pytest.param([(9, 0), (100, 70)], 2, 1, id="starts-inside-a-page"),
        pytest.param([(0, 1)], 6, 2, id="one-token-and-odd-groups"),
        slow([(0, 63), (0, 64), (0, 65)], 2, 1, id="around-a-block"),
        slow([(62, 2), (63, 2), (64, 2), (1, 64), (63, 64)], 1, 1, id="around-a-page"),
        slow([(320, 128)], 4, 1, id="many-pages"),
    ],
)
def test_kernel_matches_dense_attention(spans, heads, kv_heads):
    check(run_attention, attention_prefill_kernel, prefill_case(spans, 1, 1, heads=heads, kv_heads=kv_heads), 1e-2)


@needs_mosaic
@pytest.mark.parametrize(
    ("kernel", "fp8"),
    [(attention_prefill_kernel, True), *((portable(any_card.attention_prefill), fp8) for fp8 in (False, True))],
    ids=["hopper-fp8", "portable", "portable-fp8"],
)
def test_the_portable_kernel_and_fp8_pages(kernel, fp8):
    check(
        run_attention, kernel, prefill_case([(9, 0), (100, 70), (0, 1)], 1, 0, heads=2, kv_heads=2 - fp8, fp8=fp8), 1e-2
    )


@needs_mosaic
@pytest.mark.slow
def test_start_up_check_passes():
    assert start_up_error(attention_prefill, *arguments(2, 1), run=run_attention) < 1e-2


def arguments(heads, kv_heads, dtype=jnp.bfloat16):
    q = jax.ShapeDtypeStruct((2048, heads * 256), dtype)
    cache = abstract_pages(kv_heads, dtype)
    table = jax.ShapeDtypeStruct((32,), jnp.int32)
    return q, cache, jax.ShapeDtypeStruct((32, 4096), jnp.int32), PrefillRows(*[table] * 7), q


@needs_mosaic
@pytest.mark.parametrize(("heads", "kv_heads"), [(24, 4), slow(16, 2), slow(3, 1)])
def test_kernel_lowers_for_a_gpu_in_place(heads, kv_heads):
    assert "output_operand_aliases = [#" in lower_for_cuda(attention_prefill_kernel, *arguments(heads, kv_heads))


def test_kernel_refuses_float32():
    assert "bfloat16" in unmet(attention_prefill, *arguments(8, 2, jnp.float32))
