"""Where each row's tokens lie in a step's buffer: the host's table and the device's progress, put together."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax

from jgdn.common.sizes import round_up
from jgdn.common.table import DECODE, PREFILL, ROW, Bucket, Table
from jgdn.device.cache import Cache, CacheLayout, Progress
from jgdn.model.batch import ForwardBatch
from jgdn.pallas import tree
from jgdn.pallas.rows import DecodeRows, PrefillRows
from jgdn.pallas.tree import TreeRows

Rows = Any  # the fields of `table.ROW`, each an array over R


@jax.tree_util.register_pytree_node_class
class _Rows(SimpleNamespace):
    def tree_flatten(self) -> tuple[Any, tuple[str, ...]]:
        return vars(self).values(), tuple(vars(self))

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], fields: Any) -> "_Rows":
        return cls(**dict(zip(names, fields, strict=True)))


class Verified(NamedTuple):
    """What the model's forward pass gives."""

    hidden: Any  # [T, D]
    logits: Any  # f32[R, W, vocab]
    finite: Any  # bool[R, W]  whether all of those were finite, before any penalty or grammar
    words: Any  # i32[R, words in a row]  the table's rows, for the sampler


def read_rows(words: jax.Array) -> Rows:
    """From i32[R, words in a row]."""
    rows = _Rows()
    for name, (kind, offset, *_) in dict(ROW.fields or {}).items():
        field = words[:, offset // 4 : (offset + kind.itemsize) // 4].reshape(-1, *kind.shape)
        setattr(rows, name, lax.bitcast_convert_type(field, kind.base))
    return rows


def progress_of(rows: Rows, progress: Progress, bucket: Bucket) -> Progress:
    """By row. A prefill row looks as if it had just drawn its chunk's last token.

    The drafts may come from a step in another bucket. This one takes the leading nodes that fit its shape.
    """
    own, decodes, width = jax.tree.map(lambda x: x[rows.slot], progress), rows.kind == DECODE, bucket.width
    ancestors, chain = own.ancestors[:, :width], jnp.tile(tree.chain(width), (len(decodes), 1))
    fitting = width if bucket.is_tree else leading(ancestors == chain)
    count = jnp.where(decodes, jnp.minimum(own.count, fitting), rows.samples)
    is_drafted = decodes[:, None] & (jnp.arange(width) < count[:, None])
    return Progress(
        position=jnp.where(decodes, own.position, rows.position + rows.length - 1),
        pending=jnp.where(decodes, own.pending, 0),
        count=count,
        tokens=own.tokens[:, :width],
        ancestors=jnp.where(is_drafted, ancestors, chain) if bucket.is_tree else chain,
    )


def draw_positions(before: Progress) -> jax.Array:
    """i32[R, W]: the position in its request of the token drawn after each node."""
    return before.position[:, None] + 1 + tree.depths(before.ancestors)


def drafts_before(before: Progress) -> jax.Array:
    """i32[R, W, depth]: the drafts that the token drawn after each node would follow, and then -1s."""
    nodes = tree.paths(before.ancestors)[..., 1:]
    return jnp.where(nodes >= 0, tree.of_nodes(before.tokens, nodes), -1)


def leading(flags: jax.Array) -> jax.Array:
    """i32[R]: how many of each row's flags are true before the first that is not."""
    return jnp.pad(flags, ((0, 0), (0, 1))).argmin(axis=1).astype(jnp.int32)


def last_accepted(values: jax.Array, accepted: jax.Array) -> jax.Array:
    """Of each row's values [R, W], the last of the first `accepted`."""
    return jnp.take_along_axis(values, jnp.maximum(accepted - 1, 0)[:, None], axis=1)[:, 0]


class Packed(struct.PyTreeNode):
    """One step's inputs, unpacked on the device."""

    layout: CacheLayout = struct.field(pytree_node=False)
    bucket: Bucket = struct.field(pytree_node=False)
    words: jax.Array  # i32[R, words in a row]
    rows: Rows
    before: Progress  # by row, as the step begins
    still_pending: jax.Array  # i32[R]  after the step, not counting a decode row's new tokens
    prompt: jax.Array  # i32[T]  prompt tokens, at their places in the buffer
    following: jax.Array  # i32[T]  the token after each, where the prompt has one
    shifts: tuple[jax.Array, ...]  # of rotary positions, as `ForwardBatch.of` takes them
    batch: ForwardBatch

    @classmethod
    @partial(jax.jit, static_argnums=(0, 1, 2), inline=True)  # a bucket's programs share one trace
    def of(cls, layout: CacheLayout, bucket: Bucket, cache: Cache, table: jax.Array, tables: jax.Array) -> "Packed":
        words, prompt, following, owner, snapshot, shift = jnp.split(table, Table.cuts(bucket))
        config, words = layout.config, words.reshape(bucket.rows, -1)
        rows = read_rows(words)
        before, slot = progress_of(rows, cache.progress, bucket), jnp.where(rows.kind == DECODE, rows.slot, -1)
        none, nodes = jnp.zeros_like(slot), TreeRows(before.position, before.ancestors) if bucket.is_tree else None
        decode = DecodeRows(slot, before.position, before.count, before.pending, none, bucket.width, nodes)
        folding = (kind.fold(cache.layers[name], decode) for name, kind in layout.kinds.items())
        fold, still_pending = next(filter(None, folding), (none, none))
        decode = decode.replace(fold=fold.astype(jnp.int32))
        prefill = PrefillRows(rows.start, rows.length, rows.position, rows.source, rows.slot, owner, snapshot)
        shifts = (rows.shift, shift.reshape(-1, 3)) if config.vision else ()
        batch = ForwardBatch.of(config, bucket.tokens, decode, prefill if bucket.prefill else None, tables, *shifts)
        batch = batch.replace(image_rows=cache.image_rows if bucket.prefill else None)
        return cls(layout, bucket, words, rows, before, still_pending, prompt, following, shifts, batch)

    @property
    def tokens(self) -> jax.Array:
        """The buffer i32[T]."""
        return self._over(self.prompt, self.before.tokens)

    @property
    def places(self) -> jax.Array:
        """i32[R, W]: the tokens of the buffer that each row draws after. For a prefill row, its last."""
        places = jnp.arange(self.bucket.rows * self.bucket.width).reshape(self.bucket.rows, -1)
        return jnp.where(
            (self.rows.kind == PREFILL)[:, None], (self.rows.start + self.rows.length - 1)[:, None], places
        )

    def next_tokens(self, drawn: jax.Array) -> jax.Array:
        """i32[T]: the token after each of the buffer's, given those drawn i32[R, W]."""
        following = self.following
        if self.bucket.prefill:
            ends_prompt = (self.rows.kind == PREFILL) & (self.rows.samples > 0)
            place = jnp.where(ends_prompt, self.places[:, 0], self.bucket.tokens)
            following = following.at[place].set(drawn[:, 0], mode="drop")
        return self._over(following, drawn)

    def along(self, path: jax.Array, hidden: jax.Array) -> tuple["Packed", jax.Array]:
        """The step, and its hidden states [T, D], as if each decode row had been the chain of its nodes i32[R, W]."""
        old, (count, width), tokens = self.batch, path.shape, self.bucket.tokens
        chain = TreeRows(self.before.position, jnp.tile(tree.chain(width), (count, 1)))  # runs on the same kernels
        decode = old.decode.replace(tree=chain)
        batch = ForwardBatch.of(self.layout.config, tokens, decode, old.prefill, old.tables, *self.shifts)
        source = self._over(jnp.arange(tokens), path + width * jnp.arange(count)[:, None])
        return replace(self, batch=batch.replace(image_rows=old.image_rows)), hidden[source]

    def drafting(self, position: jax.Array, width: int, wanted: jax.Array, nodes: TreeRows | None) -> ForwardBatch:
        """A batch of `width` tokens, cached from `position` on, for each row that wants them."""
        slot, count = jnp.where(wanted, self.rows.slot, -1), wanted * width
        rows, tokens = DecodeRows(slot, position, count, 0 * count, 0 * count, width, nodes), len(slot) * width
        return ForwardBatch.of(self.layout.config, round_up(tokens, 8), rows, None, self.batch.tables, *self.shifts[:1])

    def _over(self, prompt: jax.Array, decoded: jax.Array) -> jax.Array:
        """Lays decode rows' tokens i32[R, W] over prompt tokens that are already in their places."""

        def spread(values: jax.Array) -> jax.Array:
            return jnp.pad(values.reshape(-1), (0, self.bucket.tokens - values.size))

        decoding = spread(jnp.repeat(self.rows.kind == DECODE, self.bucket.width))
        return jnp.where(decoding, spread(decoded), prompt if self.bucket.prefill else 0)


def in_eights(x: jax.Array) -> jax.Array:
    """Pads the first axis to what the kernels take."""
    return jnp.pad(x, [(0, -len(x) % 8)] + [(0, 0)] * (x.ndim - 1))
