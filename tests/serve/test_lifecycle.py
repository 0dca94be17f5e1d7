"""Starting, signals, and an engine that fails."""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys

import pytest

from jgdn.schedule.stats import Stats
from serve import metrics
from tests.serve import faulty
from tests.serve.conftest import FLAGS
from tests.serve.process import ROOT, Reply, eventually, run, running_server
from tests.serve.scripted import ScriptedEngine, scripted_server

WAITING = "vllm:num_requests_waiting"
COMPLETIONS = "/v1/completions"
LONG = {"prompt": "import os\n", "max_tokens": 1000, "ignore_eos": True, "temperature": 1.5, "stream": True}


def finish(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())


def test_sigterm_drains_and_a_second_signal_ends_the_rest():
    carried_over = ("--enable-auto-tool-choice", "--tool-call-parser", "qwen3_coder", "--reasoning-parser", "qwen3")
    flags = (*FLAGS, *carried_over, "--no-warmup", "--shutdown-timeout", "600", "--served-model-name", "a", "b")
    with running_server("demo", *flags, env=os.environ | {"JGDN_API_KEY": "secret"}) as server:
        assert server.url.startswith("http://127.0.0.1:") and server.call("/v1/models").status == 401
        server.key = "secret"
        short = server.open(COMPLETIONS, LONG | {"model": "b", "max_tokens": 400})
        eventually(lambda: server.metric("vllm:generation_tokens_total"), 240)  # or it might queue behind the rest
        endless = server.open(COMPLETIONS, LONG | {"n": 64})
        eventually(lambda: server.metric(WAITING) >= 60, 240)

        server.process.terminate()
        eventually(lambda: server.call("/health").status == 503)
        assert server.call(COMPLETIONS, LONG).status == 503
        generated = server.metric("vllm:generation_tokens_total")
        eventually(lambda: server.metric("vllm:generation_tokens_total") > generated)
        events = finish(short).events
        assert (len(events), events[-1]["choices"][0]["finish_reason"], events[-1]["model"]) == (400, "length", "a")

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


def test_an_engine_failure_ends_every_request_and_fails_health():
    with running_server(*FLAGS, "--no-warmup", module="tests.serve.faulty") as server:
        streams = [server.open(COMPLETIONS, LONG | {"n": 2}) for _ in range(3)]
        whole = server.open(COMPLETIONS, LONG | {"stream": False})
        eventually(lambda: server.metric("vllm:generation_tokens_total") and server.metric(WAITING) == 3, 240)
        assert server.call("/health").status == 200
        server.process.send_signal(faulty.FAIL)

        for stream in streams:
            assert "the device fell over" in finish(stream).events[-1]["error"]["message"]
        assert finish(whole).status == server.call("/health").status == server.call(COMPLETIONS, LONG).status == 503
        assert server.metric("vllm:request_success_total", finished_reason="error") == 7


@pytest.mark.parametrize("given_up", [True, False])
def test_a_step_that_never_returns_ends_every_stream_and_sigterm_still_ends_the_process(given_up):
    timeouts = ("--step-timeout", "3" if given_up else "600", "--shutdown-timeout", "0.1")
    with running_server(*FLAGS, *timeouts, "--no-warmup", module="tests.serve.faulty") as server:
        server.process.send_signal(faulty.HANG)
        chat = {"messages": [{"role": "user", "content": "Hi"}], "input": "Hi", "stream": True}
        eventually(lambda: "will hang" in server.log.read_text())
        streams = [
            server.open(COMPLETIONS, LONG),
            server.open("/v1/messages", chat),
            server.open("/v1/responses", chat),
        ]
        responses = [stream.getresponse() for stream in streams]  # so all three have been admitted
        if not given_up:
            server.process.terminate()
        completion, message, response = (Reply(each.status, each.headers, each.read()) for each in responses)
        errors = completion.events[-1], message.named_events[-1], response.named_events[-1]["response"]
        assert all(("did not return" if given_up else "shut down") in each["error"]["message"] for each in errors)
        if given_up:
            assert server.call("/health").status == 503
            server.process.terminate()
        assert server.process.wait(20) == given_up
        assert "Traceback" not in server.log.read_text()


