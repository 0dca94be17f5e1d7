"""The gated delta rule with the 27B's heads: chunked for prefill, and recurrent for decoding.

The prefill peers get q, k and v apart and their gates ready made, and FlashInfer its norms. None of that is timed.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgdn.common.sizes import BLOCK, round_up
from jgdn.model.config import SHAPES
from jgdn.model.delta import GatedDeltaNet
from jgdn.model.mixer import CacheSizes
from jgdn.pallas import rows as tables
from jgdn.pallas.conv_prefill import conv_prefill_reference
from jgdn.pallas.delta_chunk import delta_chunk_reference
from jgdn.pallas.delta_decode import delta_decode_reference
from jgdn.pallas.delta_state import DeltaWeights
from jgdn.pallas.hopper.delta_decode import delta_decode
from jgdn.pallas.hopper.delta_scan import delta_chunk
from jgdn.pallas.noise import Noise
from scripts.bench import Row
from scripts.bench.floors import Work
from scripts.bench.kernels import can_run, result
from scripts.bench.timing import chain_seconds, checked, torch_seconds

CONFIG = SHAPES["27B"]
HEADS, KEY_HEADS, DIM = CONFIG.linear_num_value_heads, CONFIG.linear_num_key_heads, CONFIG.linear_key_head_dim
PREFILL_CALLS, DECODE_CALLS = 8, 48


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def inputs(tokens: int, slots: int, width: int) -> tuple[Any, ...]:
    """qkvz, ba, the weights, and a pool of recurrent states that points at its second layer."""
    noise, sizes = Noise(), CacheSizes(1, 1, width, jnp.bfloat16)
    cache = jax.eval_shape(lambda: GatedDeltaNet.empty_cache(CONFIG, 1, sizes))
    weights = DeltaWeights(jnp.zeros((4, CONFIG.conv_channels)), jnp.zeros(HEADS), jnp.zeros(HEADS), jnp.zeros(DIM))
    qkvz, ba = (noise((tokens, columns)) for columns in (CONFIG.conv_channels + HEADS * DIM, 2 * HEADS))
    return qkvz, ba, weights.random(noise), cache.example(noise, slots)


def prefill_peers(qkv: jax.Array, ba: jax.Array, weights: DeltaWeights, initial: jax.Array, want: Any) -> dict:
    if not can_run():
        return {}
    import torch

    arrays = qkv, ba, weights.A_log, weights.dt_bias, initial
    mixed, gates, A_log, dt_bias, state = (torch.tensor(np.asarray(x, np.float32), device="cuda") for x in arrays)
    q, k, v = (x.contiguous() for x in mixed.bfloat16().view(len(qkv), -1, DIM).split([KEY_HEADS] * 2 + [HEADS], 1))
    beta, g = gates[:, :HEADS].sigmoid(), -A_log.exp() * torch.nn.functional.softplus(gates[:, HEADS:] + dt_bias)
    calls, bound = {}, functools.partial(functools.partial, initial_state=state, output_final_state=True)
    if can_run("fla"):
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule as fla

        batched = (x[None] for x in (q, k, v, g, beta))
        calls["flash-linear-attention"] = bound(fla, *batched, use_qk_l2norm_in_kernel=True, state_v_first=True)
    if can_run("flashinfer"):
        from flashinfer.gdn_prefill import chunk_gated_delta_rule as flashinfer

        normed = (torch.nn.functional.normalize(x.float(), dim=-1).bfloat16() for x in (q, k))
        calls["FlashInfer"] = bound(flashinfer, *normed, v, g.exp(), beta, cu_seqlens=torch.tensor([0, len(q)]).cuda())
    for call in calls.values():
        checked([x.float().cpu().numpy().reshape(y.shape) for x, y in zip(call(), want, strict=True)], want)
    return {name: torch_seconds(call) for name, call in calls.items()}


def prefill(count: int, length: int) -> Row:
    live = [tables.Row(row * length // BLOCK, length, source=row, slot=row) for row in range(count)]
    rows = tables.prefill_rows(count * length // BLOCK, live + [tables.Row(0, 0, -1, -1)] * (32 - count))[0]
    (qkvz, ba, weights, state), kernel = inputs(count * length, count, 1), jax.jit(delta_chunk)
    qkv = jax.jit(conv_prefill_reference)(qkvz, weights.conv, state, rows)[0]
    results = [op(qkv, ba, weights, state, rows) for op in (kernel, jax.jit(delta_chunk_reference))]
    got, want = ((out, final.recurrent[1]) for out, final in results)

    def chain(carried: list, layers: list, ba: jax.Array, weights: DeltaWeights, rows: tables.PrefillRows) -> list:
        return [kernel(x, ba, weights, state, rows) for x, (_, state) in zip(layers, carried, strict=True)]

    carried, layers = jax.tree.map(jnp.copy, ([results[0]] * PREFILL_CALLS, [qkv] * PREFILL_CALLS))  # to miss in L2
    seconds = chain_seconds(chain, carried, layers, ba, weights, rows) / PREFILL_CALLS
    floor = Work(qkv.nbytes + ba.nbytes + got[0].nbytes + 2 * got[1].nbytes).floor()
    peers = prefill_peers(qkv, ba, weights, state.recurrent[1], want) if count == 1 else {}
    return result("delta_chunk", f"{count} × {length} tokens", seconds, floor, checked(got, want), peers)


def decode(count: int, width: int, fold: bool) -> Row:
    """A step that only reads the recurrent state, or with `fold` one that also stores it."""
    layers, ones = max(4, 32 // count), jnp.ones(count, int)  # enough distinct states to overflow the L2 cache
    qkvz, ba, weights, state = inputs(round_up(count * width, 8), count * layers, width)
    slots = jnp.arange(count * layers).reshape(layers, count)
    rows = [tables.DecodeRows(slot, 7 * ones, width * ones, 7 * ones, fold * ones, width) for slot in slots]
    ops = [jax.jit(functools.partial(op, eps=1e-6, fp8=False)) for op in (delta_decode, delta_decode_reference)]
    results = [op(qkvz, ba, weights, state, rows[0]) for op in ops]
    got, want = ((out.values[: count * width], final.recurrent[1, :count]) for out, final in results)
    error = checked(got, want)
    floor = Work((1 + fold) * count * state.recurrent[0, 0].nbytes).floor()

    def chain(carried: Any, qkvz: jax.Array, weights: DeltaWeights, rows: list[tables.DecodeRows]) -> Any:
        for call in range(DECODE_CALLS):  # each takes its gates from the last one's output, so that none can overlap
            carried = ops[0](qkvz, carried[0].values, weights, carried[1], rows[call % layers])
        return carried

    seconds = chain_seconds(chain, results[0], qkvz, weights, rows) / DECODE_CALLS
    case = f"{count} × {width} tokens, {'storing' if fold else 'reading'}"
    return result("delta_decode", case, seconds, floor, error, {})


def run() -> Iterator[Row]:
    yield from (prefill(*case) for case in ((1, 2048), (1, 8192), (16, 128)))
    yield from (decode(*case, fold) for case in ((1, 1), (1, 9), (8, 9), (32, 1), (32, 9)) for fold in (False, True))
