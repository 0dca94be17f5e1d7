"""The groups of keys that each query has chosen, as a mask for the dense attention kernels.

Its kernel's grid: (tokens). One warpgroup sets the bits of a token's groups in shared memory, between two barriers.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax

from jgdn.common.sizes import round_up
from jgdn.pallas.common.flash import PAGE
from jgdn.pallas.common.indexed import gather, or_into
from jgdn.pallas.common.launching import launch
from jgdn.pallas.common.mma import synchronise
from jgdn.pallas.common.mosaic import plgpu
from jgdn.pallas.common.registers import THREADS, column_layout, iota, load, per_row

Hide = Callable[[jax.Array], jax.Array]  # from a page's scores to those that count


def hide_nothing(scores: jax.Array) -> jax.Array:
    return scores


class GroupMask(struct.PyTreeNode):
    words: Any  # i32[T × pages]  for each token and page, a bit for each group of the page
    pages: int = struct.field(pytree_node=False)
    size: int = struct.field(pytree_node=False)  # of a group

    @classmethod
    def of(cls, position: jax.Array, chosen: jax.Array, pages: int, size: int) -> "GroupMask":
        """Over a row's first `pages` at least. A token without a position, or without a choice, has every bit."""
        layout, in_page, pages = column_layout().reduce(0), PAGE // size, round_up(pages, THREADS)

        def body(positions: Any, chosen: Any, out: Any, words: Any) -> None:
            token, page = lax.axis_index("token"), iota((pages,), 0, layout)
            position = positions[token]

            def of_chosen() -> jax.Array:
                unfinished, groups = lax.div(position + 1, size), load(chosen.at[token], layout)
                own = 1 << lax.rem(unfinished, in_page)
                words[...] = jnp.where(page == lax.div(unfinished, in_page), own, 0 * page)
                synchronise()
                or_into(words, lax.div(groups, in_page), (0 * groups + 1) << lax.rem(groups, in_page), layout)
                synchronise()
                return load(words, layout)

            out[token] = lax.cond(lax.div(position + 1, size) > chosen.shape[1], of_chosen, lambda: 0 * page - 1)

        out_type, scratch = jax.ShapeDtypeStruct((len(position), pages), jnp.int32), plgpu.SMEM((pages,), jnp.int32)
        words = launch("group_mask", body, {"token": len(position)}, out_type, [scratch], brief=True)(position, chosen)
        return cls(words.ravel(), pages, size)

    def for_page(self, tokens: jax.Array, page: Any) -> Hide:
        """Within a kernel, for a tile whose lines are these `tokens`' queries. The words are asked for at once, so
        that they arrive while the scores are computed."""
        words = gather(self.words, tokens * self.pages + page, plgpu.Layout.WGMMA.reduce(1))

        def hide(scores: jax.Array) -> jax.Array:
            # Of a key's place, only the last three bits differ among threads. The rest are constants.
            key, shift = iota(scores.shape, 1, plgpu.Layout.WGMMA), self.size.bit_length() - 1
            own, bit = per_row(words, PAGE) >> ((key & 7) >> shift), (0 * key + 1) << ((key & -8) >> shift)
            return jnp.where(own & bit != 0, scores, -jnp.inf)

        return hide
