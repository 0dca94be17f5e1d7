"""Lowers a kernel once for each shape, however many programs call it.

JAX lowers every program from scratch, in Python, and a kernel takes a third of a second. That is three quarters of a
cold start, and threads cannot share it. So with cores to spare it is done in other processes.
"""

import dataclasses
import functools
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import loky

from jgdn.pallas.cards import lowering
from jgdn.pallas.workers import Workers

PLATFORM = "cuda"
WORKERS = Workers(min(loky.cpu_count() // 4 * 3, 12))  # of the cores that the container may use


@functools.cache
def ask_ptxas_once() -> None:
    """Mosaic GPU starts ptxas to ask its version at every cast to or from 8 bits, which is a fifth of lowering."""
    from jax.experimental.mosaic.gpu.fragmented_array import mgpu_lib

    if mgpu_lib:  # it comes with the CUDA plugin
        extension = mgpu_lib._mosaic_gpu_ext
        extension._get_ptxas_isa_version = functools.cache(extension._get_ptxas_isa_version)


def export(
    kernel: Callable[..., Any], arguments: Any, constants: dict[str, Any], platform: str, processors: int | None
) -> Any:
    ask_ptxas_once()
    unversioned = [jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")]  # it never leaves this installation
    with lowering(processors), jax._src.config.export_ignore_forward_compatibility(True):
        function = jax.jit(functools.partial(kernel, **constants))
        exported = jax.export.export(function, platforms=[platform], disabled_checks=unversioned)(*arguments)
    return dataclasses.replace(exported, _get_vjp=None)  # the one part that cannot be pickled


@functools.cache
def lowered_once(kernel: Callable[..., Any], processors: int | None = None) -> Callable[..., Any]:
    """For a function of trees of arrays, whose keywords are constants. A portable one needs `processors`."""
    exported: dict[Any, jax.export.Exported] = {}
    turns: dict[Any, threading.Lock] = defaultdict(threading.Lock)

    def call(*arguments: Any, **constants: Any) -> Any:
        abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
        with turns[key := repr((abstract, constants))]:
            if key not in exported:
                task = kernel, abstract, constants, PLATFORM, processors
                exported[key] = WORKERS.call(export, *task) if WORKERS.most else export(*task)
        return exported[key].call(*arguments)

    return call
