"""A drafter is one class: this one has weights of its own, no MTP head, and proposes only some of the time."""

from dataclasses import dataclass

import jax.numpy as jnp

from jgdn.device.drafter import Drafter, Drafts
from tests.engine.conftest import start


@dataclass(frozen=True)
class Repeats(Drafter):
    """After an even token it proposes that token again, twice."""

    def derive_weights(self, params, devices):
        ids = jnp.arange(len(params["embed"]))
        return jnp.where(ids % 2 == 0, ids, -1)

    def propose(self, model, weights, outcome, cache):
        drafts = jnp.arange(outcome.step.bucket.width - 1)
        return Drafts(jnp.where(drafts < 2, weights[outcome.progress.tokens], -1)), cache


def test_another_drafter_changes_the_steps_and_no_token(tiny, solo):
    with start(tiny, drafter=Repeats(), num_speculative_tokens=4, max_num_seqs=1) as engine:
        assert "mtp" not in engine._loop.runner.params
        for token, steps, accepted in [(6, 11, 20), (7, 31, 0)]:
            usage = engine.generate([1], temperature=0, max_tokens=31, logit_bias={token: 100}).usage
            assert (usage.steps, usage.accepted_drafts, usage.rejected_drafts) == (steps, accepted, 0)
        sampling = {"seed": 0, "max_tokens": 60, "logit_bias": {6: 100, 7: 100, 8: 100}}
        reply = engine.generate([1], **sampling)
        assert reply.token_ids == solo.generate([1], **sampling).token_ids
        assert reply.usage.accepted_drafts and reply.usage.rejected_drafts
