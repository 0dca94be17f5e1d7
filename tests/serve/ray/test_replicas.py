"""Two replicas of `demo` on a real local Ray. The tests share it, and the last one shuts it down."""

import contextlib
import gzip
import importlib.util
import ipaddress
import os
import secrets
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from serve.api.long_answers import WRITE_BYTES
from tests.serve.conftest import FLAGS
from tests.serve.process import ROOT, Server, eventually, running_server

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")]

COMPLETIONS = "/v1/completions"
QUESTION = [{"role": "user", "content": "Return the sum of two numbers."}]
LONG = {"prompt": "import os\n", "max_tokens": 1000, "ignore_eos": True, "temperature": 1.5, "seed": 1}


# Without a token, Ray writes one into the home folder. At their usual priority its workers starve beside other tests.
SETTINGS = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_worker_niceness": "0"}


@pytest.fixture(scope="module")
def cluster():
    flags = ("--num-replicas", "2", "--api-key", "secret", "--no-warmup", "--shutdown-timeout", "120", *FLAGS)
    flags += ("--root-path", "/llm")
    with running_server("demo", *flags, module="serve.replicas", env=os.environ | SETTINGS) as server:
        yield server


def processes(cluster):
    return psutil.Process(cluster.process.pid).children(recursive=True)


def engines(cluster):
    found = []
    for process in processes(cluster):
        with contextlib.suppress(psutil.Error):
            found += [process] * "".join(process.cmdline()).startswith("ray::ServeReplica:jgdn:Replica")
    return found


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def running(cluster):
    return {s.labels["replica"]: s.value for s in cluster.samples() if s.name == "vllm:num_requests_running"}


def test_ctrl_c_while_the_replicas_load_ends_them_all_at_once():
    command = [sys.executable, "-m", "serve.app", "--port", "0", "-dp", "2"]
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | SETTINGS, stderr=subprocess.PIPE) as process:
        try:
            eventually(lambda: engines(Server("", process)), 240)
            started = processes(Server("", process))
            process.send_signal(signal.SIGINT)
            assert process.wait(5) == 130
        finally:
            process.terminate()
        eventually(lambda: not any(map(alive, started)), 5)
        log = process.stderr.read().decode()
    assert log.endswith("Interrupted before the server was ready.\n") and "Traceback" not in log


def test_the_ingress_takes_the_root_path_and_counts_statuses_once(cluster):
    assert [cluster.call("/llm/detokenize", {"tokens": [1]}, key).status for key in (None, {})] == [200, 401]
    assert [cluster.metric("jgdn:http_responses_total", handler="/detokenize", code=c) for c in ("200", "401")] == [
        1,
        1,
    ]


def test_ray_keeps_to_loopback_and_starts_no_usage_reporter(cluster):
    addresses = set()
    for process in processes(cluster):
        with contextlib.suppress(psutil.NoSuchProcess):
            assert "dashboard.py" not in " ".join(process.cmdline()[:3])
            addresses |= {end.ip for c in process.net_connections() for end in (c.laddr, c.raddr) if end}
    assert addresses and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses)


def test_the_key_the_errors_and_the_open_routes_are_intact(cluster):
    assert cluster.call(COMPLETIONS, {"prompt": "x"}, {}).status == 401
    assert [cluster.call(path, headers={}).status for path in ("/", "/health", "/metrics")] == [200] * 3
    refusal = cluster.call(COMPLETIONS, {"prompt": [1] * 2000, "stream": True})
    assert (refusal.status, refusal.json["error"]["code"]) == (400, "context_length_exceeded")
    assert cluster.call("/v1/models").json["data"][0]["id"] == "demo"


def test_without_a_key_another_sites_page_is_refused_through_ray():
    flags = ("--num-replicas", "1", "--no-warmup", *FLAGS)
    with running_server("demo", *flags, module="serve.replicas", env=os.environ | SETTINGS) as server:
        headers = [{}, {"Origin": server.url}, {"Origin": "https://other.example"}, {"Host": "other.example"}]
        assert [server.call("/tokenize", {"prompt": "x"}, each).status for each in headers] == [200, 200, 403, 403]


