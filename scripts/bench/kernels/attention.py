"""Paged attention, with the 27B's heads.

The peers read contiguous keys and values and, past position 0, do the same amount of work with no mask. For decoding
they get the heads of a group as extra queries, so that they too read each key once.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgdn.common.sizes import BLOCK, round_up
from jgdn.model.config import SHAPES
from jgdn.pallas.attention import attention_decode_reference, attention_prefill_reference
from jgdn.pallas.hopper.attention_decode import attention_decode
from jgdn.pallas.hopper.attention_prefill import attention_prefill
from jgdn.pallas.pages import Pages
from jgdn.pallas.rows import DecodeRows, PrefillRows
from jgdn.pallas.weights import FP8
from scripts.bench import Row
from scripts.bench.floors import Work
from scripts.bench.kernels import can_run, result
from scripts.bench.timing import chain_seconds, checked, torch_seconds

POOL = 4200  # pages: twice the longest context, and twenty times the L2 cache
CONFIG = SHAPES["27B"]
HEADS, KV_HEADS, DIM = CONFIG.num_attention_heads, CONFIG.num_key_value_heads, CONFIG.head_dim
NOISE = np.random.default_rng(0).standard_normal(1_000_003, np.float32).astype(jnp.bfloat16)


def normal(*shape: int) -> jax.Array:
    return jax.device_put(np.resize(NOISE, shape))


def _table(values: Any) -> jax.Array:
    return jax.device_put(np.array(values, np.int32))


def page_tables(lengths: Sequence[int], calls: int) -> list[jax.Array]:
    """Shuffled pages for each call of a chain, each call starting where the one before it stopped."""
    shuffled, used = np.random.default_rng(0).permutation(POOL), -(-np.array(lengths) // BLOCK)
    index = (np.cumsum(used) - used)[:, None] + np.arange(4096)
    return [_table(shuffled[(index + i * used.sum()) % POOL]) for i in range(calls)]


def decode(cache: Pages, positions: Sequence[int], width: int) -> Row:
    count, lengths, size = len(positions), [p + width for p in positions], cache.data.dtype.itemsize
    none, kernel = _table([0] * count), jax.jit(attention_decode)
    rows = DecodeRows(_table(range(count)), _table(positions), none + width, none, none, width)
    q, tables = normal(round_up(count * width, 8), HEADS * DIM), page_tables(lengths, 48 if sum(lengths) < 20e3 else 16)

    def chain(q: jax.Array, cache: Pages, tables: list[jax.Array], rows: DecodeRows) -> jax.Array:
        return functools.reduce(lambda q, pages: kernel(q, cache, pages, rows), tables, q)

    got, want = (op(q, cache, tables[0], rows)[: count * width] for op in (kernel, jax.jit(attention_decode_reference)))
    seconds = chain_seconds(chain, normal(*q.shape), cache, tables, rows) / len(tables)
    floor = Work(sum(lengths) * 2 * size * KV_HEADS * DIM + 2 * q.nbytes).floor()
    ends = sorted({min(positions), max(positions)})
    case = f"{count} × {width} queries on {' to '.join(map(str, ends))}{' in FP8' * (size == 1)}"
    theirs = peers(count, width * HEADS // KV_HEADS, KV_HEADS, ends[0], False) if len(ends) == 1 and size == 2 else {}
    return result("attention_decode", case, seconds, floor, checked(got, want, 1e-2), theirs)


def prefill(cache: Pages, tokens: int, position: int) -> Row:
    blocks, seen, kernel = tokens // BLOCK, position + tokens // 2, jax.jit(attention_prefill)
    rows = PrefillRows(*map(_table, ([0], [tokens], [position], [0], [0], [0] * blocks, [-1] * blocks)))
    q, tables = normal(tokens, HEADS * DIM), page_tables([position + tokens], 8 if position < 10_000 else 1)

    def chain(out: jax.Array, q: jax.Array, cache: Pages, tables: list[jax.Array], rows: PrefillRows) -> jax.Array:
        return functools.reduce(lambda out, pages: kernel(q, cache, pages, rows, out), tables, out)

    got, want = (op(q, cache, tables[0], rows, q) for op in (kernel, jax.jit(attention_prefill_reference)))
    seconds = chain_seconds(chain, normal(*q.shape), q, cache, tables, rows) / len(tables)
    floor = Work((position + tokens) * 4 * KV_HEADS * DIM + 2 * q.nbytes, 4 * q.size * seen).floor()
    theirs = peers(1, tokens, HEADS, seen if position else tokens, position == 0)
    return result("attention_prefill", f"{tokens} after {position}", seconds, floor, checked(got, want, 1e-2), theirs)


def peers(batch: int, queries: int, heads: int, keys: int, causal: bool) -> dict[str, float]:
    """PyTorch's `scaled_dot_product_attention` on each of its fused backends."""
    if not can_run():
        return {}
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    copies, times = min(16, max(1, 200_000 // (batch * keys))), {}  # enough copies to overflow the L2 cache
    q = torch.randn(batch, heads, queries, DIM, dtype=torch.bfloat16, device="cuda")
    caches = torch.randn(copies, 2, batch, KV_HEADS, keys, DIM, dtype=torch.bfloat16, device="cuda")
    attend = functools.partial(torch.nn.functional.scaled_dot_product_attention, is_causal=causal, enable_gqa=True)
    for name, backend in ("cuDNN", SDPBackend.CUDNN_ATTENTION), ("FlashAttention-2", SDPBackend.FLASH_ATTENTION):
        with contextlib.suppress(RuntimeError), sdpa_kernel(backend):  # a build may have no kernel for the shape
            times[name] = torch_seconds(lambda: [attend(q, k, v) for k, v in caches], repeats=1) / copies
    return times


def run() -> Iterator[Row]:
    cache = Pages(normal(1, POOL, 2, KV_HEADS, BLOCK, DIM), _table([0]))
    in_fp8 = cache.replace(data=jax.jit(lambda x: x.astype(FP8).view(jnp.uint8))(cache.data))
    yield from (decode(cache, [context], width) for context in (256, 2048, 32_768, 131_072) for width in (1, 9))
    yield from (decode(in_fp8, [32_768], width) for width in (1, 9))
    yield from (decode(cache, [2048] * rows, 9) for rows in (8, 32))
    yield decode(cache, [int(n) for n in np.geomspace(16, 32_768, 32)], 9)
    yield from (prefill(cache, 2048, position) for position in (0, 6144, 30_720, 129_024))
