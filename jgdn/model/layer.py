"""One decoder layer: `x += mixer(norm(x))`, then `x += mlp(norm(x))`."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax

from jgdn.model.attention import GatedAttention
from jgdn.model.batch import ForwardBatch, Sequences
from jgdn.model.config import ATTENTION, DELTA, ModelConfig
from jgdn.model.delta import GatedDeltaNet
from jgdn.model.mixer import Mixer
from jgdn.model.mlp import MLP, MoE
from jgdn.model.numerics import Numerics
from jgdn.model.part import Part
from jgdn.pallas.norm import add_norm
from jgdn.pallas.weights import Weight

MANY = 256  # tokens, from which a norm that writes less is worth a kernel of its own
MIXERS: dict[str, type[Mixer]] = {DELTA: GatedDeltaNet, ATTENTION: GatedAttention}  # by the config's layer type


def layer_kinds(config: ModelConfig, numerics: Numerics) -> dict[str, type[Mixer]]:
    """The mixer of each layer type that has a cache. Attention always has one: its pages also hold snapshots."""
    return {kind: numerics.mixers.get(kind, MIXERS[kind]) for kind in sorted({*config.layer_types, ATTENTION})}


class Layer(Part):
    """Takes and returns the stream as a last output and a residual, since each norm does the addition before it."""

    kind: str = ATTENTION

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        residual: jax.Array,
        cache: Any,
        batch: ForwardBatch | Sequences,
        keep: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array, Any]:
        """With `keep`, only those tokens go on past the mixer."""
        c, kind = self.config, layer_kinds(self.config, self.numerics)[self.kind]
        mixer = self.child(kind, name=kind.NAME)
        mlp = self.child(MoE, name="moe") if c.num_experts else self.child(MLP, inner=c.intermediate_size, name="mlp")

        def norm(x: jax.Array, residual: jax.Array, name: str, first: Weight, is_sole_reader: bool) -> Any:
            """For the matmul with `first`. The delta rule's gates and a router read the result too, in bfloat16."""
            forms = {"fp8": first.takes_fp8}
            if first.takes_fp8 and is_sole_reader and len(residual) >= MANY:
                forms["values"] = False
            return self.run(add_norm, x, residual, self.vector(name, c.hidden_size), eps=c.rms_norm_eps, **forms)

        normed, residual = norm(x, residual, "input_norm", mixer.first, not kind.READS_BFLOAT16)
        x, cache = mixer(normed, cache, batch)
        live = batch.live if isinstance(batch, ForwardBatch) else None
        if keep is not None and live is not None:
            x, residual, live = x[:, keep], residual[keep], live[keep]
        x = self.all_reduce(x)
        normed, residual = norm(x, residual, "post_norm", mlp.first, not c.num_experts)
        return self.all_reduce(mlp(normed, live)), residual, cache

    @nn.nowrap
    def traced_once(self, *inputs: Any) -> tuple[jax.Array, jax.Array, Any]:
        """The same. Layers are unrolled, which runs far faster than a scan, but those of a kind share one trace."""
        return self(*inputs) if self.is_initializing() else _apply(*self.unbind(), *inputs)


@partial(jax.jit, static_argnums=0)
def _apply(layer: Layer, variables: Any, *inputs: Any) -> Any:
    return layer.apply(variables, *inputs)
