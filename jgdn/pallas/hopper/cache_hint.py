"""Tells the L2 cache which bytes will not be read again."""

from typing import Any

import jax

from jgdn.pallas.hopper.mosaic import plgpu

EVICT_FIRST = 0x12F0 << 48  # the cache policy that PTX's `createpolicy.fractional.L2::evict_first` makes


def read_once() -> None:
    """Marks the bulk copy just before it: the L2 cache is to drop those bytes first, and keep the activations.

    Pallas has no way to give that hint, so this writes the copy's instruction again.
    """

    def mark(_: Any) -> None:
        from jax.extend.mlir import ir

        earlier = list(ir.InsertionPoint.current.block.operations)
        (_hint_in_text if jax.__version_info__ >= (0, 12) else _hint_in_operation)(earlier)

    mark.meaning = lambda: None  # type: ignore[attr-defined]
    plgpu.inline_mgpu()(mark)()


def _hint_in_text(operations: list[Any]) -> None:
    from jax.extend.mlir import ir

    copy = [op for op in operations if "cp.async.bulk.tensor" in str(getattr(op, "asm_string", ""))][-1]
    text = copy.asm_string.value.replace("::bytes ", "::bytes.L2::cache_hint ").replace(";", f", {EVICT_FIRST};")
    copy.asm_string = ir.StringAttr.get(text)


def _hint_in_operation(operations: list[Any]) -> None:
    from jax.experimental.mosaic import gpu as mgpu
    from jax.extend.mlir import ir
    from jaxlib.mlir.dialects import nvvm

    kind = nvvm.CpAsyncBulkTensorGlobalToSharedClusterOp
    copy = [op for op in operations if isinstance(op, kind)][-1]
    with ir.InsertionPoint(copy):
        hint, operands = mgpu.c(EVICT_FIRST, ir.IntegerType.get_signless(64)), (copy.dstMem, copy.tmaDescriptor)
        kind(*operands, copy.coordinates, copy.mbar, [], l2CacheHint=hint, predicate=copy.predicate)
    copy.erase()
