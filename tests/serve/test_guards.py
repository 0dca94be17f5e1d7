"""Keys, limits and badly behaved clients. The engine is scripted, so that timing is in the test's hands."""

import contextlib
import itertools
import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serve import app, gate, worker
from serve.api.protocol import MAX_BODY_BYTES
from tests.serve.process import ROOT, eventually
from tests.serve.scripted import TOKENIZER, ScriptedEngine, scripted_server
from tests.serve.test_chat_completions import chat_both_ways, summary
from tests.serve.test_reply import call

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
ENDLESS = {"prompt": "x", "max_tokens": 10**6, "ignore_eos": True, "stream": True}
HELLO = {"messages": [{"role": "user", "content": "Hi"}]}
TOOLS = [{"type": "function", "function": {"name": "run", "parameters": {"properties": {"a": {"type": "string"}}}}}]


@pytest.fixture
def engine():
    return ScriptedEngine()


@pytest.fixture(scope="module")
def shared():
    with scripted_server(ScriptedEngine()) as server:
        yield server


def error_of(reply):
    assert set(reply.json["error"]) == {"message", "type", "param", "code"}
    return reply.status, reply.json["error"]["param"]


def test_the_key_guards_all_but_health_metrics_and_the_page(engine):
    with scripted_server(engine, api_keys=("first", "second")) as server:
        for path in ("/", "/health", "/metrics"):
            assert server.call(path, headers={}).status == 200
        for path in ("/v1/models", "/v1/models/demo", COMPLETIONS, CHAT, "/tokenize", "/detokenize", "/x", "/health/"):
            for header in ("", "Bearer", "Bearer firs", "Bearer first1", "Basic first", "first", "Bearer é"):
                assert error_of(server.call(path, {"prompt": "x"}, {"Authorization": header})) == (401, None)
        assert not engine.submitted
        for header in ("Bearer first", "bearer second"):
            assert server.call(COMPLETIONS, {"prompt": "x"}, {"Authorization": header}).status == 200


def test_only_listed_origins_may_call_from_a_browser(engine):
    with scripted_server(engine, api_keys=("key",), allowed_origins=("https://app.example",)) as server:
        asking = {"Origin": "https://app.example", "Access-Control-Request-Headers": "authorization"}
        reply = server.call(CHAT, headers=asking, method="OPTIONS")
        assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (204, "https://app.example")
        assert "Access-Control-Allow-Origin" not in server.call("/health", headers={"Origin": "null"}).headers


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (COMPLETIONS, {"n": 129}, "n"),
        (COMPLETIONS, {"n": 128, "prompt": ["x"] * 9}, "prompt"),
        (COMPLETIONS, {"prompt": [1, True]}, "prompt"),
        (COMPLETIONS, {"prompt": "\ud800"}, "prompt"),
        (COMPLETIONS, {"stop": list(map(str, range(65)))}, "stop"),
        (COMPLETIONS, {"stop": "x" * 1025}, "stop"),
        (COMPLETIONS, {"logprobs": 21}, "logprobs"),
        (COMPLETIONS, {"logit_bias": {"word": 1}}, "logit_bias"),
        (COMPLETIONS, {"stream": "yes"}, "stream"),
        (COMPLETIONS, {"best_of": 2}, "best_of"),
        (COMPLETIONS, {"suffix": "end"}, "suffix"),
        (COMPLETIONS, {"prompt_logprobs": 0}, "prompt_logprobs"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0]"),
        (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"reasoning_effort": "heroic"}, "reasoning_effort"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "walk"}}}, "tool_choice"),
        (CHAT, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
    ],
)
def test_a_bad_field_is_refused_by_name(shared, path, fields, param):
    assert error_of(shared.call(path, {"prompt": "x", **HELLO, **fields})) == (400, param)


@pytest.mark.parametrize("body", [b"", b"[]", b'{"prompt": "x"', b"\xff\xfe\xfd", b'{"prompt": "x", "a": NaN}'])
def test_a_body_that_is_no_json_object_is_refused(shared, body):
    assert error_of(shared.call(COMPLETIONS, body)) == (400, None)


@pytest.mark.parametrize(("depth", "status"), [(63, 200), (64, 400), (100_000, 400)])
def test_nesting_is_limited(shared, depth, status):
    assert shared.call(COMPLETIONS, b'{"prompt": "x", "a": ' + b"[" * depth + b"]" * depth + b"}").status == status


