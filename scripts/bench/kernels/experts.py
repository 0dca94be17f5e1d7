"""The whole mixture-of-experts block at the 35B-A3B shape, routing included. The floor counts the experts chosen."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgdn.model.config import SHAPES
from jgdn.pallas.activation import Activation, with_fp8
from jgdn.pallas.experts import experts_kernel, experts_reference, random_experts
from scripts.bench.timing import Row, Timer, ceilings, checked

CONFIG = SHAPES["35B-A3B"]
COUNT, TOP_K = CONFIG.num_experts, CONFIG.num_experts_per_tok
CASES = [(8, 1), (8, 8), (16, 9), (72, 72), (288, 288), (2048, 2048)]  # tokens, and how many of them are live


def parameters(fp8: bool) -> dict[str, Any]:
    shape = COUNT, CONFIG.hidden_size, CONFIG.moe_intermediate_size
    return jax.jit(functools.partial(random_experts, *shape, fp8=fp8))()


def inputs(tokens: int, fp8: bool) -> list[Activation]:
    """Different tokens for each call of a chain, so that it meets different experts and overflows the L2 cache."""
    normal, calls = np.random.default_rng(0).standard_normal, 20 if tokens <= 16 else 4
    made = (Activation(normal((tokens, CONFIG.hidden_size), np.float32).astype(jnp.bfloat16)) for _ in range(calls))
    return [with_fp8(a) if fp8 else a for a in map(jax.device_put, made)]


def chain(_: Any, activations: list[Activation], moe: dict[str, Any], live: jax.Array) -> list[jax.Array]:
    kernel = jax.jit(lambda a, moe, live: experts_kernel(a, moe, live, top_k=TOP_K))
    return [kernel(a, moe, live) for a in activations]


def floor(x: np.ndarray, moe: dict[str, Any]) -> float:
    chosen = np.argsort(x.astype(np.float32) @ np.asarray(moe["router"], np.float32).T)[:, -TOP_K:]
    expert = [moe["shared"][name]["w"] for name in ("gate_up", "down")]
    read = (len(np.unique(chosen)) + 1) * sum(w.nbytes for w in expert) + moe["router"].nbytes
    return ceilings().floor(read, 2 * len(x) * (TOP_K + 1) * sum(w.size for w in expert))


def run() -> Iterator[Row]:
    for fp8 in (True, False):
        moe = parameters(fp8)
        for tokens, alive in CASES if fp8 else (CASES[0], CASES[-1]):
            activations, live = inputs(tokens, fp8), jnp.arange(tokens) < alive
            outputs = jax.jit(chain)(None, activations, moe, live)
            exact = Activation(activations[0].values.astype(jnp.float32))
            want = jax.jit(experts_reference, static_argnames="top_k")(exact, moe, live, top_k=TOP_K)
            error = checked(np.asarray(outputs[0], np.float32).sum(0)[:alive], want[:alive], 6e-2 if fp8 else 2e-2)
            seconds = Timer(chain, outputs, activations, moe, live, calls=len(activations)).seconds()
            least = np.mean([floor(np.asarray(a.values[:alive]), moe) for a in activations])
            yield Row("experts", f"{'FP8' if fp8 else 'bf16'}, {alive} tokens", seconds, float(least), error)
