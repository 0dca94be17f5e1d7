"""The parameters that a checkpoint must hold: each one's place in the tree, unsharded shape and kind.

They are listed here, and not asked of the modules, because converted checkpoints store this tree: it may not move
when the model does. A test holds the two together.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import zip_longest
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jgdn.model import sharding
from jgdn.model.config import ATTENTION, FP8_BLOCK, ModelConfig
from jgdn.pallas.grouped import Scheme
from jgdn.pallas.weights import BlockFP8

Place = tuple[str, ...]  # the keys that lead to a node of the tree
Tree = dict[str, Any]

FP8 = np.dtype(jnp.float8_e4m3fn)
FLOAT32 = np.dtype(np.float32)


class Kind(Enum):
    LINEAR = auto()  # an array in the model's type, or a quantised weight
    VOCABULARY = auto()  # the embedding or the head: an array in the model's type, or a weight in groups
    MATRIX = auto()  # an array in the model's type
    SMALL = auto()  # an array in float32


@dataclass(frozen=True)
class Parameter:
    path: Place
    shape: tuple[int, ...]  # matrices are [out, in], experts [E, out, in]
    kind: Kind

    @property
    def in_mtp(self) -> bool:
        return self.path[0] == "mtp"

    def abstract(self, dtype: np.dtype | Scheme, config: ModelConfig, mesh: Mesh) -> Any:
        """What holds it on a mesh: an array, a `BlockFP8` if `dtype` is FP8, or a scheme's `Grouped`."""
        shape = list(self.shape)
        if (axis := sharding.split_axis(self.path)) is not None:
            shape[axis] = sum(map(len, sharding.share(config, self.path, shape[axis], 0, mesh.size)))
        own: Any = dtype.abstract(tuple(shape)) if isinstance(dtype, Scheme) else jax.ShapeDtypeStruct(shape, dtype)
        if is_fp8(dtype):
            own = BlockFP8(own, jax.ShapeDtypeStruct(scale_shape(own.shape), FLOAT32))

        def on_mesh(leaf: Any, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
            """Every device's share side by side, even where they are copies, as KV heads may be."""
            shape = [size * mesh.size if split else size for size, split in zip_longest(leaf.shape, spec)]
            return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=NamedSharding(mesh, spec))

        return jax.tree.map(on_mesh, own, sharding.parameter_specs({self.path[-1]: own})[self.path[-1]])


def is_fp8(dtype: np.dtype | Scheme) -> bool:
    return not isinstance(dtype, Scheme) and dtype == FP8


def scale_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], *(-(-size // FP8_BLOCK) for size in shape[-2:]))


def nest(leaves: Iterable[tuple[Place, Any]]) -> Tree:
    tree: Tree = {}
    for path, leaf in leaves:
        node = tree
        for key in path[:-1]:
            node = node.setdefault(key, {})
        node[path[-1]] = leaf
    return tree


def parameters(config: ModelConfig) -> Iterator[Parameter]:
    """The largest come first, while the devices still have room to spare."""
    width = config.hidden_size
    yield Parameter(("embed",), (config.vocab_size, width), Kind.VOCABULARY)
    if not config.tie_word_embeddings:
        yield Parameter(("head",), (config.vocab_size, width), Kind.VOCABULARY)
    yield Parameter(("norm",), (width,), Kind.SMALL)
    for index, layer_type in enumerate(config.layer_types):
        yield from _layer(config, (f"layers_{index}",), layer_type)
    if config.mtp:
        yield Parameter(("mtp", "fc"), (width, 2 * width), Kind.MATRIX)
        for name in ("embedding_norm", "hidden_norm", "norm"):
            yield Parameter(("mtp", name), (width,), Kind.SMALL)
        yield from _layer(config, ("mtp", "layer"), ATTENTION)


def _layer(config: ModelConfig, at: Place, layer_type: str) -> Iterator[Parameter]:
    width = config.hidden_size
    for name in ("input_norm", "post_norm"):
        yield Parameter((*at, name), (width,), Kind.SMALL)
    yield from _attention(config, (*at, "attention")) if layer_type == ATTENTION else _delta(config, (*at, "delta"))
    if config.num_experts:
        yield Parameter((*at, "moe", "router"), (config.num_experts, width), Kind.MATRIX)
        yield from _mlp((*at, "moe"), width, config.moe_intermediate_size, config.num_experts)
        yield from _mlp((*at, "moe", "shared"), width, config.shared_expert_intermediate_size)
        yield Parameter((*at, "moe", "shared_gate"), (1, width), Kind.MATRIX)
    else:
        yield from _mlp((*at, "mlp"), width, config.intermediate_size)


def _delta(config: ModelConfig, at: Place) -> Iterator[Parameter]:
    width, heads = config.hidden_size, config.linear_num_value_heads
    values = heads * config.linear_value_head_dim
    yield Parameter((*at, "qkvz"), (config.conv_channels + values, width), Kind.LINEAR)  # q | k | v | z
    yield Parameter((*at, "ba"), (2 * heads, width), Kind.MATRIX)  # b | a
    yield Parameter((*at, "conv"), (config.linear_conv_kernel_dim, config.conv_channels), Kind.SMALL)
    yield Parameter((*at, "A_log"), (heads,), Kind.SMALL)
    yield Parameter((*at, "dt_bias"), (heads,), Kind.SMALL)
    yield Parameter((*at, "norm"), (config.linear_value_head_dim,), Kind.SMALL)
    yield Parameter((*at, "out"), (width, values), Kind.LINEAR)


def _attention(config: ModelConfig, at: Place) -> Iterator[Parameter]:
    queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    # each head's query and gate | k | v
    yield Parameter((*at, "qkv"), (2 * queries + 2 * keys, config.hidden_size), Kind.LINEAR)
    yield Parameter((*at, "q_norm"), (config.head_dim,), Kind.SMALL)
    yield Parameter((*at, "k_norm"), (config.head_dim,), Kind.SMALL)
    yield Parameter((*at, "out"), (config.hidden_size, queries), Kind.LINEAR)


def _mlp(at: Place, width: int, inner: int, *experts: int) -> Iterator[Parameter]:
    yield Parameter((*at, "gate_up"), (*experts, 2 * inner, width), Kind.LINEAR)  # gate | up
    yield Parameter((*at, "down"), (*experts, width, inner), Kind.LINEAR)