def test_a_large_body_is_refused_whether_or_not_it_declares_its_length(shared):
    assert error_of(shared.call(COMPLETIONS, b"", {"Content-Length": str(MAX_BODY_BYTES + 1)})) == (413, None)
    assert error_of(shared.call(COMPLETIONS, itertools.repeat(b" " * 2**20, 17))) == (413, None)


def test_a_body_that_never_arrives_is_given_up(shared, monkeypatch):
    monkeypatch.setattr(gate, "STALL_SECONDS", 0.05)
    assert error_of(shared.call(COMPLETIONS, b"{", {"Content-Length": "9"})) == (408, None)


def test_unknown_routes_methods_and_models(shared):
    assert error_of(shared.call("/v1/embeddings", {})) == (404, None)
    assert error_of(shared.call(COMPLETIONS)) == (405, None)
    assert error_of(shared.call(CHAT, {"model": "other", **HELLO})) == (404, "model")


WORDS = ["type", "function", "name", "role", "user", "assistant", "content", "text", "tool_calls", "arguments"]
WORDS += ["parameters", "properties", "required", "json_schema", "schema", "$ref", "#", "enum", "anyOf", "messages"]
JSON = st.recursive(
    st.sampled_from([None, True, 0, 1, -1, 0.5, 10**30, 1e308, "", "\ud800", *WORDS]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3),
    max_leaves=6,
)
FULL = {
    **dict.fromkeys(("temperature", "seed", "stop", "stop_token_ids", "logit_bias", "logprobs", "top_logprobs", "n")),
    **dict.fromkeys(("model", "echo", "stream", "stream_options", "structured_outputs", "reasoning", "suffix")),
    "prompt": [[1], "x"],
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "x"}]},
        {"role": "assistant", "reasoning": "x", "tool_calls": [{"function": {"name": "run", "arguments": "{}"}}]},
    ],
    "tools": [{"function": {"name": "run", "parameters": {"required": ["a"], "properties": {"a": {"enum": [1]}}}}}],
    "tool_choice": {"type": "function", "function": {"name": "run"}},
    "response_format": {"type": "json_schema", "json_schema": {"schema": {}}},
    "chat_template_kwargs": {"messages": None, "tools": TOOLS, "reasoning_effort": None},
}


@settings(max_examples=400, deadline=None, derandomize=True)
@given(st.sampled_from([COMPLETIONS, CHAT, CHAT, "/tokenize"]), st.data(), JSON)
def test_no_value_in_any_place_gives_a_500(shared, path, data, value):
    body = node = json.loads(json.dumps(FULL))
    key = data.draw(st.sampled_from([*FULL, *["messages", "tools"] * 8]))
    while isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 5)) < 5:
        node = node[key]
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
    node[key] = value
    reply = shared.call(path, body)
    assert reply.status in (200, 400, 404) and b"server_error" not in reply.data


def test_a_full_server_answers_429_and_then_recovers(engine):
    with scripted_server(engine, max_concurrent_requests=3) as server:
        assert error_of(server.call(COMPLETIONS, {"prompt": "x", "n": 4})) == (400, "n")
        with contextlib.closing(server.open(COMPLETIONS, ENDLESS | {"n": 2})):
            eventually(lambda: len(engine.running) == 2)
            reply = server.call(COMPLETIONS, {"prompt": "x", "n": 2})
            assert (*error_of(reply), reply.headers["Retry-After"]) == (429, None, "1")
            assert server.call(COMPLETIONS, {"prompt": "x"}).status == 200
        eventually(lambda: not engine.running)
        assert server.call(COMPLETIONS, {"prompt": "x", "n": 3}).status == 200


def test_a_client_that_stops_reading_is_cut_off_and_holds_up_nobody(monkeypatch):
    monkeypatch.setattr(worker, "MAX_UNREAD_TOKENS", 20_000)
    engine = ScriptedEngine(run=200, step_seconds=0.005)
    with scripted_server(engine) as server, contextlib.closing(server.open(COMPLETIONS, ENDLESS)) as stalled:
        eventually(lambda: engine.running)
        while engine.running:
            assert server.call(COMPLETIONS, {"prompt": "x"}).json["choices"][0]["text"] == engine.script
        *events, error, done = stalled.getresponse().read().decode().strip().split("\n\n")
        assert "client_too_slow" in error and done == "data: [DONE]" and 0 < len(events) < 500_000


