"""The delta rule under `deterministic`, where a reply's tokens take the same arithmetic as a prompt's.

It always works on the blocks that start at a multiple of BLOCK. A request's memory stands at the last such position,
and the inputs since are kept, so each step reads that open block again with the new tokens at its end. No output
depends on a later token of its block, so a token gets the bits that it would get in the middle of a prompt.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jgdn.common.sizes import BLOCK
from jgdn.model.batch import ForwardBatch
from jgdn.pallas.conv_open import conv_open
from jgdn.pallas.conv_prefill import conv_prefill
from jgdn.pallas.delta_chunk import delta_chunk, delta_open
from jgdn.pallas.delta_state import DeltaWeights, OpenBlockState
from jgdn.pallas.rows import OPEN_SPAN, OpenRows, PrefillRows


def delta_rule(
    run: Callable[..., Any],
    qkvz: jax.Array,
    ba: jax.Array,
    weights: DeltaWeights,
    state: OpenBlockState,
    batch: ForwardBatch,
) -> tuple[jax.Array, OpenBlockState]:
    """The prompts' whole blocks go into the memory, and then every row's open block is read. `run` runs an op."""
    whole: Any = 0
    if batch.prefill is not None:
        chunks = _whole_blocks(batch.prefill)
        qkv, state = run(conv_prefill, qkvz, weights.conv, state, chunks)
        whole, state = run(delta_chunk, qkv, ba, weights, state, chunks)

    rows = _open_blocks(batch)
    qkv, gates, state = run(conv_open, qkvz, weights.conv, state, rows, ba)
    opened, state = run(delta_open, qkv, gates, weights, state, rows.chunks(spare=state.memory.shape[1] - 1))
    offset = batch.position - rows.position[batch.row]
    return jnp.where((batch.live & (offset >= 0))[:, None], opened[batch.row * OPEN_SPAN + offset], whole), state


def _whole_blocks(rows: PrefillRows) -> PrefillRows:
    length = rows.length // BLOCK * BLOCK
    is_whole = jnp.arange(len(rows.owner)) * BLOCK < (rows.start + length)[rows.owner]
    return rows.replace(length=length, owner=jnp.where(is_whole, rows.owner, -1))


def _open_blocks(batch: ForwardBatch) -> OpenRows:
    decode, prefill, decodes = batch.decode, batch.prefill, batch.decode.slot >= 0
    length, start = jnp.where(decodes, decode.pending + decode.count, 0), jnp.arange(len(decodes)) * decode.width
    rows = OpenRows(decode.slot, decode.position - decode.pending, decode.pending, length, start, decode.fold)
    if prefill is None:
        return rows
    whole, none = prefill.length // BLOCK * BLOCK, jnp.zeros_like(length)
    ends = OpenRows(prefill.slot, prefill.position + whole, none, prefill.length - whole, prefill.start + whole, none)
    return jax.tree.map(lambda decoding, reading: jnp.where(decodes, decoding, reading), rows, ends)
