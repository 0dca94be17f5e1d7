"""The drafter's own output head. It changes acceptance, never the answer.

Reading the real head once for each draft would cost more than the drafts save. So a copy with two bits a weight ranks
the whole vocabulary, and the real head scores only the best token of each of `STRIPES` parts of it.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import PartitionSpec as P

from jgdn.common.sizes import round_up
from jgdn.model.sharding import AXIS
from jgdn.pallas.grouped import Grouped
from jgdn.pallas.weights import TwoBit, typed

STRIPES = 128
TRAILING_ROWS = 2_048  # the special tokens


class DraftHead(struct.PyTreeNode):
    rough: TwoBit
    ids: jax.Array  # i32[N]  the token of each row, stripe after stripe


SPECS = DraftHead(TwoBit(P(AXIS), P(AXIS)), P(AXIS))  # type: ignore[arg-type]


def draftable(vocab: int, leading: int | None, devices: int) -> np.ndarray:
    """Token ids, some repeated to fill the stripes. Neighbours, which often compete, go to different ones."""
    ids = np.arange(vocab, dtype=np.int32)
    ids = ids[(ids < (leading or vocab)) | (ids >= vocab - TRAILING_ROWS)]
    return np.resize(ids, round_up(len(ids), STRIPES * devices)).reshape(-1, STRIPES).T.ravel()


def build_draft_head(head: jax.Array | Grouped, ids: jax.Array) -> DraftHead:
    """What all rows have in common moves every logit alike, so no bits are spent on it."""
    weight, by_stripe = typed(head), ids.reshape(STRIPES, -1)
    common = jax.lax.map(lambda stripe: weight.rows(stripe, 0).mean(axis=0, dtype=jnp.float32), by_stripe).mean(axis=0)
    stripes = jax.lax.map(lambda stripe: TwoBit.of(weight.rows(stripe, 0) - common), by_stripe)
    return DraftHead(jax.tree.map(lambda x: x.reshape(len(ids), *x.shape[2:]), stripes), ids)


def finalists(scores: jax.Array, ids: jax.Array) -> jax.Array:
    """i32[R, STRIPES], from scores f32[R, N]."""
    best = scores.reshape(len(scores), STRIPES, -1).argmax(axis=2)
    return ids.reshape(STRIPES, -1)[jnp.arange(STRIPES), best]
