"""Completes several prompts together, and then streams a chat reply: python examples/generate.py [MODEL]"""

import sys

import jgdn

model = sys.argv[1] if len(sys.argv) > 1 else "demo"
prompts = ["def read_config(path):\n", "class Stack:\n"]

with jgdn.Engine(model, max_num_seqs=2, warmup=False) as engine:
    for prompt, completion in zip(prompts, engine.generate(prompts, max_tokens=32, temperature=0), strict=True):
        print(f"{prompt}{completion.text}\n[{completion.tokens_per_step:.1f} tokens a step]\n")

    for token in engine.stream([{"role": "user", "content": "Return the length of a list."}], max_tokens=200):
        print(token.text, end="", flush=True)
    print()
