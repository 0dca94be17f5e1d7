"""The two FP8 products of 35B-A3B's experts, on tokens that are already in expert order, beside cuBLAS.

cuBLAS multiplies the chosen experts' weights as one matrix, by as many tokens as an expert has on average. That is the
same weights and arithmetic, with fewer tokens to read and no uneven loads.
"""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgdn.pallas.activation import Activation
from jgdn.pallas.experts import experts_reference
from jgdn.pallas.hopper.expert_order import Sorted, combine
from jgdn.pallas.hopper.expert_routing import Routes, choose
from jgdn.pallas.hopper.experts import mean_load, sort_tokens, sorted_products
from jgdn.pallas.op import ROUNDED
from jgdn.pallas.weights import Experts
from scripts.bench.cublas import cublas_seconds
from scripts.bench.kernels.experts import TOP_K, floor, inputs, parameters
from scripts.bench.timing import Row, Timer, checked


@jax.jit
def in_order(a: Activation, moe: Experts) -> tuple[Sorted, Routes]:
    x = a.dense()
    logits = jnp.einsum("td,ed->te", x, moe.router, preferred_element_type=jnp.float32)
    routes = choose(logits[None], x, moe.shared_gate, jnp.ones(len(x), bool), TOP_K)
    return sort_tokens(a, moe, routes, TOP_K), routes


def chain(_: Any, batches: list[Sorted], moe: Experts, *, load: float) -> list[jax.Array]:
    return [sorted_products(ordered, moe, load) for ordered in batches]


def _cublas(routes: Routes, moe: Experts) -> dict[str, float | None]:
    load = np.asarray(routes.load)
    chosen = int(np.count_nonzero(load))
    first, second = (cublas_seconds(int(load.sum()) // chosen, chosen * w.shape[0], w.shape[1]) for w in moe.shared)
    return {name: seconds and seconds + (second[name] or 0) for name, seconds in first.items()}


def measure(activations: list[Activation], moe: Experts) -> Row:
    batches, routes = zip(*(in_order(a, moe) for a in activations), strict=True)
    products = functools.partial(chain, load=mean_load(activations[0], moe, TOP_K))
    outputs, x = jax.jit(products)(None, batches, moe), activations[0].dense()
    reference = jax.jit(functools.partial(experts_reference, top_k=TOP_K))
    want = reference(Activation(x.astype(jnp.float32)), moe, jnp.ones(len(x), bool))[0]
    error = checked(jax.jit(combine)(outputs[0], batches[0].rows, routes[0].share), want, ROUNDED)
    seconds = Timer(products, outputs, batches, moe, calls=len(batches)).seconds()
    least = float(np.mean([floor(np.asarray(a.values), moe) for a in activations]))
    return Row("expert products", f"FP8, {len(x)} tokens", seconds, least, error, _cublas(routes[0], moe))


def run() -> Iterator[Row]:
    moe = parameters(fp8=True)
    for tokens in (72, 128, 288, 2048):
        yield measure(inputs(tokens, fp8=True), moe)
