"""A long answer leaves in several writes, and says what it would in one."""

import asyncio
import contextlib
import http.client

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serve import listener
from serve.api.chat import ChatHandler
from serve.api.long_answers import MANY_TOKENS, WRITE_BYTES, frame_parts, json_parts
from serve.api.protocol import frame, to_json
from tests.serve.process import eventually
from tests.serve.scripted import ScriptedEngine, scripted_server
from tests.text.demo import TOKENIZER

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
TEXT = "é = 1\n" * 800
SCORED = {"prompt_logprobs": 20, "max_tokens": 1}
LONG_ANSWERS = {
    "a scored prompt": (COMPLETIONS, SCORED | {"prompt": TEXT}),
    "a scored chat": (CHAT, SCORED | {"messages": [{"role": "user", "content": TEXT}]}),
    "many echoes": (COMPLETIONS, {"prompt": "é" + " " * 30_000, "echo": True, "n": 128, "max_tokens": 1}),
    "many ids": (COMPLETIONS, {"prompt": [1000] * 8000, "return_token_ids": True, "n": 128, "max_tokens": 1}),
    "a scored reply": (CHAT, {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 20}),
}
LEAVES = st.none() | st.booleans() | st.integers(-9, 9) | st.text(max_size=3)
VALUES = st.recursive(
    LEAVES | st.builds(lambda entry, count: [entry] * count, LEAVES, st.sampled_from([255, 256, 257, 512, 600])),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("choices") | st.text(max_size=2), inner),
    max_leaves=8,
)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(VALUES)
def test_the_parts_add_up_to_the_whole(value):
    assert b"".join(json_parts(value)) == to_json(value)
    events = [{"choices": value}, {"text": "\u2028é"}]
    assert b"".join(frame_parts(events)) == frame(events)


@pytest.fixture(scope="module")
def server():
    with scripted_server(ScriptedEngine("x = 1\n" * 800, run=2000)) as server:
        yield server


@pytest.mark.parametrize(
    ("fields", "on_the_loop"),
    [({"max_tokens": 1}, True), ({}, False), ({"max_tokens": 1, "echo": True, "continue_final_message": True}, False)],
)
def test_only_a_short_answer_is_put_together_on_the_event_loop(server, monkeypatch, fields, on_the_loop):
    loops, whole = [], ChatHandler.whole
    monkeypatch.setattr(ChatHandler, "whole", lambda self: loops.append(asyncio._get_running_loop()) or whole(self))
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": TEXT}]
    server.call(CHAT, {"messages": messages} | fields)
    assert [loop is not None for loop in loops] == [on_the_loop]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", LONG_ANSWERS)
def test_no_write_is_long(server, monkeypatch, name, stream):
    sizes, write = [], listener.web.StreamResponse.write

    async def counting(self, data):
        sizes.append(len(data))
        await write(self, data)

    monkeypatch.setattr(listener.web.StreamResponse, "write", counting)
    path, body = LONG_ANSWERS[name]
    reply = server.call(path, body | {"stream": stream})
    assert sum(sizes) == len(reply.data) > 2 * WRITE_BYTES and max(sizes) < 1.5 * WRITE_BYTES
    if stream:
        assert reply.data.isascii() and reply.events[-1]["choices"][0]["finish_reason"]
    else:
        assert reply.json["usage"] and reply.headers["Content-Length"] == str(len(reply.data))
        assert reply.headers["Content-Type"] == "application/json"


@pytest.mark.parametrize("count", [0, 1, 999, 1001, 200_001])
def test_detokenize_joins_characters_across_its_pieces(server, count):
    spelling = TOKENIZER.encode('😀"\n' + " " * 64 + "é")
    assert TOKENIZER.decode(spelling[:2]) == "\ufffd" and MANY_TOKENS % len(spelling) == 0  # every cut is in the emoji
    tokens = (spelling * count)[2 : 2 + count]
    assert server.call("/detokenize", {"tokens": tokens}).json == {"prompt": TOKENIZER.decode(tokens)}


def test_a_client_that_never_reads_a_long_answer_gives_its_place_up(monkeypatch):
    monkeypatch.setattr(listener, "STALL_SECONDS", 0.1)
    engine = ScriptedEngine()
    with (
        scripted_server(engine, max_concurrent_requests=1) as server,
        contextlib.closing(server.open(COMPLETIONS, SCORED | {"prompt": [5] * 20_000})) as stalled,
    ):
        response = stalled.getresponse()
        eventually(lambda: server.call(COMPLETIONS, {"prompt": "x"}).status == 200)
        with pytest.raises((ConnectionError, http.client.IncompleteRead)):
            response.read()
