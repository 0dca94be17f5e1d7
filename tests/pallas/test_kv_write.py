from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jgdn.model.sharding import make_mesh
from jgdn.pallas.common.kv_write import kv_write as kv_write_kernel
from jgdn.pallas.common.kv_write import to_fp8
from jgdn.pallas.kv_write import kv_write, kv_write_reference
from jgdn.pallas.pages import Pages
from tests.pallas.conftest import (
    SECOND,
    as_second,
    lower_for_cuda,
    needs_mosaic,
    portable,
    relative_error,
    run_kernel,
    start_up_error,
    unmet,
)
from tests.pallas.paged_cases import abstract_pages

EPS = 1e-6


def check(run, op, heads, kv_heads, d, page_size, dtype, tolerance):
    """Against the definition, a token at a time. Dead tokens and the cache start as NaN, which must stay put."""
    rng = np.random.default_rng(0)
    destination = np.array(
        [-1, 3 * page_size - 2, 3 * page_size - 1, page_size, -1, 3 * page_size + 1, *[-1] * 9, page_size + 5]
    )
    live, half = destination >= 0, d // 8
    qkv = rng.standard_normal((16, 2 * (heads + kv_heads), d)).astype(dtype).astype(np.float64)
    qkv[~live] = np.nan
    q_norm, k_norm = rng.uniform(-0.5, 0.5, (2, d)).astype(np.float32)
    angles = rng.uniform(0, 6, (16, half)).astype(np.float32)

    def prepare(x, weight, angle):
        x = x / np.sqrt((x**2).mean(-1, keepdims=True) + EPS) * (1 + weight)
        turned = (x[:, :half] + 1j * x[:, half : 2 * half]) * np.exp(1j * angle)
        return np.concatenate([turned.real, turned.imag, x[:, 2 * half :]], 1)

    want_q, want_cache = np.zeros((16, heads, d)), np.full((4, 2, kv_heads, page_size, d), np.nan)
    for t in np.flatnonzero(live):
        gated, k, v = np.split(qkv[t], [2 * heads, 2 * heads + kv_heads])
        want_q[t] = prepare(gated[::2], q_norm, angles[t])
        page, offset = divmod(destination[t], page_size)
        want_cache[page, :, :, offset] = prepare(k, k_norm, angles[t]), v

    inputs = (qkv.reshape(16, -1).astype(dtype), q_norm, k_norm, np.cos(angles), np.sin(angles), destination)
    want_cache = as_second(want_cache)
    q, pages = run(
        partial(op, eps=EPS), *map(jnp.asarray, inputs), Pages(jnp.full(want_cache.shape, jnp.nan, dtype), SECOND)
    )
    q, cache, written = np.asarray(q, np.float64), np.asarray(pages.data, np.float64), ~np.isnan(want_cache)
    assert relative_error(q[live], want_q[live].reshape(live.sum(), -1)) < tolerance
    assert relative_error(cache[written], want_cache[written]) < tolerance
    assert np.isnan(cache[~written]).all()


def test_reference_matches_the_definition():
    check(lambda op, *args: jax.jit(op)(*args), kv_write_reference, 4, 2, 16, 8, jnp.float32, 1e-6)


@needs_mosaic
@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), pytest.param(3, 1, marks=pytest.mark.slow)])
def test_kernel_matches_the_definition(heads, kv_heads):
    check(run_kernel, kv_write_kernel, heads, kv_heads, 256, 64, jnp.bfloat16, 4e-3)


@needs_mosaic
@pytest.mark.slow
def test_start_up_check_passes():
    assert start_up_error(kv_write, *arguments(8, heads=4), eps=EPS) < 4e-3


@needs_mosaic
def test_portable_kernel_matches_the_definition():
    check(lambda op, *args: run_kernel(portable(op), *args), kv_write_kernel, 2, 2, 256, 64, jnp.bfloat16, 4e-3)


@needs_mosaic
def test_fp8_pages_get_what_the_reference_gives_them():
    *inputs, _ = arguments(8, heads=4)
    assert start_up_error(kv_write, *inputs, abstract_pages(4, jnp.uint8), eps=EPS) < 4e-3


def test_every_bfloat16_is_rounded_to_the_nearest_fp8_and_none_overflows():
    every = np.arange(1 << 16, dtype=np.uint16).view(jnp.bfloat16).astype(np.float32)
    every = every[~np.isnan(every)]
    want = np.clip(every, -448, 448).astype(jnp.float8_e4m3fn).view(np.uint8)
    np.testing.assert_array_equal(to_fp8(jnp.asarray(every)), want)
    np.testing.assert_array_equal(abstract_pages(4, jnp.uint8).stored(jnp.asarray(every)), want)


def arguments(tokens, dtype=jnp.bfloat16, heads=24):
    shape = jax.ShapeDtypeStruct
    norm, angles = shape((256,), jnp.float32), shape((tokens, 32), jnp.float32)
    qkv, cache = shape((tokens, (2 * heads + 8) * 256), dtype), abstract_pages(4, dtype)
    return qkv, norm, norm, angles, angles, shape((tokens,), jnp.int32), cache


def test_reference_does_not_copy_the_cache():
    inputs = arguments(8, jnp.float32)
    write = jax.shard_map(
        partial(kv_write_reference, eps=EPS), mesh=make_mesh(1), in_specs=P(), out_specs=P(), check_vma=False
    )
    compiled = jax.jit(write, donate_argnums=6).lower(*inputs).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < inputs[6].data.size // 10


@needs_mosaic
def test_kernel_lowers_for_a_gpu_in_place():
    assert "output_operand_aliases = [#" in lower_for_cuda(partial(kv_write_kernel, eps=EPS), *arguments(16))


def test_kernel_refuses_a_ragged_buffer():
    assert "8 tokens" in unmet(kv_write, *arguments(9), eps=EPS)
