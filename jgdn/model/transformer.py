"""The whole model: the embedding, the layers, the output head, the MTP head and the vision tower."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from numpy.typing import ArrayLike

from jgdn.common.sizes import BLOCK
from jgdn.model.batch import ForwardBatch, Sequences
from jgdn.model.config import ATTENTION
from jgdn.model.data_parallel import OwnRows, on_each_device
from jgdn.model.documents import Documents, checked_inputs
from jgdn.model.image_inputs import ImageTokens, image_grids, place_images
from jgdn.model.layer import Layer
from jgdn.model.mtp import MTPHead
from jgdn.model.numerics import FAST
from jgdn.model.parameter import ROWS, Kind, Parameter
from jgdn.model.part import Members, Part
from jgdn.model.vision import VisionTower
from jgdn.pallas.linear import head_logits
from jgdn.pallas.norm import add_norm
from jgdn.pallas.pages import Pages
from jgdn.pallas.sequences import draft_divergence, token_logprobs
from jgdn.pallas.weights import Weight


class Outputs(NamedTuple):
    """What `Transformer.outputs` gives. Padding has zeros."""

    logprobs: jax.Array  # f32[B, T - 1]  of each of ids[:, 1:]
    mtp_loss: jax.Array  # f32[B, T - 1]  KL(model ‖ draft) for the same tokens, the mean over the drafts
    hidden_states: jax.Array  # [B, T, D]  what the output head reads
    router_logits: tuple[jax.Array, ...]  # f32[B, T, E] for each layer that has experts


class Transformer(Part):
    LAYER: ClassVar[type[Layer]] = Layer
    MTP_HEAD: ClassVar[type[Part]] = MTPHead

    @nn.nowrap
    def describe(self) -> Members:
        """The largest come first, so that they load while the devices have room to spare."""
        c, shape = self.config, (self.config.vocab_size, self.config.hidden_size)
        members: Members = {"embed": Parameter.of(Kind.VOCABULARY, "embed_tokens", *shape, split=ROWS, gain=0.8)}
        if not c.tie_word_embeddings:
            members["head"] = Parameter.of(Kind.VOCABULARY, "lm_head", *shape, split=ROWS)
        members["norm"] = Parameter.norm("norm", c.hidden_size)
        for index, kind in enumerate(c.layer_types):
            members[f"layers_{index}"] = f"layers.{index}.", self.child(self.LAYER, kind=kind)
        if c.mtp:
            members["mtp"] = "mtp.", self.child(self.MTP_HEAD, numerics=FAST)  # no answer depends on its numerics
        if c.vision:
            members["visual"] = "visual.", self.child(VisionTower)
        return members

    def __call__(
        self,
        ids: jax.Array,
        mask: jax.Array | None = None,
        pixel_values: jax.Array | None = None,
        image_grid_thw: ArrayLike | None = None,
        *,
        segment_ids: jax.Array | None = None,
    ) -> jax.Array:
        """Logits f32[B, T, vocab] for token ids i32[B, T].

        Where `mask` [B, T] is false a token is padding. The others get the logits that they would get without it,
        wherever it is, and its own logits are zeros. Neighbours with the same `segment_ids` [B, T] are one document,
        which gets the logits that it would get alone.

        Images are as transformers' processor gives them, with a placeholder in `ids` for each of their tokens.
        `image_grid_thw` sets shapes, so it cannot be traced.
        """

        def logits(model: Transformer, documents: Documents, ids: jax.Array, images: ImageTokens | None) -> jax.Array:
            drafts = int(model.is_initializing() and model.config.mtp)
            return model.logits(documents.restored(model.predict(ids, drafts, images, documents.position)[0]))

        return self._on_documents(logits, ids, mask, segment_ids, pixel_values, image_grid_thw)

    def logprobs(self, *arguments: Any, **keywords: Any) -> jax.Array:
        """f32[B, T - 1]: the log-probability of each of `ids[:, 1:]`, for the arguments of `__call__`. It never holds
        all the logits. Padding, and a document's first token, get 0."""
        return self.outputs(*arguments, **keywords).logprobs

    def outputs(
        self,
        ids: jax.Array,
        mask: jax.Array | None = None,
        pixel_values: jax.Array | None = None,
        image_grid_thw: ArrayLike | None = None,
        *,
        segment_ids: jax.Array | None = None,
        drafts: int = 0,
    ) -> Outputs:
        """All that a loss may need, from one pass over the arguments of `__call__`. The MTP head makes `drafts`."""
        if drafts < 0 or (drafts and not self.config.mtp):
            raise ValueError(
                f"drafts must be 0{' or more' if self.config.mtp else ' without an MTP head'}, not {drafts}"
            )
        outputs = partial(type(self)._outputs, drafts=drafts)
        return self._on_documents(outputs, ids, mask, segment_ids, pixel_values, image_grid_thw)

    def predict(
        self,
        ids: jax.Array,
        drafts: int = 0,
        images: ImageTokens | None = None,
        position: jax.Array | None = None,
        detach: bool = False,
    ) -> list[jax.Array]:
        """Hidden states [B, T, D] of the model, then of each draft. The i-th, at t, predicts token t + 1 + i.

        A draft reads the true tokens before it, so at the last i positions of a document the i-th means nothing.
        `position` is each token's in its document. With `detach`, the drafts' gradients reach only the MTP head.
        """
        length, (rows, shift) = ids.shape[1], images or (None, None)
        position = jnp.broadcast_to(jnp.arange(length), ids.shape) if position is None else position
        padded, position = (jnp.pad(x, ((0, 0), (0, -length % BLOCK))) for x in (ids, position))
        if shift is not None:
            shift = jnp.pad(shift, ((0, 0), (0, -length % BLOCK), (0, 0))).reshape(-1, 3)
        sequences = Sequences.of(self.config, position, shift=shift).replace(ids=padded.ravel())
        embedded = self.embedded(padded.ravel(), rows)
        hidden = [self._through_layers(embedded, None, sequences, range(self.config.num_hidden_layers))[0]]
        drafted, embedded = jax.lax.stop_gradient((hidden[0], embedded)) if detach else (hidden[0], embedded)
        passes: Any = ()
        for ahead in range(drafts):
            following = jnp.roll(embedded, -1 - ahead, axis=0)
            moved = Sequences.of(self.config, position, ahead, shift)
            drafted, passes = self.mtp(following, drafted, passes, moved, None)
            hidden.append(drafted)
        return [sequences.unflatten(x)[:, :length, : self.config.hidden_size] for x in hidden]

    def step(
        self, x: jax.Array, caches: dict[str, Any], batch: ForwardBatch, layers: range
    ) -> tuple[jax.Array, dict[str, Any]]:
        """One step of the engine, from token ids i32[T] to hidden states [T, D]. `caches` has one for each layer kind.

        `layers` may be a segment of the model. What passes from one segment to the next is the residual stream [T, D].
        """
        return self._through_layers(x if layers.start else self.embedded(x, batch.image_rows), caches, batch, layers)

    def draft(
        self, following: jax.Array, hidden: jax.Array, pages: Pages, batch: ForwardBatch, keep: jax.Array | None
    ) -> tuple[jax.Array, Pages]:
        """The MTP head's part of a step. Its pages come after those of the model's own layers."""
        pages = at_layer(pages, self.config.layer_types.count(ATTENTION))
        hidden, pages = self.mtp(self.embedded(following, batch.image_rows), hidden, pages, batch, keep)
        return hidden, pages.replace(layer=None)

    def logits(self, hidden: jax.Array) -> jax.Array:
        """The logits f32[..., vocab], or a device's shard of that. A tied model's head is its embedding."""
        return self.run(head_logits, hidden, getattr(self, "head", self.embed))

    def logits_of(self, hidden: jax.Array, ids: jax.Array) -> jax.Array:
        """The logits f32[T, N] of only some ids, i32[T, N]."""
        logits = (self._rows(getattr(self, "head", self.embed), ids).astype(jnp.float32) * hidden[:, None]).sum(axis=-1)
        return jax.lax.psum(logits, self.axis) if self.is_split else logits

    def embedded(self, ids: jax.Array, image_rows: jax.Array | None = None) -> jax.Array:
        """The embeddings [T, D] of token ids. With `image_rows`, the id -1 - n is row n of those."""
        if image_rows is not None:
            of_images = image_rows[jnp.maximum(-1 - ids, 0)]
            return jnp.where(ids[:, None] < 0, of_images, self.embedded(jnp.maximum(ids, 0)))
        return self.all_reduce(self._rows(self.embed, ids)[None])[0].astype(self.dtype)

    def _on_documents(
        self, function: Callable[..., Any], ids: Any, mask: Any, segment_ids: Any, pixel_values: Any, grids: Any
    ) -> Any:
        """`function(model, documents, ids, images)` on each device's rows. These ids mark the images' tokens."""

        def on_rows(model: Transformer, own_rows: OwnRows, ids: Any, mask: Any, segments: Any, pixels: Any) -> Any:
            documents = Documents.of(ids, mask, segments)
            ids, images = documents.ids, None
            if pixels is not None or grids is not None:
                ids, images = model._encode_images(ids, pixels, grids)
                images = images._replace(shift=own_rows(images.shift))
            elif (vision := model.config.vision) and model.is_initializing():
                patches = jnp.zeros((vision.token_patches, vision.patch_values))
                model.visual(patches, jnp.full(2, vision.spatial_merge_size))
            return function(model, own_rows(documents), own_rows(ids), images)

        return on_each_device(self, on_rows, *checked_inputs(ids, mask, segment_ids), pixel_values)

    def _outputs(self, documents: Documents, ids: jax.Array, images: ImageTokens | None, drafts: int) -> Outputs:
        (hidden, *drafted), sown = self.clone().apply(
            self.variables, ids, drafts, images, documents.position, True, method="predict", mutable="intermediates"
        )
        head, position = getattr(self, "head", self.embed), documents.position.ravel()

        def earlier(x: jax.Array, tokens: int) -> jax.Array:
            """[B T, D]: for each token, the state of so many tokens before it."""
            return jnp.roll(x.reshape(ids.size, -1), tokens, axis=0)

        def by_next_token(x: jax.Array) -> jax.Array:
            return documents.restored(x.reshape(ids.shape))[:, 1:]

        logprobs = jnp.where(position > 0, self.run(token_logprobs, earlier(hidden, 1), head, documents.ids.ravel()), 0)
        mtp_loss = jnp.zeros_like(logprobs)
        if drafts:
            distances = range(2, drafts + 2)  # from each draft's state to the token that it predicts
            states = jnp.stack(list(map(earlier, drafted, distances)), axis=1)
            teacher, frozen_head = jax.lax.stop_gradient((earlier(hidden, 1), head))
            divergence = self.run(draft_divergence, teacher, states, frozen_head)
            mtp_loss = jnp.where(position[:, None] >= jnp.array(distances), divergence, 0).mean(axis=1)

        by_layer = [sown.get("intermediates", {}).get(f"layers_{i}") for i in range(self.config.num_hidden_layers)]
        routed = [x.reshape(len(ids), -1, x.shape[1])[:, : ids.shape[1]] for x in jax.tree.leaves(by_layer)]
        router_logits = tuple(map(documents.restored, routed))
        return Outputs(by_next_token(logprobs), by_next_token(mtp_loss), documents.restored(hidden), router_logits)

    def _encode_images(self, ids: jax.Array, pixel_values: Any, image_grid_thw: Any) -> tuple[jax.Array, ImageTokens]:
        if not (vision := self.config.vision):
            raise ValueError("This model has no vision tower, so it takes no pixel_values")
        grids = image_grids(vision, ids, pixel_values, image_grid_thw)
        each = jnp.split(jnp.asarray(pixel_values), grids.prod(axis=1).cumsum()[:-1])
        rows = [self.visual(patches, jnp.asarray(grid)) for patches, grid in zip(each, grids, strict=True)]
        return place_images(vision, ids, grids, jnp.concatenate(rows))

    def _rows(self, matrix: Weight, ids: jax.Array) -> jax.Array:
        """Gathers rows. One that another device holds is zeros, and one that does not exist is NaN."""
        first, missing = (jax.lax.axis_index(self.axis) * matrix.shape[0], 0) if self.is_split else (0, jnp.nan)
        return matrix.rows(ids - first, missing)

    def _through_layers(
        self, stream: jax.Array, caches: Any, batch: ForwardBatch | Sequences, layers: range
    ) -> tuple[jax.Array, Any]:
        x, residual, types = stream[None], jnp.zeros_like(stream), self.config.layer_types
        for index in layers:
            layer, kind = getattr(self, f"layers_{index}"), types[index]
            if caches is None:
                x, residual, _ = layer.traced_once(x, residual, (), batch)
                x, residual = x[:0], x.sum(axis=0) + residual  # so that the next layer's gradient keeps one array
                continue
            x, residual, cache = layer.traced_once(
                x, residual, at_layer(caches[kind], types[:index].count(kind)), batch
            )
            caches = caches | {kind: cache.replace(layer=None)}
        hidden, stream = self.run(add_norm, x, residual, self.norm, eps=self.config.rms_norm_eps, fp8=False)
        return hidden.values if layers.stop == len(types) else stream, caches


def at_layer(cache: Any, index: int) -> Any:
    return cache.replace(layer=jnp.array([index], jnp.int32))
