"""Lowers a kernel once for each shape, however many programs call it.

JAX lowers every program from scratch, in Python, and a kernel takes a third of a second. That is three quarters of a
cold start, and threads cannot share it. So with cores to spare it is done in other processes.
"""

import functools
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import loky

from jgdn.common.workers import Workers
from jgdn.jax_internals import ask_ptxas_once, export_for_this_installation
from jgdn.pallas.cards import lowering

PLATFORM = "cuda"
WORKERS = Workers(min(loky.cpu_count() // 4 * 3, 12))  # of the cores that the container may use


class Refused(Exception):
    """The compiler cannot lower a kernel for these shapes and this card."""


def export(
    kernel: Callable[..., Any], arguments: Any, constants: dict[str, Any], platform: str, processors: int | None
) -> jax.export.Exported | str:
    """The lowered kernel, or why the compiler refuses it. An error in the kernel's own Python is raised: any while it
    is traced, and any in its inline code, which runs while it is lowered."""
    ask_ptxas_once()
    with lowering(processors):
        function = jax.jit(functools.partial(kernel, **constants))
        function.trace(*arguments)  # the export finds it cached
        try:
            return export_for_this_installation(function, arguments, platform)
        except Exception as error:
            modules = {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)}
            if any(name.startswith("jgdn.pallas.") for name in modules - {__name__}):
                raise
            return f"{type(error).__name__}: {error}"


@functools.cache
def lowered_once(kernel: Callable[..., Any], processors: int | None = None) -> Callable[..., Any]:
    """For a function of trees of arrays, whose keywords are constants. A portable one needs `processors`."""
    exported: dict[Any, jax.export.Exported | str] = {}
    turns: dict[Any, threading.Lock] = defaultdict(threading.Lock)

    def call(*arguments: Any, **constants: Any) -> Any:
        abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
        with turns[key := repr((abstract, constants))]:
            if key not in exported:
                task = kernel, abstract, constants, PLATFORM, processors
                exported[key] = WORKERS.call(export, *task) if WORKERS.most else export(*task)
        if isinstance(found := exported[key], str):
            raise Refused(found)
        return found.call(*arguments)

    return call
