"""Times forward and backward passes in bfloat16, on random weights: of each op that has kernels, and of the model.

An op's error is the worst of its output and gradients against its reference's, on packed documents. Needs a GPU.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jgdn.checkpoint import Checkpoint
from jgdn.checkpoint.adapter import Adapter
from jgdn.checkpoint.load import spare_bytes
from jgdn.model.config import SHAPES, ModelConfig
from jgdn.model.parameter import bytes_on_device
from jgdn.model.sharding import make_mesh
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
from scripts.bench.adapters import write_adapter
from scripts.bench.configs import text_config
from scripts.bench.profile import profile_call
from scripts.bench.timing import steady_seconds

PARTS = "delta", "attention", "conv", "model"
Timed = tuple[Row, Callable[[], Any]]  # its figures, and the call that goes forward and backward


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--shape", choices=["0.8B", "2B", "4B", "9B", "27B", "35B-A3B"], default="0.8B")
    add("--batch", type=int, default=4)
    add("--tokens", type=int, default=2048, help="in each sequence, a multiple of 64")
    add("--layers", type=int, help="only the model's first so many")
    add("--only", nargs="+", choices=PARTS, default=PARTS)
    add("--kernels", nargs="+", choices=["pallas", "portable", "xla"], default=["pallas", "xla"])
    add("--no-remat", dest="remat", action="store_false")
    add("--lora", action="store_true", help="the model's gradient is that of an adapter of rank 16")
    add("--quantization", choices=["fp8", "int4"], help="of the adapter's frozen base")
    add("--profile", action="store_true", help="also split each time by kernel")
    add("--peer", metavar="PYTHON", help="a Python that has transformers, flash-linear-attention and perhaps Liger")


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


def _milliseconds(call: Callable[[], Any]) -> float:
    last = None

    def launch() -> None:
        nonlocal last
        last = None  # to make room
        last = call()

    return 1e3 * steady_seconds(launch, lambda: jax.block_until_ready(last))


def _time_op(kernels: Kernels, op: Op, abstract: tuple[Any, ...], constants: dict[str, Any]) -> Timed:
    shape, jit = abstract[-1].shape, partial(jax.jit, compiler_options=GPU_OPTIONS)
    position = jnp.broadcast_to(jnp.arange(shape[1]), shape)
    inputs = jit(lambda seed: random_like(Noise(seed), *abstract[:-1]))(jnp.uint32(0))

    def forward(inputs: Any, position: jax.Array) -> jax.Array:
        return kernels(op, *inputs, position, **constants)

    def both(inputs: Any, position: jax.Array) -> Any:
        out, backward = jax.vjp(lambda inputs: forward(inputs, position), inputs)
        return backward(out)

    passes = [partial(jit(function), inputs, position) for function in (forward, both)]
    times = list(map(_milliseconds, passes))
    assert not kernels.fallbacks and not kernels.failed, (kernels.fallbacks, kernels.failed)
    error = next((TrainingKernels.measure(choice) for choice in kernels.choices.values()), None)
    return {"Forward, ms": times[0], "Forward and backward, ms": times[1], "Error": error}, passes[1]


def _random_weights(config: ModelConfig, quantization: str | None) -> Any:
    params = Checkpoint(config).load(jnp.bfloat16, quantization, make_mesh(1))
    return jax.tree.map(lambda x: x.addressable_data(0), params)


def _random_adapter(config: ModelConfig) -> Adapter:
    with tempfile.TemporaryDirectory() as folder:
        return jax.device_put(Adapter.read(write_adapter(Path(folder), config), Checkpoint(config), "the shape"))


def _time_model(model: Transformer, args: argparse.Namespace) -> Timed:
    ids = jax.random.randint(jax.random.key(0), (args.batch, args.tokens), 0, model.config.vocab_size)
    shapes = Checkpoint(model.config).abstract(jnp.bfloat16, args.quantization, make_mesh(1))
    model = model.clone(spare_bytes=spare_bytes(jax.devices()[0], bytes_on_device(shapes)))
    adapter = _random_adapter(model.config) if args.lora else None

    def inputs(params: Any) -> tuple[Any, ...]:
        return (adapter, params, ids) if args.lora else (params, None, ids)

    def loss(trained: Any, frozen: Any, ids: jax.Array) -> jax.Array:
        params = trained.apply(frozen) if args.lora else trained
        return -jnp.asarray(model.apply({"params": params}, ids, method="logprobs")).mean()

    start = time.monotonic()
    unplaced = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), shapes)
    step: Any = jax.jit(jax.value_and_grad(loss)).lower(*inputs(unplaced)).compile(GPU_OPTIONS)
    row = {
        "Compile, s": time.monotonic() - start,
        "Temporaries, GiB": step.memory_analysis().temp_size_in_bytes / 2**30,
    }
    assert not model.kernels.fallbacks and not model.kernels.failed, (model.kernels.fallbacks, model.kernels.failed)
    call = partial(step, *inputs(_random_weights(model.config, args.quantization)))
    row |= {"Loss": float(call()[0]), "Forward and backward, ms": (ms := _milliseconds(call))}
    return row | {"Tokens/s": ids.size / ms * 1e3}, call


def _peer_rows(args: argparse.Namespace, config: ModelConfig) -> list[Row]:
    """Call it before JAX has taken the GPU's memory."""
    with tempfile.NamedTemporaryFile() as report:
        job = {"config": text_config(config), "batch": args.batch, "tokens": args.tokens, "parts": args.only}
        command = [args.peer, "-m", "scripts.bench.transformers_peer", json.dumps(job | {"report": report.name})]
        subprocess.run(command, stdout=sys.stderr, check=True)
        return json.load(report)


def run(args: argparse.Namespace) -> Iterator[Row]:
    if args.quantization and not args.lora:
        sys.exit("--quantization needs --lora: quantised weights have no gradient.")
    config = SHAPES[args.shape]
    config = dataclasses.replace(config, mtp=False, layer_types=config.layer_types[: args.layers])
    if args.peer:
        yield from _peer_rows(args, config)
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
    if reason := obstacle(device := jax.devices()[0], jnp.bfloat16):
        sys.exit(f"The Pallas kernels cannot run: {reason}.")
    for part in args.only:
        for name in args.kernels:
            card = kernel_card(name, device, jnp.bfloat16)
            if part == "model":
                kernels = TrainingKernels(card) if card else REFERENCES
                row, call = _time_model(Transformer(config, jnp.bfloat16, kernels, remat=args.remat), args)
            else:
                row, call = _time_op(Kernels(card), *calls(config, args.batch, args.tokens)[part])
            yield {"Of": part, "Kernels": name, **row}
            if args.profile:
                yield from profile_call(call)
            del call  # and the weights that it holds
