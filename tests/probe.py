"""An engine that records the logits of its real steps. For one request at a time, without prefix hits."""

from dataclasses import dataclass

import jax
import numpy as np

from jgdn.device.step import Step, project
from jgdn.engine.engine import Engine


class Probe(Engine):
    def __init__(self, model, **options):
        target, drafts = {}, {}
        self._target, self._drafts = target, drafts

        def record_target(logits, live, first):
            target.update(enumerate(np.asarray(logits)[np.asarray(live)], int(first)))

        def record_drafts(logits, tokens, position, count):
            if count > 1:
                drafts[int(position)] = np.asarray(tokens)[: count - 1], np.asarray(logits)[: count - 1]

        @dataclass(frozen=True)
        class Recording(Step):
            def forward(self, bucket, params, layers, progress, table, pages):
                outputs = super().forward(bucket, params, layers, progress, table, pages)
                batch = self.unpack(bucket, progress, table, pages)[-1]
                first = (batch.prefill if bucket.prefill else batch.decode).position[0]
                jax.debug.callback(record_target, project(params, outputs[1].hidden), batch.live, first)
                return outputs

            def draft(self, params, head, cache, rows, position, count, *inputs):
                tokens, cache, hidden = super().draft(params, head, cache, rows, position, count, *inputs)
                jax.debug.callback(record_drafts, project(params, hidden[:, 0]), tokens[0], position[0], count[0])
                return tokens, cache, hidden

        self._step_type = Recording
        super().__init__(model, **{"max_num_seqs": 1, "enable_prefix_caching": False, "warmup": False, **options})

    def run(self, prompt, **sampling):
        """The completion; logits [prompt + output - 1, vocab]; and, by the index of the last token known, the drafts
        made after it with their logits under the whole head."""
        self._target.clear()
        self._drafts.clear()
        completion = self.generate(prompt, **sampling)
        jax.effects_barrier()
        read = completion.usage.prompt_tokens + len(completion.token_ids) - 1
        return completion, np.stack([self._target[i] for i in range(read)]), dict(self._drafts)
