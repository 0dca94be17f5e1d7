"""35B-A3B's mixture of experts: the whole block with its routing, and its two FP8 matmuls on sorted tokens.

cuBLAS multiplies the chosen experts' weights as one matrix, by as many tokens as an expert has on average. That is the
same weights and arithmetic, with fewer tokens to read and no uneven loads.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgdn.model.config import SHAPES
from jgdn.pallas.activation import Activation
from jgdn.pallas.common.expert_routing import Routes, choose
from jgdn.pallas.common.expert_sort import Sorted, combine
from jgdn.pallas.common.groups import with_fp8
from jgdn.pallas.experts import experts_reference
from jgdn.pallas.hopper.experts import experts, mean_load, sort_tokens, sorted_matmuls
from jgdn.pallas.noise import Noise
from jgdn.pallas.op import ROUNDED, random_like
from jgdn.pallas.weights import Experts, Mlp
from scripts.bench import Row
from scripts.bench.floors import Work
from scripts.bench.kernels import abstract_weight, cublas_seconds, result
from scripts.bench.timing import chain_seconds, checked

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


def floor(x: np.ndarray, moe: Experts) -> float:
    """The roofline floor, which counts only the experts that these tokens choose."""
    chosen = np.argsort(x.astype(np.float32) @ np.asarray(moe.router, np.float32).T)[:, -TOP_K:]
    expert = [weight.w for weight in moe.shared]
    read = (len(np.unique(chosen)) + 1) * sum(w.nbytes for w in expert) + moe.router.nbytes
    operations = 2 * len(x) * (TOP_K + 1) * sum(w.size for w in expert)
    return (Work(read, fp8_operations=operations) if moe.shared.down.takes_fp8 else Work(read, operations)).floor()


@jax.jit
def reference(a: Activation, moe: Experts, live: jax.Array) -> jax.Array:
    return experts_reference(Activation(a.dense().astype(jnp.float32)), moe, live, top_k=TOP_K)[0]


def whole_block(moe: Experts, tokens: int, alive: int, fp8: bool) -> Row:
    kernel = jax.jit(functools.partial(experts, top_k=TOP_K))

    def chain(_: Any, activations: list[Activation], moe: Experts, live: jax.Array) -> list[jax.Array]:
        return [kernel(a, moe, live) for a in activations]

    activations, live = inputs(tokens, fp8), jnp.arange(tokens) < alive
    outputs, want = chain(None, activations, moe, live), reference(activations[0], moe, live)
    error = checked(np.asarray(outputs[0], np.float32).sum(0)[:alive], want[:alive], 6e-2 if fp8 else 2e-2)
    seconds = chain_seconds(chain, outputs, activations, moe, live) / len(activations)
    least = float(np.mean([floor(np.asarray(a.values[:alive]), moe) for a in activations]))
    return result("experts", f"{'FP8' if fp8 else 'bf16'}, {alive} tokens", seconds, least, error, {})


@jax.jit
def route(a: Activation, moe: Experts) -> tuple[Sorted, Routes]:
    logits = jnp.einsum("td,ed->te", a.dense(), moe.router, preferred_element_type=jnp.float32)
    routes = choose(logits[None], a.dense(), moe.shared_gate, jnp.ones(len(logits), bool), TOP_K)
    return sort_tokens(a, moe, routes, TOP_K), routes


def matmuls(moe: Experts, tokens: int) -> Row:
    activations = inputs(tokens, fp8=True)
    batches, routes = zip(*(route(a, moe) for a in activations), strict=True)

    def chain(_: Any, batches: list[Sorted], moe: Experts) -> list[jax.Array]:
        return [sorted_matmuls(batch, moe, mean_load(activations[0], moe, TOP_K)) for batch in batches]

    outputs, want = jax.jit(chain)(None, batches, moe), reference(activations[0], moe, jnp.ones(tokens, bool))
    error = checked(jax.jit(combine)(outputs[0], batches[0].rows, routes[0].weight), want, ROUNDED)
    seconds = chain_seconds(chain, outputs, batches, moe) / len(batches)
    least = float(np.mean([floor(np.asarray(a.values), moe) for a in activations]))
    routed, chosen = int(routes[0].load.sum()), int(np.count_nonzero(routes[0].load))
    first, second = (cublas_seconds(routed // chosen, chosen * w.shape[0], w.shape[1]) for w in moe.shared)
    peers = {name: first[name] + second[name] for name in first}
    return result("expert matmuls", f"FP8, {tokens} tokens", seconds, least, error, peers)


def run() -> Iterator[Row]:
    moe = parameters(fp8=True)
    yield from (matmuls(moe, tokens) for tokens in (72, 128, 288, 2048))
    yield from (whole_block(moe, *case, fp8=True) for case in CASES)
    moe = parameters(fp8=False)
    yield from (whole_block(moe, *case, fp8=False) for case in (CASES[0], CASES[-1]))
