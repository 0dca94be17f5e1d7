"""Paged caches with NaN wherever no row has written, and plain dense attention to compare with."""

from collections.abc import Sequence
from dataclasses import dataclass
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jgdn.common.sizes import BLOCK
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.pages import Pages
from jgdn.pallas.rows import DecodeRows, PrefillRows
from jgdn.pallas.tree import TreeRows
from jgdn.pallas.weights import FP8
from tests.pallas.conftest import SECOND, as_second, paths_of, run_kernel

SMALL = {"heads": 4, "kv_heads": 2, "d": 16, "page_size": 8, "dtype": jnp.float32}  # for the references


def run_attention(function, *args):
    """`run_kernel`; the interpreter has no accumulator with a starting value, so there it starts at zero and adds."""
    if jax.default_backend() == "gpu":
        return run_kernel(function, *args)

    def run_state(accumulate):
        def from_zero(acc):
            accumulate(acc)
            return acc[...]

        return lambda start: start + pl.run_scoped(from_zero, plgpu.ACC(start.shape, start.dtype))

    with mock.patch("jax.experimental.pallas.run_state", run_state), mock.patch.object(plgpu.ACC, "init", lambda x: x):
        return run_kernel(function, *args)


@dataclass
class Case:
    q: jnp.ndarray
    pages: Pages
    tables: jnp.ndarray
    rows: DecodeRows | PrefillRows
    live: np.ndarray  # bool[T]
    want: np.ndarray  # f64[T, Hq*d], defined where live

    def error(self, got) -> float:
        """The worst relative error of any live token's head, so that one wrong row cannot hide among the others."""
        d = self.pages.head_dim
        got, want = np.asarray(got, np.float64)[self.live].reshape(-1, d), self.want[self.live].reshape(-1, d)
        return float(np.max(np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)))


def decode_case(spans: Sequence[tuple[int, int] | None], width: int, parents=None, **shape) -> Case:
    """A span is a row's (position, count); None is a dead row, whose other fields hold stale numbers.

    With `parents`, the rows are the last nodes of that tree.
    """
    position, count = np.array([span or (70, width) for span in spans], np.int32).T
    slot = np.array([-1 if span is None else r for r, span in enumerate(spans)], np.int32)
    rows = DecodeRows(*map(jnp.asarray, (slot, position, count, 0 * slot, 0 * slot)), width=width)
    tokens = -(-len(spans) * width // 8) * 8
    if parents:
        shape["paths"] = paths = paths_of(parents)
        ancestors = [sum(1 << node for node in path[:-1]) for path in paths[-width:]]
        rows = rows.replace(
            tree=TreeRows(jnp.array(position + width - len(paths)), jnp.array([ancestors] * len(spans)))
        )
    return _case(rows, tokens, np.arange(len(spans)) * width, position, np.where(slot >= 0, count, 0), **shape)


def prefill_case(spans: Sequence[tuple[int, int]], first_block: int = 0, spare_blocks: int = 0, **shape) -> Case:
    """A span is a row's (position, length)."""
    position, length = np.array(spans, np.int32).T
    blocks = -(-length // BLOCK)
    start = (first_block + np.cumsum(blocks) - blocks).astype(np.int32) * BLOCK
    owner = np.array([-1] * first_block + list(np.repeat(range(len(spans)), blocks)) + [-1] * spare_blocks, np.int32)
    slot = np.arange(len(spans), dtype=np.int32)
    rows = PrefillRows(*map(jnp.asarray, (start, length, position, slot, slot, owner, np.full_like(owner, -1))))
    return _case(rows, len(owner) * BLOCK, start, position, length, **shape)


def _case(
    rows,
    tokens,
    start,
    position,
    count,
    heads=6,
    kv_heads=1,
    d=256,
    page_size=64,
    dtype=jnp.bfloat16,
    fp8=False,
    paths=None,
) -> Case:
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.standard_normal(shape, np.float32).astype(dtype).astype(np.float64)

    lengths = np.where(count > 0, position + count, 0)
    used = -(-lengths // page_size)
    free = list(1 + rng.permutation(used.sum() + 1))  # page 0 and one more stay NaN
    cache = np.full((len(free) + 1, 2, kv_heads, page_size, d), np.nan, np.float32)
    pages = np.zeros((len(count), used.max() + 2), np.int32)
    q, want = np.full((2, tokens, heads, d), np.nan)
    for r in np.flatnonzero(count):
        pages[r, : used[r]] = [free.pop() for _ in range(used[r])]
        at = np.arange(lengths[r])
        kv = normal(lengths[r], 2, kv_heads, d)
        kv = kv.astype(FP8).astype(np.float64) if fp8 else kv
        cache[pages[r, at // page_size], :, :, at % page_size] = kv
        mine = slice(start[r], start[r] + count[r])
        q[mine] = 2 * normal(count[r], heads, d)  # peaked enough that a wrong key shows
        seen = at <= at[position[r] :, None]
        if paths:
            root = position[r] + rows.width - len(paths)
            seen &= [(at < root) | np.isin(at - root, path) for path in paths[-rows.width :][: count[r]]]
        for h in range(heads):
            k, v = kv[:, :, h * kv_heads // heads].swapaxes(0, 1)
            scores = np.where(seen, q[mine, h] @ k.T / np.sqrt(d), -np.inf)
            weights = np.exp(scores - scores.max(1, keepdims=True))
            want[mine, h] = weights / weights.sum(1, keepdims=True) @ v
    q, want = q.reshape(tokens, -1), want.reshape(tokens, -1)
    return Case(
        jnp.asarray(q.astype(dtype)),
        Pages(
            jnp.asarray(as_second(cache).astype(FP8).view(np.uint8) if fp8 else as_second(cache).astype(dtype)), SECOND
        ),
        jnp.asarray(pages),
        rows,
        ~np.isnan(q[:, 0]),
        want,
    )


def abstract_pages(kv_heads, dtype=jnp.bfloat16, page_size=64):
    return Pages(
        jax.ShapeDtypeStruct((2, 100, 2, kv_heads, page_size, 256), dtype), jax.ShapeDtypeStruct((1,), jnp.int32)
    )
