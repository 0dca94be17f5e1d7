"""LoRA's expand, fused with adding the base's result and with SwiGLU: y + (h ⊙ columns) Bᵀ by `mma`.

Grid: (groups of 128 output columns, blocks that share the tiles of 8 tokens). A block's rows of B are the left operand.
Its warpgroups bring them to shared memory while the base's matmul is ending, meet once, and then take tiles of their
own. Each has room there for a tile's h, and for its update on the way from the tensor cores' layout to `groups`'.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import GROUP
from jgdn.pallas.activation import Activation
from jgdn.pallas.cards import H100, SHARED_BYTES, is_portable
from jgdn.pallas.common import direct, launching, mma
from jgdn.pallas.common.direct import DEPTH, TOKENS
from jgdn.pallas.common.groups import Ref, activation_type, group_layout, sigmoid, store_group
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import TILE, f32, fence_code, iota, load, store_transposed
from jgdn.pallas.weights import Shrunk

BLOCKS = H100.processors  # about as many as are worth starting: each reads its rows of B
TURNS = 8  # but with a prompt's tokens, a warpgroup takes about so many tiles
WARPGROUPS, GATED_WARPGROUPS = 4, 3  # of a block, at most. A gated one must leave registers for another on its SM
HOPPER_BYTES = 112 * 1024  # of shared memory, so that two blocks fit an SM
HELD = 128  # the most columns of B that stay in shared memory
H_PADDING, UPDATE_PADDING = 32, 8  # of their rows in shared memory, against bank conflicts


def expand_needs(*matmuls: Shrunk) -> dict[str, bool]:
    def is_tiled(each: Shrunk) -> bool:
        rows = each.y.shape[2]
        return rows % 16 == 0 if rows < GROUP else all(part % GROUP == 0 for part in each.updates.parts)

    return {
        "bfloat16": matmuls[0].y.dtype == jnp.bfloat16,
        "a multiple of 8 tokens": matmuls[0].y.shape[1] % 8 == 0,
        f"modules of whole tiles of {GROUP} rows": all(map(is_tiled, matmuls)),
    }


def swiglu_needs(gate_up: Shrunk, *, fp8: bool) -> dict[str, bool]:
    return expand_needs(gate_up) | {f"a multiple of {GROUP} gates": gate_up.y.shape[2] % (2 * GROUP) == 0}


def _row_layout(width: int, each: int) -> Any:
    """For [tokens, a multiple of `width`], with `each` neighbouring columns in a thread."""
    return plgpu.Layout.TILED(plgpu.Tiling(((8, width), (2, width), (each,))), (-5,), (-3, -2), -1)


def _summed(partials: Ref, tokens: Any, columns: Any, layout: Any) -> jax.Array:
    terms = (f32(load(partials.at[k_split, tokens, columns], layout)) for k_split in range(partials.shape[0]))
    return functools.reduce(jnp.add, terms)


@dataclass(frozen=True)
class _Expand:
    """A block's work on one matmul. A result narrower than a group is one block's, which multiplies B by each part's h
    and keeps that part's rows."""

    rows: int
    parts: tuple[int, ...]
    width: int  # the columns of B
    gated: bool

    @property
    def halves(self) -> int:
        return 2 if self.gated else 1

    @property
    def groups(self) -> int:
        return pl.cdiv(self.rows, self.halves * GROUP)

    def scratch(self, warpgroups: int) -> list[Any]:
        """B, in pieces that are each a left operand; and each warpgroup's h and update."""
        shapes = (
            (self.halves * min(self.width, HELD) // DEPTH, GROUP, DEPTH),
            (warpgroups, len(self.parts) if self.rows < GROUP else self.halves, TOKENS, self.width + H_PADDING),
            (warpgroups, self.halves, TOKENS, GROUP + UPDATE_PADDING),
        )
        return [plgpu.SMEM(shape, jnp.bfloat16) for shape in shapes]

    def run(
        self,
        source: Shrunk,
        out: Activation,
        group: Any,
        tiles: tuple[Any, ...],
        wait: Callable[[], None],
        *scratch: Ref,
    ) -> None:
        """`tiles` is the start, end and step of this warpgroup's tiles of tokens."""
        (y, h, updates), (held, owns, staged, arrived) = source, scratch
        width, is_narrow, warpgroup = self.width, self.rows < GROUP, lax.axis_index("warpgroup")
        across, ends = min(GROUP, self.rows), list(itertools.accumulate(self.parts))[:-1]
        own, update, steps = owns.at[warpgroup], staged.at[warpgroup], min(width, HELD) // DEPTH
        starts = [group * GROUP + half * (self.rows // 2) for half in range(self.halves)]
        parts = range(len(self.parts)) if is_narrow else [sum((start >= end) * 1 for end in ends) for start in starts]
        h_layout, layout = _row_layout(TILE, 4), _row_layout(16, 1) if is_narrow else group_layout(TOKENS)

        def factor(start: Any, step: Any) -> jax.Array:
            return load(updates.b.at[pl.ds(start, GROUP), pl.ds(step * DEPTH, DEPTH)], direct.left_layout())

        def hold() -> None:
            """All of a warpgroup's loads are asked for before its first store."""
            loaded, count = [], held.shape[0]
            for first in range(0, count, owns.shape[0]):
                piece = jnp.minimum(first + warpgroup, count - 1)
                start = starts[0] + lax.div(piece, steps) * (self.rows // 2)
                loaded.append((first + warpgroup, factor(start, lax.rem(piece, steps))))
            for piece, values in loaded:
                pl.when(piece < count)(functools.partial(jax.ref.set, held, piece, values))
            mma.synchronise()
            plgpu.barrier_arrive(arrived)
            plgpu.barrier_wait(arrived)

        def product(half: int, own: Ref) -> jax.Array:
            total = mma.zeros(GROUP, TOKENS)
            for step in range(width // DEPTH):
                fence_code()  # or all of B would be loaded at once
                if step < steps:
                    left = load(held.at[half * steps + step], direct.left_layout())
                else:
                    left = factor(starts[half], step)
                right = load(own.at[:, pl.ds(step * DEPTH, DEPTH)], direct.right_layout())
                total = lax.optimization_barrier(total + direct.times_transposed(left, right))
            return total

        def one_tile(index: jax.Array) -> None:
            mine = pl.ds(index * TOKENS, TOKENS)
            is_own = f32(load(updates.columns.at[mine], h_layout)) != 0
            shrunk = [_summed(h, mine, pl.ds(part * width, width), h_layout) for part in parts]
            bases = [_summed(y, mine, pl.ds(start, across), layout) for start in starts]
            for i, values in enumerate(shrunk):
                own[i, :, :width] = jnp.where(is_own, values, 0).astype(own.dtype)
            mma.synchronise()
            for half in range(self.halves):
                total = product(half, own.at[half])
                for part, end in enumerate(ends if is_narrow else (), 1):
                    total = jnp.where(iota(total.shape, 0, plgpu.Layout.WGMMA) < end, total, product(0, own.at[part]))
                store_transposed(update.at[half, :, :GROUP], total)
            mma.synchronise()
            x, *up = (base + f32(load(update.at[half, :, :across], layout)) for half, base in enumerate(bases))
            if is_narrow:
                out.values[mine] = x.astype(out.values.dtype)
            else:
                store_group(x * sigmoid(x) * up[0] if self.gated else x, out, mine, group)

        hold()
        wait()
        pl.loop(*tiles[:2], step=tiles[2])(one_tile)


def _warpgroups(works: list[_Expand], tiles: int) -> int:
    """As many as have a tile, and room."""

    def fit(count: int) -> bool:
        taken = max(sum(2 * math.prod(each.shape) for each in work.scratch(count)) for work in works)
        return taken <= (SHARED_BYTES if is_portable() else HOPPER_BYTES)

    return next(filter(fit, range(min(tiles, GATED_WARPGROUPS if works[0].gated else WARPGROUPS), 1, -1)), 1)


def expand(*matmuls: Shrunk, gated: bool, fp8: bool, owners: jax.Array | None = None) -> list[Activation]:
    """With `owners` i32[runs], B has experts, and each equal run of the tokens is its owner's. One whose owner is
    negative is left unset."""
    tokens = matmuls[0].y.shape[1]
    tiles = (tokens if owners is None else tokens // len(owners)) // TOKENS
    works = [_Expand(each.y.shape[2], each.updates.parts, each.updates.b.shape[-1], gated) for each in matmuls]
    *firsts, groups = itertools.accumulate((work.groups for work in works), initial=0)
    warpgroups = _warpgroups(works, tiles)
    turns = pl.cdiv(tiles, warpgroups)
    blocks = min(turns, max(1, BLOCKS // groups, turns // TURNS)) if owners is None else len(owners)

    def run(work: _Expand, *arguments: Any) -> None:
        scratch = *work.scratch(warpgroups), plgpu.Barrier(num_arrivals=warpgroups)
        pl.run_scoped(functools.partial(work.run, *arguments), *scratch, collective_axes="warpgroup")

    def body(sources: list[Shrunk], owners: Ref, outs: list[Activation], index: int = 0) -> None:
        group, block, source = lax.axis_index("group") - firsts[index], lax.axis_index("block"), sources[index]
        work, out, warpgroup = works[index], outs[index], lax.axis_index("warpgroup")
        if owners is not None:
            expert, mine = owners[block], (block * tiles + warpgroup, (block + 1) * tiles, warpgroups)
            own = source._replace(updates=source.updates.replace(b=source.updates.b.at[jnp.maximum(expert, 0)]))
            return pl.when(expert >= 0)(lambda: run(work, own, out, group, mine, lambda: None))
        mine = block * warpgroups + warpgroup, tiles, blocks * warpgroups
        this = functools.partial(run, work, source, out, group, mine, launching.await_inputs)
        if index == len(works) - 1:
            return this()
        lax.cond(group < work.groups, this, lambda: body(sources, owners, outs, index + 1))

    fp8 = fp8 and not is_portable()
    out_types = [activation_type(tokens, work.rows // work.halves, values=True, fp8=fp8) for work in works]
    return launching.kernel(
        body,
        brief=True,
        starts_early=owners is None,
        out_type=[out_types],
        grid=(groups, blocks),
        grid_names=("group", "block"),
        num_threads=warpgroups,
        thread_name="warpgroup",
        kernel_name="lora_swiglu" if gated else "lora_expand",
        compiler_params=launching.explicit_params(),
    )([each._replace(updates=each.updates.replace(a=None)) for each in matmuls], owners)[0]


def lora_expand(*matmuls: Shrunk) -> list[jax.Array]:
    return [out.values for out in expand(*matmuls, gated=False, fp8=False)]


def lora_swiglu(gate_up: Shrunk, *, fp8: bool) -> Activation:
    return expand(gate_up, gated=True, fp8=fp8)[0]
