"""/openapi.json describes what the server takes."""

import jsonschema
import pytest

from jgdn.text.builder import FIELDS
from serve.api.routes import COMPUTING, GENERATING
from tests.serve.scripted import ScriptedEngine, scripted_server
from tests.serve.test_flags import launch

HELLO = {"messages": [{"role": "user", "content": "Hi"}]}
TOOLS = [{"type": "function", "function": {"name": "run", "parameters": {}}}]


@pytest.fixture
def document(scripted):
    return scripted.call("/openapi.json", headers={}).json


def fits(document, schema, value):
    schema = schema["content"]["application/json"]["schema"] | {"components": document["components"]}
    return jsonschema.Draft202012Validator(schema).is_valid(value)


@pytest.mark.parametrize(
    ("path", "good", "bad"),
    [
        ("/v1/chat/completions", HELLO | {"tools": TOOLS, "stop": "x", "logprobs": True}, {"temperature": -1}),
        ("/v1/chat/completions", HELLO | {"logit_bias": {"5": 1}, "reasoning_effort": "low"}, {"n": 129}),
        ("/v1/chat/completions", HELLO | {"prediction": {"type": "content", "content": "x"}}, {"prediction": 1}),
        ("/v1/completions", {"prompt": [[1], [2]], "logprobs": 2, "max_tokens": 3}, {"top_p": 2}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 3}, {"instructions": 1}),
        ("/v1/messages", HELLO | {"max_tokens": 3, "system": "x"}, {"stop_sequences": 1}),
        ("/v1/messages/count_tokens", HELLO, {"messages": 1}),
        ("/tokenize", {"prompt": "x"}, {"prompt": 1}),
        ("/detokenize", {"tokens": [1]}, {"tokens": [-1]}),
    ],
)
def test_the_schema_and_the_server_agree(scripted, document, path, good, bad):
    operation = document["paths"][path]["post"]
    assert fits(document, operation["requestBody"], good) and scripted.call(path, good).status == 200
    refused = scripted.call(path, good | bad)
    assert not fits(document, operation["requestBody"], good | bad) and refused.status == 400
    assert fits(document, operation["responses"]["default"], refused.json)


def test_it_has_every_route_with_a_body_every_field_and_the_need_for_a_key(scripted, document):
    assert {path for path, methods in document["paths"].items() if "post" in methods} == {*GENERATING, *COMPUTING}
    assert set(document["components"]["schemas"]["ChatRequest"]["properties"]) > FIELDS
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            reply = scripted.call(path, headers={}, method=method.upper())
            assert reply.status == (401 if operation["security"] else 200)


def test_it_names_the_root_path_and_can_be_left_out():
    with scripted_server(ScriptedEngine(), root_path=launch("--root-path /llm").settings.root_path) as server:
        assert server.call("/llm/openapi.json").json["servers"] == [{"url": "/llm"}]
    with scripted_server(ScriptedEngine(), openapi=launch("--disable-fastapi-docs").settings.openapi) as server:
        assert server.call("/openapi.json").status == 404
