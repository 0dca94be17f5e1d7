"""Paged attention and the cache write, at the 27B's heads.

The peers read contiguous keys and values and, past position 0, apply no mask to the same amount of work. For decode
rows they get the heads of a group as extra queries, so that they too read each key once.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgdn.common.sizes import BLOCK
from jgdn.model.config import SHAPES, ModelConfig
from jgdn.pallas.attention import attention_decode_reference, attention_prefill_reference
from jgdn.pallas.hopper.attention_decode import attention_decode
from jgdn.pallas.hopper.attention_prefill import attention_prefill
from jgdn.pallas.hopper.kv_write import kv_write
from jgdn.pallas.kv_write import kv_write_reference
from jgdn.pallas.pages import Pages
from jgdn.pallas.rows import DecodeRows, PrefillRows
from jgdn.pallas.weights import FP8
from scripts.bench.timing import Row, Timer, ceilings, checked, torch_seconds

POOL = 4200  # pages: twice the longest context, and twenty times the L2 cache
CONFIG = SHAPES["27B"]


@dataclass
class Case:
    name: str
    description: str
    answers: Callable[[], tuple[Any, Any]]  # the kernel's and the reference's
    timer: Timer
    bytes_moved: float
    operations: float = 0
    dense: tuple[int, int, int, int, bool] | None = None  # for the peers: batch, queries, heads, keys, causal


@functools.cache
def _noise() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(1_000_003, np.float32).astype(jnp.bfloat16)


def normal(*shape: int) -> jax.Array:
    return jax.device_put(np.resize(_noise(), shape))


def new_pool(config: ModelConfig, pages: int = POOL) -> Pages:
    return Pages(normal(1, pages, 2, config.num_key_value_heads, BLOCK, config.head_dim), _table([0]))


@functools.cache
def pool(config: ModelConfig, fp8: bool = False) -> Pages:
    pages = new_pool(config)
    return pages.replace(data=jax.jit(lambda x: x.astype(FP8).view(jnp.uint8))(pages.data)) if fp8 else pages


def _table(values: Any) -> jax.Array:
    return jax.device_put(np.array(values, np.int32))


def page_tables(lengths: Sequence[int], calls: int) -> list[jax.Array]:
    """Shuffled pages for each call of a chain, each call starting where the one before it stopped."""
    order, used = np.random.default_rng(0).permutation(POOL), -(-np.array(lengths) // BLOCK)
    index = (np.cumsum(used) - used)[:, None] + np.arange(4096)
    return [_table(order[(index + i * used.sum()) % POOL]) for i in range(calls)]


def _answers(kernel: Any, reference: Any, live: Any, *arguments: Any) -> Callable[[], tuple[Any, Any]]:
    def both(*arguments: Any) -> tuple[Any, Any]:
        return live(kernel(*arguments)), live(reference(*arguments))

    return functools.partial(jax.jit(both).lower(*arguments).compile(), *arguments)


def decode(
    positions: Sequence[int],
    width: int,
    kernel: Any = attention_decode,
    config: ModelConfig = CONFIG,
    fp8: bool = False,
) -> Case:
    count, lengths, kv_heads = len(positions), [p + width for p in positions], config.num_key_value_heads
    calls = 48 if sum(lengths) < 20_000 else 16
    none = _table([0] * count)
    rows = DecodeRows(_table(range(count)), _table(positions), none + width, none, none, width)
    q, tables = (
        normal(-(-count * width // 8) * 8, config.num_attention_heads * config.head_dim),
        page_tables(lengths, calls),
    )
    kernel, cache = jax.jit(kernel), pool(config, fp8)

    def chain(q: jax.Array, cache: Pages, tables: list[jax.Array], rows: DecodeRows) -> jax.Array:
        return functools.reduce(lambda q, pages: kernel(q, cache, pages, rows), tables, q)

    equal = len(set(positions)) == 1
    group = config.num_attention_heads // kv_heads
    return Case(
        "attention_decode",
        f"{count} × {width} queries on "
        + (f"{positions[0]:,}" if equal else f"{min(positions):,} to {max(positions):,}")
        + " in FP8" * fp8,
        _answers(kernel, attention_decode_reference, lambda o: o[: count * width], q, cache, tables[0], rows),
        Timer(chain, normal(*q.shape), cache, tables, rows, calls=calls),
        bytes_moved=sum(lengths) * 2 * cache.data.dtype.itemsize * kv_heads * config.head_dim + 2 * q.nbytes,
        dense=(count, width * group, kv_heads, positions[0], False) if equal and not fp8 else None,
    )


def prefill(tokens: int, position: int, kernel: Any = attention_prefill, config: ModelConfig = CONFIG) -> Case:
    calls, heads = 8 if position < 10_000 else 1, config.num_attention_heads
    blocks = tokens // BLOCK
    rows = PrefillRows(*map(_table, ([0], [tokens], [position], [0], [0], [0] * blocks, [-1] * blocks)))
    q, tables = normal(tokens, heads * config.head_dim), page_tables([position + tokens], calls)
    kernel = jax.jit(kernel)

    def chain(out: jax.Array, q: jax.Array, cache: Pages, tables: list[jax.Array], rows: PrefillRows) -> jax.Array:
        return functools.reduce(lambda out, pages: kernel(q, cache, pages, rows, out), tables, out)

    seen = position + tokens // 2
    return Case(
        "attention_prefill",
        f"{tokens:,} tokens after {position:,}",
        _answers(kernel, attention_prefill_reference, lambda o: o, q, pool(config), tables[0], rows, q),
        Timer(chain, normal(*q.shape), q, pool(config), tables, rows, calls=calls),
        bytes_moved=(position + tokens) * 4 * config.num_key_value_heads * config.head_dim + 2 * q.nbytes,
        operations=4 * q.size * seen,
        dense=(1, tokens, heads, seen if position else tokens, position == 0),
    )


def write(tokens: int, kernel: Any = kv_write, config: ModelConfig = CONFIG) -> Case:
    calls, d, kv_heads = 6 if tokens > 512 else 96, config.head_dim, config.num_key_value_heads
    qkv, norm = (
        normal(tokens, 2 * (config.num_attention_heads + kv_heads) * d),
        np.linspace(-0.5, 0.5, d, dtype=np.float32),
    )
    angles = np.arange(tokens, dtype=np.float32)[:, None] * config.rope_frequencies()[0]
    shared = jax.device_put((norm, -norm, np.cos(angles), np.sin(angles), np.arange(tokens, dtype=np.int32) + 70))
    cache = new_pool(config, tokens // BLOCK + 3)
    kernel, reference = (jax.jit(functools.partial(f, eps=1e-6)) for f in (kernel, kv_write_reference))

    def chain(cache: Pages, inputs: list[jax.Array], shared: tuple[jax.Array, ...]) -> Pages:
        return functools.reduce(lambda cache, qkv: kernel(qkv, *shared, cache)[1], inputs, cache)

    return Case(
        "kv_write",
        f"{tokens:,} tokens",
        _answers(kernel, reference, lambda both: (both[0], both[1].data), qkv, *shared, cache),
        Timer(chain, jax.tree.map(jnp.copy, cache), [normal(*qkv.shape) for _ in range(calls)], shared, calls=calls),
        bytes_moved=4 * tokens * (config.num_attention_heads + 2 * kv_heads) * d,
    )


def peers(batch: int, queries: int, heads: int, keys: int, causal: bool) -> dict[str, float | None]:
    """PyTorch's `scaled_dot_product_attention` on each of its fused backends."""
    times: dict[str, float | None] = {"cuDNN": None, "FlashAttention-2": None}
    try:
        import torch
        from torch.nn.attention import SDPBackend, sdpa_kernel
    except ImportError:
        return times
    if not torch.cuda.is_available():
        return times
    d, kv_heads = CONFIG.head_dim, CONFIG.num_key_value_heads
    copies = min(16, max(1, 200_000 // (batch * keys)))  # enough to overflow the L2 cache
    q = torch.randn(batch, heads, queries, d, dtype=torch.bfloat16, device="cuda")
    caches = torch.randn(copies, 2, batch, kv_heads, keys, d, dtype=torch.bfloat16, device="cuda")

    def call() -> None:
        for k, v in caches:
            torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)

    for name, backend in zip(times, (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION), strict=True):
        try:
            with sdpa_kernel(backend):
                times[name] = torch_seconds(call, repeats=1) / copies
        except RuntimeError:  # this build has no such kernel for the shape
            continue
    return times


def cases() -> Iterator[Case]:
    for context in (256, 2048, 32_768, 131_072):
        yield from (decode([context], width) for width in (1, 9))
    yield from (decode([32_768], width, fp8=True) for width in (1, 9))
    yield from (decode([2048] * rows, 9) for rows in (8, 32))
    yield decode([int(n) for n in np.geomspace(16, 32_768, 32)], 9)
    yield from (prefill(2048, position) for position in (0, 6144, 30_720, 129_024))
    yield from (write(tokens) for tokens in (16, 288, 2048))


def run() -> Iterator[Row]:
    for case in cases():
        error, floor = checked(*case.answers(), 1e-2), ceilings().floor(case.bytes_moved, case.operations)
        yield Row(
            case.name, case.description, case.timer.seconds(), floor, error, peers(*case.dense) if case.dense else {}
        )
