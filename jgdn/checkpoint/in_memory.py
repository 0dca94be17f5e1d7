"""A NumPy, JAX or PyTorch array that is read like a tensor on disk."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgdn.checkpoint.errors import CheckpointError
from jgdn.checkpoint.tensor import FLOAT32, Tensor, is_finite, not_finite

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_is_finite_on_device = jax.jit(lambda x: jnp.isfinite(x.astype(jnp.float32)).all())


@dataclass(frozen=True)
class InMemory(Tensor):
    values: Any = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, name: str, values: Any) -> "InMemory":
        """Refuses an array that cannot be a weight. Its values are checked where they are, without a copy."""
        kind = str(getattr(values, "dtype", type(values).__name__)).removeprefix("torch.")
        if kind not in _FLOATS:
            raise CheckpointError(f"{name} is {kind}. It must be an array of {', '.join(_FLOATS)}.")
        if isinstance(values, jax.Array):
            if values.is_deleted():
                raise CheckpointError(f"{name} has been deleted. Was it donated to a jitted function?")
            finite = _is_finite_on_device(values)
        elif hasattr(values, "detach"):
            finite = not values.numel() or all(end.float().isfinite() for end in values.detach().aminmax())
        else:
            finite = is_finite(values.astype(FLOAT32) if kind == "float64" else values)
        if not finite:
            raise not_finite(name)
        dtype = FLOAT32 if kind == "float64" else jnp.dtype(kind)
        return cls(name, Path(), 0, dtype, tuple(values.shape), values=values)

    def read_into(self, out: np.ndarray, start: int) -> None:
        whole = np.asarray(self.values) if isinstance(self.values, jax.Array) else self.values
        rows = whole.reshape(-1, self.shape[-1])[start : start + len(out)]
        out[:] = rows.detach().cpu().float().numpy() if hasattr(rows, "detach") else rows
