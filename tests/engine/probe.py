"""An engine that records the logits of its real steps. For one request at a time, without prefix hits."""

import jax
import numpy as np

from jgdn.device.packing import Packed
from jgdn.device.step import Step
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


class Recording(Step):
    def forward(self, bucket, cache, table, tables, *rest):
        batch = Packed.of(self.model.config, bucket, cache, table, tables).batch
        cache, verified = super().forward(bucket, cache, table, tables, *rest)
        first = (batch.prefill if bucket.prefill else batch.decode).position[0]
        jax.debug.callback(record_target, self.logits(verified.hidden), batch.live, first)
        return cache, verified

    def choose(self, hidden, rows, position):
        token = super().choose(hidden, rows, position)
        jax.debug.callback(record_choice, self.logits(hidden)[0], token[0], position[0], ordered=True)
        return token

    def finish(self, *arguments):
        cache, result = super().finish(*arguments)
        jax.debug.callback(record_drafts, cache.progress.position[0], cache.progress.count[0], ordered=True)
        return cache, result


class Probe(Engine):
    _step_type = Recording

    def __init__(self, model, **options):
        super().__init__(model, **{"max_num_seqs": 1, "enable_prefix_caching": False, "warmup": False, **options})

    def run(self, prompt, **sampling):
        """The completion; logits [prompt + output - 1, vocab]; and, by the index of the last token known, the drafts
        made after it with their logits under the whole head."""
        TARGET.clear(), DRAFTS.clear()
        completion = self.generate(prompt, **sampling)
        jax.effects_barrier()
        read = completion.usage.prompt_tokens + len(completion.token_ids) - 1
        return completion, np.stack([TARGET[i] for i in range(read)]), dict(DRAFTS)
