"""Trains a LoRA adapter for `demo` on two packed documents, and merges it: python examples/lora.py"""

import tempfile

import jax
import numpy as np
import optax

import jgdn

PROMPTS, ANSWERS = ["def answer():\n", "def colour():\n"], ["    return 'forty-two'\n", "    return 'octarine'\n"]

with jgdn.Engine("demo", max_num_seqs=2, warmup=False) as engine, tempfile.TemporaryDirectory() as folder:
    documents = [engine.tokenizer.encode(prompt + answer) for prompt, answer in zip(PROMPTS, ANSWERS, strict=True)]
    ids = np.concatenate(documents)[None]
    segments = np.repeat([0, 1], [len(document) for document in documents])[None]

    model, params = jgdn.load("demo")
    adapter, optimizer = jgdn.Adapter.new("demo", r=8, target_modules=["up_proj", "down_proj"]), optax.adam(2e-3)

    def loss(adapter, params):
        return -model.apply({"params": adapter.apply(params)}, ids, segment_ids=segments, method="logprobs").mean()

    @jax.jit
    def step(adapter, state, params):
        updates, state = optimizer.update(jax.grad(loss)(adapter, params), state)
        return optax.apply_updates(adapter, updates), state

    state = optimizer.init(adapter)
    for _ in range(25):
        adapter, state = step(adapter, state, params)

    adapter.save(f"{folder}/adapter")  # for PEFT
    engine.update_weights(jgdn.save(adapter.apply(params), f"{folder}/merged", base="demo"))
    for prompt in PROMPTS:
        print(engine.generate(prompt, max_tokens=16, stop="\n", temperature=0).text)
