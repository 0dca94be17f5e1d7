"""Mixed-input GEMM: the matmuls' pipeline for grouped weights.

Weights are dequantised to bfloat16 in registers, so the sums stay on the tensor cores to the last column. With few
tokens that arithmetic is the limit, and there are fewer sums than weights. So each group's sums are scaled instead.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import GROUP
from jgdn.pallas.common import mma
from jgdn.pallas.common.formats import grouped_format, scaled, scales_and_zeros
from jgdn.pallas.common.groups import Ref
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import f32, load, per_row, swizzled
from jgdn.pallas.common.rounding import fma
from jgdn.pallas.hopper.pipeline import ROWS, SWIZZLE, Operands, Pipeline, Place, Tiling


@dataclasses.dataclass
class MixedInputPipeline(Pipeline):
    """In the ring, `w` is the packed values and `w_scale` their lines."""

    @staticmethod
    def scratch(t: Tiling, source: Operands, parts: int) -> tuple[Operands, int]:
        w, span = source.w, t.depth * GROUP
        row_bytes = span * w.code.bits // 8
        values = swizzled((t.stages, parts, t.rows, row_bytes // 2), w.q.dtype, min(row_bytes, SWIZZLE))
        lines = [plgpu.SMEM((t.stages, parts, span // w.group, t.rows), line.dtype) for line in scales_and_zeros(w)]
        ring = Operands(values, swizzled((t.stages, t.tokens, span), source.x.dtype), lines)
        return ring, parts * (1 + len(lines)) + 1

    @property
    def group(self) -> int:
        return GROUP

    @property
    def together(self) -> int:
        """Steps in one pass of the loop. With two matmuls in it, each is widened while the other is multiplied."""
        return 2 if len(self.pieces()) == 1 and self.source.w.shape[1] // self.span % 2 == 0 else 1

    def fetch_weights(self, at: Place, step: Any, stage: Any) -> None:
        full, w = self.full.at[stage], self.source.w
        for part in range(self.parts):
            rows, values = pl.ds(part * self.part_rows + at.row, self.tiling.rows), self.ring.w.at[stage, part]
            plgpu.copy_gmem_to_smem(w.q.at[rows, pl.ds(step * values.shape[1], values.shape[1])], values, full)
            for line, ring in zip(scales_and_zeros(w), self.ring.w_scale, strict=True):
                groups = pl.ds(step * ring.shape[2], ring.shape[2])
                plgpu.copy_gmem_to_smem(line.at[groups, rows], ring.at[stage, part], full)

    def total(self, at: Place, turn: Any, done: Any, warpgroup: Any, release: Callable[[Any, Any], None]) -> Any:
        add_up = super().total if self.tiling.scales_sums else self._total_on_tensor_cores
        totals, factor = add_up(at, turn, done, warpgroup, release), self.source.w.factor
        if factor is None:
            return totals
        starts = [part * self.part_rows + at.row + row for part, row in self._own_pieces(warpgroup)]
        return [scaled(y, factor.at[0, pl.ds(start, ROWS)]) for y, start in zip(totals, starts, strict=True)]

    def multiply(self, totals: list[jax.Array], stage: Any, step: Any, turn: Any, warpgroup: Any) -> list[jax.Array]:
        """One step of a tiling that `scales_sums`."""
        ring, pieces, groups = self.ring, self._own_pieces(warpgroup), range(self.tiling.depth)
        work = list(itertools.product(range(len(pieces)), groups))

        def add_matmuls(*accs: Ref) -> list[jax.Array]:
            sums, lines = list(totals), [self._lines(stage, *piece) for piece in pieces]
            for (piece, group), acc in zip(work, accs, strict=True):
                if group == 0:
                    levels = self._widened(stage, *pieces[piece], None, *lines[piece][1:])
                x = ring.x.at[stage, :, pl.ds(group * GROUP, GROUP)]
                plgpu.wgmma(acc, mma.as_result(mma.columns(levels, group * GROUP, GROUP)), x.transpose((1, 0)))
            for i, (piece, group) in enumerate(work):
                scale = f32(load(lines[piece][0].at[group], plgpu.Layout.WGMMA.reduce(1)))
                result = plgpu.wgmma_accumulator_load(accs[i], wait_n=len(work) - 1 - i)
                sums[piece] = fma(result, per_row(scale, result.shape[1]), sums[piece], plgpu.Layout.WGMMA)
            return sums

        return pl.run_scoped(add_matmuls, *[plgpu.ACC(totals[0].shape)] * len(work))

    def _own_pieces(self, warpgroup: Any) -> list[tuple[int, Any]]:
        return [(part, warpgroup * (self.tiling.rows // self.tiling.warpgroups) + row) for part, row in self.pieces()]

    def _lines(self, stage: Any, part: int, row: Any) -> list[Ref]:
        return [line.at[stage, part, :, pl.ds(row, ROWS)] for line in self.ring.w_scale]

    def _widened(self, stage: Any, part: int, row: Any, *lines: Ref) -> jax.Array:
        return grouped_format(self.source.w).widen(self.ring.w.at[stage, part, pl.ds(row, ROWS)], *lines)

    def _total_on_tensor_cores(
        self, at: Place, turn: Any, done: Any, warpgroup: Any, release: Callable[[Any, Any], None]
    ) -> list[jax.Array]:
        t, ring, steps, pieces = self.tiling, self.ring, self.steps(at)[1], self._own_pieces(warpgroup)
        work = list(itertools.product(range(self.together), range(len(pieces))))

        def stage_of(i: Any) -> jax.Array:
            return lax.rem(jnp.int32(done + i), t.stages)

        def issue(i: jax.Array, total: Ref, piece: int) -> None:
            stage = stage_of(i)
            if piece == 0:
                plgpu.barrier_wait(self.full.at[stage])
            weights = self._widened(stage, *pieces[piece], *self._lines(stage, *pieces[piece]))
            plgpu.wgmma(total, mma.as_result(weights), ring.x.at[stage].transpose((1, 0)))
            plgpu.wgmma_wait(len(work) - 1)
            if piece == 0:
                pl.when(i > 0)(lambda: release(i - 1, stage_of(i - 1)))

        def add_up(*totals: Ref) -> list[jax.Array]:
            @pl.loop(0, steps, step=self.together)
            def _(first: jax.Array) -> None:
                for i, piece in work:
                    issue(first + i, totals[piece], piece)

            results = [total[...] for total in totals]
            release(steps - 1, stage_of(steps - 1))
            return results

        return pl.run_scoped(add_up, *[plgpu.ACC((ROWS, t.tokens))] * len(pieces))
