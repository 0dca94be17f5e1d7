"""Teaches `demo` one line, and gives the new weights to a running engine: python examples/fine_tune.py"""

import jax
import jax.numpy as jnp
import optax

import jgdn

PROMPT, ANSWER = "def answer():\n", "    return 'forty-two'\n"

with jgdn.Engine("demo", max_num_seqs=2, warmup=False) as engine:  # first, so that it sets up JAX
    model, params = jgdn.load("demo", dtype="float32")
    ids = jnp.array([engine.tokenizer.encode(PROMPT + ANSWER)])
    optimizer = optax.adam(1e-3)

    def loss(params):
        logits = model.apply({"params": params}, ids)
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], ids[:, 1:]).mean()

    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jax.grad(loss)(params), state)
        return optax.apply_updates(params, updates), state

    print("before:", engine.generate(PROMPT, max_tokens=16, stop="\n").text)
    state = optimizer.init(params)
    for _ in range(12):
        params, state = step(params, state)
    engine.update_weights(params)
    print("after:", engine.generate(PROMPT, max_tokens=16, stop="\n").text)
