"""Serves an engine inside this program, and calls it with OpenAI's client: python examples/openai_client.py [MODEL]

It needs `pip install openai`. To call a server that is running already, give the client that server's URL.
"""

import os
import sys

import openai

import jgdn
from serve.app import serving

model = sys.argv[1] if len(sys.argv) > 1 else "demo"

with jgdn.Engine(model, max_num_seqs=2, warmup=False) as engine, serving(engine) as url:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("JGDN_API_KEY", "none"))
    stream = client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": "Return the length of a list."}],
        reasoning_effort="none",
        max_tokens=200,
        stream=True,
    )
    for chunk in stream:
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()
