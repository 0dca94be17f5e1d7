"""Bicubic resizing of 8-bit frames that equals PyTorch's, which transformers uses for video, without PyTorch.

Pillow has the same filter, but PyTorch rounds the weights to 16 bits, so some of their values differ by one or two.
"""

import functools

import numpy as np
from scipy.sparse import csr_array


def resized(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """u8[y, x, 3] at another size: across and then down, rounded to bytes after each."""
    if len(pixels) * width > 16 * max(pixels.size // 3, height * width):  # a file whose frames change their shape
        pixels = _resized_rows(pixels, height)  # or the pass across would take gigabytes
    return _resized_rows(_resized_rows(pixels.swapaxes(0, 1), width).swapaxes(0, 1), height)


def _resized_rows(pixels: np.ndarray, count: int) -> np.ndarray:
    if len(pixels) == count:
        return pixels
    weights, bits = _weights(len(pixels), count)
    sums = weights @ pixels.astype(np.int32, order="C").reshape(len(pixels), -1)
    return ((sums + 2 ** (bits - 1)) >> bits).clip(0, 255).astype(np.uint8).reshape(count, -1, 3)


@functools.lru_cache(8)
def _weights(old: int, new: int) -> tuple[csr_array, int]:
    """i32[new, old] in fixed point, and its bits after the point. When shrinking, the filter widens to antialias."""
    stretch = max(old / new, 1)
    centres = old / new * (np.arange(new)[:, None] + 0.5)
    taps = (centres - 2 * stretch + 0.5).astype(int).clip(0) + np.arange(int(4 * stretch) + 2)
    x = np.abs((taps - centres + 0.5) / stretch)
    cubic = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2) * ((x < 2) & (taps < old))
    cubic /= cubic.sum(axis=1, keepdims=True)
    bits = max(bits for bits in range(23) if int(cubic.max() * 2**bits + 0.5) < 2**15)
    fixed = (cubic * 2**bits + np.copysign(0.5, cubic)).astype(np.int32)
    rows, columns = fixed.nonzero()
    return csr_array((fixed[rows, columns], (rows, taps[rows, columns])), shape=(new, old)), bits
