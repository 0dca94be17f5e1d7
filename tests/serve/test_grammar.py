"""Grammars, driven as the engine drives them."""

import json
import random

import jsonschema
import numpy as np
import pytest

from jgdn.errors import RequestError
from jgdn.text.grammar import GrammarCompiler
from serve.api.formats import request_grammar
from serve.tools import ToolUse
from tests.serve.schemas import random_schema
from tests.serve.scripted import TOKENIZER
from tests.serve.test_reply import call, parse

VOCAB = TOKENIZER.size + 45  # a model has more rows than its tokenizer has tokens
END, OTHER_END = TOKENIZER.end_token, TOKENIZER.added["<|endoftext|>"]
COMPILER = GrammarCompiler(TOKENIZER, VOCAB, (END, OTHER_END))
AGE = {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"], "additionalProperties": False}


def json_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}


def tools(parameters, strict=False, **fields):
    function = {"name": "run", "parameters": parameters, "strict": strict}
    return {"tools": [{"type": "function", "function": function}], **fields}


def compiled(body, tool_format="xml", thinking=False):
    return request_grammar(body, COMPILER, ToolUse.parse(body), tool_format, thinking=thinking)


def allowed(grammar, drafts=()):
    """bool[len(drafts) + 1, VOCAB]"""
    masks = np.full((len(drafts) + 1, -(-VOCAB // 32)), -1, np.int32)
    grammar.fill(drafts, masks)
    return np.unpackbits(masks.view(np.uint8), axis=1, bitorder="little")[:, :VOCAB].astype(bool)


def accepts(grammar, text):
    """Whether the text, in any tokens that the grammar lets through, is a whole reply."""
    grammar, rest = grammar.copy(), text.encode()
    while rest:
        options = [int(token) for token in np.flatnonzero(allowed(grammar)[0])]
        options = [token for token in options if rest.startswith(TOKENIZER.token_bytes(token))]
        if not options:
            return False
        token = max(options, key=lambda token: len(TOKENIZER.token_bytes(token)))
        grammar.advance(token)
        rest = rest[len(TOKENIZER.token_bytes(token)) :]
    return bool(allowed(grammar)[0, END])


CLOSING = np.array([1000.0 if TOKENIZER.token_bytes(token) in b'"}],\n</>' else 1.0 for token in range(VOCAB)])


def random_reply(grammar, rng):
    """What a model that knows nothing writes under the grammar, or None if it goes on too long."""
    tokens = []
    while len(tokens) < 400:
        mask = allowed(grammar)[0]
        if mask[END]:
            return TOKENIZER.decode(tokens)
        tokens.append(int(rng.choice(VOCAB, p=mask * CLOSING / (mask * CLOSING).sum())))
        grammar.advance(tokens[-1])
    return None


def test_masks_for_drafts_equal_masks_token_by_token_wherever_the_thinking_ends():
    tokens = [*TOKENIZER.encode('a b c d e\n</think>\n\n{"age": 41}'), END]
    answer = tokens.index(TOKENIZER.added["</think>"]) + 1
    grammar, expected = compiled(json_format(AGE), thinking=True), []
    for token in tokens:
        expected.append(allowed(grammar)[0])
        assert expected[-1][token]
        grammar.advance(token)
    assert all(np.flatnonzero(~mask).tolist() == sorted((END, OTHER_END)) for mask in expected[:answer])
    assert expected[answer].sum() < 20
    assert np.flatnonzero(expected[-1]).tolist() == sorted((END, OTHER_END))

    grammar = compiled(json_format(AGE), thinking=True)
    for start, token in enumerate(tokens):
        drafts = tokens[start : start + 5]
        want = expected[start : start + 6]
        np.testing.assert_array_equal(allowed(grammar, drafts)[: len(want)], want)
        grammar.advance(token)


def test_a_forbidden_draft_leaves_the_grammar_as_it_was():
    grammar = compiled(json_format(AGE))
    drafts = [*TOKENIZER.encode('{"'), *TOKENIZER.encode("name is")]
    masks = allowed(grammar, drafts)
    assert not all(masks[i, draft] for i, draft in enumerate(drafts))
    assert accepts(grammar, '{"age": 1}')
    with pytest.raises(RequestError, match="grammar"):
        grammar.advance(TOKENIZER.encode("name")[0])


@pytest.mark.parametrize("vocab", [8191, 8192, 8193])
def test_ids_without_text_are_never_allowed(vocab):
    masks = np.full((1, -(-vocab // 32)), -1, np.int32)
    GrammarCompiler(TOKENIZER, vocab, [END]).compile("start: /.*/").fill([], masks)
    bits = np.unpackbits(masks.view(np.uint8), bitorder="little")
    assert bits[: TOKENIZER.size].any() and not bits[TOKENIZER.size :].any()


@pytest.mark.parametrize(
    ("body", "good", "bad"),
    [
        (json_format(AGE), ['{"age":1}', '{\n  "age": 1\n}'], ["{}", '{"age": "1"}', "{" + " " * 99 + '"age":1}']),
        ({"response_format": {"type": "json_object"}}, ['{"a": [1, null]}'], ["[1]", "yes", "{" + "\n" * 9 + "}"]),
        ({"structured_outputs": {"choice": ["yes", 'n"é😀']}}, ["yes", 'n"é😀'], ["ye", "maybe"]),
        ({"structured_outputs": {"regex": r"\d+/\d+"}}, ["1/20"], ["1/", "a"]),
        ({"guided_json": json.dumps(AGE)}, ['{"age": 3}'], ["{}"]),
        (tools(AGE, tool_choice="required"), [call(age=1), f"{call(age=1)}\n{call(age=2)}"], ["hi", call(), call("x")]),
        (
            tools(AGE, tool_choice="required", parallel_tool_calls=False),
            [call(age=1)],
            [f"{call(age=1)}\n{call(age=2)}"],
        ),
        (tools(AGE, strict=True), ["hi", f"So:\n\n{call(age=1)}", call(age=1)], [call(age="old")]),
        (tools(AGE, **json_format(AGE)), ['{"age": 1}', call(age=1)], ["hi"]),
        (tools({}, tool_choice={"type": "function", "function": {"name": "run"}}), [call()], [call(a=1)]),
    ],
)
def test_what_a_request_allows(body, good, bad):
    grammar = compiled(body)
    assert [text for text in good + bad if accepts(grammar, text)] == good


def test_bare_strings_follow_their_schema():
    properties = {
        "any": {"type": "string"},
        "person": {"properties": {"age": {"type": "integer"}}},
        "unit": {"$ref": "#/$defs/unit"},
        "code": {"type": "string", "pattern": "^[a-z]+$", "maxLength": 3},
        "units": {"type": "array", "items": {"$ref": "#/$defs/unit"}},
    }
    schema = {"type": "object", "properties": properties, "$defs": {"unit": {"enum": ["c", "f"]}}}
    grammar = compiled(tools(schema, tool_choice="required"))
    assert accepts(grammar, call(any="if a < b:\n    </p>\n", unit="c", code="abc", units='["f"]'))
    for wrong in ({"unit": '"c"'}, {"code": "abcd"}, {"code": "a1"}, {"person": '{"age": "x"}'}, {"units": '["k"]'}):
        assert not accepts(grammar, call(**wrong))


@pytest.mark.parametrize("tool_format", ["xml", "json"])
def test_a_required_call_parses_to_valid_arguments(tool_format):
    finished = 0
    for seed in range(25):
        schema = random_schema(random.Random(seed), top=True)
        body = tools(schema, tool_choice="required")
        text = random_reply(compiled(body, tool_format), np.random.default_rng(seed))
        if text is not None:
            _, content, calls, finish = parse([text], use=ToolUse.parse(body))
            assert (content, len(calls), finish) == (None, 1, "tool_calls"), text
            jsonschema.validate(calls[0][1], schema)
            finished += 1
    assert finished >= 20


@pytest.mark.parametrize(
    ("body", "param"),
    [
        (json_format({"type": "array", "uniqueItems": True}), "response_format"),
        (json_format({"type": "integer", "minimum": 2, "maximum": 1}), "response_format"),
        (json_format({"$ref": "#/nowhere"}), "response_format"),
        (json_format({"$ref": "other.json"}), "response_format"),
        (json_format(None), "response_format"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_choice": ["\ud800"]}, "guided_choice"),
        ({"guided_regex": "\ud800"}, "guided_regex"),
        ({"structured_outputs": {"grammar": "root ::= 'a'"}}, "structured_outputs"),
        (json_format(AGE) | {"guided_choice": ["a"]}, "response_format"),
        (json_format(AGE) | {"ignore_eos": True}, "ignore_eos"),
        (tools({"properties": {"a": {"type": "colour"}}}, tool_choice="required"), "tool_choice"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(body, param):
    with pytest.raises(RequestError) as refusal:
        compiled(body)
    assert refusal.value.param == param


def test_ordinary_requests_have_no_grammar():
    assert compiled(tools(AGE, response_format={"type": "text"})) is None


def test_a_schema_that_refers_to_itself_without_end_is_read_quickly():
    loop = {"anyOf": [{"$ref": "#/properties/a"}] * 50}
    assert ToolUse.parse(tools({"properties": {"a": loop}})).tools["run"].types("a") == {None}