def test_a_client_that_never_reads_again_loses_its_connection(monkeypatch):
    monkeypatch.setattr(app, "STALL_SECONDS", 0.1)
    engine = ScriptedEngine(run=200, step_seconds=0.005)
    with (
        scripted_server(engine, max_concurrent_requests=1) as server,
        contextlib.closing(server.open(COMPLETIONS, ENDLESS)),
    ):
        eventually(lambda: engine.running)
        eventually(lambda: server.call(COMPLETIONS, {"prompt": "x"}).status == 200)


def test_a_huge_prompt_stalls_neither_streams_nor_small_requests():
    engine = ScriptedEngine(step_seconds=0.01)
    with scripted_server(engine) as server, contextlib.closing(server.open(COMPLETIONS, ENDLESS)) as connection:
        events = connection.getresponse()
        with ThreadPoolExecutor() as pool:
            times = [time.monotonic()]
            huge = pool.submit(server.call, COMPLETIONS, {"prompt": "def f(x): return x\n" * 80_000})
            while not huge.done():
                assert events.read1() and server.call("/tokenize", {"prompt": "x"}).status == 200
                times.append(time.monotonic())
        assert huge.result().json["usage"]["prompt_tokens"] > 400_000
        assert max(after - before for before, after in itertools.pairwise(times)) < (times[-1] - times[0]) / 3


def test_a_step_is_one_write():
    with scripted_server(ScriptedEngine(run=5, step_seconds=0.05)) as server:
        connection, raw = server.open(COMPLETIONS, ENDLESS | {"max_tokens": 20}), b""
        while b"[DONE]" not in raw:
            raw += (received := connection.sock.recv(2**16))
            assert received
        connection.close()
        chunks = [chunk.count(b'"drafted"') for chunk in raw.split(b"\r\n") if b"data:" in chunk]
        assert sum(chunks) == 20 and all(count and count % 5 == 0 for count in chunks)


@pytest.mark.parametrize("run", [1, 2, 5, 1000])
def test_parallel_calls_reach_the_client_at_any_run_length(run):
    script = f"é😀\n</think>\n\nTwo.\n\n{call(a='007')}\n{call(a='😀', b=2)}"
    with scripted_server(ScriptedEngine(script, run)) as server, server.client() as client:
        reply = chat_both_ways(client, tools=TOOLS, max_tokens=None)
    calls = [("run", '{"a": "007"}'), ("run", '{"a": "😀", "b": 2}')]
    assert summary(reply.choices[0]) == ("é😀", "Two.", calls, "tool_calls")
    assert len({entry.id for entry in reply.choices[0].message.tool_calls}) == 2


def test_minus_infinity_is_sent_as_a_number(shared):
    events = shared.call(CHAT, HELLO | {"logprobs": True, "top_logprobs": 1, "stream": True}).events
    assert events[1]["choices"][0]["logprobs"]["content"][0]["top_logprobs"][0]["logprob"] == -9999


def test_a_request_overrides_the_servers_template_defaults(engine):
    with scripted_server(engine, template_defaults={"enable_thinking": False}) as server:
        for fields in ({}, {"reasoning_effort": "high"}, {"chat_template_kwargs": {"enable_thinking": True}}):
            server.call(CHAT, HELLO | fields)
    assert [TOKENIZER.decode(s.prompt).endswith("<think>\n") for s in engine.submitted] == [False, True, True]


def test_a_busy_port_is_reported_before_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit, match="Cannot listen"):
        app.main(["no/such/model", "--port", str(taken.getsockname()[1])])


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["./no/such/model"], "no/such/model"), (["demo", "--gpu-memory-utilization", "1e-9"], "does not fit")],
)
def test_a_model_that_cannot_start_gets_one_line(flags, message):
    command = [sys.executable, "-m", "serve.app", "--port", "0", *flags]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr


def test_serving_needs_none_of_the_optional_packages():
    script = """
import sys
sys.modules.update(dict.fromkeys(["llguidance", "pydantic", "openai", "ray", "transformers"]))
from tests.serve.scripted import ScriptedEngine, scripted_server
with scripted_server(ScriptedEngine()) as server:
    assert server.call("/v1/completions", {"prompt": "x", "stream": True}).events
    assert b"llguidance" in server.call("/v1/completions", {"prompt": "x", "guided_choice": ["a"]}).data
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, timeout=120)
