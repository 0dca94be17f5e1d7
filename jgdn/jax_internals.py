"""Every use of JAX's private parts, each with its reason. `tests/test_jax_internals.py` fails when one changes."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import config, xla_bridge
from jax._src.interpreters import pxla
from jax.experimental import compute_on


def backends_are_initialized() -> bool:
    """Whether JAX has started. Any public way to ask would start it, and fix its memory settings."""
    return xla_bridge.backends_are_initialized()


def put_replicated(array: np.ndarray, sharding: jax.sharding.Sharding, devices: Sequence[jax.Device]) -> jax.Array:
    """The call that `jax.device_put` ends in. The way there takes twice as long, and a first token waits for it."""
    kind = jax.core.ShapedArray(array.shape, array.dtype)
    return pxla.batched_device_put(kind, sharding, [array] * len(devices), devices)


def computed_on_host(function: Callable[..., Any]) -> Callable[..., Any]:
    """Inside a program: runs on arrays in the host's memory, and gives its results to the device. The experimental
    way to say so has changed its name."""
    decorate = getattr(compute_on, "compute_on2", compute_on.compute_on)
    return decorate(function, compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)


def export_for_this_installation(function: Any, arguments: Sequence[Any], platform: str) -> jax.export.Exported:
    """`jax.export`, with a result that can be pickled. No other version of jax reads it, so it is lowered as `jit`
    would, and may hold Mosaic GPU's unversioned call."""
    unversioned = [jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")]
    with config.export_ignore_forward_compatibility(True):
        exported = jax.export.export(function, platforms=[platform], disabled_checks=unversioned)(*arguments)
    return dataclasses.replace(exported, _get_vjp=None)


@functools.cache
def ask_ptxas_once() -> None:
    """Mosaic GPU starts ptxas to ask its version at every cast to or from 8 bits, which is a fifth of lowering."""
    from jax.experimental.mosaic.gpu.fragmented_array import mgpu_lib

    if mgpu_lib:  # it comes with the CUDA plugin
        extension = mgpu_lib._mosaic_gpu_ext
        extension._get_ptxas_isa_version = functools.cache(extension._get_ptxas_isa_version)


def from_registers(registers: np.ndarray, layout: Any, is_signed: bool | None = None) -> Any:
    """Mosaic GPU's array of these registers. Inline PTX has no public way to return its result."""
    from jax.experimental.mosaic.gpu import FragmentedArray

    return FragmentedArray(_registers=registers, _layout=layout, _is_signed=is_signed)


def _lowered(instruction: str) -> list[Any]:
    """The inline PTX with this instruction in the block of code that is being lowered."""
    from jax.extend.mlir import ir

    operations: list[Any] = list(ir.InsertionPoint.current.block.operations)
    return [op for op in operations if instruction in str(getattr(op, "asm_string", ""))]


def _rewrite(op: Any, ptx: str) -> None:
    op.asm_string = type(op.asm_string).get(ptx)


def hint_last_tma_load(policy: int) -> None:
    """Gives the TMA load that was just lowered an L2 cache policy. Pallas has no way to, so this edits its PTX."""
    copy = _lowered("cp.async.bulk.tensor")[-1]
    _rewrite(copy, copy.asm_string.value.replace("::bytes ", "::bytes.L2::cache_hint ").replace(";", f", {policy};"))


def defer_last_arrival() -> None:
    """Makes the arrival at a barrier that was just lowered happen once the thread's `cp.async` copies have ended.
    Pallas has no such arrival, and gives inline PTX no barrier's address."""
    _rewrite(_lowered("mbarrier.arrive.release")[-1], "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];")


def overwrite_in_last_wgmma(instructions: int) -> None:
    """Makes the matmul that was just lowered, as so many instructions, ignore what its accumulator held. Pallas always
    adds to it."""
    first = _lowered("wgmma.mma_async")[-instructions]
    _rewrite(first, re.sub(r"setp.ne.b32 p, \$\d+", "setp.ne.b32 p, 0", first.asm_string.value))


def allow_narrow_stores(launch_context: Any) -> None:
    """In the one kernel that is being lowered with this context, `ref[...] = x` need not fill whole sectors or banks,
    which a scale does not. Stores to tiled memory still must, and every other kernel is lowered by JAX's own rule."""
    launch_context.jgdn_narrow_stores = True
    _look_for_marked_kernels()


@functools.cache
def _look_for_marked_kernels() -> None:
    from jax._src.pallas.mosaic_gpu import core, lowering
    from jax._src.state.primitives import swap_p

    rules = lowering.mosaic_lowering_rules[core.LANExWG_SEMANTICS]
    usual = rules[swap_p]

    def store(context: Any, ref: Any, value: Any, *indices: Any, **options: Any) -> Any:
        if hasattr(context.launch_ctx, "jgdn_narrow_stores"):
            options["optimized"] = any(
                isinstance(x, core.UntilingTransform) for x in options["tree"].unflatten(indices)
            )
        return usual(context, ref, value, *indices, **options)

    rules[swap_p] = store
