"""Joins a kernel to its backward kernel, and takes the gradients by which the two are checked."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap

from jgdn.pallas.noise import Noise


def differentiable(
    run: Callable[..., Any], forward: Callable[..., Any], backward: Callable[..., Any]
) -> Callable[..., Any]:
    """`run` with the two passes of a `Gradient`. Under `vmap` it takes the examples in turn."""

    def call(*arguments: Any, **constants: Any) -> Any:
        plain, keeping, back = (sequential_vmap(partial(each, **constants)) for each in (run, forward, backward))

        @jax.custom_vjp
        def function(arguments: Any) -> Any:
            return plain(*arguments)

        def forward_rule(arguments: Any) -> tuple[Any, Any]:
            output, kept = keeping(*arguments)
            return output, (kept, arguments)

        def backward_rule(residuals: Any, gradient: Any) -> tuple[Any]:
            return (back(residuals[0], gradient, *residuals[1]),)

        # A rematerialised layer drops what its first pass keeps, so that pass is `run`.
        function.defvjp(forward_rule, backward_rule, optimize_remat=True)
        return function(arguments)

    return call


def example_gradient(output: jax.Array, seed: Any = 0) -> jax.Array:
    """Random, but leaning towards the output. Otherwise a weight's gradient is a sum of terms with random signs, which
    now and then leaves little but their rounding."""
    return output * (1 + Noise(seed).like(output))


def with_gradients(function: Callable[..., Any], seed: Any = 0) -> Callable[..., Any]:
    """Gives the output of `function`, and a list of its float inputs' gradients for an `example_gradient`."""

    def call(*arguments: Any, **constants: Any) -> tuple[Any, list[jax.Array]]:
        output, backward = jax.vjp(partial(function, **constants), *arguments)
        gradients = jax.tree.leaves(backward(example_gradient(output, seed)))
        return output, [x for x in gradients if jnp.issubdtype(x.dtype, jnp.floating)]

    return call
