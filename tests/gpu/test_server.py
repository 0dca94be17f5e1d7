"""The main job, from end to end."""

import contextlib
import json
import re
import subprocess
import sys
import urllib.request

import numpy as np

from tests.engine.driver import prompt_of
from tests.gptq import write_gptq
from tests.gpu.test_engine import HOT

FLAGS = "--port 0 --max-num-seqs 1 --max-num-batched-tokens 128 --max-model-len 1024 --gpu-memory-utilization 0.2"
FLAGS += " --num-speculative-tokens 8"


@contextlib.contextmanager
def serving(folder):
    """Gives the server's log so far, and a function that posts to it."""
    command = [sys.executable, "-m", "serve.app", folder, *FLAGS.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while not (found := re.search(r"Serving .* at (\S+)", log)):
                log += (line := server.stderr.readline())
                assert line, log

            def post(route, **body):
                with urllib.request.urlopen(found[1] + route, json.dumps(body | HOT).encode(), 60) as response:
                    return response.read()

            yield log, post
        finally:
            server.terminate()


def drafted_in_a_stream(post):
    """How many of a chat's 100 streamed tokens were drafts."""
    messages = [{"role": "user", "content": "Hi"}]
    stream = post("/v1/chat/completions", messages=messages, stream=True, max_tokens=100, seed=0)
    events = [line.removeprefix(b"data: ") for line in stream.split(b"\n\n") if line]
    drafted = [json.loads(event)["choices"][0]["drafted"] for event in events[1:-1]]
    assert len(drafted) == 100 and events[-1] == b"[DONE]"
    return sum(drafted)


def test_the_server_streams_speculated_tokens_on_the_kernels_from_a_gptq_checkpoint(make_reference, tmp_path):
    reference, prompt = make_reference("0.8B", False), prompt_of(150)
    reference.set_weights(write_gptq(reference.folder, tmp_path / "gptq"))
    with serving(tmp_path / "gptq") as (log, post):
        drafted = drafted_in_a_stream(post)
        whole = post("/v1/completions", prompt=prompt, logprobs=0, return_token_ids=True, max_tokens=100, seed=0)

    (choice,) = json.loads(whole)["choices"]
    ids = choice["token_ids"]
    want, peer = (x[0][len(prompt) - 1 + np.arange(len(ids)), ids] for x in reference.logprobs([prompt + ids[:-1]]))
    distance, allowed = np.abs(choice["logprobs"]["token_logprobs"] - want).mean(), np.abs(peer - want).mean()
    print(f"\nGPTQ: {drafted} of 100 tokens drafted; {distance:.4f} nats from float32, transformers {allowed:.4f}")
    assert drafted > 50 and distance < 2 * allowed
    assert "kernels: pallas, drafts a step: 8" in log
