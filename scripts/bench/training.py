"""Times forward and backward passes in bfloat16, on random weights: of each op that has kernels, and of the model.

An op's error is the worst of its output and gradients against its reference's, on packed documents. Needs a GPU.
"""

import argparse
import dataclasses
import os
import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jgdn.model.config import SHAPES, ModelConfig
from jgdn.model.transformer import Transformer
from jgdn.pallas.attention_sequences import attention_sequences
from jgdn.pallas.conv_sequences import conv_sequences
from jgdn.pallas.delta_sequences import delta_sequences
from jgdn.pallas.delta_state import HISTORY, DeltaWeights
from jgdn.pallas.kernels import REFERENCES, Kernels, kernel_card, obstacle
from jgdn.pallas.noise import Noise
from jgdn.pallas.op import Op, random_like
from jgdn.pallas.training import TrainingKernels
from jgdn.pallas.xla import GPU_OPTIONS
from scripts.bench import Row
from scripts.bench.timing import steady_seconds

PARTS = "delta", "attention", "conv", "model"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--shape", choices=["0.8B", "2B", "4B", "9B", "27B", "35B-A3B"], default="0.8B")
    add("--batch", type=int, default=4)
    add("--tokens", type=int, default=2048, help="in each sequence, a multiple of 64")
    add("--layers", type=int, help="only the model's first so many")
    add("--only", nargs="+", choices=PARTS, default=PARTS)
    add("--kernels", nargs="+", choices=["pallas", "portable", "xla"], default=["pallas", "xla"])
    add("--no-remat", dest="remat", action="store_false")


def calls(config: ModelConfig, batch: int, length: int) -> dict[str, tuple[Op, tuple[Any, ...], dict[str, Any]]]:
    """Each op with its abstract arguments and its constants."""

    def tokens(*shape: int, dtype: Any = jnp.bfloat16) -> Any:
        return jax.ShapeDtypeStruct((batch, length, *shape), dtype)

    c, heads, position = config, config.linear_num_value_heads, tokens(dtype=jnp.int32)
    shapes = (HISTORY + 1, c.conv_channels), (heads,), (heads,), (c.linear_value_head_dim,)
    weights = DeltaWeights(*(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes))
    qkv, qkvz = tokens(c.conv_channels), tokens(c.conv_channels + heads * c.linear_value_head_dim)
    group, kv = c.num_attention_heads // c.num_key_value_heads, tokens(c.num_key_value_heads, c.head_dim)
    q = tokens(c.num_key_value_heads, group, c.head_dim)
    return {
        "delta": (delta_sequences, (qkv, tokens(2 * heads), weights, position), {"key_dim": c.linear_key_head_dim}),
        "attention": (attention_sequences, (q, ((kv, kv),), position), {}),
        "conv": (conv_sequences, (qkvz, weights.conv, position), {}),
    }


def _milliseconds(compiled: Any, *arguments: Any) -> float:
    last = None

    def launch() -> None:
        nonlocal last
        last = None  # to make room
        last = compiled(*arguments)

    return 1e3 * steady_seconds(launch, lambda: jax.block_until_ready(last))


def _op_row(kernels: Kernels, op: Op, abstract: tuple[Any, ...], constants: dict[str, Any]) -> Row:
    shape, jit = abstract[-1].shape, partial(jax.jit, compiler_options=GPU_OPTIONS)
    position = jnp.broadcast_to(jnp.arange(shape[1]), shape)
    inputs = jit(lambda seed: random_like(Noise(seed), *abstract[:-1]))(jnp.uint32(0))

    def forward(inputs: Any, position: jax.Array) -> jax.Array:
        return kernels(op, *inputs, position, **constants)

    def both(inputs: Any, position: jax.Array) -> Any:
        out, backward = jax.vjp(lambda inputs: forward(inputs, position), inputs)
        return backward(out)

    times = [_milliseconds(jit(function), inputs, position) for function in (forward, both)]
    assert not kernels.fallbacks and not kernels.failed, (kernels.fallbacks, kernels.failed)
    error = next((TrainingKernels.measure(choice) for choice in kernels.choices.values()), None)
    return {"Forward, ms": times[0], "Forward and backward, ms": times[1], "Error": error}


def _model_row(model: Transformer, batch: int, length: int) -> Row:
    ids = jax.random.randint(jax.random.key(0), (batch, length), 0, model.config.vocab_size)
    shapes = jax.eval_shape(model.clone(kernels=REFERENCES).init, jax.random.key(0), ids[:1, :1])
    make = jax.jit(lambda seed, shape, dtype: Noise(seed)(shape, dtype, 0.02), static_argnums=(1, 2))
    leaves, structure = jax.tree.flatten(shapes)
    params = jax.tree.unflatten(structure, [make(jnp.uint32(i), x.shape, x.dtype) for i, x in enumerate(leaves)])

    def loss(params: Any, ids: jax.Array) -> jax.Array:
        return -jnp.asarray(model.apply(params, ids, method="logprobs")).mean()

    start = time.monotonic()
    step: Any = jax.jit(jax.value_and_grad(loss)).lower(params, ids).compile(GPU_OPTIONS)
    row = {
        "Compile, s": time.monotonic() - start,
        "Temporaries, GiB": step.memory_analysis().temp_size_in_bytes / 2**30,
    }
    assert not model.kernels.fallbacks and not model.kernels.failed, (model.kernels.fallbacks, model.kernels.failed)
    return row | {"Loss": float(step(params, ids)[0]), "Forward and backward, ms": _milliseconds(step, params, ids)}


def run(args: argparse.Namespace) -> Iterator[Row]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
    if reason := obstacle(device := jax.devices()[0], jnp.bfloat16):
        sys.exit(f"The Pallas kernels cannot run: {reason}.")
    config = SHAPES[args.shape]
    config = dataclasses.replace(config, mtp=False, layer_types=config.layer_types[: args.layers])
    for part in args.only:
        for name in args.kernels:
            card = kernel_card(name, device, jnp.bfloat16)
            if part == "model":
                kernels = TrainingKernels(card) if card else REFERENCES
                row = _model_row(Transformer(config, jnp.bfloat16, kernels, remat=args.remat), args.batch, args.tokens)
            else:
                row = _op_row(Kernels(card), *calls(config, args.batch, args.tokens)[part])
            yield {"Of": part, "Kernels": name, **row}
