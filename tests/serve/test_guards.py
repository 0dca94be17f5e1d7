"""Keys, limits and badly behaved clients. The engine is scripted, so that timing is in the test's hands."""

import contextlib
import gzip
import itertools
import json
import logging
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serve import gate, listener, worker
from serve.api.protocol import MAX_BODY_BYTES
from serve.app import serving
from serve.settings import Settings
from tests.serve.process import ROOT, Server, eventually
from tests.serve.scripted import ScriptedEngine, scripted_server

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
        for path in ("/", "/health", "/metrics", "/version"):
            assert server.call(path, headers={}).status == 200
        for path in ("/v1/models", "/v1/models/demo", COMPLETIONS, CHAT, "/tokenize", "/detokenize", "/x", "/health/"):
            for header in ("", "Bearer", "Bearer firs", "Bearer first1", "Basic first", "first", "Bearer é"):
                assert error_of(server.call(path, {"prompt": "x"}, {"Authorization": header})) == (401, None)
        assert not engine.submitted
        for header in ("Bearer first", "bearer second"):
            assert server.call(COMPLETIONS, {"prompt": "x"}, {"Authorization": header}).status == 200
        for key, status in (("second", 200), ("secon", 401), ("", 401)):
            assert server.call(COMPLETIONS, {"prompt": "x"}, {"X-Api-Key": key}).status == status


def test_only_listed_origins_may_call_from_a_browser(engine):
    with scripted_server(engine, api_keys=("key",), allowed_origins=("https://app.example",)) as server:
        asking = {"Origin": "https://app.example", "Access-Control-Request-Headers": "authorization"}
        reply = server.call(CHAT, headers=asking, method="OPTIONS")
        assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (204, "https://app.example")
        assert "Access-Control-Allow-Origin" not in server.call("/health", headers={"Origin": "null"}).headers


def status_with(server, **headers):
    headers = {"Content-Type": "text/plain"} | {name.replace("_", "-"): value for name, value in headers.items()}
    return server.call(COMPLETIONS, {"prompt": "x"}, headers).status


def test_without_a_key_another_sites_page_is_refused(engine):
    with scripted_server(engine, allowed_origins=("https://app.example",)) as server:
        for origin in ("https://other.example", "null", "", "http://127.0.0.1:1", f"{server.url}.other.example"):
            assert (
                status_with(server, Origin=origin)
                == status_with(server, Origin=origin, Sec_Fetch_Site="same-site")
                == 403
            )
        for host in ("other.example:8000", "localhost.other.example", "127.0.0.1.other.example", "notlocalhost"):
            assert status_with(server, Host=host, Origin=f"http://{host}", Sec_Fetch_Site="same-origin") == 403
            assert "--allowed-hosts" in server.call("/v1/models", headers={"Host": host}).json["error"]["message"]
        assert not engine.submitted
        assert status_with(server, Content_Type="application/x-www-form-urlencoded") == 200  # curl -d
        assert status_with(server, Origin=server.url) == status_with(server, Origin="https://app.example") == 200
        assert status_with(server, Origin="https://proxy.example", Sec_Fetch_Site="same-origin") == 200
        for host in (
            "localhost:9000",
            "LOCALHOST.",
            "[::1]:9000",
            "[::1]",
            "0.0.0.0:8000",
            "host.docker.internal:8000",
        ):
            assert status_with(server, Host=host, Origin=f"http://{host}") == 200


def test_a_key_or_a_flag_lets_a_proxy_pass_on_its_own_host():
    with scripted_server(ScriptedEngine(), api_keys=("key\r",)) as server:
        assert status_with(server, Host="llm.example", Origin="https://chat.example", X_Api_Key="key") == 200
    with scripted_server(ScriptedEngine(), allowed_hosts=("LLM.example", "*.corp.example")) as server:
        hosts = "llm.example:443", "a.corp.example", "localhost", "other.example"
        assert [status_with(server, Host=host) for host in hosts] == [200, 200, 200, 403]


