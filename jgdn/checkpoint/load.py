"""`jgdn.load`: a checkpoint as a Flax module and its parameters."""

import os
from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from jgdn.checkpoint import stream
from jgdn.checkpoint.checkpoint import Checkpoint
from jgdn.checkpoint.opening import open_checkpoint
from jgdn.checkpoint.vision import Tower, open_tower
from jgdn.model import sharding
from jgdn.model.architectures import model_class
from jgdn.model.config import FP8_BLOCK
from jgdn.model.parameter import ROWS, Kind, Parameter, Params, Section, bytes_on_device, is_fp8
from jgdn.model.transformer import Transformer
from jgdn.pallas.grouped import Scheme
from jgdn.pallas.kernels import REFERENCES
from jgdn.pallas.training import training_kernels

FSDP = "fsdp"  # the mesh axis that parameters are sharded over


def load(
    model: str | os.PathLike[str] = "demo",
    *,
    dtype: DTypeLike = "auto",
    param_dtype: DTypeLike = "auto",
    quantization: str | None = None,
    mesh: Mesh | None = None,
    kernels: Literal["auto", "xla"] = "auto",
    remat: bool = True,
) -> tuple[Transformer, Params]:
    """The Flax module and the parameters of "demo", a folder or a hub id.

    `dtype` is that of the activations: `auto` is bfloat16, or float32 on a CPU. `param_dtype` is that of the matrices:
    `auto` is `dtype` if one is given, and else float32, since bfloat16 would lose an optimiser's small updates.
    Quantised weights are dequantised, unless `quantization` is "auto" to keep them or "fp8" or "int4" to round them.
    The large matrices are sharded over the `mesh`'s axis "fsdp", and copied along its other axes.
    On a GPU the mixers and their gradients run on the Pallas kernels, unless `kernels` is "xla".
    Without `remat`, a gradient keeps each layer's activations, which is faster and takes far more memory.
    """
    if kernels not in ("auto", "xla"):
        raise ValueError(f"kernels must be auto or xla, not {kernels!r}")
    param_dtype = float_type("param_dtype", param_dtype, float_type("dtype", dtype, jnp.float32))
    dtype = float_type("dtype", dtype, jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16)
    if mesh is not None and mesh.is_multi_process:
        raise ValueError("mesh has devices of other processes, and jgdn.load reads only for this one's")
    rounding = None if quantization == "auto" else quantization
    checkpoint = open_checkpoint(model, quantization=rounding)
    dtypes = checkpoint.dtypes(param_dtype, rounding, 1, mtp=True) if quantization else checkpoint.plain(param_dtype)
    config = checkpoint.config
    params = checkpoint.unplaced(dtypes) if mesh is None else _on_mesh(checkpoint, dtypes, mesh)
    if isinstance(tower := open_tower(checkpoint.folder, config), Tower):
        config, params["visual"] = (
            tower.config,
            tower.load(param_dtype, None if mesh is None else NamedSharding(mesh, P())),
        )
    device = jax.tree.leaves(params)[0].addressable_shards[0].device
    chosen = REFERENCES if kernels == "xla" else training_kernels(device, dtype)
    room = spare_bytes(device, bytes_on_device(params))
    return model_class(config)(config, dtype, chosen, param_dtype=param_dtype, remat=remat, spare_bytes=room), params


def spare_bytes(device: Any, weight_bytes: int) -> int:
    """A quarter of what is left beside the weights, their gradients and Adam's two moments. A CPU has none."""
    return max(0, (device.memory_stats() or {}).get("bytes_limit", 0) - 4 * weight_bytes) // 4


def float_type(name: str, given: DTypeLike, auto: DTypeLike) -> np.dtype:
    """The type that the argument `name` asks for."""
    if isinstance(given, str) and given == "auto":
        return jnp.dtype(auto)
    if given not in ("bfloat16", "float32", jnp.bfloat16, jnp.float32, np.float32):
        raise ValueError(f"{name} must be one of auto, bfloat16, float32, not {given!r}")
    return jnp.dtype(given)


def _on_mesh(checkpoint: Checkpoint, dtypes: stream.Dtypes, mesh: Mesh) -> Params:
    """Each device of one line along "fsdp" reads its own rows, and the other lines copy theirs from that one."""
    assert checkpoint.matrices is not None
    devices = np.ravel(mesh.devices[tuple(slice(None) if axis == FSDP else 0 for axis in mesh.axis_names)])
    line = Mesh(devices, (sharding.AXIS,), axis_types=(AxisType.Auto,))
    with jax.set_mesh(None):  # the caller's mesh is not that of these arrays
        params = stream.load({_by_rows(p, t, line.size): t for p, t in dtypes.items()}, checkpoint.matrices, line)

    def placed(array: Any) -> jax.Array:
        spec = P(*(axis and FSDP for axis in array.sharding.spec)) if line.size > 1 else P()
        return jax.device_put(array, NamedSharding(mesh, spec))

    return jax.tree.map(placed, params)


def _by_rows(parameter: Parameter, dtype: Any, devices: int) -> Parameter:
    """The same parameter, split into equal runs of rows if it is large and they divide evenly."""
    if parameter.kind is Kind.TABLE and not is_fp8(dtype) and parameter.shape[-1] % devices == 0:
        return parameter  # its rows are a prime number, so it stays split by columns
    shares_order = isinstance(dtype, Scheme) and dtype.order  # GPTQ's activation order, which has no rows
    unit = FP8_BLOCK if is_fp8(dtype) else 1
    if parameter.kind in (Kind.SMALL, Kind.MATRIX) or shares_order or parameter.shape[ROWS] % (devices * unit):
        return replace(parameter, split=None)
    return replace(parameter, split=ROWS, sections=(Section("", parameter.shape[ROWS]),))
