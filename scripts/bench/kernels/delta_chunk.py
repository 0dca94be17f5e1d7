"""The prefill delta rule and its convolution at the 27B heads, beside flash-linear-attention and FlashInfer.

The peers are handed q, k and v as separate arrays, and FlashInfer also its norms and gates, none of which is timed.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgdn.model.config import SHAPES
from jgdn.pallas import prefill_case
from jgdn.pallas.conv_prefill import conv_prefill_kernel, conv_prefill_reference
from jgdn.pallas.delta_chunk import delta_chunk_kernel, delta_chunk_reference
from jgdn.pallas.rows import PrefillRows
from jgdn.pallas.sizes import BLOCK
from scripts.bench.timing import Row, Timer, ceilings, checked, torch_seconds

CONFIG = SHAPES["27B"]
HEADS, KEY_HEADS, HEAD = CONFIG.linear_num_value_heads, CONFIG.linear_num_key_heads, CONFIG.linear_key_head_dim
LAYERS = 8  # each with its own buffers, so that none is found in the L2 cache


def normal(seed: int, *shape: int, dtype: Any = jnp.bfloat16) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, dtype)


def table(tokens: int, rows: int) -> PrefillRows:
    length = tokens // rows
    live = [prefill_case.Row(row * length // BLOCK, length, source=row, slot=row) for row in range(rows)]
    return prefill_case.prefill_case(tokens // BLOCK, live + [prefill_case.Row(0, 0, -1, -1)] * (32 - rows))[0]


def delta_case(tokens: int, rows: int = 1) -> tuple:
    qkv = jax.nn.silu(normal(0, tokens, CONFIG.conv_channels))
    gates = normal(1, tokens, 2 * HEADS), jnp.linspace(-6.0, 1.0, HEADS), jnp.linspace(-1.0, 1.0, HEADS)
    memory = normal(2, rows, HEADS, HEAD, HEAD, dtype=jnp.float32) / 8
    return qkv, *gates, memory, table(tokens, rows), jnp.zeros((tokens, HEADS * HEAD), jnp.bfloat16)


def conv_case(tokens: int, rows: int = 1) -> tuple:
    channels = CONFIG.conv_channels
    qkvz, weight = normal(0, tokens, channels + HEADS * HEAD), normal(1, 4, channels, dtype=jnp.float32)
    return qkvz, weight, normal(2, rows, 12, channels), table(tokens, rows), jnp.zeros((tokens, channels), jnp.bfloat16)


def layers_timer(op: Callable[..., tuple], case: tuple) -> Timer:
    """Both ops take (activations, ..., state, rows, out) and return (out, state)."""
    activations, *others, state, rows, out = case

    def chain(carried: list, layers: list, others: list, rows: PrefillRows) -> list:
        return [op(x, *others, state, rows, out) for x, (out, state) in zip(layers, carried, strict=True)]

    carried = [(out.copy(), state.copy()) for _ in range(LAYERS)]
    return Timer(chain, carried, [activations.copy() for _ in range(LAYERS)], others, rows, calls=LAYERS)


def _torch_inputs(case: tuple) -> tuple:
    import torch

    qkv, ba, A_log, dt_bias, memory = (torch.tensor(np.asarray(x, np.float32), device="cuda") for x in case[:5])
    q, k, v = qkv.bfloat16().view(len(qkv), -1, HEAD).split([KEY_HEADS, KEY_HEADS, HEADS], dim=1)
    b, a = ba.chunk(2, dim=1)
    g = -A_log.exp() * torch.nn.functional.softplus(a + dt_bias)
    return *(x.contiguous() for x in (q, k, v, g, b.sigmoid())), memory


def flash_linear_attention(case: tuple) -> Callable[[], tuple]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    *inputs, memory = _torch_inputs(case)
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True, "state_v_first": True}
    return functools.partial(chunk_gated_delta_rule, *(x[None] for x in inputs), initial_state=memory, **options)


def flashinfer(case: tuple) -> Callable[[], tuple]:
    import torch
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    q, k, v, g, beta, memory = _torch_inputs(case)
    q, k = (torch.nn.functional.normalize(x.float(), dim=-1).bfloat16() for x in (q, k))
    options = {"output_final_state": True, "cu_seqlens": torch.tensor([0, len(q)], device="cuda")}
    return functools.partial(chunk_gated_delta_rule, q, k, v, g.exp(), beta, initial_state=memory, **options)


def peer_seconds(call: Callable[[], tuple], want: tuple) -> float:
    checked(tuple(x.float().cpu().numpy().reshape(y.shape) for x, y in zip(call(), want, strict=True)), want)
    return torch_seconds(call)


def _peers(case: tuple, want: tuple) -> dict[str, float | None]:
    times: dict[str, float | None] = {}
    for name, prepare in ("flash-linear-attention", flash_linear_attention), ("FlashInfer", flashinfer):
        try:
            times[name] = peer_seconds(prepare(case), want)
        except ImportError as error:
            print(f"{name} was not run: {error}", file=sys.stderr)
            times[name] = None
    return times


def run() -> Iterator[Row]:
    for tokens, rows in (2048, 1), (8192, 1), (2048, 16):
        name = f"{rows} × {tokens // rows} tokens"
        case = delta_case(tokens, rows)
        qkv, ba, *_, memory, _, out = case
        want = jax.jit(delta_chunk_reference)(*case)
        error = checked(jax.jit(delta_chunk_kernel)(*case), want)
        floor = ceilings().floor(bytes_moved=qkv.nbytes + ba.nbytes + out.nbytes + 2 * memory.nbytes)
        seconds = layers_timer(delta_chunk_kernel, case).seconds()
        yield Row("delta_chunk", name, seconds, floor, error, _peers(case, want) if rows == 1 else {})

        case = conv_case(tokens, rows)
        error = checked(jax.jit(conv_prefill_kernel)(*case), jax.jit(conv_prefill_reference)(*case))
        floor = ceilings().floor(bytes_moved=2 * case[-1].nbytes)
        yield Row("conv_prefill", name, layers_timer(conv_prefill_kernel, case).seconds(), floor, error)
