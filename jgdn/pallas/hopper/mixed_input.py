"""Mixed-input GEMM: the matmuls' pipeline for grouped weights, when there are too many tokens for the portable one.

Weights are dequantised to bfloat16 in registers, so the sums stay on the tensor cores to the last column.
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
from jgdn.pallas.common.registers import swizzled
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
        t, ring, w, steps = self.tiling, self.ring, self.source.w, self.steps(at)[1]
        pieces = [(part, warpgroup * (t.rows // t.warpgroups) + row) for part, row in self.pieces()]
        work = list(itertools.product(range(self.together), range(len(pieces))))

        def stage_of(i: Any) -> jax.Array:
            return lax.rem(jnp.int32(done + i), t.stages)

        def issue(i: jax.Array, total: Ref, piece: int) -> None:
            stage, (part, row) = stage_of(i), pieces[piece]
            if piece == 0:
                plgpu.barrier_wait(self.full.at[stage])
            lines = (line.at[stage, part, :, pl.ds(row, ROWS)] for line in ring.w_scale)
            weights = grouped_format(w).widen(ring.w.at[stage, part, pl.ds(row, ROWS)], *lines)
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

        totals = pl.run_scoped(add_up, *[plgpu.ACC((ROWS, t.tokens))] * len(pieces))
        if w.factor is None:
            return totals
        starts = [part * self.part_rows + at.row + row for part, row in pieces]
        return [scaled(y, w.factor.at[0, pl.ds(start, ROWS)]) for y, start in zip(totals, starts, strict=True)]
