"""A trainer's batch of token ids, with its padding and its packed documents, in the form that the layers read."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def checked_inputs(ids: Any, mask: Any, segment_ids: Any) -> tuple[jax.Array, Any, Any]:
    """The same three, of which the last two may be None. Refuses wrong shapes and types."""
    ids = jnp.asarray(ids)
    if ids.ndim != 2 or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(f"ids must be integers of the shape [batch, tokens], not {ids.dtype}{list(ids.shape)}")
    if mask is not None and not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(mask)):
        mask = _as_booleans(mask)
    mask, segment_ids = (None if x is None else jnp.asarray(x) for x in (mask, segment_ids))
    for name, given in (("mask", mask), ("segment_ids", segment_ids)):
        if given is not None and given.shape != ids.shape:
            raise ValueError(f"{name} must have the shape of ids, {list(ids.shape)}, not {list(given.shape)}")
    return ids, mask, segment_ids


class Documents(NamedTuple):
    """Each array is [B, T]. A row's padding is moved to its end, where no token can see it."""

    ids: jax.Array
    real: jax.Array  # false for padding
    position: jax.Array  # of each token in its document; 0 for padding
    place: jax.Array  # where each of the caller's tokens has gone

    @classmethod
    def of(cls, ids: jax.Array, mask: jax.Array | None, segment_ids: jax.Array | None) -> "Documents":
        """A document is a run of real tokens with one segment id."""
        real = jnp.ones(ids.shape, bool) if mask is None else _traced_as_booleans(mask)
        segments = jnp.zeros_like(ids) if segment_ids is None else segment_ids
        order, index = jnp.argsort(~real, axis=1, stable=True), jnp.arange(ids.shape[1])
        ids, real, segments = (jnp.take_along_axis(x, order, axis=1) for x in (ids, real, segments))
        starts = ~real | (segments != jnp.roll(segments, 1, axis=1))
        position = index - lax.cummax(jnp.where(starts, index, 0), axis=1)
        return cls(jnp.where(real, ids, 0), real, position, order.argsort(axis=1))

    def restored(self, x: jax.Array) -> jax.Array:
        """Values [B, T, ...] in the caller's order of tokens, with zeros for padding."""
        real, place = (jnp.expand_dims(each, range(2, x.ndim)) for each in (self.real, self.place))
        return jnp.take_along_axis(jnp.where(real, x, 0), place, axis=1)


def _as_booleans(mask: Any) -> np.ndarray:
    values = np.asarray(mask)
    if (others := values[(values != 0) & (values != 1)]).size:
        raise ValueError(f"mask must hold only 0 and 1, but has {others[0]}. Pass packed documents as segment_ids=")
    return values != 0


def _traced_as_booleans(mask: jax.Array) -> jax.Array:
    """A traced mask's values are known only when the program runs. It calls back to the host only to raise."""
    if mask.dtype == bool:
        return mask
    real = mask != 0

    def refuse() -> jax.Array:
        return jax.pure_callback(_as_booleans, real, lax.stop_gradient(mask), vmap_method="expand_dims")

    return lax.cond((real & (mask != 1)).any(), refuse, lambda: real)