def test_a_server_on_every_interface_refuses_a_rebound_page_and_no_other_client(engine, monkeypatch):
    """As in a container, whose clients know it by an address or a service's name."""
    assert "llm" in Settings(allowed_hosts=("llm",)).bound_to("0.0.0.0", "0.0.0.0").allowed_hosts
    bound_to = Settings.bound_to
    monkeypatch.setattr(Settings, "bound_to", lambda self, *_: bound_to(self, "0.0.0.0", "0.0.0.0"))
    with scripted_server(engine) as server:
        for host in ("other.example:8000", "10.0.0.1.other.example", "llm.local.other.example."):
            for origin in (f"http://{host}", "null"):
                assert status_with(server, Host=host, Origin=origin, Sec_Fetch_Site="same-origin") == 403
            assert server.call("/v1/responses/resp_1", headers={"Host": host}).status == 403
        assert not engine.submitted
        for host in ("10.0.0.1:8000", "[fd00::1]:8000", "localhost", "llm:8000", "mac.local", "llm.a.svc"):
            assert status_with(server, Host=host, Origin=f"http://{host}") == 200
        assert status_with(server, Host="llm.corp.example") == 200  # no browser posts without an Origin
        for path in ("/health", "/metrics", "/v1/models"):
            assert server.call(path, headers={"Host": "llm.corp.example"}).status == 200


def test_routes_answer_with_and_without_the_root_path_and_the_key_guards_both(engine):
    with scripted_server(engine, root_path="llm/a/", api_keys=("key",)) as server:
        for root in ("", "/llm/a"):
            assert server.call(root + COMPLETIONS, {"prompt": "x"}).json["choices"][0]["text"] == engine.script
            assert [server.call(root + path, headers={}).status for path in ("/health", "/v1/models")] == [200, 401]
        assert server.call("/llm/a/v1/messages", {}).json["type"] == "error"  # in its own dialect
        assert server.call("/llm/ab/health").status == 404
        assert server.call("/llm/a").headers["Location"] == "/llm/a/"


def test_serving_takes_its_key_from_the_environment(engine, monkeypatch):
    monkeypatch.setenv("JGDN_API_KEY", "key")
    with engine, serving(engine) as url:
        assert [status_with(Server(url), X_Api_Key=key) for key in ("", "key")] == [401, 200]


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (COMPLETIONS, {"n": 129}, "n"),
        (COMPLETIONS, {"n": 128, "prompt": ["x"] * 9}, "prompt"),
        (COMPLETIONS, {"prompt": [1, True]}, "prompt"),
        (COMPLETIONS, {"prompt": [1, "x"]}, "prompt"),
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"stop": list(map(str, range(65)))}, "stop"),
        (COMPLETIONS, {"stop": "x" * 1025}, "stop"),
        (COMPLETIONS, {"logprobs": 21}, "logprobs"),
        (COMPLETIONS, {"logit_bias": {"word": 1}}, "logit_bias"),
        (COMPLETIONS, {"stream": "yes"}, "stream"),
        (COMPLETIONS, {"best_of": 2}, "best_of"),
        (COMPLETIONS, {"suffix": "end"}, "suffix"),
        (COMPLETIONS, {"prompt_logprobs": -1}, "prompt_logprobs"),
        (COMPLETIONS, {"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
        (COMPLETIONS, {"response_format": {"type": "yaml"}}, "response_format.type"),
        (COMPLETIONS, {"response_format": {"type": "json_schema"}}, "response_format"),
        (COMPLETIONS, {"guided_regex": "("}, "guided_regex"),
        (COMPLETIONS, {"guided_json": '{"type": "array", "uniqueItems": true}'}, "guided_json"),
        (COMPLETIONS, {"structured_outputs": {"grammar": "root ::= 'a'"}}, "structured_outputs"),
        (COMPLETIONS, {"response_format": {"type": "json_object"}, "guided_choice": ["a"]}, "response_format"),
        (COMPLETIONS, {"guided_choice": ["a"], "ignore_eos": True}, "ignore_eos"),
        (CHAT, {"tools": [{"type": "function", "function": {"name": "a b"}}]}, "tools[0].function.name"),
        (CHAT, {"echo": 1}, "echo"),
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
    assert error_of(shared.call(COMPLETIONS, itertools.repeat(b" " * 2**20, 33))) == (413, None)


def test_a_body_may_be_compressed_or_have_a_byte_order_mark(shared):
    body = '{"prompt": "é"}'
    assert shared.call("/tokenize", gzip.compress(body.encode()), {"Content-Encoding": "gzip"}).status == 200
    assert [shared.call("/tokenize", body.encode(encoding)).status for encoding in ("utf-8-sig", "utf-16")] == [
        200,
        200,
    ]
    for data, encoding, status in (
        (gzip.compress(b" " * (2**25 + 1)), "gzip", 413),
        (b"{}", "gzip", 400),
        (b"{}", "br", 415),
    ):
        assert error_of(shared.call("/tokenize", data, {"Content-Encoding": encoding})) == (status, None)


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
    "chat_template_kwargs": {"chat_template": None, "tools": TOOLS, "reasoning_effort": None},
}


SCHEMA = {"required": ["a"], "properties": {"a": {"enum": [1]}}}
BODIES = {
    **dict.fromkeys([COMPLETIONS, CHAT, "/tokenize"], FULL),
    "/v1/messages": {
        **dict.fromkeys(("max_tokens", "stop_sequences", "stream", "output_format")),
        "system": [{"type": "text", "text": "x"}],
        "messages": [
            {
                "role": "assistant",
                "content": [{"type": "thinking", "signature": "x"}, {"type": "tool_use", "input": {}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [{"text": "x"}]}]},
        ],
        "tools": [{"name": "run", "input_schema": SCHEMA}],
        "tool_choice": {"type": "auto", "name": "run"},
        "thinking": {"type": "enabled", "budget_tokens": 1},
        "output_config": {"effort": "low", "format": {"type": "text", "schema": {}}},
    },
    "/v1/responses": {
        **dict.fromkeys(("instructions", "max_output_tokens", "stream", "reasoning", "text", "metadata")),
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "x"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "x"}]},
            {"type": "custom_tool_call", "call_id": "1", "name": "run", "input": "x"},
            {"type": "function_call_output", "call_id": "1", "output": "x"},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"name": "run", "parameters": SCHEMA, "format": {}}]}],
        "tool_choice": {"type": "allowed_tools", "tools": []},
    },
}


