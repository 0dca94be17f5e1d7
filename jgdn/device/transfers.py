"""Copies that the host orders between two steps. The device does them in the order given. No jax here."""

from typing import NamedTuple

import numpy as np


class CopyPage(NamedTuple):
    source: int
    target: int


class SaveState(NamedTuple):
    """Writes the recurrent state in a slot, which has read `position` tokens, into KV pages."""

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


Transfer = CopyPage | SaveState | LoadState | ToHost | FromHost
HOST_RUN = 8  # pages go to the host and back so many at a time
