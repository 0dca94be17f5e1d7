"""The L2 cache's evict-first hint, for TMA loads of bytes that are read only once."""

from jgdn.jax_internals import hint_last_tma_load
from jgdn.pallas.common.mosaic import inline

EVICT_FIRST = 0x12F0 << 48  # the cache policy that PTX's `createpolicy.fractional.L2::evict_first` makes


def read_once() -> None:
    """Marks the TMA load just before it: the L2 cache is to evict those bytes first, and keep the activations."""
    inline(lambda _: hint_last_tma_load(EVICT_FIRST), lambda: None)()
