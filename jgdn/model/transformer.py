"""The whole model: the embedding, the layers, the output head, the MTP head and the vision tower."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from numpy.typing import ArrayLike

from jgdn.common.sizes import BLOCK
from jgdn.model.batch import ForwardBatch, Sequences
from jgdn.model.config import ATTENTION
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
from jgdn.pallas.weights import Weight


class Transformer(Part):
    @nn.nowrap
    def describe(self) -> Members:
        """The largest come first, so that they load while the devices have room to spare."""
        c, shape = self.config, (self.config.vocab_size, self.config.hidden_size)
        members: Members = {"embed": Parameter.of(Kind.VOCABULARY, "embed_tokens", *shape, split=ROWS, gain=0.8)}
        if not c.tie_word_embeddings:
            members["head"] = Parameter.of(Kind.VOCABULARY, "lm_head", *shape, split=ROWS)
        members["norm"] = Parameter.norm("norm", c.hidden_size)
        for index, kind in enumerate(c.layer_types):
            members[f"layers_{index}"] = f"layers.{index}.", self.child(Layer, kind=kind)
        if c.mtp:
            members["mtp"] = "mtp.", self.child(MTPHead, numerics=FAST)  # no answer depends on a draft's numerics
        if c.vision:
            members["visual"] = "visual.", self.child(VisionTower)
        return members

    def __call__(
        self,
        ids: jax.Array,
        mask: jax.Array | None = None,
        pixel_values: jax.Array | None = None,
        image_grid_thw: ArrayLike | None = None,
    ) -> jax.Array:
        """Logits f32[B, T, vocab] for token ids i32[B, T].

        Where `mask` [B, T] is false a token is padding. The others get the logits that they would get without it,
        wherever it is, and its own logits are zeros.

        Images are as transformers' processor gives them, with a placeholder in `ids` for each of their tokens.
        `image_grid_thw` sets shapes, so it cannot be traced.
        """
        ids = jnp.asarray(ids)
        if ids.ndim != 2 or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise ValueError(f"ids must be integers of the shape [batch, tokens], not {ids.dtype}{list(ids.shape)}")
        real = jnp.ones(ids.shape, bool) if mask is None else jnp.asarray(mask, bool)
        if real.shape != ids.shape:
            raise ValueError(f"mask must have the shape of ids, {list(ids.shape)}, not {list(real.shape)}")
        order = jnp.argsort(~real, axis=1, stable=True)  # padding goes to the end, where no token can see it
        ids = jnp.take_along_axis(jnp.where(real, ids, 0), order, axis=1)
        images = None
        if pixel_values is not None or image_grid_thw is not None:
            ids, images = self._encode_images(ids, pixel_values, image_grid_thw)
        elif (vision := self.config.vision) and self.is_initializing():
            patches = jnp.zeros((vision.token_patches, vision.patch_values))
            self.visual(patches, jnp.full(2, vision.spatial_merge_size))
        hidden = self.predict(ids, int(self.is_initializing() and self.config.mtp), images)[0]
        hidden = jnp.take_along_axis(hidden, order.argsort(axis=1)[..., None], axis=1)
        return self.logits(jnp.where(real[..., None], hidden, 0))

    def predict(self, ids: jax.Array, drafts: int = 0, images: ImageTokens | None = None) -> list[jax.Array]:
        """Hidden states [B, T, D] of the model, then of each draft. The i-th, at t, predicts token t + 1 + i.

        A draft reads the true tokens before it, so the last i positions of the i-th mean nothing.
        """
        length, padded = ids.shape[1], jnp.pad(ids, ((0, 0), (0, -ids.shape[1] % BLOCK)))
        rows, shift = images or (None, None)
        if shift is not None:
            shift = jnp.pad(shift, ((0, 0), (0, -length % BLOCK), (0, 0))).reshape(-1, 3)
        sequences = Sequences.of(self.config, len(padded), padded.shape[1], shift=shift)
        embedded = self.embedded(padded.ravel(), rows)
        hidden = [self._through_layers(embedded, None, sequences, range(self.config.num_hidden_layers))[0]]
        passes: Any = ()
        for ahead in range(drafts):
            following = self.embedded(jnp.roll(padded, -1 - ahead, axis=1).ravel(), rows)
            moved = Sequences.of(self.config, len(padded), padded.shape[1], first_position=ahead, shift=shift)
            drafted, passes = self.mtp(following, hidden[-1], passes, moved, None)
            hidden.append(drafted)
        return [sequences.unflatten(x)[:, :length] for x in hidden]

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
        pages = _at_layer(pages, self.config.layer_types.count(ATTENTION))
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
                continue
            x, residual, cache = layer.traced_once(
                x, residual, _at_layer(caches[kind], types[:index].count(kind)), batch
            )
            caches = caches | {kind: cache.replace(layer=None)}
        hidden, stream = self.run(add_norm, x, residual, self.norm, eps=self.config.rms_norm_eps, fp8=False)
        return hidden.values if layers.stop == len(types) else stream, caches


def _at_layer(cache: Any, index: int) -> Any:
    return cache.replace(layer=jnp.array([index], jnp.int32))
