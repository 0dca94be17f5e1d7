"""The main job, from end to end."""

import json
import re
import subprocess
import sys
import urllib.request

from tests.gpu.test_engine import HOT


def test_the_server_streams_speculated_tokens_on_the_kernels(make_reference):
    folder = make_reference("0.8B", False).folder
    flags = "--port 0 --max-num-seqs 1 --max-num-batched-tokens 128 --max-model-len 1024 --gpu-memory-utilization 0.2"
    command = [sys.executable, "-m", "serve.app", folder, *flags.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while not (found := re.search(r"Serving .* at (\S+)", log)):
                log += (line := server.stderr.readline())
                assert line, log
            body = {
                "messages": [{"role": "user", "content": "Hi"}],
                "max_tokens": 100,
                "stream": True,
                "seed": 0,
                **HOT,
            }
            with urllib.request.urlopen(f"{found[1]}/v1/chat/completions", json.dumps(body).encode(), 60) as response:
                events = [line.removeprefix(b"data: ") for line in response.read().split(b"\n\n") if line]
        finally:
            server.terminate()
    assert "kernels: pallas, drafts a step: 8" in log and events[-1] == b"[DONE]"
    drafted = [json.loads(event)["choices"][0]["drafted"] for event in events[1:-1]]
    assert len(drafted) == 100 and sum(drafted) > 50
