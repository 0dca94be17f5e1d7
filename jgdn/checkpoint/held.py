"""A tensor that is in memory, and is read like one on disk."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgdn.checkpoint.errors import CheckpointError
from jgdn.checkpoint.layout import FLOAT32
from jgdn.checkpoint.tensor import Tensor

_FLOATS = ("float16", "bfloat16", "float32", "float64")


@dataclass(frozen=True)
class Held(Tensor):
    values: Any = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, name: str, values: Any) -> "Held":
        """From an array of NumPy's, JAX's or PyTorch's."""
        kind = str(getattr(values, "dtype", type(values).__name__)).removeprefix("torch.")
        if kind not in _FLOATS:
            raise CheckpointError(f"{name} is {kind}. It must be an array of {', '.join(_FLOATS)}.")
        if isinstance(values, jax.Array) and values.is_deleted():
            raise CheckpointError(f"{name} has been deleted. Was it donated to a jitted function?")
        dtype = FLOAT32 if kind == "float64" else jnp.dtype(kind)
        return cls(Path(name), 0, dtype, tuple(values.shape), values=values)

    def read_into(self, out: np.ndarray, start: int) -> None:
        whole = np.asarray(self.values) if isinstance(self.values, jax.Array) else self.values
        rows = whole.reshape(-1, self.shape[-1])[start : start + len(out)]
        out[:] = rows.detach().cpu().float().numpy() if hasattr(rows, "detach") else rows
