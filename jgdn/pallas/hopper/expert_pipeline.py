"""Grouped GEMM: the matmuls' pipeline for tokens sorted by expert. Each tile takes its own expert's weights."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.pallas.common.groups import Ref
from jgdn.pallas.hopper.pipeline import TOKEN_RUN, Pipeline, Place, load_scales

Weights = tuple[Any, Any]  # the routed experts' Weight, with a leading E, and the shared one's


def with_matrix(routed: Ref, shared: Ref, expert: jax.Array, use: Callable[[Ref], None]) -> None:
    """Hands `use` this expert's weights. The shared expert's number follows the routed ones'."""
    lax.cond(expert < routed.shape[0], lambda: use(routed.at[expert]), lambda: use(shared))


def expert_scales(routed: Ref, shared: Ref, expert: jax.Array, block_row: jax.Array) -> jax.Array:
    """Of each block along one row of this expert's weights."""
    own = load_scales(routed.at[lax.min(expert, routed.shape[0] - 1), block_row])
    return jnp.where(expert < routed.shape[0], own, load_scales(shared.at[block_row]))


class ExpertPipeline(Pipeline):
    @property
    def reads_weights_once(self) -> bool:
        """With small tiles, marking the weights to leave the cache first takes up to 4% off a step.

        Timed alone, the matmuls do not show that. With large tiles it makes them slower.
        """
        return self.tiling.tokens <= 32

    @property
    def row_tiles(self) -> int:
        """In an expert's weights."""
        return self.part_rows // self.tiling.rows

    def tile_count(self) -> Any:
        return self.source.tiles.used[0] * self.row_tiles

    def place(self, tile: jax.Array) -> Place:
        tiles, i, row = self.source.tiles, lax.div(tile, self.row_tiles), lax.rem(tile, self.row_tiles)
        return Place(row * self.tiling.rows, tiles.start[i] * TOKEN_RUN, 0, tiles.owner[i], tiles.runs[i])

    def fitted(self, at: Place, use: Callable[[Pipeline], None]) -> None:
        if not self.tiling.halves:
            return use(self)
        half = replace(self, tiling=replace(self.tiling, tokens=self.tiling.tokens // 2))
        lax.cond(at.runs * TOKEN_RUN > half.tiling.tokens, lambda: use(self), lambda: use(half))

    def weight_scales(self, at: Place, block_row: jax.Array) -> jax.Array:
        return expert_scales(self.source.routed.scale, self.source.w_scale, at.expert, block_row)

    def fetch_weights(self, at: Place, step: Any, stage: Any) -> None:
        with_matrix(self.source.routed.w, self.source.w, at.expert, lambda w: self.fetch_from(w, at, step, stage))

    def fetch_tokens(self, at: Place, step: Any, stage: Any) -> None:
        self.fitted(at, lambda line: Pipeline.fetch_tokens(line, at, step, stage))
