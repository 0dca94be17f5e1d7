"""Decode's Gated DeltaNet mixer at the 27B heads: in a step that only reads the memory, and in one that stores it."""

import functools
import importlib.util
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jgdn.common.sizes import round_up
from jgdn.device.cache import empty_cache
from jgdn.model.config import SHAPES
from jgdn.pallas.delta_decode import delta_decode_reference
from jgdn.pallas.delta_state import DeltaWeights
from jgdn.pallas.hopper.delta_decode import delta_decode
from jgdn.pallas.noise import Noise
from jgdn.pallas.rows import DecodeRows
from scripts.bench.timing import Row, Timer, ceilings, checked, torch_seconds

CONFIG = SHAPES["27B"]
HEADS, KEY_HEADS, DIM = CONFIG.linear_num_value_heads, CONFIG.linear_num_key_heads, CONFIG.linear_key_head_dim
CASES = [(1, 1), (1, 9), (8, 9), (32, 1), (32, 9)]  # rows, width
LAYERS = 32  # of distinct states for one row, which overflows the L2 cache; fewer for many
CALLS = 48
OPTIONS: dict[str, Any] = {"eps": CONFIG.rms_norm_eps, "fp8": False}


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def inputs(tokens: int, slots: int, width: int) -> tuple[Any, ...]:
    """qkvz, ba, the weights, and a pool whose second layer is meant."""
    noise, state = (
        Noise(),
        jax.eval_shape(lambda: empty_cache(CONFIG, 1, 1, 1, width, jnp.bfloat16, drafts=False)).state,
    )
    weights = DeltaWeights(jnp.zeros((4, CONFIG.conv_channels)), jnp.zeros(HEADS), jnp.zeros(HEADS), jnp.zeros(DIM))
    qkvz, ba = (noise((tokens, columns)) for columns in (CONFIG.conv_channels + HEADS * DIM, 2 * HEADS))
    return qkvz, ba, weights.random(noise), state.example(noise, slots)


def chain(carried: Any, qkvz: jax.Array, weights: DeltaWeights, tables: list[DecodeRows]) -> Any:
    """A layer's gates are the first columns of the last one's output, so that none can overlap."""
    (out, state), kernel = carried, jax.jit(functools.partial(delta_decode, **OPTIONS))
    for i in range(CALLS):
        gated, state = kernel(qkvz, out, weights, state, tables[i % len(tables)])
        out = gated.values
    return out, state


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


def run() -> Iterator[Row]:
    for count, width in CASES:
        layers, full = max(4, LAYERS // count), jnp.full(count, 7)
        peers = {"flash-linear-attention": fla_seconds(count, width)}
        for fold in (0, 1):
            qkvz, ba, weights, state = inputs(round_up(count * width, 8), count * layers, width)
            slots = jnp.arange(count * layers).reshape(layers, count)
            tables = [DecodeRows(slot, full, 0 * full + width, full, 0 * full + fold, width) for slot in slots]
            ops = (jax.jit(functools.partial(op, **OPTIONS)) for op in (delta_decode, delta_decode_reference))
            results = [op(qkvz, ba, weights, state, tables[0]) for op in ops]
            got, want = ((out.values[: count * width], left.memory[1, :count]) for out, left in results)
            error = checked(got, want)
            floor = ceilings().floor((1 + fold) * count * state.memory[0, 0].nbytes)
            seconds = Timer(chain, (results[0][0].values, state), qkvz, weights, tables, calls=CALLS).seconds()
            case = f"{count} rows of {width}, {'storing' if fold else 'reading'}"
            yield Row("delta_decode", case, seconds, floor, error, peers)
