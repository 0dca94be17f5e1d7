"""One decoder layer: `x += mixer(norm(x))`, then `x += mlp(norm(x))`."""

from functools import partial
from typing import Any, ClassVar

import flax.linen as nn
import jax
from flax.traverse_util import flatten_dict
from jax.custom_derivatives import SymbolicZero

from jgdn.model.attention import GatedAttention
from jgdn.model.batch import ForwardBatch, Sequences
from jgdn.model.config import ATTENTION, DELTA, ModelConfig
from jgdn.model.data_parallel import gathered
from jgdn.model.delta import GatedDeltaNet
from jgdn.model.mixer import Mixer
from jgdn.model.mlp import MLP, MoE
from jgdn.model.numerics import Numerics
from jgdn.model.parameter import Parameter
from jgdn.model.part import Members, Part
from jgdn.pallas.activation import Activation
from jgdn.pallas.linear import PROJECTION
from jgdn.pallas.norm import add_norm
from jgdn.pallas.weights import Weight

MANY_TOKENS = 256  # from here on, a norm that writes only FP8 is worth a kernel of its own


class Layer(Part):
    """A decoder layer. It passes on its last output and the residual apart, since each norm fuses their addition."""

    kind: str = ATTENTION

    MIXERS: ClassVar[dict[str, type[Mixer]]] = {DELTA: GatedDeltaNet, ATTENTION: GatedAttention}  # by layer type

    @classmethod
    def kinds(cls, config: ModelConfig, numerics: Numerics) -> dict[str, type[Mixer]]:
        """The mixer of each layer type that has a cache. Attention always has one: its pages also hold snapshots."""
        return {kind: numerics.mixers.get(kind, cls.MIXERS[kind]) for kind in sorted({*config.layer_types, ATTENTION})}

    @nn.nowrap
    def describe(self) -> Members:
        return {
            "input_norm": Parameter.norm("input_layernorm", self.config.hidden_size),
            "post_norm": Parameter.norm("post_attention_layernorm", self.config.hidden_size),
            **self.describe_blocks(),
        }

    @nn.nowrap
    def describe_blocks(self) -> Members:
        c, mixer = self.config, self.kinds(self.config, self.numerics)[self.kind]
        key, mlp = ("moe", self.child(MoE)) if c.num_experts else ("mlp", self.child(MLP, inner=c.intermediate_size))
        return {mixer.NAME: (mixer.PREFIX, self.child(mixer)), key: ("mlp.", mlp)}

    @property
    def blocks(self) -> tuple[Any, Any]:
        """Its mixer and its MLP."""
        return getattr(self, self.MIXERS[self.kind].NAME), self.moe if self.config.num_experts else self.mlp

    def __call__(
        self,
        x: jax.Array,
        residual: jax.Array,
        cache: Any,
        batch: ForwardBatch | Sequences,
        keep: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array, Any]:
        """With `keep`, which has a token of each row, only those go on past the mixer."""
        c, (mixer, mlp) = self.config, self.blocks

        def norm(x: jax.Array, residual: jax.Array, weight: jax.Array, first: Weight, is_sole_reader: bool) -> Any:
            """Add and RMSNorm, for the matmul with `first`. The delta rule's gates and a router need bfloat16 too."""
            forms = {"fp8": first.takes_fp8}
            if first.takes_fp8 is True and is_sole_reader and len(residual) >= MANY_TOKENS:
                forms["values"] = False
            return self.run(add_norm, x, residual, weight, eps=c.rms_norm_eps, **forms)

        normed, residual = norm(x, residual, self.input_norm, getattr(mixer, mixer.INPUT), not mixer.READS_BFLOAT16)
        x, residual, live, cache = self.run_mixer(normed, residual, cache, batch, keep)
        x = self.all_reduce(x)
        normed, residual = norm(x, residual, self.post_norm, mlp.gate_up, not c.num_experts)
        return self.all_reduce(mlp(normed, live)), residual, cache

    @nn.nowrap
    def run_mixer(
        self, x: Activation, residual: Any, cache: Any, batch: ForwardBatch | Sequences, keep: jax.Array | None
    ) -> tuple[jax.Array, Any, jax.Array | None, Any]:
        """For the tokens that are kept: the mixer's output, the residual and whether they are live. Then its cache."""
        mixer, live = self.blocks[0], batch.live if isinstance(batch, ForwardBatch) else None
        x = x.up_to_last(live)
        if keep is None or isinstance(batch, Sequences):
            y, cache = mixer(x, cache, batch)
            return y, residual, live, cache
        if batch.prefill is None:
            y, cache = mixer(x, cache, batch)
            return y[:, keep], jax.tree.map(lambda part: part[keep], residual), batch.live[keep], cache
        # Of a prompt's other tokens, only the keys and values are needed.
        (rows, live), residual = batch.alone(keep), jax.tree.map(lambda part: part[keep], residual)
        y, cache = mixer.for_last_tokens(x, cache, batch, keep, rows)
        return y, residual, live, cache

    @nn.nowrap
    def traced_once(self, *inputs: Any) -> tuple[jax.Array, jax.Array, Any]:
        """`__call__` under jit, so that layers of a kind share one trace. Unrolled, they run far faster than a scan.

        Over whole sequences and with `remat`, its gradient keeps its inputs, and its matmuls' results if there
        is room. It computes the rest again.
        """
        if self.is_initializing():
            return self(*inputs)
        layer, variables = self.unbind()
        if not any(isinstance(each, Sequences) for each in inputs):
            return _apply(layer, variables, *inputs)
        outputs, sown = _apply_to_sequences(layer, variables["params"], *inputs)
        for logits in jax.tree.leaves(sown):
            self.sow("intermediates", "router_logits", logits)
        return outputs


@partial(jax.jit, static_argnums=0)
def _apply(layer: Layer, variables: Any, *inputs: Any) -> Any:
    return layer.apply(variables, *inputs)


@partial(jax.jit, static_argnums=0)
def _apply_to_sequences(layer: Layer, params: Any, *inputs: Any) -> Any:
    def apply(params: Any, *inputs: Any) -> Any:
        params = gathered(params)
        if layer.remat:
            params, inputs = _together((params, inputs))
        return layer.apply({"params": params}, *inputs, mutable="intermediates")

    if not layer.remat:
        return apply(params, *inputs)
    x, weights = inputs[0], flatten_dict(jax.eval_shape(gathered, params)).values()
    width = sum(weight.shape[0] for weight in weights if len(weight.shape) == 2)
    has_room = layer.config.num_hidden_layers * x.shape[1] * width * x.dtype.itemsize <= layer.spare_bytes
    policy = jax.checkpoint_policies.save_only_these_names(PROJECTION) if has_room else None
    return jax.checkpoint(apply, policy=policy)(params, *inputs)


@jax.custom_jvp
def _together(tree: Any) -> Any:
    """Holds a layer's weights back until its input is there. XLA would else dequantise every layer's at the start."""
    return jax.lax.optimization_barrier(tree)


@partial(_together.defjvp, symbolic_zeros=True)
def _together_jvp(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    """Likewise the input's gradient waits for the weights', which XLA would put off, with all that they are made from.
    The barrier's own rule would give frozen weights a gradient."""
    leaves, structure = jax.tree.flatten(*tangents)
    held = jax.lax.optimization_barrier([None if isinstance(x, SymbolicZero) else x for x in leaves])
    joined = [x if own is None else own for x, own in zip(leaves, held, strict=True)]
    return _together(*primals), jax.tree.unflatten(structure, joined)
