"""Pallas and its Mosaic GPU backend, imported on first use so that the XLA path never needs them."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax


class _LazyModule:
    def __init__(self, load: Callable[[], ModuleType]) -> None:
        self._load = functools.cache(load)

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._load(), attribute)


def _allow_narrow_stores() -> None:
    """From jax 0.12, `ref[...] = x` is refused unless it fills whole sectors or banks, which a scale does not.

    This keeps that demand to tiled memory, as jax 0.11 does. Kernels with Pallas's default semantics are not affected.
    """
    from jax._src.pallas.mosaic_gpu import core, lowering
    from jax._src.state.primitives import swap_p

    def store(context: Any, ref: Any, value: Any, *indices: Any, tree: Any) -> Any:
        is_tiled = any(isinstance(each, core.UntilingTransform) for each in tree.unflatten(indices))
        return lowering._swap_lowering_rule(context, ref, value, *indices, tree=tree, optimized=is_tiled)

    lowering.mosaic_lowering_rules[core.LANExWG_SEMANTICS][swap_p] = store


def _mosaic_gpu() -> ModuleType:
    module = importlib.import_module("jax.experimental.pallas.mosaic_gpu")
    if jax.__version_info__ >= (0, 12):
        _allow_narrow_stores()
    return module


pl: Any = _LazyModule(lambda: importlib.import_module("jax.experimental.pallas"))
plgpu: Any = _LazyModule(_mosaic_gpu)


def only_read() -> Any:
    """The type of a reference that inline code does not write to."""
    return plgpu.RefType(write=False) if jax.__version_info__ >= (0, 12) else plgpu.RefType()
