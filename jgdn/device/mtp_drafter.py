"""The default drafter: a chain from the checkpoint's own multi-token prediction (MTP) head."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jgdn.device import draft_head, sampling
from jgdn.device.cache import Cache, Penalties
from jgdn.device.draft_head import DraftHead
from jgdn.device.drafter import Drafter, Outcome
from jgdn.device.packing import Rows, in_eights, last_accepted
from jgdn.device.sharded import Params, ShardedModel, on_shards
from jgdn.model.attention import GatedAttention
from jgdn.model.sharding import AXIS


@dataclass(frozen=True)
class MTPDrafter(Drafter):
    vocab_size: int | None = None  # it drafts only from so many leading tokens, and the special ones

    USES_MTP = True
    ATTENTION_LAYERS = 1

    def derive_weights(self, params: Params, devices: int) -> DraftHead:
        head = params["head" if "head" in params else "embed"]
        ids = draft_head.draftable(head.shape[0], self.vocab_size, devices)
        return draft_head.build(head, 1 + params["mtp"]["norm"], ids)

    def weight_specs(self, weights: DraftHead) -> DraftHead:
        return draft_head.SPECS

    def propose(self, model: ShardedModel, weights: Any, outcome: Outcome, cache: Cache) -> tuple[jax.Array, Cache]:
        """The first pass runs on all of the step's tokens with the model's own hidden states, which overwrites what the
        last step's drafts cached. Each later pass runs on one draft."""
        step, hidden, drawn, accepted, after = outcome
        pages, drafts = GatedAttention.CACHE_SPECS, jnp.full_like(drawn[:, 1:], -1)
        mtp = model.method("draft", (P(), P(), pages, P(), P()), (P(), pages))
        last = in_eights(last_accepted(step.places, accepted))
        hidden, pages = mtp(step.next_tokens(drawn), hidden, cache.pages, step.batch, last)
        if not drafts.size:
            return drafts, cache.with_pages(pages)

        def add_draft(hidden: jax.Array, drafts: jax.Array, index: Any) -> tuple[jax.Array, jax.Array]:
            token = self.sample(model, weights, hidden, step.rows, after.position + 1 + index, drafts, cache.penalties)
            return token, jnp.where(jnp.arange(drafts.shape[1]) == index, token[:, None], drafts)

        def one_more(carry: tuple[Any, ...], index: jax.Array) -> tuple[tuple[Any, ...], None]:
            token, drafts, hidden, pages = carry
            batch = step.one_each(after.position + index - 1, wanted=index + 1 < after.count)
            hidden, pages = mtp(in_eights(token), hidden, pages, batch, None)
            return (*add_draft(hidden, drafts, index), hidden, pages), None

        unroll = model.module.kernels.card is not None  # a loop would break the CUDA graph in pieces
        first = *add_draft(hidden, drafts, 0), hidden, pages
        (_, drafts, _, pages), _ = lax.scan(one_more, first, jnp.arange(1, drafts.shape[1]), unroll=unroll)
        return drafts, cache.with_pages(pages)

    def sample(
        self,
        model: ShardedModel,
        head: DraftHead,
        hidden: jax.Array,
        rows: Rows,
        position: jax.Array,
        earlier: jax.Array,
        penalties: Penalties,
    ) -> jax.Array:
        """i32[R]: the draft after the `earlier` ones, drawn with the noise, penalties and filters that the model's own
        draw at `position` will have."""
        count = len(position)
        score = partial(draft_head.approximate_logits, model.module.kernels, rows=count)
        rough = on_shards(model.mesh, score, (P(), draft_head.SPECS), P(None, AXIS))(hidden, head)
        ids = draft_head.finalists(rough, head.ids, rows, position)
        logits = model.method("logits_of", (P(), P()), P())(hidden[:count], ids)
        seen, bias = (table[rows.slot[:, None], ids] for table in (penalties.seen, penalties.bias))
        seen += 2 * (ids[..., None] == earlier[:, None]).sum(axis=-1)
        return draft_head.draw(sampling.apply_penalties(logits, seen, bias, rows), ids, rows, position)
