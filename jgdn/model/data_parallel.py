"""Data parallelism and FSDP for whole sequences, on a mesh with explicit axes, which is `jax.make_mesh`'s default.

The arrays' types say how they are sharded. The model runs under one `shard_map`, each device on its own rows of the
batch, so no op needs a sharding rule. A layer gathers its weights when it runs, and again for its gradient.
"""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from flax import struct
from jax.sharding import PartitionSpec as P

OwnRows = Callable[[Any], Any]  # cuts each array of a tree down to this device's rows of the batch


class Shard(struct.PyTreeNode):
    """One device's shard of a layer's array."""

    values: jax.Array
    spec: tuple[Any, ...] = struct.field(pytree_node=False)  # for each dimension, the mesh axes that split it


def gathered(tree: Any) -> Any:
    """The tree with a whole array for each `Shard`. The gradient of this is a reduce-scatter."""

    def whole(leaf: Any) -> Any:
        if not isinstance(leaf, Shard):
            return leaf
        values = leaf.values
        for dimension, axes in enumerate(leaf.spec):
            values = values if axes is None else jax.lax.all_gather(values, axes, axis=dimension, tiled=True)
        return values

    return jax.tree.map(whole, tree, is_leaf=lambda leaf: isinstance(leaf, Shard))


def on_each_device(module: nn.Module, function: Callable[..., Any], ids: jax.Array, *others: Any) -> Any:
    """`function(module, own_rows, ids, *others)`, whose results have a row for each of its own rows.

    Every device gets the whole inputs, which are small. The rows are split as those of `ids` are, or else over all
    devices if they divide evenly.
    """
    params = module.variables.get("params", {})
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves((ids, params)))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None or module.is_initializing():
        return function(module, lambda tree: tree, ids, *others)

    divides = len(ids) % math.prod(mesh.shape[axis] for axis in mesh.explicit_axes) == 0
    rows = _spec(ids)[0] or (mesh.explicit_axes if divides else None)

    def own_rows(tree: Any) -> Any:
        count = len(ids) // jax.lax.axis_size(rows)
        return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, jax.lax.axis_index(rows) * count, count), tree)

    specs, unbound = jax.tree.map(_spec, params), module.unbind()[0]

    def on_one(own: Any, inputs: Any) -> Any:
        shards = jax.tree.map(lambda values, spec: Shard(values, tuple(spec)), own, specs)
        held = {key: part if key.startswith("layers_") else gathered(part) for key, part in shards.items()}
        return unbound.apply({"params": held}, own_rows if rows else lambda tree: tree, *inputs, method=function)

    @jax.jit
    def on_all(params: Any, inputs: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            axes = set(mesh.explicit_axes)
            mapped = jax.shard_map(on_one, in_specs=(specs, P()), out_specs=P(rows), axis_names=axes, check_vma=False)
            return mapped(params, jax.reshard(inputs, P()))

    return on_all(params, (ids, *others))


def _spec(array: Any) -> P:
    return jax.typeof(array).sharding.spec
