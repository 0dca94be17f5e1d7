"""Signals, and an engine that fails."""

import contextlib
import json
import logging
import os
import signal

import pytest

import jgdn
from jgdn.device.runner import Runner
from jgdn.schedule.stats import Stats
from serve import metrics
from serve.app import serving
from serve.ray.affinity import prefix_key
from tests.serve.conftest import DRAFTS, FLAGS, MAX_MODEL_LEN
from tests.serve.process import Reply, Server, eventually, running_server
from tests.serve.scripted import ScriptedEngine, scripted_server

COMPLETIONS = "/v1/completions"
LONG = {"prompt": "import os\n", "max_tokens": 1000, "ignore_eos": True, "temperature": 1.5, "stream": True}


def finish(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())


def test_sigterm_drains_and_a_second_signal_ends_the_rest():
    carried_over = ("--enable-auto-tool-choice", "--tool-call-parser", "qwen3_coder", "--reasoning-parser", "qwen3")
    flags = (*FLAGS, *carried_over, "--no-warmup", "--shutdown-timeout", "600", "--served-model-name", "a", "b")
    with running_server(*flags, env=os.environ | {"JGDN_API_KEY": "secret"}) as server:
        assert server.url.startswith("http://127.0.0.1:") and server.call("/v1/models").status == 401
        server.key = "secret"
        short = server.open(COMPLETIONS, LONG | {"model": "b", "max_tokens": 40})
        endless = server.open(COMPLETIONS, LONG | {"n": 64})
        eventually(lambda: server.metric("vllm:num_requests_waiting") >= 60, 240)

        server.process.terminate()
        eventually(lambda: server.call("/health").status == 503)
        assert server.call(COMPLETIONS, LONG).status == 503
        generated = server.metric("vllm:generation_tokens_total")
        eventually(lambda: server.metric("vllm:generation_tokens_total") > generated)
        events = finish(short).events
        assert (len(events), events[-1]["choices"][0]["finish_reason"], events[-1]["model"]) == (40, "length", "a")

        server.process.send_signal(signal.SIGINT)
        assert "shut down" in finish(endless).events[-1]["error"]["message"]
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log.read_text()


def test_requests_that_outlast_the_timeout_end_with_an_error():
    engine = ScriptedEngine(step_seconds=0.02)
    with scripted_server(engine, shutdown_timeout=0.2) as server:
        streamed = server.open(COMPLETIONS, LONG | {"max_tokens": 10**6})
        whole = server.open(COMPLETIONS, LONG | {"max_tokens": 10**6, "stream": False})
        eventually(lambda: len(engine.running) == 2)
    assert finish(streamed).events[-1]["error"]["code"] == "engine_unavailable"
    assert finish(whole).status == 503 and not engine.running


def test_an_engine_failure_ends_every_request_and_fails_health(monkeypatch):
    def fail(*_):
        raise RuntimeError("the device fell over")

    options = {"max_num_seqs": 4, "max_model_len": MAX_MODEL_LEN, "max_num_batched_tokens": 64, "dtype": "float32"}
    with jgdn.Engine(num_speculative_tokens=DRAFTS, warmup=False, **options) as engine, serving(engine) as url:
        server = Server(url)
        streams = [server.open(COMPLETIONS, LONG | {"n": 2}) for _ in range(3)]
        whole = server.open(COMPLETIONS, LONG | {"stream": False})
        eventually(lambda: engine.stats().generation_tokens and engine.stats().waiting == 3, 240)
        assert server.call("/health").status == 200
        monkeypatch.setattr(Runner, "forward", fail)

        for stream in streams:
            assert "the device fell over" in finish(stream).events[-1]["error"]["message"]
        assert finish(whole).status == server.call("/health").status == server.call(COMPLETIONS, LONG).status == 503
        assert server.metric("vllm:request_success_total", finished_reason="error") == 7


def test_a_line_is_logged_while_there_is_work(monkeypatch, caplog):
    monkeypatch.setattr(metrics, "LOG_SECONDS", 0.02)
    monkeypatch.setattr(logging.getLogger("jgdn"), "propagate", True)
    caplog.set_level(logging.INFO, "jgdn")
    endless = LONG | {"max_tokens": 10**6}
    with scripted_server(ScriptedEngine()) as server, contextlib.closing(server.open(COMPLETIONS, endless)):
        eventually(lambda: "1 running" in caplog.text)
    after = Stats(running=2, waiting=3, generation_tokens=80, drafts=20, draft_tokens=80, accepted_tokens=60)
    assert metrics.status_line(Stats(), after, 2.0) == (
        "prompt 0 tokens/s, generation 40 tokens/s, 2 running, 3 waiting, KV cache 0%, "
        "drafts accepted 75%, 4.00 tokens a step"
    )


@pytest.mark.parametrize(
    ("one", "other", "together"),
    [
        ({"prompt": "a" * 2000 + "b"}, {"prompt": ["a" * 2000 + "c"]}, True),
        ({"prompt": [1] * 300 + [2]}, {"prompt": [[1] * 300]}, True),
        ({"prompt": "a"}, {"prompt": "b"}, False),
        ({"messages": ["system", "user"]}, {"messages": ["system", "user", "assistant", "user"]}, True),
        ({"messages": ["system", "user"]}, {"messages": ["system", "developer", "user"]}, False),
    ],
)
def test_requests_that_start_alike_are_named_alike(one, other, together):
    def key(body):
        messages = [{"role": role, "content": role * 500} for role in body.get("messages", ())]
        return prefix_key(json.dumps(body | {"messages": messages or None}).encode())

    assert key(one) and (key(one) == key(other)) == together
    assert prefix_key(b"{") is prefix_key(b'{"prompt": 3, "messages": [4]}') is None
