"""LoRA's expand, fused with adding the base's result and with SwiGLU: y + (h ⊙ columns) Bᵀ by `mma`.

Grid: (groups of 128 output columns, blocks that share the tiles of 8 to 32 tokens). One warpgroup. Its rows of B are
the left operand, and come into registers while the base's matmul is ending. Shared memory has a tile's h, and its
update on the way from the tensor cores' layout to that of `groups`. The warpgroup meets once after writing each.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import GROUP
from jgdn.pallas.activation import Activation
from jgdn.pallas.cards import is_portable
from jgdn.pallas.common import direct, launching, mma
from jgdn.pallas.common.groups import Ref, activation_type, group_layout, sigmoid, store_group
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import TILE, f32, iota, load, store_transposed, take
from jgdn.pallas.weights import Shrunk

BLOCKS = 1056  # about as many as are worth starting, if there are tokens for them
HELD = 128  # the most columns of B that stay in registers from tile to tile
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
    tile: int  # tokens
    gated: bool

    @property
    def halves(self) -> int:
        return 2 if self.gated else 1

    def run(
        self, source: Shrunk, out: Activation, group: Any, tiles: tuple[Any, ...], wait: Callable[[], None]
    ) -> None:
        """`tiles` is the start, end and step of its tiles of tokens."""
        (y, h, updates), tile, is_narrow = source, self.tile, self.rows < GROUP
        width, across, ends = updates.b.shape[1], min(GROUP, self.rows), list(itertools.accumulate(self.parts))[:-1]
        starts = [group * GROUP + half * (self.rows // 2) for half in range(self.halves)]
        parts = range(len(self.parts)) if is_narrow else [sum((start >= end) * 1 for end in ends) for start in starts]
        h_layout, layout = _row_layout(TILE, 4), _row_layout(16, 1) if is_narrow else group_layout(tile)

        def factor(half: int, first: int) -> jax.Array:
            return load(updates.b.at[pl.ds(starts[half], GROUP), pl.ds(first, direct.DEPTH)], direct.left_layout())

        def product(half: int, own: Ref) -> jax.Array:
            terms = []
            for first in range(0, width, direct.DEPTH):
                left = held[half, first] if (half, first) in held else factor(half, first)
                right = load(own.at[:, pl.ds(first, direct.DEPTH)], direct.right_layout())
                terms.append(direct.times_transposed(left, right))
            return functools.reduce(jnp.add, terms)

        def one_tile(own: Ref, update: Ref, index: jax.Array) -> None:
            mine = pl.ds(index * tile, tile)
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
                for first in range(0, across, TILE):
                    store_transposed(update.at[half, :, pl.ds(first, TILE)], take(total, first, TILE))
            mma.synchronise()
            x, *up = (base + load(update.at[half, :, :across], layout) for half, base in enumerate(bases))
            if is_narrow:
                out.values[mine] = x.astype(out.values.dtype)
            else:
                store_group(x * sigmoid(x) * up[0] if self.gated else x, out, mine, group)

        early = itertools.product(range(self.halves), range(0, min(width, HELD), direct.DEPTH))
        held = {at: factor(*at) for at in early}
        wait()
        pl.run_scoped(
            lambda *scratch: pl.loop(*tiles[:2], step=tiles[2])(functools.partial(one_tile, *scratch)),
            plgpu.SMEM((len(parts), tile, width + H_PADDING), jnp.bfloat16),
            plgpu.SMEM((self.halves, tile, GROUP + UPDATE_PADDING), jnp.float32),
        )


def _schedule(tokens: int, groups: int, gated: bool) -> tuple[int, int]:
    """The tokens of a tile, and how many blocks share a group's tiles."""
    tile = next(size for size in (32, 24, 16, 8) if tokens % size == 0)
    return tile, min(tokens // tile, pl.cdiv(BLOCKS, groups))


def expand(*matmuls: Shrunk, gated: bool, fp8: bool, owners: jax.Array | None = None) -> list[Activation]:
    """With `owners` i32[runs], B has experts, and each equal run of the tokens is its owner's. One whose owner is
    negative is left unset."""
    tokens = matmuls[0].y.shape[1]
    run = tokens if owners is None else tokens // len(owners)
    sizes = [pl.cdiv(each.y.shape[2], GROUP * (2 if gated else 1)) for each in matmuls]
    *firsts, groups = itertools.accumulate(sizes, initial=0)
    tile, sharing = _schedule(run, groups, gated)
    works = [_Expand(each.y.shape[2], each.updates.parts, tile, gated) for each in matmuls]

    def body(sources: list[Shrunk], owners: Ref, outs: list[Activation], index: int = 0) -> None:
        group, block, source = lax.axis_index("group") - firsts[index], lax.axis_index("block"), sources[index]
        work, out = works[index], outs[index]
        if owners is not None:
            expert, tiles = owners[block], (block * (run // tile), (block + 1) * (run // tile), 1)
            own = source._replace(updates=source.updates.replace(b=source.updates.b.at[jnp.maximum(expert, 0)]))
            return pl.when(expert >= 0)(lambda: work.run(own, out, group, tiles, lambda: None))
        this = functools.partial(work.run, source, out, group, (block, run // tile, sharing), launching.await_inputs)
        if index == len(works) - 1:
            return this()
        lax.cond(group < sizes[index], this, lambda: body(sources, owners, outs, index + 1))

    fp8 = fp8 and not is_portable()
    out_types = [activation_type(tokens, work.rows // work.halves, values=True, fp8=fp8) for work in works]
    name, grid = (
        "lora_swiglu" if gated else "lora_expand",
        {"group": groups, "block": sharing if owners is None else len(owners)},
    )
    kernel = launching.launch(name, body, grid, out_types, brief=True, starts_early=owners is None)
    return kernel([each._replace(updates=each.updates.replace(a=None)) for each in matmuls], owners)


def lora_expand(*matmuls: Shrunk) -> list[jax.Array]:
    return [out.values for out in expand(*matmuls, gated=False, fp8=False)]


def lora_swiglu(gate_up: Shrunk, *, fp8: bool) -> Activation:
    return expand(gate_up, gated=True, fp8=fp8)[0]
