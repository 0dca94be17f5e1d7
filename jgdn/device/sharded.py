"""`ShardedModel`: the model bound to its weights, with each method run under `shard_map`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jgdn.device.cache import CacheLayout
from jgdn.device.packing import in_eights
from jgdn.model.architectures import parameter_specs
from jgdn.model.batch import ForwardBatch
from jgdn.model.sharding import AXIS
from jgdn.model.transformer import Transformer

Params = dict[str, Any]


def on_shards(mesh: Mesh, function: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
    return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


@dataclass(frozen=True)
class ShardedModel:
    """Made while a program is traced. `params` need hold only what that program reads."""

    module: Transformer  # with one device's shard of the config
    mesh: Mesh
    params: Params

    def method(self, name: str, inputs: tuple[Any, ...], outputs: Any, **constants: Any) -> Callable[..., Any]:
        """A method of the model, given the PartitionSpecs of its arguments and results."""

        def apply(params: Params, *arguments: Any) -> Any:
            return self.module.apply({"params": params}, *arguments, method=name, **constants)

        specs = parameter_specs(self.module.config, self.params)
        return partial(on_shards(self.mesh, apply, (specs, *inputs), outputs), self.params)

    def keep_path(self, layout: CacheLayout, caches: Any, batch: ForwardBatch, path: jax.Array) -> Any:
        """The layer kinds' caches with a tree's accepted nodes i32[R, P], which end in -1s, laid out as a chain."""

        def keep(caches: Any, *arguments: Any) -> Any:
            run = self.module.kernels
            return {name: kind.keep_path(run, caches[name], *arguments) for name, kind in layout.kinds.items()}

        specs, moved = layout.specs.layers, jnp.where(path == jnp.arange(path.shape[1]), -1, path)
        return on_shards(self.mesh, keep, (specs, P(), P()), specs)(caches, batch, moved)

    def logits(self, hidden: jax.Array) -> jax.Array:
        """f32[T, vocab]. One row is padded, or XLA would widen the whole head for a matrix-vector product."""
        return self.method("logits", (P(),), P(None, AXIS))(in_eights(hidden))[: len(hidden)]
