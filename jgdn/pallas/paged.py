"""Causal attention over pages in `jax.numpy`: what the decode and prefill references share.

The cache is `[P, 2, Hkv, page_size, d]`, keys then values. A row's page table lists its pages in order; entries past
its length are valid ids of pages that, like the tail of its last page, may hold anything.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jgdn.model.config import ModelConfig
from jgdn.pallas.sizes import BLOCK

_EXACT = jax.lax.Precision.HIGHEST


def attend(q: jax.Array, cache: jax.Array, pages: jax.Array, position: jax.Array, count: jax.Array) -> jax.Array:
    """Run n of `q` [N, Q, Hq*d] holds `count[n]` live queries from `position[n]` on, over `pages[n]`.

    A CPU takes the runs one by one, so that each costs its own length. An accelerator takes them together.
    """
    runs = (q, pages, position, count)
    if jax.default_backend() == "cpu":
        return jax.lax.map(lambda run: _attend_run(cache, 256, *run), runs)
    return jax.vmap(partial(_attend_run, cache, 1024))(*runs)


def _attend_run(
    cache: jax.Array, keys_per_pass: int, q: jax.Array, pages: jax.Array, position: jax.Array, count: jax.Array
) -> jax.Array:
    """Online softmax over as many groups of pages as the run's length needs."""
    _, _, kv_heads, page_size, d = cache.shape
    group = min(max(keys_per_pass // page_size, 1), pages.shape[0])
    keys = group * page_size
    length = jnp.where(count > 0, position + count, 0)
    tokens = q.shape[0]
    live = jnp.arange(tokens) < count
    heads = jnp.where(live[:, None], q, 0).astype(jnp.float32).reshape(tokens, kv_heads, -1, d) * d**-0.5
    heads = heads.transpose(1, 2, 0, 3)  # [Hkv, G, Q, d]
    last_seen = position + jnp.arange(tokens)

    def add_group(i: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        peak, total, weighted = carry
        ids = jnp.take(pages, i * group + jnp.arange(group), mode="clip")
        at = i * keys + jnp.arange(keys)
        kv = cache[ids].transpose(1, 2, 0, 3, 4).reshape(2, kv_heads, keys, d)
        k, v = jnp.where((at < length)[:, None], kv, 0).astype(jnp.float32)
        scores = jnp.einsum("hgqd,hkd->hgqk", heads, k, precision=_EXACT)
        scores = jnp.where(at <= last_seen[:, None], scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))  # finite: every query sees position 0
        weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        weighted = fade * weighted + jnp.einsum("hgqk,hkd->hgqd", weights, v, precision=_EXACT)
        return new_peak, fade * total + weights.sum(-1, keepdims=True), weighted

    zero = jnp.zeros_like(heads[..., :1])
    start = (zero - jnp.inf, zero, jnp.zeros_like(heads))
    _, total, weighted = jax.lax.fori_loop(0, (length + keys - 1) // keys, add_group, start)
    o = weighted / jnp.where(length > 0, total, 1)
    return o.transpose(2, 0, 1, 3).reshape(q.shape).astype(q.dtype)


def check_inputs(config: ModelConfig, tokens: int, lengths: tuple[int, ...]) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Queries, a cache and page tables for a start-up check. The cache holds NaN past each row's length."""
    rng = np.random.default_rng(0)
    per_row = -(-max(lengths) // BLOCK)
    pages = rng.permutation(len(lengths) * per_row).reshape(-1, per_row)
    cache = rng.standard_normal((pages.size, 2, config.num_key_value_heads, BLOCK, config.head_dim), np.float32)
    for row, length in zip(pages, lengths, strict=True):
        unused = np.arange(length, per_row * BLOCK)
        cache[row[unused // BLOCK], :, :, unused % BLOCK] = np.nan
    q = 2 * rng.standard_normal((tokens, config.num_attention_heads * config.head_dim), np.float32)
    return jnp.asarray(q, jnp.bfloat16), jnp.asarray(cache, jnp.bfloat16), jnp.asarray(pages, jnp.int32)
