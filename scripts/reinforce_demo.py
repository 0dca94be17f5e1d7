"""Teaches `demo` to write numbers, by rewarding its own samples: the loop of reinforcement learning, in small.

python -m scripts.reinforce_demo [--rounds 8]
"""

import argparse
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jgdn

PROMPT, SAMPLES, LENGTH = "    result = ", 16, 12
POLICY = {"temperature": 1, "top_k": 0, "top_p": 1, "ignore_eos": True, "max_tokens": LENGTH}  # with no filter


def reward(text: str) -> float:
    return sum(character.isdigit() for character in text) / max(len(text), 1)


def train(engine: jgdn.Engine, rounds: int) -> Iterator[float]:
    """Yields each round's mean reward."""
    model, params = jgdn.load("demo", dtype="float32")
    optimizer = optax.adam(2e-4)
    state, prompt = optimizer.init(params), engine.tokenizer.encode(PROMPT)

    def loss(params: Any, ids: jax.Array, advantages: jax.Array) -> jax.Array:
        logits: Any = model.apply({"params": params}, ids)
        surprise = optax.softmax_cross_entropy_with_integer_labels(logits[:, -LENGTH - 1 : -1], ids[:, -LENGTH:])
        return (advantages[:, None] * surprise).mean()

    @jax.jit
    def step(params: Any, state: Any, ids: jax.Array, advantages: jax.Array) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(loss)(params, ids, advantages), state)
        return optax.apply_updates(params, updates), state

    for number in range(rounds):
        samples = engine.generate(prompt, POLICY, n=SAMPLES, seed=number * SAMPLES)
        rewards = np.array([reward(sample.text) for sample in samples])
        yield rewards.mean()
        ids = jnp.array([prompt + sample.token_ids for sample in samples])
        params, state = step(params, state, ids, (rewards - rewards.mean()) / (rewards.std() + 1e-6))
        engine.update_weights(params)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=8)
    rounds = parser.parse_args().rounds
    with jgdn.Engine("demo", max_model_len=256, warmup=False) as engine:
        for number, mean in enumerate(train(engine, rounds)):
            print(f"round {number}: {mean:.0%} digits", flush=True)


if __name__ == "__main__":
    main()
