"""The whole mixture-of-experts block at the 35B-A3B shape, routing included. The floor counts the experts chosen."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgdn.model.config import SHAPES
from jgdn.pallas.activation import Activation
from jgdn.pallas.experts import experts_reference
from jgdn.pallas.hopper.experts import experts as experts_kernel
from jgdn.pallas.hopper.groups import with_fp8
from jgdn.pallas.noise import Noise
from jgdn.pallas.op import random_like
from jgdn.pallas.weights import Experts, Mlp
from scripts.bench.timing import Row, Timer, abstract_weight, ceilings, checked

CONFIG = SHAPES["35B-A3B"]
COUNT, TOP_K = CONFIG.num_experts, CONFIG.num_experts_per_tok
CASES = [(8, 1), (8, 8), (16, 9), (72, 72), (288, 288), (2048, 2048)]  # tokens, and how many of them are live


def abstract_experts(count: int, width: int, inner: int, *, fp8: bool) -> Experts:
    def mlp(*leading: int) -> Mlp:
        return Mlp(
            abstract_weight(*leading, 2 * inner, width, fp8=fp8), abstract_weight(*leading, width, inner, fp8=fp8)
        )

    router, shared_gate = (jax.ShapeDtypeStruct((rows, width), jnp.bfloat16) for rows in (count, 1))
    return Experts(router, shared_gate, mlp(count), mlp())


def parameters(fp8: bool) -> Experts:
    shapes = abstract_experts(COUNT, CONFIG.hidden_size, CONFIG.moe_intermediate_size, fp8=fp8)
    router, shared_gate, *mlps = jax.jit(lambda: random_like(Noise(), *shapes))()
    return Experts(router * CONFIG.hidden_size**-0.5, shared_gate * CONFIG.hidden_size**-0.5, *mlps)


def inputs(tokens: int, fp8: bool) -> list[Activation]:
    """Different tokens for each call of a chain, so that it meets different experts and overflows the L2 cache."""
    normal, calls = np.random.default_rng(0).standard_normal, 20 if tokens <= 16 else 4
    made = (Activation(normal((tokens, CONFIG.hidden_size), np.float32).astype(jnp.bfloat16)) for _ in range(calls))
    return [with_fp8(a) if fp8 else a for a in map(jax.device_put, made)]


def chain(_: Any, activations: list[Activation], moe: Experts, live: jax.Array) -> list[jax.Array]:
    kernel = jax.jit(lambda a, moe, live: experts_kernel(a, moe, live, top_k=TOP_K))
    return [kernel(a, moe, live) for a in activations]


def floor(x: np.ndarray, moe: Experts) -> float:
    chosen = np.argsort(x.astype(np.float32) @ np.asarray(moe.router, np.float32).T)[:, -TOP_K:]
    expert = [weight.w for weight in moe.shared]
    read = (len(np.unique(chosen)) + 1) * sum(w.nbytes for w in expert) + moe.router.nbytes
    return ceilings().floor(read, 2 * len(x) * (TOP_K + 1) * sum(w.size for w in expert), fp8=moe.shared.down.takes_fp8)


def run() -> Iterator[Row]:
    for fp8 in (True, False):
        moe = parameters(fp8)
        for tokens, alive in CASES if fp8 else (CASES[0], CASES[-1]):
            activations, live = inputs(tokens, fp8), jnp.arange(tokens) < alive
            outputs = jax.jit(chain)(None, activations, moe, live)
            exact = Activation(activations[0].values.astype(jnp.float32))
            want = jax.jit(experts_reference, static_argnames="top_k")(exact, moe, live, top_k=TOP_K)
            error = checked(np.asarray(outputs[0], np.float32).sum(0)[:alive], want[0, :alive], 6e-2 if fp8 else 2e-2)
            seconds = Timer(chain, outputs, activations, moe, live, calls=len(activations)).seconds()
            least = np.mean([floor(np.asarray(a.values[:alive]), moe) for a in activations])
            yield Row("experts", f"{'FP8' if fp8 else 'bf16'}, {alive} tokens", seconds, float(least), error)
