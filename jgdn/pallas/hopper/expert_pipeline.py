"""The products' pipeline for tokens in expert order: each tile of them takes its own expert's weights."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.pallas.hopper.matmul import TOKEN_RUN, Pipeline, Place, load_scales


class ExpertPipeline(Pipeline):
    @property
    def reads_weights_once(self) -> bool:
        """With small tiles, marking the weights to leave the cache first takes up to 4% off a step.

        Timed alone, the products do not show that. With large tiles it makes them slower.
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
        scales = self.source.routed.scale
        routed = load_scales(scales.at[lax.min(at.expert, scales.shape[0] - 1), block_row])
        return jnp.where(at.expert < scales.shape[0], routed, super().weight_scales(at, block_row))

    def fetch_weights(self, at: Place, step: Any, stage: Any) -> None:
        routed = self.source.routed.w
        lax.cond(
            at.expert < routed.shape[0],
            lambda: self.fetch_from(routed.at[at.expert], at, step, stage),
            lambda: self.fetch_from(self.source.w, at, step, stage),
        )

    def fetch_tokens(self, at: Place, step: Any, stage: Any) -> None:
        self.fitted(at, lambda line: Pipeline.fetch_tokens(line, at, step, stage))
