"""The drafter's private output head: an FP8 copy of the likeliest rows. It changes acceptance, never the answer."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jgdn.pallas.sizes import round_up

LEADING_ROWS = 98_304  # byte-pair merges are numbered by frequency
TRAILING_ROWS = 2_048  # the special tokens


class DraftHead(struct.PyTreeNode):
    w: jax.Array  # fp8[N, D]
    scale: jax.Array  # f32[N]
    ids: jax.Array  # i32[N]  the token of each row


def shortlist(vocab: int, leading: int | None, devices: int) -> np.ndarray:
    """Token ids, some repeated to give each device whole tiles of 128."""
    ids = np.arange(vocab, dtype=np.int32)
    ids = ids[(ids < (leading or LEADING_ROWS)) | (ids >= vocab - TRAILING_ROWS)]
    return np.resize(ids, round_up(len(ids), 128 * devices))


def build_draft_head(head: jax.Array, ids: jax.Array) -> DraftHead:
    rows = head[ids]
    scale = jnp.maximum(jnp.abs(rows).max(axis=1).astype(jnp.float32), 1e-12) / 448
    return DraftHead(jnp.clip(rows / scale[:, None], -448, 448).astype(jnp.float8_e4m3fn), scale, ids)
