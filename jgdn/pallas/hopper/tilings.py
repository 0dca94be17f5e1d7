"""Which tiling serves a matmul of a given shape. A poor choice costs time, and changes only the order of sums.

Sizes in KiB are budgets within an SM's 227 KiB of shared memory. The largest tiles are those that ptxas builds without
spills, which `tests/pallas/test_compiled_for_hopper.py` checks. The limits on tokens, and the nanoseconds in `_cost`
and `_grouped_cost`, are empirical: they come from timing the published shapes on Hopper.

To fit them again, force each tiling that `_persistent` or `_for_grouped` lists, time it with `python -m scripts.bench
kernels --only linear`, and fit the terms by least squares. Confirm on a whole step, where the L2 cache counts too.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import jax

from jgdn.common.sizes import GROUP
from jgdn.pallas.common.formats import scales_and_zeros
from jgdn.pallas.grouped import Grouped
from jgdn.pallas.hopper import PROCESSORS
from jgdn.pallas.hopper.pipeline import ROWS, SWIZZLE, Operands, Tiling, block_count, tile_count

KIB = 1024
FEW = 72  # up to this many tokens, a block of one warpgroup keeps up with memory
STREAMED = 2 * FEW  # and in FP8 two such blocks, which read the same weights, still do if each has its own SM
FEW_SUMS = 56  # up to this many tokens, grouped weights may be multiplied without their scales
FEW_TALL_SUMS = 24  # and up to this many, a tile of 256 rows is quicker with two groups in a step
LARGE_MATRIX = 30e6  # weights. With fewer, few tokens would leave most SMs without a persistent block
SIDE_BLOCKS = 4  # with fewer, a side matmul would end after the main one
MOST_FACTOR_SPLITS = 6  # every block of the expand reads them all
EXPERT_TILES = {8: 3, 16: 6, 32: 16, 64: 36, 80: 72}  # tokens of a tile: the highest mean load that it serves
CROWDED_TILE = 96  # at higher loads experts need several tiles, since the registers hold no larger one


def _even_tile(tokens: int, most: int) -> int:
    """The smallest multiple of 8 that covers the tokens in as few tiles as `most` would."""
    tiles = -(-tokens // most)
    return -(-tokens // (8 * tiles)) * 8


def _groups(source: Operands) -> int:
    return source.w.shape[1] // (GROUP if isinstance(source.w, Grouped) else SWIZZLE // source.w.dtype.itemsize)


def _stages_in(room: int, tiling: Tiling, parts: int) -> int:
    return min(room // ((parts * tiling.rows + tiling.tokens + 4) * tiling.depth * SWIZZLE), 8)


def _with_stages(tiling: Tiling, source: Operands, room: int, parts: int = 1) -> Tiling:
    steps = _groups(source) // (tiling.depth * tiling.split)
    return replace(tiling, stages=min(_stages_in(room, tiling, parts), steps))


def _deepest(source: Operands) -> int:
    """The most groups in a step."""
    return 2 - _groups(source) % 2


def _streaming(source: Operands, rows: int, split: int = 1, most_tokens: int = FEW) -> Tiling:
    tokens, depth = _even_tile(len(source.x), most_tokens), _deepest(source)
    tiling = Tiling(rows, tokens, 0, depth, split, batch=4 if tokens <= 24 else 2)
    alone = tile_count(tiling, len(source.x), len(source.w)) <= PROCESSORS
    return _with_stages(tiling, source, (210 if alone and tokens > 24 else 112) * KIB)


def _cost(tiling: Tiling, source: Operands, parts: int) -> float:
    """Roughly, the nanoseconds that the busiest SM takes, and that adding up the split-K partials takes later."""
    tokens, rows = len(source.x), len(source.w) // parts
    waves = -(-tile_count(tiling, tokens, rows) // PROCESSORS)
    rate = 55 if tiling.tokens_left else 52 if _has_spare_registers(tiling, parts) else 45
    tile = (210 + parts * tiling.rows * tiling.tokens / rate) * _groups(source)
    if tiling.whole:
        return (waves - 1) * (tile + 1500) + tile / tiling.split + 8000
    return waves * (tile / tiling.split + 1500) + (tiling.split - 1) * tokens * rows / 1000


def _with_split_end(tiling: Tiling, source: Operands) -> Tiling:
    """For a gated matmul whose last wave would leave most SMs idle: its tiles are split among them."""
    across, down = -(-len(source.x) // tiling.tokens), source.w.shape[0] // (2 * GROUP)
    whole = across * down // PROCESSORS * PROCESSORS // across
    steps = _groups(source) // tiling.depth
    split = min(PROCESSORS // ((down - whole) * across), steps // 5, 8) if 0 < whole < down else 1
    return replace(tiling, whole=whole, split=split) if split > 1 else tiling


def _persistent(source: Operands, parts: int, splits: range, tokens_left: bool, split_end: bool = False) -> Tiling:
    tokens, rows = len(source.x), len(source.w) // parts
    options = []
    for tile_rows in (2 * GROUP // parts, GROUP):
        most = 112 if parts * tile_rows > GROUP else 160  # what the registers hold
        shapes = [Tiling(tile_rows, _even_tile(tokens, size), 0) for size in range(most, 40, -8)]
        if tokens_left and tokens >= 2 * ROWS:
            shapes.append(Tiling(tile_rows, 2 * ROWS, 0, tokens_left=True))
        options += [replace(shape, split=split) for shape in shapes for split in splits if tile_rows <= rows]
    options += [_with_split_end(tiling, source) for tiling in options if split_end]
    return _on_blocks(min(options, key=lambda tiling: _cost(tiling, source, parts)), source, parts)


def _on_blocks(tiling: Tiling, source: Operands, parts: int) -> Tiling:
    """If the tiles' number is known, on as few as end no later, which may leave room for a side matmul."""
    tiles = tile_count(tiling, len(source.x), len(source.w) // parts)
    blocks = PROCESSORS if tiling.whole or source.length is not None else -(-tiles // -(-tiles // PROCESSORS))
    staging = 16 * KIB if tiling.tokens_left else tiling.tokens * 2 * GROUP
    tiling = replace(tiling, blocks=blocks, batch=2 if _has_spare_registers(tiling, parts) else 1)
    return _with_stages(tiling, source, 218 * KIB - staging, parts)


def _has_spare_registers(tiling: Tiling, parts: int) -> bool:
    """For both of a warpgroup's matmuls at once, so that it scales one while the other is multiplied. A gated tile
    has none: its two parts have their own scales."""
    return parts == 1 and tiling.rows > GROUP and tiling.tokens <= 96


def _most_split(source: Operands) -> int:
    return max(1, min(4, _groups(source) // 8))


def _filling_split(source: Operands, rows: int) -> int:
    """The split that gives most SMs one tile of so many rows, when one tile holds all the tokens."""
    return max(1, min(_most_split(source), PROCESSORS * rows // len(source.w)))


def _with_split(source: Operands, split: int, tokens_left: bool = True) -> Tiling:
    tokens = len(source.x)
    if tokens > STREAMED:
        return _persistent(source, 1, range(split, split + 1), tokens_left)
    if tokens > FEW and 2 * split * len(source.w) > PROCESSORS * GROUP:  # two would share an SM
        return _on_blocks(Tiling(GROUP, tokens, 0, split=split), source, 1)
    return _streaming(source, GROUP, split)


def for_matmul(source: Operands, may_split: bool = False) -> Tiling:
    if isinstance(source.w, Grouped):
        return _for_grouped(source, most_split=4 if may_split else 1)
    tokens = len(source.x)
    if tokens > STREAMED or (tokens == 2 * ROWS and not may_split):
        return _persistent(source, 1, range(1, 1 + (_most_split(source) if may_split else 1)), tokens_left=True)
    if not may_split:
        return _with_split(source, 1)
    if source.w_scale is None and 24 < tokens <= 32 and (split := _filling_split(source, ROWS)) > 2:
        return _streaming(source, ROWS, split)  # smaller tiles fill more of the card
    return _with_split(source, _filling_split(source, GROUP))


def with_fixed_split(source: Operands) -> Tiling:
    """Split-K at the same columns for any number of tokens, in the number of pieces that suits a decode step."""
    tiling = _with_split(source, _filling_split(source, GROUP))
    return replace(tiling, together=_deepest(source) // tiling.depth)


def for_float32(source: Operands) -> Tiling:
    """As `float32_matmul` needs it."""
    return _with_split(source, 1, tokens_left=False)


def for_gated_matmul(source: Operands, tokens_left: bool, may_split: bool = False) -> Tiling:
    """The tokens may be the left operand only if the result is FP8 alone."""
    if isinstance(source.w, Grouped):
        return _for_grouped(source, parts=2)
    tokens = len(source.x)
    if tokens > FEW:
        return _persistent(source, 2, range(1, 2), tokens_left, may_split)
    tiling = Tiling(GROUP, tokens, 0, batch=4 if tokens <= 24 else 1)
    alone = tile_count(tiling, tokens, len(source.w) // 2) <= PROCESSORS  # so a block may take all the shared memory
    if may_split and not alone and source.w_scale is not None and tokens > 24:
        return _persistent(source, 2, range(1, 2), tokens_left, may_split)
    if alone and source.w_scale is None and tokens <= 32:
        return _with_stages(replace(tiling, depth=2), source, 215 * KIB, parts=2)
    return _with_stages(tiling, source, 110 * KIB - tokens * 2 * GROUP, parts=2)


def gated_with_fixed_split(source: Operands, tokens_left: bool) -> Tiling:
    """The FP8 rows that would be a decode step's last wave are split, for any number of tokens."""
    end = _with_split_end(Tiling(GROUP, len(source.x), 0), source)
    if not end.whole or source.w_scale is None:
        return for_gated_matmul(source, tokens_left)
    unsplit = jax.ShapeDtypeStruct((end.whole * 2 * GROUP, source.w.shape[1]), source.w.dtype)
    tiling = _persistent(source._replace(w=unsplit), 2, range(1, 2), tokens_left)
    return _on_blocks(replace(tiling, whole=end.whole, split=end.split), source, 2)


def for_gate_apart(source: Operands) -> Tiling | None:
    """Where gated tiles just outnumber the SMs, a plain matmul in smaller tiles ends sooner."""
    if isinstance(source.w, Grouped):
        apart, gated = _for_grouped(source, most_split=4), _for_grouped(source, parts=2)
        if gated.whole:
            return None
        gate = 3000 + len(source.x) * source.w.shape[0] / 700
        return apart if _grouped_cost(apart, source) + gate < _grouped_cost(gated, source, parts=2) else None
    tokens, left_over = len(source.x), len(source.w) // (2 * GROUP) - PROCESSORS
    if not 0 < left_over < PROCESSORS // 4:
        return None
    if tokens <= 16 and _groups(source) % 2 == 0:
        return _with_stages(Tiling(ROWS, tokens, 0, depth=2, batch=4), source, 48 * KIB)
    return None


def for_small(source: Operands) -> Tiling:
    return _streaming(source, ROWS)


def for_side(source: Operands, main: Tiling) -> Tiling | None:
    """For a small matmul in the same launch as a large one, if that leaves room for it."""
    tokens = len(source.x)
    if not main.blocks:
        return _streaming(source, ROWS, most_tokens=40 if tokens <= FEW else FEW)
    fits = main.blocks + SIDE_BLOCKS <= PROCESSORS and tokens <= SIDE_BLOCKS * FEW
    if not fits or len(source.w) not in (ROWS, 96, GROUP):
        return None
    tiling = Tiling(GROUP, _even_tile(tokens, -(-tokens // SIDE_BLOCKS)), 0, depth=2, batch=2)
    blocks = tile_count(tiling, tokens, len(source.w))
    return _with_stages(replace(tiling, blocks=blocks), source, 200 * KIB)


def with_factors(bases: Sequence[Operands], factors: Sequence[Operands], may_split: bool) -> tuple[Tiling, ...] | None:
    """For a large matmul, perhaps a small one, and LoRA's A matrices, all in one launch, if that leaves room for them.

    An A is split so that its blocks end before the others. Blocks of one warpgroup are made to fit the card at once.
    """
    (large, *small), tokens = bases, len(bases[0].x)
    main, rows = _beside_factors(large, may_split), large.w.shape[0]
    found = [main, *filter(None, (for_side(source, main) for source in small))]
    if len(found) < len(bases) or tokens > SIDE_BLOCKS * FEW:
        return None

    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(large.w))
    block_bytes = size * math.ceil(tokens / main.tokens) / block_count(main, tokens, rows)
    for source in factors:
        tile_bytes = (GROUP if main.blocks else ROWS) * _groups(source) * SWIZZLE
        split = max(1, min(math.ceil(1.5 * tile_bytes / block_bytes), MOST_FACTOR_SPLITS, _groups(source) // 4))
        if main.blocks:
            # Without SMs of their own they hold up the large matmul, so then they are made short.
            most = STREAMED if main.blocks + SIDE_BLOCKS < PROCESSORS else 40
            tiling = Tiling(GROUP, _even_tile(tokens, most), 0, depth=2, split=split, batch=2)
            tiling = _with_stages(replace(tiling, blocks=tile_count(tiling, tokens, len(source.w))), source, 180 * KIB)
        else:
            tiling = _streaming(source, ROWS, split)
        found.append(tiling)

    pairs = list(zip(found, (*bases, *factors), strict=True))
    blocks = sum(block_count(tiling, tokens, source.w.shape[0]) for tiling, source in pairs)
    if main.blocks or blocks <= PROCESSORS:
        return tuple(found)
    most_together = 3 if main.tokens <= 48 else 2  # that an SM's registers hold
    room = 225 * KIB // min(math.ceil(blocks / PROCESSORS), most_together) - 2 * KIB
    return tuple(_within(tiling, source, room) for tiling, source in pairs)


def _beside_factors(source: Operands, may_split: bool) -> Tiling:
    """The usual tiling, unless that would leave the A matrices no room."""
    usual, tokens = for_matmul(source, may_split), len(source.x)
    tiles = tile_count(usual, tokens, source.w.shape[0])
    if not usual.blocks and tiles > 2 * PROCESSORS:
        if tokens <= FEW:
            return _on_blocks(Tiling(GROUP, tokens, 0), source, 1)
        return _persistent(source, 1, range(usual.split, usual.split + 1), tokens_left=True)
    is_one_full_wave = usual.tokens_left and PROCESSORS - 3 * SIDE_BLOCKS < tiles <= PROCESSORS
    return _on_blocks(replace(usual, rows=2 * GROUP), source, 1) if is_one_full_wave else usual


def _within(tiling: Tiling, source: Operands, room: int) -> Tiling:
    room -= tiling.tokens * 2 * ROWS * (len(source.w) < ROWS)  # for staging a narrow result
    return _with_stages(replace(tiling, depth=1) if _stages_in(room, tiling, 1) < 3 else tiling, source, room)


def expert_tile(load: float) -> int:
    """Tokens of a tile, when an expert gets `load` on average."""
    return next((tokens for tokens, most in EXPERT_TILES.items() if load <= most), CROWDED_TILE)


def for_experts(source: Operands, load: float, parts: int = 1) -> Tiling:
    """While an expert has one tile of tokens, memory is the limit, and it serves long pieces of few rows fastest.

    With more, the limit is copying from the L2 cache, and tiles of many rows copy the tokens least often.
    """
    tokens = expert_tile(load)
    if crowded := tokens == CROWDED_TILE:
        rows, depth = math.gcd(2 * GROUP, len(source.w)) // parts, 1
    else:
        rows, depth = GROUP, math.gcd(_groups(source), 4 if parts == 1 and tokens <= ROWS else 2)
    batch = 4 if tokens <= 16 else 2 if tokens <= ROWS or parts == 1 else 1
    tiling = Tiling(rows, tokens, 0, depth, batch=batch, blocks=PROCESSORS, computed_weights=True)
    stages = _stages_in(218 * KIB - tokens * 2 * GROUP, tiling, parts)  # they may be more than a tile's steps
    return replace(tiling, stages=stages, halves=crowded and parts == 1)


def _grouped_cost(tiling: Tiling, source: Operands, parts: int = 1) -> float:
    """As `_cost`."""
    tokens, (rows, depth), height = len(source.x), source.w.shape, parts * tiling.rows
    waves = -(-tile_count(tiling, tokens, rows // parts) // PROCESSORS)
    step = height * max(tiling.tokens, 56) / 23.5 + 70
    return waves * (step * depth / GROUP / tiling.split + 2000) + (tiling.split - 1) * tokens * rows / 1000


def scales_sums(w: Grouped, tokens: int) -> bool:
    """Whether it is quicker to scale each group's sums than its weights."""
    return tokens <= FEW_SUMS and w.group == GROUP and w.scales.dtype.itemsize > 1 and math.prod(w.shape) > LARGE_MATRIX


def _for_grouped(source: Operands, parts: int = 1, most_split: int = 1) -> Tiling:
    tokens, (rows, depth) = len(source.x), source.w.shape
    options = [
        Tiling(tile_rows, _even_tile(tokens, size), 0, split=split)
        for tile_rows in (2 * GROUP // parts, GROUP)
        if parts * tile_rows <= rows
        for size in range(GROUP if parts * tile_rows > GROUP else 160, 40, -8)
        for split in range(1, max(1, min(most_split, depth // (8 * GROUP))) + 1)
    ]
    best = min(options, key=lambda tiling: _grouped_cost(tiling, source, parts))
    if scales_sums(source.w, tokens):  # two matmuls in a step, so that one is scaled while the other is multiplied
        has_room = parts * best.rows == GROUP or tokens <= FEW_TALL_SUMS
        best = replace(best, scales_sums=True, depth=2 if has_room and depth % (2 * GROUP) == 0 else 1)
        best = _with_split_end(best, source) if parts == 2 else best
    row_bytes = sum(x.size * x.dtype.itemsize for x in (source.w.q, *scales_and_zeros(source.w))) / rows * GROUP / depth
    stage = best.depth * int(parts * best.rows * row_bytes + best.tokens * 2 * GROUP)
    stages = min((224 * KIB - best.tokens * 2 * GROUP) // stage, depth // GROUP // best.depth // best.split, 8)
    return replace(best, stages=stages, blocks=min(PROCESSORS, tile_count(best, tokens, rows // parts)))
