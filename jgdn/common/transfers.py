"""Transfers: copies that the host asks for between two steps. The device does them in order. No jax here."""

from typing import Any, NamedTuple

import numpy as np


class CopyPage(NamedTuple):
    source: int
    target: int


class SaveState(NamedTuple):
    """Writes the recurrent state in a slot, which is `position` tokens in, into KV pages."""

    slot: int
    position: int
    pages: np.ndarray


class LoadState(NamedTuple):
    slot: int
    position: int
    pages: np.ndarray


class ToHost(NamedTuple):
    key: int
    pages: np.ndarray


class FromHost(NamedTuple):
    """Brings back the pages that went under this key, and frees their host memory. With none, only frees it."""

    key: int
    pages: np.ndarray


class EncodeImage(NamedTuple):
    """Runs the vision tower, or some of its blocks. Its output stays until the next image's takes its place."""

    patches: np.ndarray  # u8[N, frames × y, x, 3]. A still image has one frame
    grid: tuple[int, int]  # rows and columns of patches
    first: int = 0  # any blocks before this one were the last that the tower ran
    last: int | None = None  # the block to stop before, if not the end


class PlaceImage(NamedTuple):
    """Copies rows of that output to those that the next step reads."""

    source: int
    target: int
    rows: int


class WriteAdapter(NamedTuple):
    """Puts an adapter's factors in their place on the device, over those of the one that had it."""

    columns: range
    factors: Any  # as `device/adapters.py` arranges them


class UseAdapter(NamedTuple):
    """Gives the request in a slot the adapter in these columns. With none, it runs on the base model."""

    slot: int
    columns: range


Transfer = CopyPage | SaveState | LoadState | ToHost | FromHost | EncodeImage | PlaceImage | WriteAdapter | UseAdapter
PAGES_PER_COPY = 8  # pages go to the host and back so many at a time
