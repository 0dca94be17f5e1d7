"""Compiles the portable kernels, at published widths, through ptxas, with no GPU present.

    python -m tests.pallas.other_cards lower FILE      lowers them, which is the same for every card
    python -m tests.pallas.other_cards 86 FILE         compiles those for sm_86, and prints what each takes

It is one process a card, since Mosaic GPU keeps the first target that it sees. It needs jax's CUDA plugin.
"""

import dataclasses
import pickle
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import core

from jgdn.common.table import Bucket
from jgdn.model.config import SHAPES, interleave_layers
from jgdn.pallas import linear, lora, reuse
from jgdn.pallas.activation import Activation
from jgdn.pallas.cards import SHARED_BYTES, Card
from jgdn.pallas.conv_decode import conv_decode
from jgdn.pallas.gradients import with_gradients
from jgdn.pallas.grouped import E2M1, INT8, ROUNDED_INT4, Scheme
from jgdn.pallas.kernels import Kernels
from jgdn.pallas.norm import gated_heads
from jgdn.pallas.pages import Pages
from jgdn.pallas.recurrence import recurrence_decode, recurrence_prefill
from jgdn.pallas.rows import DecodeRows, PrefillRows
from jgdn.pallas.tree import TreeRows
from jgdn.pallas.vision_attention import vision_attention
from jgdn.pallas.weights import FP8, Adapted, BlockFP8, Dense, Mlp, Shrunk, Updates
from jgdn.pallas.xla import GPU_OPTIONS
from scripts.bench import training
from tests.device.shapes import abstract_programs
from tests.pallas.conftest import delta_shapes

RTX_3090 = Card("8.6", 82)


def calls():
    """Each op of a step at its largest, attention on either kind of page, and a matmul for each format."""
    kernels, chosen = Kernels(RTX_3090), {}

    def note(op, *arguments, **constants):
        abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
        on_fp8 = any(isinstance(x, Pages) and x.is_fp8 for x in arguments)
        chosen.setdefault((op, on_fp8), (op, abstract, constants))
        return op.reference(*arguments, **constants)

    note.card, bucket = RTX_3090, Bucket(2048, 2, True, 20, 7)
    for shape, fp8_pages in [("27B", False), ("35B-A3B", True)]:
        config = dataclasses.replace(SHAPES[shape], layer_types=interleave_layers(2, 2))
        programs = abstract_programs(config, [bucket], quantization="int4", fp8_pages=fp8_pages)
        for name in ("forward", "finish"):
            programs[name, bucket].trace(note)
    config, chain = (
        dataclasses.replace(SHAPES["Qwen4-35B-A3B"], layer_types=config.layer_types),
        Bucket(128, 2, True, 4),
    )
    abstract_programs(config, [chain], quantization="int4", fp8_pages=True)["forward", chain].trace(note)
    array, shape = jax.ShapeDtypeStruct, (1024, 5120)
    x, patches = array((8, 5120), jnp.bfloat16), array((8192, 16, 72), jnp.bfloat16)
    qkvz, ba, weights, state = delta_shapes(16, 48, 8, 8)
    halves = state.replace(update=array((2, 9, 48, 16, 384), jnp.bfloat16), decay=array((2, 9, 96, 16), jnp.float32))
    halves = halves.replace(scale=array((2, 9, 96), jnp.float32))
    table, (qkv, o) = array((1,), jnp.int32), (x.update(shape=(64, n)) for n in (10_240, 6144))
    rows, ba = DecodeRows(*[table] * 5, 8, TreeRows(table, array((1, 8), jnp.int32))), ba.update(shape=(64, 96))
    updates = Updates(x, array((1024, 128), jnp.bfloat16), (512, 512), array((32, 128), jnp.bfloat16))
    shrunk = Shrunk(array((1, 32, 1024), jnp.bfloat16), array((2, 32, 256), jnp.bfloat16), updates)

    def adapted_experts(out, inner):
        factors = (array((64, *sizes), jnp.bfloat16) for sizes in ((128, inner), (out, 128)))
        return Adapted(array((64, out, inner), jnp.bfloat16), Updates(*factors, (out,), updates.columns))

    routing = Activation(array((32, 2048), jnp.bfloat16)), array((32, 64), jnp.float32)
    routed = Mlp(adapted_experts(1024, 2048), adapted_experts(2048, 512))
    others = [
        (lora.lora_expand, (shrunk,)),
        (lora.lora_swiglu, (shrunk,), {"fp8": False}),
        (lora.lora_experts, (*routing, routed, array((32,), bool)), {"top_k": 8}),
        (linear.head_logits, (x, Scheme(E2M1, 16, np.dtype(FP8), factor=True).abstract(shape))),
        (linear.linear, (Activation(x), Scheme(INT8, 128, np.dtype(np.float16), zeros=True).abstract(shape))),
        (linear.linear, (Activation(x), BlockFP8(array(shape, FP8), array((8, 40), jnp.float32)))),
        (linear.swiglu, (Activation(x.update(shape=(32, 5120))), Dense(array(shape, jnp.bfloat16))), {"fp8": False}),
        (
            linear.delta_projection,
            (Activation(x), ROUNDED_INT4.abstract(shape), Dense(array((96, 5120), jnp.bfloat16))),
        ),
        (conv_decode, (qkvz, weights.conv, halves, rows)),
        (recurrence_decode, (qkv, ba, weights, halves, rows)),
        (recurrence_prefill, (qkv, ba, weights, halves, PrefillRows(*[table] * 7), o)),
        (gated_heads, (x.update(shape=(8, 6144)), qkvz, weights.norm), {"eps": 1e-6, "fp8": False}),
        (vision_attention, (patches, patches, patches, array((1,), jnp.int32))),
    ]
    for op, arguments, *constants in [*chosen.values(), *others]:
        jax.eval_shape(partial(kernels, op, **dict(*constants)), *arguments)
    for op, arguments, constants in training.calls(SHAPES["27B"], 2, 4096).values():
        jax.eval_shape(with_gradients(partial(kernels, op, **constants)), *arguments)
    assert not kernels.fallbacks and not kernels.failed, (kernels.fallbacks, kernels.failed)


