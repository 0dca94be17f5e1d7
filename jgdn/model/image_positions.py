"""M-RoPE positions, which have three parts: time, height and width. No jax here, since the scheduler needs them too.

For text all three are equal. In an image that starts at position p, the token in row r and column c has (p, p + r,
p + c), and the token after the image has p + max(rows, columns). Masks and caches go by a token's index, so a position
is kept as its shift from that.
"""

import numpy as np


def shifts_within(rows: int, columns: int) -> np.ndarray:
    """i32[rows × columns, 3], to be added to the shift of the text before the image."""
    index = np.arange(rows * columns, dtype=np.int32)
    return np.stack([0 * index, *np.divmod(index, columns)], axis=1) - index[:, None]


def shift_after(rows: int, columns: int) -> int:
    """What an image adds to the shift of all that follows it."""
    return max(rows, columns) - rows * columns


def rotary_parts(pairs: int, sections: tuple[int, int, int]) -> np.ndarray:
    """Which part rotates each rotary pair. They are interleaved, until height and width have had their sections."""
    round_, part = np.divmod(np.arange(pairs), 3)
    return np.where(round_ < np.array(sections)[part], part, 0)
