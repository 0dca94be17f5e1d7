"""Chooses, once, between each kernel and its reference."""

import importlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgdn.errors import EngineError
from jgdn.model.config import ModelConfig
from jgdn.pallas.reuse import lowered_once

log = logging.getLogger("jgdn")
Op = Callable[..., Any]


@dataclass(frozen=True)
class Kernels:
    """An op X is `X_kernel` or `X_reference` of its file, and `X_check` there compares the two on a small case."""

    add_norm: Op
    gated_norm: Op
    gated_output: Op
    linear: Op
    output_projection: Op
    delta_projection: Op
    swiglu: Op
    experts: Op
    conv_decode: Op
    conv_prefill: Op
    delta_recurrent: Op
    delta_chunk: Op
    kv_write: Op
    attention_decode: Op
    attention_prefill: Op
    draft_logits: Op

    @classmethod
    def of(cls, kind: str) -> "Kernels":
        return cls(**{op.name: _find(op.name, kind) for op in fields(cls)})

    @property
    def fallen_back(self) -> list[str]:
        return [op.name for op in fields(self) if getattr(self, op.name) is _find(op.name, "reference")]

    @property
    def backend(self) -> str:
        return {0: "pallas", len(fields(self)): "xla"}.get(len(self.fallen_back), "pallas+xla")


_FILES = {
    **dict.fromkeys(("add_norm", "gated_norm", "gated_output"), "norm"),
    **dict.fromkeys(("linear", "output_projection", "delta_projection", "swiglu"), "linear"),
    "draft_logits": "draft_head",
}
# These hand each other FP8 activations, which the references do not read. They stand or fall together.
_QUANTISING = (
    "add_norm",
    "gated_norm",
    "gated_output",
    "linear",
    "output_projection",
    "delta_projection",
    "swiglu",
    "experts",
)


@cache
def _find(op: str, kind: str) -> Op:
    found = getattr(importlib.import_module(f"jgdn.pallas.{_FILES.get(op, op)}"), f"{op}_{kind}")
    return lowered_once(found) if kind == "kernel" else found


def _obstacle(device: Any, dtype: Any) -> str | None:
    if device.platform != "gpu":
        return f"the device is a {device.platform.upper()}"
    if getattr(device, "compute_capability", None) != "9.0":
        return f"they are written for Hopper GPUs, and this is {device.device_kind}"
    if jax.__version_info__ < (0, 11, 2):
        return f"they need jax 0.11.2 or later, on Python 3.12 or later, and this is jax {jax.__version__}"
    return None if dtype == jnp.bfloat16 else f"they compute in bfloat16, not {jnp.dtype(dtype).name}"


def _check(op: str, config: ModelConfig) -> jax.Array:
    """The worst relative error among the op's outputs."""
    got, want = jax.tree.map(lambda x: x.astype(jnp.float32), _find(op, "check")(config, _find(op, "kernel")))
    norm = jnp.linalg.vector_norm
    return jnp.stack(jax.tree.leaves(jax.tree.map(lambda a, b: norm(a - b) / (norm(b) + 1e-30), got, want))).max()


def choose(choice: str, config: ModelConfig, device: Any, dtype: Any, build: Callable[[str, Op], Op]) -> Kernels:
    """The kernels for one device's `config`. `build(name, f)` starts compiling `f` and gives what will call it."""
    if choice == "xla":
        return Kernels.of("reference")
    if obstacle := _obstacle(device, dtype):
        if choice == "pallas":
            raise EngineError(f"The Pallas kernels cannot run: {obstacle}.")
        if device.platform == "gpu":
            log.warning("Running on XLA, which is much slower than the Pallas kernels: %s.", obstacle)
        return Kernels.of("reference")

    importlib.import_module("jax.experimental.pallas.mosaic_gpu")  # a stored program finds its runtime through this
    unused = "swiglu" if config.num_experts else "experts"
    checks = {op.name: build(op.name, partial(_check, op.name, config)) for op in fields(Kernels) if op.name != unused}
    kernels = Kernels.of("kernel")
    for op, check in checks.items():
        if op in kernels.fallen_back:
            continue
        try:
            error = float(np.asarray(check()))
            if not error < (6e-2 if op in (*_QUANTISING, "draft_logits") else 2e-2):
                raise ArithmeticError(f"its result is off by {error:.2g} of the reference's")
        except Exception as cause:
            if choice == "pallas":
                raise EngineError(f"The Pallas kernel {op} cannot run: {cause}") from cause
            family = _QUANTISING if op in _QUANTISING else (op,)
            log.warning("Running %s on XLA, since the Pallas kernel %s failed: %s", ", ".join(family), op, cause)
            kernels = replace(kernels, **{name: _find(name, "reference") for name in family})
    return kernels
