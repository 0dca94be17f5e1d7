"""The prefill delta rule and its convolution at the 27B heads, beside flash-linear-attention and FlashInfer.

The peers are handed q, k and v as separate arrays, and FlashInfer also its norms and gates, none of which is timed.
"""

import functools
import sys
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jgdn.common.sizes import BLOCK
from jgdn.pallas import rows as prefill
from jgdn.pallas.conv_prefill import conv_prefill_reference
from jgdn.pallas.delta_chunk import delta_chunk_reference
from jgdn.pallas.hopper.conv_prefill import conv_prefill
from jgdn.pallas.hopper.delta_scan import delta_chunk
from scripts.bench.kernels.delta_decode import DIM, HEADS, KEY_HEADS, inputs
from scripts.bench.timing import Row, Timer, ceilings, checked, torch_seconds

LAYERS = 8  # each with its own buffers, so that none is found in the L2 cache


def table(tokens: int, rows: int) -> prefill.PrefillRows:
    length = tokens // rows
    live = [prefill.Row(row * length // BLOCK, length, source=row, slot=row) for row in range(rows)]
    return prefill.prefill_rows(tokens // BLOCK, live + [prefill.Row(0, 0, -1, -1)] * (32 - rows))[0]


def layers_timer(op: Callable[..., tuple], case: tuple) -> Timer:
    """Both ops take (activations, ..., state, rows) and return (out, state)."""
    activations, *others, _, rows = case

    def chain(carried: list, layers: list, others: list, rows: prefill.PrefillRows) -> list:
        return [op(x, *others, state, rows) for x, (_, state) in zip(layers, carried, strict=True)]

    carried = [jax.tree.map(jnp.copy, op(*case)) for _ in range(LAYERS)]
    return Timer(chain, carried, [activations.copy() for _ in range(LAYERS)], others, rows, calls=LAYERS)


def _torch_inputs(case: tuple) -> tuple:
    import torch

    arrays = *case[:2], case[2].A_log, case[2].dt_bias, case[3].memory[1]
    qkv, ba, A_log, dt_bias, memory = (torch.tensor(np.asarray(x, np.float32), device="cuda") for x in arrays)
    q, k, v = qkv.bfloat16().view(len(qkv), -1, DIM).split([KEY_HEADS, KEY_HEADS, HEADS], dim=1)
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
        qkvz, ba, weights, state = inputs(tokens, rows, 1)
        case: tuple = qkvz, weights.conv, state, table(tokens, rows)
        (qkv, got), (want_qkv, want) = (jax.jit(op)(*case) for op in (conv_prefill, conv_prefill_reference))
        error, floor = checked((qkv, got.window), (want_qkv, want.window)), ceilings().floor(2 * qkv.nbytes)
        yield Row("conv_prefill", name, layers_timer(jax.jit(conv_prefill), case).seconds(), floor, error)

        case = qkv, ba, weights, state, table(tokens, rows)
        got, want = (
            (o, left.memory[1]) for o, left in (jax.jit(op)(*case) for op in (delta_chunk, delta_chunk_reference))
        )
        floor = ceilings().floor(qkv.nbytes + ba.nbytes + got[0].nbytes + 2 * got[1].nbytes)
        seconds = layers_timer(jax.jit(delta_chunk), case).seconds()
        yield Row("delta_chunk", name, seconds, floor, checked(got, want), _peers(case, want) if rows == 1 else {})