def test_a_running_serve_on_another_address_needs_a_key():
    program = """
from serve.ray import cluster
with cluster.connected(None):
    from ray import serve
    from serve import flags, listener
    from serve.ray import application
    with listener.bind("127.0.0.2", 0) as free:
        port = free.getsockname()[1]
    serve.start(http_options={"host": "127.0.0.2", "port": port})
    launch = flags.parse([], replicated=True)
    application.running(launch, launch.settings, listener.bind("127.0.0.1", 0)).__enter__()
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=os.environ | SETTINGS, capture_output=True)
    assert b"EngineError: Ray Serve already listens on 127.0.0.2. Pass --api-key" in done.stderr


def test_the_openai_client_streams_through_ray(cluster):
    with cluster.client() as client:
        ask = {"model": "demo", "messages": QUESTION, "max_tokens": 12, "temperature": 0, "reasoning_effort": "none"}
        whole = client.chat.completions.create(**ask).choices[0].message.content
        pieces = [event.choices[0].delta.content for event in client.chat.completions.create(**ask, stream=True)]
    assert len(pieces) == 13 and "".join(filter(None, pieces)) == whole != ""


def test_the_other_dialects_a_grammar_and_a_compressed_body_go_through_ray(cluster):
    ask = {"model": "demo", "messages": QUESTION, "max_tokens": 8, "extra_body": {"guided_choice": ["yes"]}}
    with cluster.anthropic() as client, client.messages.stream(**ask) as stream:
        assert stream.get_final_text() == "yes"
    assert cluster.call("/v1/messages", {}, {}).json["error"]["type"] == "authentication_error"
    body = gzip.compress(b'{"input": "x", "max_output_tokens": 2, "stream": true}')
    reply = cluster.call("/v1/responses", body, {"X-Api-Key": "secret", "Content-Encoding": "gzip"})
    assert reply.named_events[-1]["response"]["id"].endswith(f"_{reply.headers['X-Request-Id']}")


def test_a_stored_response_is_found_by_any_replica(cluster):
    def ask(session, **fields):
        body = {"input": "x", "max_output_tokens": 2, "reasoning": {"effort": "none"}, **fields}
        return cluster.call("/v1/responses", body, {"X-Api-Key": "secret", "X-Session-Id": str(session)})

    firsts = {(reply := ask(session)).headers["X-Replica"]: reply.json for session in range(16)}
    (home, mine), (away, other) = firsts.items()
    assert {ask(session, previous_response_id=mine["id"]).headers["X-Replica"] for session in range(8)} == {home}
    item, question = mine["output"][0], {"role": "user", "content": "And?"}
    named, whole = (
        ask(0, previous_response_id=other["id"], input=[each, question]) for each in ({"id": item["id"]}, item)
    )
    assert named.headers["X-Replica"] == away and named.json["usage"] and "X-Jgdn-Warning" not in named.headers
    assert named.json["usage"]["input_tokens"] == whole.json["usage"]["input_tokens"]
    assert cluster.call(path := f"/v1/responses/{mine['id']}").json == mine
    assert (cluster.call(path, method="DELETE").status, cluster.call(path).status) == (200, 404)


def test_a_long_answer_comes_through_ray_whole(cluster):
    reply = cluster.call(COMPLETIONS, {"prompt": [5] * 900, "prompt_logprobs": 20, "max_tokens": 1})
    assert int(reply.headers["Content-Length"]) == len(reply.data) > WRITE_BYTES
    assert reply.headers["Content-Type"] == "application/json"
    assert len(reply.json["choices"][0]["prompt_logprobs"]) == 900


def test_a_conversation_stays_on_one_replica_and_conversations_spread(cluster):
    def replica(*contents):
        messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]
        return cluster.call("/tokenize", {"messages": messages}).headers["X-Replica"]

    first = [replica(f"Question {i}") for i in range(24)]
    assert [replica(f"Question {i}", "Answer", "And?") for i in range(24)] == first
    assert len(set(first)) == 2


@pytest.mark.parametrize("streamed", [False, True])
def test_a_client_that_leaves_frees_its_slots(cluster, streamed):
    aborted = cluster.metric("vllm:request_success_total", finished_reason="abort")
    with contextlib.closing(cluster.open(COMPLETIONS, LONG | {"n": 12, "stream": streamed})):
        eventually(lambda: cluster.metric("vllm:num_requests_running"))
    cluster.wait_until_idle()
    assert cluster.metric("vllm:request_success_total", finished_reason="abort") == aborted + 12


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_killing_a_replica_ends_its_streams_and_it_comes_back(cluster):
    def read(stream):
        try:
            return [event.choices[0].finish_reason for event in stream][-1]
        except openai.APIError as error:
            return error.message

    before = set(running(cluster))
    with cluster.client() as client, ThreadPoolExecutor(8) as pool:
        # They share a prefix, so four fill one replica and the others spill over to the second.
        fields = LONG | {"max_tokens": 500}
        streams = [
            client.completions.create(model="demo", prompt="x", stream=True, extra_body=fields) for _ in range(6)
        ]
        owners = [stream.response.headers["X-Replica"] for stream in streams]
        assert sorted(map(owners.count, before)) == [2, 4]
        endings = pool.map(read, streams)
        engines(cluster)[0].kill()
        endings = list(endings)
    lost = {owner for owner, ending in zip(owners, endings, strict=True) if "was lost" in ending}
    assert len(lost) == 1
    assert all((ending == "length") == (owner not in lost) for owner, ending in zip(owners, endings, strict=True))

    assert cluster.call("/health").status == 200
    assert [cluster.call(COMPLETIONS, {"prompt": f"x{i}", "max_tokens": 2}).status for i in range(8)] == [200] * 8
    (new,) = eventually(lambda: set(running(cluster)) - before, 240)
    assert set(running(cluster)) == (before - lost) | {new}
    prompts = ({"prompt": secrets.token_hex(4), "max_tokens": 2} for _ in range(100))
    assert (
        next(r for body in prompts if (r := cluster.call(COMPLETIONS, body)).headers["X-Replica"] == new).status == 200
    )


def test_sigterm_drains_and_leaves_no_process(cluster):
    started = processes(cluster)
    with contextlib.closing(cluster.open(COMPLETIONS, LONG | {"max_tokens": 300, "stream": True})) as connection:
        response = connection.getresponse()
        cluster.process.terminate()
        data = response.read()
    assert data.count(b'"drafted"') == 300 and data.endswith(b"data: [DONE]\n\n")
    assert cluster.process.wait(120) == 0
    eventually(lambda: not any(map(alive, started)))
