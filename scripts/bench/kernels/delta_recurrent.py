"""Decode's convolution and delta rule at the 27B heads, with every pending token accepted: the most work there is."""

import functools
import importlib.util
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgdn.model.config import SHAPES
from jgdn.pallas.conv_decode import conv_decode_kernel, conv_decode_reference
from jgdn.pallas.delta_recurrent import Pending, delta_recurrent_kernel, delta_recurrent_reference
from jgdn.pallas.rows import DecodeRows
from scripts.bench.timing import Row, Timer, ceilings, checked, torch_seconds

CONFIG = SHAPES["27B"]
HEADS, KEY_HEADS, DIM = CONFIG.linear_num_value_heads, CONFIG.linear_num_key_heads, CONFIG.linear_key_head_dim
CASES = [(1, 1), (1, 9), (8, 9), (32, 1), (32, 9)]  # rows, width
LAYERS, CALLS = 32, 160  # distinct states, and calls in a chain, for one row; fewer for many

_noise = np.random.default_rng(0).standard_normal(1_000_003, np.float32)


def normal(shape: tuple[int, ...], dtype: Any = jnp.bfloat16, scale: float = 1) -> jax.Array:
    return jax.device_put(np.resize((scale * _noise).astype(dtype), shape))


def full_rows(count: int, width: int) -> DecodeRows:
    whole = jnp.full(count, width, jnp.int32)
    return DecodeRows(jnp.arange(count)[::-1], whole, whole, whole, width)


def delta_arguments(count: int, width: int) -> tuple[Any, ...]:
    tokens, pending = -(-count * width // 8) * 8, (count, HEADS, width)
    return (
        normal((tokens, CONFIG.conv_channels)),
        normal((tokens, 2 * HEADS)),
        normal((HEADS,), np.float32),
        normal((HEADS,), np.float32),
        normal((count, HEADS, DIM, DIM), np.float32, 0.1),
        Pending(normal((*pending, 2 * DIM), scale=0.3), jax.device_put(np.full(pending, 0.9, np.float32))),
        full_rows(count, width),
    )


def conv_arguments(count: int, width: int) -> tuple[Any, ...]:
    tokens, channels = -(-count * width // 8) * 8, CONFIG.conv_channels
    weight, window = normal((4, channels), np.float32, 0.5), normal((count, 3 + width, channels))
    return normal((tokens, channels)), weight, window, full_rows(count, width)


def calls(rows: DecodeRows) -> int:
    return max(16, CALLS // len(rows.slot))


def delta_chain(state: Any, qkv: jax.Array, A_log: jax.Array, dt_bias: jax.Array, rows: DecodeRows) -> Any:
    """A layer's gates are the first columns of the last one's output, so that none can overlap."""
    (out, layers), kernel = state, jax.jit(lambda *args: delta_recurrent_kernel(*args))
    for i in range(calls(rows)):
        out, *layers[i % len(layers)] = kernel(qkv, out, A_log, dt_bias, *layers[i % len(layers)], rows)
    return out, layers


def delta_state(args: tuple[Any, ...]) -> Any:
    """Enough distinct memories to overflow the L2 cache several times."""
    layers = [jax.tree.map(jnp.copy, list(args[4:6])) for _ in range(max(4, LAYERS // len(args[4])))]
    return normal((len(args[0]), HEADS * DIM)), layers


def conv_chain(state: Any, weight: jax.Array, rows: DecodeRows) -> Any:
    (x, windows), kernel = state, jax.jit(lambda *args: conv_decode_kernel(*args))
    for i in range(CALLS):
        x, windows[i % LAYERS] = kernel(x, weight, windows[i % LAYERS], rows)
    return x, windows


def fla_seconds(count: int, width: int) -> float | None:
    """Its kernel keeps only the last state, so it could not roll back, and it is given its gates ready made."""
    if not importlib.util.find_spec("fla"):
        return None
    import torch
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule

    tokens = functools.partial(torch.randn, count, width, device="cuda", dtype=torch.bfloat16)
    qkv = tokens(KEY_HEADS, DIM), tokens(KEY_HEADS, DIM), tokens(HEADS, DIM)
    options = {"g": -tokens(HEADS).float().abs(), "beta": tokens(HEADS).sigmoid(), "use_qk_l2norm_in_kernel": True}
    states = [torch.randn(count, HEADS, DIM, DIM, device="cuda") for _ in range(max(4, LAYERS // count))]

    def layers() -> list[Any]:
        return [
            fused_recurrent_gated_delta_rule(*qkv, initial_state=state, output_final_state=True, **options)
            for state in states
        ]

    return torch_seconds(layers) / len(states)


def error(kernel: Any, reference: Any, args: tuple[Any, ...]) -> float:
    owned = len(args[-1].slot) * args[-1].width
    got, want = ((out[:owned], state) for out, *state in (jax.jit(op)(*args) for op in (kernel, reference)))
    return checked(got, want)


def run() -> Iterator[Row]:
    for count, width in CASES:
        case, args = f"{count} rows of {width}", delta_arguments(count, width)
        wrong = error(delta_recurrent_kernel, delta_recurrent_reference, args)
        seconds = Timer(delta_chain, delta_state(args), args[0], *args[2:4], args[6], calls=calls(args[6])).seconds()
        peers = {"flash-linear-attention": fla_seconds(count, width)}
        yield Row("delta_recurrent", case, seconds, ceilings().floor(2 * args[4].nbytes), wrong, peers)

        x, weight, window, rows = args = conv_arguments(count, width)
        wrong = error(conv_decode_kernel, conv_decode_reference, args)
        floor = ceilings().floor(2 * x[: count * width].nbytes + window.nbytes + window[:, :3].nbytes)
        seconds = Timer(conv_chain, (x, [window.copy() for _ in range(LAYERS)]), weight, rows, calls=CALLS).seconds()
        yield Row("conv_decode", case, seconds, floor, wrong)
