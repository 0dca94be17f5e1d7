"""What a client gets when its own request fails in the engine, grows too large, or is abandoned."""

import asyncio
import contextlib
import json
import logging
import threading
import tracemalloc

import numpy as np
import psutil
import pytest

import jgdn
from jgdn.engine.results import Logprobs, Token, Update, Usage
from jgdn.text import image_files
from serve import worker
from serve.api import choices
from serve.api.chat import ChatHandler
from serve.api.long_answers import json_parts
from serve.api.model import ServedModel
from tests.pictures import data_url, picture
from tests.serve.process import eventually
from tests.serve.scripted import ScriptedEngine, scripted_server, seeing_engine

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hi"}], "input": "Hi"}
SCORED = HELLO | {"n": 128, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}


class FailingEngine(ScriptedEngine):
    def _updates(self, output, script):
        yield next(super()._updates(output, script))
        raise jgdn.EngineError("The logits are not finite.")


def test_an_error_in_one_requests_update_is_raised_or_reported_in_every_dialect():
    engine = FailingEngine()
    with scripted_server(engine) as server:
        for call in (engine.generate, lambda p: list(engine.stream(p)), lambda p: asyncio.run(engine.agenerate(p))):
            with pytest.raises(jgdn.EngineError, match="not finite"):
                call("Hi")
        for route in ("completions", "chat/completions", "messages", "responses"):
            body = {"prompt": "Hi"} if route == "completions" else HELLO
            whole, stream = (server.call(f"/v1/{route}", body | {"stream": each}) for each in (False, True))
            assert whole.status == 500 and "not finite" in whole.json["error"]["message"]
            last = stream.events[-1] if "completions" in route else stream.named_events[-1]
            assert "not finite" in last.get("response", last)["error"]["message"]
        assert server.call("/health").status == 200


def test_a_grammar_outlives_sigterm_and_one_that_is_killed_is_the_servers_fault():
    before, engine = set(psutil.Process().children()), ScriptedEngine("a" * 400, run=1, step_seconds=0.005)
    with scripted_server(engine) as server:
        for stop, status in ((psutil.Process.terminate, 200), (psutil.Process.kill, 500)):
            body = {"prompt": "x", "guided_regex": "a+", "max_tokens": 60}
            with contextlib.closing(server.open("/v1/completions", body)) as connection:
                eventually(lambda: engine.running)
                (parent,) = set(psutil.Process().children()) - before
                for process in (*parent.children(), parent):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        stop(process)
                response = connection.getresponse()
                assert (response.status, b"was killed" in response.read()) == (status, status == 500)
        assert server.call("/v1/completions", body).status == 200


def test_a_whole_response_is_held_in_under_500_bytes_a_token():
    """With logprobs that compress as a real model's do: other tokens and other values at each position."""
    rng, tokens = np.random.default_rng(0), 1000
    with ScriptedEngine() as engine:
        handler = ChatHandler(ServedModel(engine.builder), SCORED | {"n": 1}, "id")
    ids = (rng.gumbel(size=(tokens, 4000)) - 1.3 * np.log(np.arange(1, 4001))).argsort()[:, -20:]  # distinct, by Zipf
    values = -rng.exponential(5, (tokens, 20)).astype(np.float32)
    scores = [Logprobs(v[0], tuple(zip(i, v, strict=True))) for i, v in zip(ids.tolist(), values.tolist(), strict=True)]
    engine.tokenizer.decode(range(4000))  # its own table is no part of the response
    tracemalloc.start()
    for score in scores:
        assert not list(handler.events(0, Update((Token(score.top[0][0], "a", False, score),), Usage())))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 500 * tokens
    content = json.loads(b"".join(json_parts(handler.whole())))["choices"][0]["logprobs"]["content"]
    assert [[each["logprob"] for each in entry["top_logprobs"]] for entry in content] == values.tolist()


def test_a_whole_response_is_bounded_and_is_never_a_slow_reader(scripted, monkeypatch):
    monkeypatch.setattr(worker, "MAX_UNREAD_TOKENS", 1)
    assert scripted.call(CHAT, SCORED | {"max_tokens": 6}).json["usage"]["completion_tokens"] == 6 * 128
    monkeypatch.setattr(choices, "MAX_WHOLE_BYTES", 2**20)
    reply = scripted.call(CHAT, SCORED)
    assert (reply.status, reply.json["error"]["code"]) == (400, "response_too_large")
    eventually(lambda: not scripted.engine.running)


def with_images(*images):
    parts = [{"type": "image_url", "image_url": {"url": data_url(image)}} for image in images]
    return {"messages": [{"role": "user", "content": parts}], "max_tokens": 1}


def test_the_images_of_a_client_that_has_left_are_not_decoded(tmp_path, monkeypatch, caplog):
    decoded, decode, resume = [], image_files.decode, threading.Event()
    monkeypatch.setattr(image_files, "decode", lambda *given: (decoded.append(1), resume.wait(60), decode(*given))[-1])
    caplog.set_level(logging.INFO, "jgdn")
    with scripted_server(seeing_engine(tmp_path)) as server:
        # Four are decoding their first image, and two wait for a thread.
        bodies = [with_images(*(picture(16, 16, 9 * client + i) for i in range(9))) for client in range(6)]
        connections = [server.open(CHAT, body) for body in bodies]
        eventually(lambda: len(decoded) == 4)
        for connection in connections:
            connection.close()
        eventually(lambda: caplog.text.count(" 499 ") == 6)
        resume.set()
        assert server.call(CHAT, with_images(picture(24, 24))).status == 200
    assert len(decoded) == 4 + 1


@pytest.mark.parametrize("shared", [False, True])
def test_each_key_has_its_own_image_cache_unless_it_is_shared(tmp_path, shared):
    engine = seeing_engine(tmp_path)
    with scripted_server(engine, api_keys=("a", "b"), shared_prefix_cache=shared) as server:
        for key in "aab":
            assert server.call(CHAT, with_images(picture(16, 16)), {"Authorization": f"Bearer {key}"}).status == 200
    first, again, other = (each.images.placed[0][1] for each in engine.submitted)
    assert again is first and (other is first) == shared
