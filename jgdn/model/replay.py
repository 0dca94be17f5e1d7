"""The two mixers under `deterministic`, where a reply's tokens take the same arithmetic as a prompt's.

The delta rule always works on the blocks that start at a multiple of BLOCK. A request's memory stands at the last such
position, and the inputs since are kept, so each step reads that open block again with the new tokens at its end. No
output depends on a later token of its block, so a token gets the bits that it would get in the middle of a prompt.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jgdn.model.batch import Batch
from jgdn.pallas.activation import Activation
from jgdn.pallas.attention import attention_prefill
from jgdn.pallas.conv_prefill import conv_prefill
from jgdn.pallas.delta_chunk import delta_chunk
from jgdn.pallas.delta_state import DeltaWeights, OpenBlockState
from jgdn.pallas.norm import gated_norm
from jgdn.pallas.pages import Pages
from jgdn.pallas.rows import PrefillRows
from jgdn.pallas.sizes import BLOCK, pages_for

Run = Callable[..., Any]  # runs an op
SPAN = 2 * BLOCK  # a row's drafts may cross into the block after its open one


def attention(run: Run, q: jax.Array, pages: Pages, batch: Batch) -> jax.Array:
    """`attention_decode`'s result, from each decode row as a prompt chunk with a block to itself."""
    rows, count = batch.decode, len(batch.tables)
    index, length, none = jnp.arange(count), jnp.where(rows.slot >= 0, rows.count, 0), jnp.full(count, -1)
    chunks = PrefillRows(index * BLOCK, length, rows.position, none, none, jnp.where(length > 0, index, -1), none)
    blocks = jnp.pad(q[: count * rows.width].reshape(count, rows.width, -1), ((0, 0), (0, BLOCK - rows.width), (0, 0)))
    blocks = blocks.reshape(count * BLOCK, -1)
    o = run(attention_prefill, blocks, pages, batch.tables, chunks, jnp.zeros_like(blocks))
    o = o.reshape(count, BLOCK, -1)[:, : rows.width].reshape(count * rows.width, -1)
    return jnp.pad(o, ((0, len(q) - len(o)), (0, 0)))


def delta_rule(
    run: Run, qkvz: jax.Array, ba: jax.Array, weights: DeltaWeights, state: OpenBlockState, batch: Batch, eps: float
) -> tuple[Activation, OpenBlockState]:
    """The prompts' whole blocks go into the memory, and then every row's open block is read."""

    def through(x: jax.Array, gates: jax.Array, state: OpenBlockState, rows: PrefillRows) -> tuple[jax.Array, Any]:
        qkv, state = run(conv_prefill, x, weights.conv, state, rows)
        return run(delta_chunk, qkv, gates, weights, state, rows)

    whole: Any = 0
    if batch.prefill is not None:
        whole, state = through(qkvz, ba, state, _whole_blocks(batch.prefill))

    layer, (slots, ring, channels) = state.layer[0], state.window.shape[1:]
    slot, rows = _open_blocks(batch, spare=slots - 1)
    offset = batch.position - rows.position[batch.row]
    is_open = batch.live & (offset >= 0)
    written = layer, jnp.where(is_open, slot[batch.row], slots), batch.position % ring
    state = state.replace(
        window=state.window.at[written].set(qkvz[:, :channels], mode="drop"),
        gates=state.gates.at[written].set(ba, mode="drop"),
    )
    read = layer, jnp.repeat(slot, SPAN), (rows.position[:, None] + jnp.arange(SPAN)).ravel() % ring
    opened, state = through(state.window[read], state.gates[read], state, rows)

    o = jnp.where(is_open[:, None], opened[batch.row * SPAN + offset], whole)
    every_block = jnp.zeros(pages_for(len(o)), jnp.int32)
    return run(gated_norm, o, qkvz, weights.norm, every_block, Activation(jnp.zeros_like(o)), eps=eps), state


def _whole_blocks(rows: PrefillRows) -> PrefillRows:
    length = rows.length // BLOCK * BLOCK
    is_whole = jnp.arange(len(rows.owner)) * BLOCK < (rows.start + length)[rows.owner]
    return rows.replace(length=length, owner=jnp.where(is_whole, rows.owner, -1))


def _open_blocks(batch: Batch, spare: int) -> tuple[jax.Array, PrefillRows]:
    """Each row's slot, and its open tokens as a chunk in SPAN places of its own.

    The state after such a chunk is of no use, and goes to the `spare` slot. A row whose first block is now full of
    tokens that stand keeps the state after that block.
    """
    decode, prefill, decodes = batch.decode, batch.prefill, batch.decode.slot >= 0
    slot, first = decode.slot, decode.position - decode.pending
    length = jnp.where(decodes, decode.pending + decode.count, 0)
    if prefill is not None:
        tail = prefill.length % BLOCK
        slot, length = jnp.where(decodes, slot, prefill.slot), jnp.where(decodes, length, tail)
        first = jnp.where(decodes, first, prefill.position + prefill.length - tail)
    index, starts = jnp.arange(len(slot)), jnp.arange(0, SPAN, BLOCK)
    return slot, PrefillRows(
        start=index * SPAN,
        length=length,
        position=first,
        source=jnp.where(first > 0, slot, -1),
        slot=jnp.full_like(slot, spare),
        owner=jnp.where(starts < length[:, None], index[:, None], -1).ravel(),
        snapshot=jnp.where((starts == 0) & (decodes & (decode.fold > 0))[:, None], slot[:, None], -1).ravel(),
    )