@contextlib.contextmanager
def compiling(tmp_path, *command):
    """A command that started with no stored programs, and has just stored its first."""
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-m", *command], cwd=ROOT, env=environment, stderr=subprocess.PIPE
    ) as process:
        try:
            eventually(lambda: process.poll() is not None or any(path.is_file() for path in tmp_path.rglob("*")), 240)
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("command", "number"), [(["jgdn", "serve", "--port", "0"], signal.SIGINT), (["jgdn", "--warmup"], signal.SIGTERM)]
)
def test_a_signal_while_loading_ends_a_command_at_once_with_one_line(tmp_path, command, number):
    with compiling(tmp_path, *command) as process:
        process.send_signal(number)
        assert process.wait(3) == 128 + number
        lines = process.stderr.read().decode().splitlines()
    assert "nterrupted" in lines[-1] and not any("Traceback" in line or "Serving" in line for line in lines)


def test_the_port_is_held_while_the_model_loads(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    with compiling(tmp_path, "serve.app", "--port", port) as first:
        second = run("serve.app", "no/such/model", "--port", port)
        assert first.poll() is None
    assert second.returncode == 1 and second.stderr.startswith("Cannot listen") and second.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["./no/such/model"], "no/such/model"), (["demo", "--gpu-memory-utilization", "1e-9"], "does not fit")],
)
def test_a_model_that_cannot_start_gets_one_line(flags, message):
    done = run("serve.app", "--port", "0", *flags)
    assert done.returncode == 1 and message in done.stderr.splitlines()[-1] and "Traceback" not in done.stderr


def test_importing_and_serving_change_no_setting_of_the_interpreter():
    script = """
import gc, logging, os, signal, sys, threading

def settings():
    loggers = [(log.level, log.propagate, list(log.handlers)) for log in (logging.root, logging.getLogger("jgdn"))]
    signals = [signal.getsignal(number) for number in sorted(signal.valid_signals())], signal.set_wakeup_fd(-1)
    hooks = sys.excepthook, threading.excepthook, sys.getrecursionlimit(), sys.getswitchinterval()
    return loggers, signals, hooks, gc.get_freeze_count(), gc.get_threshold(), gc.isenabled(), dict(os.environ)

before = settings()
import jgdn, jgdn.text.grammar, jgdn.text.reply, serve.app, serve.command
assert settings() == before and not {"jax", "transformers", "llguidance"} & sys.modules.keys()

from tests.serve.scripted import ScriptedEngine, scripted_server
before = settings()  # JAX has set variables of its own
with scripted_server(ScriptedEngine("</think>a")) as server:
    body = {"messages": [{"role": "user", "content": "Hi"}], "guided_choice": ["a"]}
    assert server.call("/v1/chat/completions", body).json["choices"][0]["message"]["content"] == "a"
    assert settings() == before
assert settings() == before and "transformers" in sys.modules and "llguidance" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, timeout=120)


def test_a_line_is_logged_while_there_is_work(monkeypatch, caplog):
    monkeypatch.setattr(metrics, "LOG_SECONDS", 0.02)
    caplog.set_level(logging.INFO, "jgdn")
    endless = LONG | {"max_tokens": 10**6}
    with scripted_server(ScriptedEngine()) as server, contextlib.closing(server.open(COMPLETIONS, endless)):
        eventually(lambda: "1 running" in caplog.text)
    after = Stats(running=2, waiting=3, generation_tokens=80, drafts=20, draft_tokens=80, accepted_tokens=60)
    assert metrics.status_line(Stats(), after, 2.0) == (
        "prompt 0 tokens/s, generation 40 tokens/s, 2 running, 3 waiting, KV cache 0%, "
        "drafts accepted 75%, 4.00 tokens a step"
    )
