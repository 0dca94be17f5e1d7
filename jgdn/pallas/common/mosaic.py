"""Pallas, its Mosaic GPU backend and MLIR, imported on first use so that the XLA path never needs them."""

import importlib
from collections.abc import Callable
from typing import Any


class _LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._name), attribute)


pl: Any = _LazyModule("jax.experimental.pallas")
plgpu: Any = _LazyModule("jax.experimental.pallas.mosaic_gpu")
mgpu: Any = _LazyModule("jax.experimental.mosaic.gpu")
ir: Any = _LazyModule("jax.extend.mlir.ir")
arith: Any = _LazyModule("jaxlib.mlir.dialects.arith")
llvm: Any = _LazyModule("jaxlib.mlir.dialects.llvm")
nvvm: Any = _LazyModule("jaxlib.mlir.dialects.nvvm")
vector: Any = _LazyModule("jaxlib.mlir.dialects.vector")
scf: Any = _LazyModule("jaxlib.mlir.dialects.scf")


def inline(emit: Any, meaning: Callable[..., Any], *argument_types: Any, result: Any = None) -> Callable[..., Any]:
    """A function for kernels that is lowered by `emit(launch context, *arguments)`, which writes MLIR or PTX.

    The interpreter cannot run that, so `meaning(*arguments)` says the same in plain Pallas.
    """
    emit.meaning = meaning
    return plgpu.inline_mgpu(arg_types=argument_types, return_type=result)(emit)


def statement(ptx: str, operands: list[Any], constraints: str) -> None:
    """Emits PTX that has side effects and no result."""
    llvm.inline_asm(ir.Type.parse("!llvm.void"), operands, ptx, constraints, has_side_effects=True)