def lower(file):
    lowered, export = [], reuse.export

    def keep(kernel, arguments, *rest):
        lowered.append((kernel.__name__, export(kernel, arguments, *rest), arguments))
        return lowered[-1][1]

    reuse.export, reuse.WORKERS.most = keep, 0
    with core.artificial_shared_memory_limit(SHARED_BYTES):
        calls()
    file.write_bytes(pickle.dumps(lowered))


def absent_device(card):
    return absent_devices(card, 1)[0]


def absent_devices(card, count):
    """Some that programs can be compiled for."""
    target = f"""platform_name: "CUDA" dnn_version_info {{ major: 9 }} gpu_device_info {{
        cuda_compute_capability {{ major: {card // 10} minor: {card % 10}
            feature_extension: {"ACCELERATED_FEATURES" if card >= 90 else "NONE"} }}
        shared_memory_per_block_optin: {SHARED_BYTES} device_memory_size: {24 << 30}
        threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 1536 core_count: 80
        fpus_per_core: 128 clock_rate_ghz: 1.9 memory_bandwidth: 3000000000000 l2_cache_size: {50 << 20}
        shared_memory_per_block: 49152 shared_memory_per_core: {SHARED_BYTES}
        registers_per_core_limit: 65536 registers_per_block_limit: 65536
        block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535 }}"""
    return topologies.get_topology_desc("", "cuda", target_config=target, topology=f"1x1x{count}").devices


def compiled_for(device, function, *arguments):
    placed = jax.tree.map(lambda x: x.update(sharding=jax.sharding.make_single_device_sharding(device)), arguments)
    return jax.jit(function).lower(*placed).compile(GPU_OPTIONS)


def compile_for(card, file):
    device = absent_device(card)
    for name, exported, arguments in pickle.loads(file.read_bytes()):
        print("op", name, flush=True)
        compiled_for(device, exported.call, *arguments)


if __name__ == "__main__":
    lower(Path(sys.argv[2])) if sys.argv[1] == "lower" else compile_for(int(sys.argv[1]), Path(sys.argv[2]))
