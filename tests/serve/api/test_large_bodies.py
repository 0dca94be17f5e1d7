"""A body may be as large as the providers take, if it is mostly images and files."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serve import body_memory
from serve.api import large_bodies
from serve.api.errors import HttpError
from serve.api.protocol import parse_body
from tests.serve.process import eventually

STRINGS = st.lists(st.sampled_from(["A" * 20, "data:a/b;base64,", '"', "\\", "/", "\n", ",", "é"]), max_size=5).map(
    "".join
)
VALUES = st.recursive(
    STRINGS | st.just(10**25),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("data") | STRINGS, inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(VALUES)
def test_taking_the_files_out_changes_nothing(value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(large_bodies, "_SHORTEST", 16)
        patch.setattr(large_bodies, "_SLICE", 7)
        body = {"messages": value, "tools": value}
        assert parse_body(json.dumps(body).replace("/", "\\/").encode()) == body


def test_only_the_files_of_parts_are_beyond_the_limit_on_text(monkeypatch):
    monkeypatch.setattr(large_bodies, "MAX_TEXT_BYTES", 2**20)
    data = "A" * 2**21

    def body(**part):
        return {"messages": [{"content": [{"type": "tool_result", "content": [part]}]}]}

    for part in ({"source": {"data": data}}, {"image_url": {"url": f"data:;base64,{data}"}}, {"file_data": data}):
        assert parse_body(json.dumps(body(**part)).encode()) == body(**part)
    for part in ({"text": data}, {"source": {"type": "text", "data": data}}, {"input": {"data": data}}, {data: 1}):
        with pytest.raises(HttpError, match="apart from its images and files"):
            parse_body(json.dumps(body(**part)).encode())


def test_large_bodies_share_a_bound_that_keeps_no_small_one_out(scripted, monkeypatch):
    monkeypatch.setattr(body_memory, "MAX_BYTES", 3 * 2**20)
    totals, hold = [], body_memory.BodyMemory.hold
    monkeypatch.setattr(
        body_memory.BodyMemory, "hold", lambda self, *given: totals.append(hold(self, *given) or self._total)
    )
    large, headers = b'{"prompt": "x"}'.ljust(3 * 2**20), {"X-Api-Key": "secret", "Content-Length": str(2**23)}
    with contextlib.closing(scripted.open("/tokenize", large, headers)):
        eventually(lambda: 2 * 2**20 in totals, 5)
        assert scripted.call("/tokenize", large).status == 429
        assert scripted.call("/tokenize", {"prompt": "x"}).status == 200
    eventually(lambda: scripted.call("/tokenize", large).status == 200, 5)