@settings(max_examples=600, deadline=None, derandomize=True)
@given(st.sampled_from([*BODIES, CHAT]), st.data(), JSON)
def test_no_value_in_any_place_gives_a_500(shared, path, data, value):
    body = node = json.loads(json.dumps(BODIES[path]))
    key = data.draw(st.sampled_from([*body, *["input" if "input" in body else "messages", "tools"] * 8]))
    while isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 5)) < 5:
        node = node[key]
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
    node[key] = value
    reply = shared.call(path, body)
    assert reply.status in (200, 400, 404) and not re.search(b"server_error|api_error", reply.data)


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
    monkeypatch.setattr(listener, "STALL_SECONDS", 0.1)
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
            huge = pool.submit(server.call, COMPLETIONS, {"prompt": "def f(x): return x\n" * 120_000})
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


def test_each_request_and_refusal_has_a_line_with_its_id_and_none_of_its_text(shared, caplog):
    caplog.set_level(logging.INFO, "jgdn")
    replies = [
        shared.call(COMPLETIONS, {"prompt": "private words"}),
        shared.call(CHAT, {"messages": [{"role": "private"}]}, {"X-Request-Id": "mine-1"}),
        shared.call("/v1/messages", {"messages": [{"role": "user", "content": "private"}], "stream": True}),
        shared.call("/a%0Ab", headers={"X-Request-Id": "not fit for a log"}),
    ]
    shared.call("/health")
    ids = [reply.headers["X-Request-Id"] for reply in replies]
    eventually(lambda: all(id in caplog.text for id in ids))
    lines = [re.sub(r" in [\d.]+ s", "", next(line for line in caplog.messages if line.startswith(id))) for id in ids]
    assert lines[:2] == [
        f"{ids[0]} POST /v1/completions 200: 4 prompt tokens, 0 cached, 5 generated, stop",
        "mine-1 POST /v1/chat/completions 400: error in messages[0].role",
    ]
    assert lines[2].endswith("5 generated, stop") and lines[3] == f"{ids[3]} GET /a%0Ab 404: error"
    assert replies[0].json["id"] == f"cmpl-{ids[0]}" and not re.search("private|not fit|health", caplog.text)


def test_the_servers_seed_and_stop_default_reach_requests_that_do_not_say():
    seeds = []
    for _ in range(2):
        engine = ScriptedEngine()
        with scripted_server(engine, seed=7, stop_in_thinking=False) as server:
            for fields in ({}, {}, {"seed": 3, "stop_in_thinking": True}):
                server.call(CHAT, HELLO | fields)
        seeds.append([each.params.seed for each in engine.submitted])
    assert seeds[0] == seeds[1] and len(set(seeds[0])) == 3 and seeds[0][2] == 3
    assert [each.params.stop_in_thinking for each in engine.submitted] == [False, False, True]


def test_serving_needs_none_of_the_optional_packages():
    script = """
import sys
sys.modules.update(dict.fromkeys(["pydantic", "openai", "ray", "torch"]))
from tests.serve.scripted import ScriptedEngine, scripted_server
with scripted_server(ScriptedEngine()) as server:
    assert server.call("/v1/completions", {"prompt": "x", "stream": True}).events
    assert server.call("/v1/chat/completions", {"messages": [{"role": "user", "content": "x"}]}).status == 200
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, timeout=120)
