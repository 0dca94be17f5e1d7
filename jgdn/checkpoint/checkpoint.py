"""`Checkpoint`: an opened checkpoint, and the types in which its weights load."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jgdn.checkpoint import dummy, stream, tables
from jgdn.checkpoint.errors import CheckpointError
from jgdn.checkpoint.formats.config import QuantConfig
from jgdn.checkpoint.stored import Matrix
from jgdn.checkpoint.tensor import FLOAT32, FP8
from jgdn.model import sharding
from jgdn.model.adapter_slots import AdapterSlots
from jgdn.model.architectures import parameters
from jgdn.model.config import ModelConfig
from jgdn.model.parameter import COLUMNS, KeyPath, Kind, Parameter, Params
from jgdn.pallas.grouped import ROUNDED_INT4, ROUNDED_INT8, Scheme


@dataclass(frozen=True)
class Checkpoint:
    config: ModelConfig  # `mtp` is true only if there is a head to load
    folder: Path | None = None  # holds the tokenizer; None for random weights without one
    end_tokens: tuple[int, ...] = ()
    sampling_defaults: dict[str, float] = field(default_factory=dict)
    quantized: str | None = None  # "fp8" if it is stored in FP8 blocks. For random weights, their format
    quant: QuantConfig = field(default_factory=QuantConfig)
    matrices: dict[KeyPath, Matrix] | None = field(default=None, repr=False)  # None for random weights
    schemes: dict[KeyPath, Scheme] = field(default_factory=dict, repr=False)  # of weights that stay in groups
    tables_on_host: bool = False  # whether the n-gram tables are to be loaded into the host's memory
    adapter_slots: AdapterSlots = field(default_factory=AdapterSlots)  # the room for LoRA adapters beside its weights

    def abstract(self, dtype: DTypeLike, quantization: str | None, mesh: Mesh, mtp: bool = True) -> Params:
        """The shapes, types and shardings of what `load` returns."""
        dtypes = self.dtypes(dtype, quantization, mesh.size, mtp)
        params = unflatten_dict({p.path: p.abstract(own, mesh) for p, own in dtypes.items()})
        return self.adapter_slots.added(params, dtype, mesh)

    def load(self, dtype: DTypeLike, quantization: str | None, mesh: Mesh, mtp: bool = True) -> Params:
        """The parameter tree, each device holding its shard. `quantization` quantises the large matrices."""
        dtypes = self.dtypes(dtype, quantization, mesh.size, mtp)
        if self.matrices is None:
            params = dummy.generate(self.config, dtypes, mesh)
        else:
            params = stream.load(dtypes, self.matrices, mesh)
        return self.adapter_slots.added(params, dtype, mesh, _zeros)

    def unplaced(self, dtypes: stream.Dtypes) -> Params:
        """The parameter tree in these types, on the first device and on no mesh."""
        assert self.matrices is not None
        params = stream.load(dtypes, self.matrices, sharding.make_mesh(1))
        return jax.tree.map(lambda x: x.addressable_data(0), params)

    def plain(self, dtype: DTypeLike) -> stream.Dtypes:
        """The types in which every parameter is a plain array. Quantised weights are dequantised."""
        return {p: FLOAT32 if p.kind is Kind.SMALL else np.dtype(dtype) for p in parameters(self.config)}

    def dtypes(self, dtype: DTypeLike | None, quantization: str | None, devices: int, mtp: bool) -> stream.Dtypes:
        """The type that each parameter is loaded in. A `dtype` of None keeps the types on disk."""
        quantization = self.quant.rounding(quantization)
        if quantization and (reason := sharding.why_indivisible(self.config, 1, quantized=True)):
            raise CheckpointError(f"This model cannot be quantised to {quantization}: {reason}")
        sharding.check_size(self.config, devices, bool(self.quantized or self.schemes or quantization))

        def choose(parameter: Parameter) -> np.dtype | Scheme:
            if parameter.kind is Kind.SMALL:
                return FLOAT32
            matrix, scheme = self.matrices[parameter.path] if self.matrices else None, self.schemes.get(parameter.path)
            if parameter.kind is Kind.TABLE and (quantization or (tables.is_fp8(matrix) if matrix else self.quantized)):
                return FP8
            # A borrowed MTP head follows the model, since it cannot change the output.
            follows = matrix is None or parameter.in_mtp or matrix.is_fp8
            wanted = (quantization or (self.quantized if follows else None)) if parameter.kind is Kind.LINEAR else None
            if scheme and (wanted != "int4" or scheme.code.bits == 4):
                if scheme.order and devices > 1 and parameter.split == COLUMNS:
                    raise CheckpointError(
                        f"{'.'.join(parameter.path)} is quantised in activation order (desc_act), which cannot be "
                        "split over devices. Use tensor_parallel_size 1, or a checkpoint without it."
                    )
                return scheme
            if wanted:
                return FP8 if wanted == "fp8" else ROUNDED_INT4
            if quantization == "int4" and parameter.kind is Kind.VOCABULARY:
                return ROUNDED_INT8  # an error here is in every logit of its token
            return matrix.exact_dtype if dtype is None and matrix else np.dtype(dtype)

        def placed(parameter: Parameter) -> Parameter:
            return (
                replace(parameter, on_host=True) if self.tables_on_host and parameter.kind is Kind.TABLE else parameter
            )

        return {placed(p): choose(p) for p in parameters(self.config) if mtp or not p.in_mtp}


def _zeros(like: jax.ShapeDtypeStruct) -> jax.Array:
    return jax.device_put(np.zeros(like.shape, like.dtype), like.sharding, may_alias=False)
