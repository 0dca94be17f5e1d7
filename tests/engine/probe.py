"""An engine that records the logits of its real steps. For one request at a time, without prefix hits."""

from unittest import mock

import jax
import numpy as np

from jgdn.device.drafter import Drafter
from jgdn.device.mtp_drafter import MTPDrafter
from jgdn.engine import fit
from jgdn.engine.engine import Engine

TARGET, CHOSEN, DRAFTS = {}, {}, {}


def record_target(logits, live, first):
    TARGET.update(enumerate(np.asarray(logits)[np.asarray(live)], int(first)))


def record_choice(logits, token, position):
    CHOSEN[int(position)] = int(token), np.asarray(logits)


def record_drafts(position, count):
    if count > 1:
        tokens, logits = zip(*(CHOSEN[int(position) + ahead] for ahead in range(1, count)), strict=True)
        DRAFTS[int(position)] = np.array(tokens), np.stack(logits)


class Recording(Drafter):
    def propose(self, model, weights, outcome, cache):
        batch, after = outcome.step.batch, outcome.progress
        first = (batch.prefill or batch.decode).position[0]
        jax.debug.callback(record_target, model.logits(outcome.hidden), batch.live, first)
        proposed = super().propose(model, weights, outcome, cache)
        jax.debug.callback(record_drafts, after.position[0], after.count[0], ordered=True)
        return proposed


class RecordingMTP(Recording, MTPDrafter):
    def sample(self, model, head, hidden, rows, position, *rest):
        token, chance = super().sample(model, head, hidden, rows, position, *rest)
        jax.debug.callback(record_choice, model.logits(hidden)[0], token[0, 0], position[0], ordered=True)
        return token, chance


class Probe(Engine):
    def __init__(self, model, **options):
        options = {"max_num_seqs": 1, "enable_prefix_caching": False, "warmup": False, **options}
        options.setdefault("num_speculative_tokens", 8)  # a chain
        with mock.patch.object(fit, "Drafter", Recording):  # what an engine takes when it makes no drafts
            super().__init__(model, drafter=RecordingMTP(), **options)

    def run(self, prompt, **sampling):
        """The completion; logits [prompt + output - 1, vocab]; and, by the index of the last token known, the drafts
        made after it with their logits under the whole head."""
        TARGET.clear(), DRAFTS.clear()
        completion = self.generate(prompt, **sampling)
        jax.effects_barrier()
        read = completion.usage.prompt_tokens + len(completion.token_ids) - 1
        return completion, np.stack([TARGET[i] for i in range(read)]), dict(DRAFTS)
