"""One decoder layer: `x += mixer(norm(x))`, then `x += mlp(norm(x))`."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax

from jgdn.model.attention import GatedAttention
from jgdn.model.batch import ForwardBatch, Sequences
from jgdn.model.config import ATTENTION, DELTA
from jgdn.model.delta import GatedDeltaNet
from jgdn.model.mlp import MLP, MoE
from jgdn.model.part import Part
from jgdn.pallas.norm import add_norm
from jgdn.pallas.weights import Weight

MANY = 256  # tokens, from which a norm that writes less is worth a kernel of its own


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
        c = self.config
        mixer = (
            self.child(GatedDeltaNet, name="delta")
            if self.kind == DELTA
            else self.child(GatedAttention, name="attention")
        )
        mlp = self.child(MoE, name="moe") if c.num_experts else self.child(MLP, inner=c.intermediate_size, name="mlp")

        def norm(x: jax.Array, residual: jax.Array, name: str, first: Weight, is_sole_reader: bool) -> Any:
            """For the product with `first`. The delta rule's gates and a router read the result too, in bfloat16."""
            forms = {"fp8": first.takes_fp8}
            if first.takes_fp8 and is_sole_reader and len(residual) >= MANY:
                forms["values"] = False
            return self.kernels(add_norm, x, residual, self.vector(name, c.hidden_size), eps=c.rms_norm_eps, **forms)

        normed, residual = norm(x, residual, "input_norm", mixer.first, self.kind == ATTENTION)
        x, cache = mixer(normed, cache, batch)
        live = batch.live if isinstance(batch, ForwardBatch) else None
        if keep is not None and live is not None:
            x, residual, live = x[:, keep], residual[keep], live[keep]
        x = self.sum_shares(x)
        normed, residual = norm(x, residual, "post_norm", mlp.first, not c.num_experts)
        return self.sum_shares(mlp(normed, live)), residual, cache

    @nn.nowrap
    def traced_once(self, *inputs: Any) -> tuple[jax.Array, jax.Array, Any]:
        """The same. Layers are unrolled, which runs far faster than a scan, but those of a kind share one trace."""
        return self(*inputs) if self.is_initializing() else _apply(*self.unbind(), *inputs)


@partial(jax.jit, static_argnums=0)
def _apply(layer: Layer, variables: Any, *inputs: Any) -> Any:
    return layer.apply(variables, *inputs)
