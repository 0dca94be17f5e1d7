"""The default drafter: the checkpoint's own multi-token prediction (MTP) head, and for a tree also prompt lookup.

The head makes one pass for each level of drafts. For a tree that is a beam search, as in EAGLE-2: a pass runs on the
likeliest nodes of the last level, and each of them offers a few children. A chain is a beam of one with one child.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jgdn.common.sizes import MAX_ACCEPTED
from jgdn.common.table import Bucket
from jgdn.device import draft_head, lookup, sampling
from jgdn.device.cache import Cache, Penalties
from jgdn.device.candidates import Candidates, best_tree, name_part, with_branch
from jgdn.device.drafter import Drafter, Drafts, Outcome
from jgdn.device.packing import Rows, in_eights, last_accepted
from jgdn.device.sharded import Params, ShardedModel, on_shards
from jgdn.model.sharding import AXIS
from jgdn.pallas.tree import TreeRows
from jgdn.pallas.weights import DraftHead

BEAM, CHILDREN = 4, 4  # of a tree, at most


class Beam(NamedTuple):
    """The nodes that a pass runs on. Each array starts [R, B]."""

    path: jax.Array  # i32[R, B, passes]  the drafts that lead to it, its own the last, and then -1s
    name: jax.Array
    chance: jax.Array
    visible: jax.Array  # a bit for itself and each ancestor, among the nodes that the head has cached


def beam_shape(bucket: Bucket) -> tuple[int, int]:
    """The nodes in a pass, and the children of each. The head caches them all, where the next step's row will be."""
    if not bucket.is_tree:
        return 1, 1
    return min(BEAM, (bucket.width - 2) // max(bucket.passes - 1, 1)), CHILDREN


@dataclass(frozen=True)
class MTPDrafter(Drafter):
    vocab_size: int | None = None  # it drafts only from so many leading tokens, and the special ones

    USES_MTP = True
    ATTENTION_LAYERS = 1
    MAKES_TREES = True

    def derive_weights(self, params: Params, devices: int) -> DraftHead:
        head = params["head" if "head" in params else "embed"]
        ids = draft_head.draftable(head.shape[0], self.vocab_size, devices)
        gain = 1 + params["mtp"].get("mixer", params["mtp"])["norm"]
        if len(gain) > head.shape[1]:  # a norm for each residual stream, whose results are averaged
            gain = gain.reshape(-1, head.shape[1]).mean(axis=0)
        return draft_head.build(head, gain, ids)

    def weight_specs(self, weights: DraftHead) -> DraftHead:
        return draft_head.SPECS

    def propose(self, model: ShardedModel, weights: Any, outcome: Outcome, cache: Cache) -> tuple[Drafts, Cache]:
        """The first pass runs on all of the step's tokens with the model's own hidden states, which overwrites what the
        last step's drafts cached."""
        step, hidden, drawn, accepted, after = outcome
        bucket, specs = step.bucket, step.layout.specs.pages
        mtp = model.method("draft", (P(), P(), specs, P(), P()), (P(), specs))
        last = in_eights(last_accepted(step.places, accepted))
        hidden, pages = mtp(step.next_tokens(drawn), hidden, cache.pages, step.batch, last)
        if not bucket.passes:
            return Drafts(drawn[:, :0]), cache.with_pages(pages)

        size, children = beam_shape(bucket)
        lane, shape = jnp.arange(size), (bucket.rows, size)
        rows = step.rows if size == 1 else jax.tree.map(lambda x: jnp.repeat(x, size, axis=0), step.rows)

        def grow(beam: Beam, hidden: jax.Array, depth: Any) -> tuple[Beam, jax.Array, Candidates]:
            """From the head's outputs for the beam's nodes: the likeliest of their children as the next beam, the
            outputs for its parents, and all the children. The outputs are [R × B, D], padded for the kernels."""
            position, earlier = jnp.repeat(after.position + depth, size), _flat(beam.path)
            offered = self.sample(model, weights, hidden, rows, position, earlier, cache.penalties, children)
            token, chance = (x.reshape(bucket.rows, -1) for x in offered)
            parent, reached = (jnp.repeat(x, children, axis=1) for x in (beam.name, beam.chance))
            level = Candidates(token, parent + name_part(token, depth), parent, reached * chance)
            best = sampling.top_k_by_rank(level.chance, size)[1]
            beam, own = _pick(beam, best // children), _pick(level, best)
            path = jnp.where(jnp.arange(1, bucket.passes + 1) == depth, own.token[..., None], beam.path)
            if size > 1:
                hidden = hidden[in_eights(_flat(best // children + size * jnp.arange(bucket.rows)[:, None]))]
            return beam._replace(path=path, name=own.name, chance=own.chance), hidden, level

        def one_more(carry: tuple[Beam, jax.Array, Any], depth: jax.Array) -> tuple[Any, Candidates]:
            (beam, hidden, pages), first = carry, 1 + (depth - 1) * size  # the first node of this pass
            tree = TreeRows(after.position - 1, beam.visible) if size > 1 else None
            batch = step.drafting(after.position - 1 + first, size, first + size < after.count, tree)
            hidden, pages = mtp(in_eights(_flat(beam.path[..., depth - 1])), hidden, pages, batch, None)
            beam, hidden, level = grow(beam._replace(visible=beam.visible | (1 << (first + lane))), hidden, depth + 1)
            return (beam, hidden, pages), level

        root = Beam(
            path=jnp.full((*shape, bucket.passes), -1),
            name=jnp.zeros(shape, jnp.uint32),
            chance=jnp.broadcast_to(lane == 0, shape).astype(jnp.float32),
            visible=jnp.ones(shape, jnp.int32),
        )
        hidden = hidden if size == 1 else in_eights(jnp.repeat(hidden[: bucket.rows], size, axis=0))
        beam, hidden, top = grow(root, hidden, 1)
        unroll = model.module.kernels.card is not None  # a loop would break the CUDA graph in pieces
        (beam, _, pages), levels = lax.scan(
            one_more, (beam, hidden, pages), jnp.arange(1, bucket.passes), unroll=unroll
        )
        if not bucket.is_tree:
            return Drafts(beam.path[:, 0]), cache.with_pages(pages)
        found = jax.tree.map(lambda first, rest: jnp.concatenate([first, *rest], axis=1), top, levels)
        found = with_branch(found, *self.look_up(cache.history[step.rows.slot], after.position))
        return best_tree(found, bucket.width - 1), cache.with_pages(pages)

    def sample(
        self,
        model: ShardedModel,
        head: DraftHead,
        hidden: jax.Array,
        rows: Rows,
        position: jax.Array,
        earlier: jax.Array,
        penalties: Penalties,
        count: int,
    ) -> tuple[jax.Array, jax.Array]:
        """The `count` likeliest drafts i32[N, count] after the `earlier` ones, and their chances. They are drawn with
        the noise, penalties and filters that the model's own draw at `position` will have."""
        hidden = hidden[:, : model.module.config.hidden_size]

        def finalists(head: DraftHead, hidden: jax.Array, rows: Rows, position: jax.Array) -> jax.Array:
            stripes = draft_head.STRIPES // model.mesh.size
            own = draft_head.finalists(model.module.kernels, head, hidden, rows, position, stripes)
            return lax.all_gather(own, AXIS, axis=1, tiled=True)

        ids = on_shards(model.mesh, finalists, (draft_head.SPECS, P(), P(), P()), P())(head, hidden, rows, position)
        logits = model.method("logits_of", (P(), P()), P())(hidden[: len(ids)], ids)
        seen, bias = (table[rows.slot[:, None], ids] for table in (penalties.seen, penalties.bias))
        seen += 2 * (ids[..., None] == earlier[:, None]).sum(axis=-1)
        return draft_head.draw(sampling.apply_penalties(logits, seen, bias, rows), ids, rows, position, count)

    def look_up(self, history: jax.Array, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        return lookup.continuation(history, position, MAX_ACCEPTED - 1)


def _flat(x: jax.Array) -> jax.Array:
    return x.reshape(-1, *x.shape[2:])


def _pick(arrays: Any, index: jax.Array) -> Any:
    """Entries i32[R, B] of each array's second axis. A chain has no choice to make, and pays for none."""
    row = jnp.arange(len(index))[:, None]
    return jax.tree.map(lambda x: x if x.shape[1] == 1 else x[row, index], arrays)
