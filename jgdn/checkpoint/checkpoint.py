"""A checkpoint that has been opened, and loading its weights."""

from dataclasses import dataclass, field
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jgdn.checkpoint import dummy, stream
from jgdn.checkpoint.errors import CheckpointError
from jgdn.checkpoint.layout import FLOAT32, FP8, Kind, Parameter, Place, Tree, nest, parameters
from jgdn.checkpoint.stored import Matrix
from jgdn.model import sharding
from jgdn.model.config import ModelConfig


@dataclass(frozen=True)
class Checkpoint:
    config: ModelConfig  # `mtp` is true only if there is a head to load
    folder: Path | None = None  # holds the tokenizer; None for random weights without one
    end_tokens: tuple[int, ...] = ()
    sampling_defaults: dict[str, float] = field(default_factory=dict)
    quantized: bool = False  # stored in FP8, and kept so
    matrices: dict[Place, Matrix] | None = field(default=None, repr=False)  # None for random weights

    def abstract(self, dtype: DTypeLike, quantization: str | None, mesh: Mesh, mtp: bool = True) -> Tree:
        """The shapes, types and shardings of what `load` returns."""
        dtypes = self.dtypes(dtype, quantization, mesh.size, mtp)
        return nest((p.path, p.abstract(held_as, self.config, mesh)) for p, held_as in dtypes.items())

    def load(self, dtype: DTypeLike, quantization: str | None, mesh: Mesh, mtp: bool = True) -> Tree:
        """The parameter tree, each device holding its share. `quantization="fp8"` quantises what is not FP8 yet."""
        dtypes = self.dtypes(dtype, quantization, mesh.size, mtp)
        if self.matrices is None:
            return dummy.generate(self.config, dtypes, mesh)
        return stream.load(self.config, dtypes, self.matrices, mesh)

    def dense(self, dtype: DTypeLike) -> Tree:
        """The parameter tree of plain arrays, on no device in particular. What is stored quantised is widened."""
        assert self.matrices is not None
        dtypes = {p: FLOAT32 if p.kind is Kind.SMALL else np.dtype(dtype) for p in parameters(self.config)}
        params = stream.load(self.config, dtypes, self.matrices, sharding.make_mesh(1))
        return jax.tree.map(lambda x: x.addressable_data(0), params)

    def dtypes(self, dtype: DTypeLike | None, quantization: str | None, devices: int, mtp: bool) -> stream.Dtypes:
        """The type that each parameter is loaded in. A `dtype` of None keeps the types on disk."""
        if quantization not in (None, "fp8"):
            raise CheckpointError(f'quantization is {quantization!r}; jgdn supports only "fp8"')
        if quantization and (reason := sharding.obstacle(self.config, 1, quantized=True)):
            raise CheckpointError(f"This model cannot be quantised to FP8: {reason}")
        sharding.check_size(self.config, devices, self.quantized or quantization is not None)

        def choose(parameter: Parameter) -> np.dtype:
            if parameter.kind is Kind.SMALL:
                return FLOAT32
            matrix = self.matrices[parameter.path] if self.matrices else None
            # A borrowed MTP head follows the model, since it cannot change the output.
            stays_fp8 = self.quantized and (matrix is None or parameter.in_mtp or matrix.is_fp8)
            if parameter.kind is Kind.LINEAR and (quantization or stays_fp8):
                return FP8
            return matrix.exact_dtype if dtype is None and matrix else np.dtype(dtype)

        return {p: choose(p) for p in parameters(self.config) if mtp or not p.in_mtp}
