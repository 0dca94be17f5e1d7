"""The rules of tiling that both families of matmul kernels follow."""

from jgdn.common.sizes import GROUP
from jgdn.pallas.common.registers import TILE

MEMORY_BOUND = 32  # up to so many tokens the portable matmul waits for memory, and is the best at grouped weights


def fixed_split(shape: tuple[int, ...], blocks: int) -> int:
    """Split-K by the weight's shape alone, for about so many blocks of TILE rows. Each split is whole steps of any
    tiling, so all tilings cut at the same columns."""
    rows, depth = shape
    most = min(4, depth // (8 * GROUP), 5 * blocks * TILE // (4 * rows))
    return next((split for split in range(most, 1, -1) if depth % (split * 2 * GROUP) == 0), 1)
