"""Train the built-in model and its MTP head for a fixed time, and write them in the Hugging Face layout.

python -m scripts.demo.corpus corpus.npz
python -m scripts.train_demo corpus.npz jgdn/demo
"""

import argparse
import time
from pathlib import Path

import jax
import numpy as np

from scripts.demo import learning
from scripts.demo.corpus import Corpus
from scripts.demo.export import write_checkpoint

WARMUP_STEPS = 100
DECAY_FRACTION = 0.7  # the rate falls linearly to zero over this last part of the time
REPORTS = 10
HELD_OUT_BATCHES = 4


class Trainer:
    """The training loop. It compiles on creation, so that all of the time given to `train` goes to training."""

    def __init__(self, corpus: Corpus, rows: int, length: int) -> None:
        self.corpus, self.shape = corpus, (rows, length)
        self.rng = np.random.default_rng(0)
        self.weights = learning.initial_weights()
        self.state = jax.jit(learning.OPTIMISER.init)(self.weights)
        tokens = np.zeros(self.shape, np.int32)
        step = jax.jit(learning.step, donate_argnums=(0, 1)).lower(self.weights, self.state, tokens, np.float32(0))
        self._step, self._evaluate = step.compile(), jax.jit(learning.evaluate).lower(self.weights, tokens).compile()

    def train(self, seconds: float, destination: Path) -> None:
        """Trains for this long, on a schedule that follows the clock. It saves with each report."""
        start = time.monotonic()
        losses: list[jax.Array] = []
        steps = 0
        for report in range(1, REPORTS + 1):
            while (progress := (time.monotonic() - start) / seconds) < report / REPORTS:
                steps += 1
                rate = np.float32(min(steps / WARMUP_STEPS, 1, (1 - progress) / DECAY_FRACTION))
                tokens = self.corpus.batch(self.rng, *self.shape)
                self.weights, self.state, loss = self._step(self.weights, self.state, tokens, rate)
                losses.append(loss)
                losses[max(0, len(losses) - 3)].block_until_ready()  # the host stays two steps ahead, no more
            if losses:
                write_checkpoint(destination, self.weights, self.corpus.tokenizer)
                values = np.array(jax.device_get(losses))
                held_out, agreement = self.evaluate()
                print(
                    f"{progress:4.0%}  step {steps}  {steps * tokens.size / 1e6:.1f}M tokens  "
                    f"loss {np.nanmean(values):.3f}  skipped {np.isnan(values).sum()}  held-out {held_out:.3f}  "
                    f"drafts agree {' '.join(f'{rate:.2f}' for rate in agreement)}",
                    flush=True,
                )
                losses.clear()

    def evaluate(self) -> tuple[float, np.ndarray]:
        """Held-out loss, and teacher-forced agreement with the target by draft position."""
        batches = np.resize(self.corpus.held_out.astype(np.int32), (HELD_OUT_BATCHES, *self.shape))
        losses, agreement = zip(*jax.device_get([self._evaluate(self.weights, b) for b in batches]), strict=True)
        return float(np.mean(losses)), np.mean(agreement, axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("destination", type=Path)
    parser.add_argument("--seconds", type=float, default=75, help="time to train for")
    parser.add_argument("--rows", type=int, default=32, help="sequences in a batch")
    parser.add_argument("--length", type=int, default=1024, help="tokens in each")
    args = parser.parse_args()
    Trainer(Corpus.load(args.corpus), args.rows, args.length).train(args.seconds, args.destination)


if __name__ == "__main__":
    main()
