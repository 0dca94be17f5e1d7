"""Grammars in their processes, driven as the engine drives them."""

import contextlib
import json
import random
import shutil
import signal

import jsonschema
import numpy as np
import psutil
import pytest

from jgdn.errors import RequestError
from jgdn.text import grammar as grammars
from jgdn.text.grammar import GrammarCompiler
from jgdn.text.lark import Format
from jgdn.text.tokenizer import Tokenizer
from jgdn.text.tools import Tool, ToolUse
from tests.checkpoints import write_checkpoint
from tests.serve.process import eventually
from tests.text.demo import SIZE, TOKENIZER, call
from tests.text.replies import parse_with
from tests.text.schemas import random_schema

VOCAB = SIZE + 45  # a model has more rows than its tokenizer has tokens
END, OTHER_END = TOKENIZER.end_token, TOKENIZER.added["<|endoftext|>"]
AGE = {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"], "additionalProperties": False}
STRING = {"type": "string"}
TOKEN_BYTES = [TOKENIZER.token_bytes(token) for token in range(VOCAB)]
CLOSING = np.array([1000.0 if data in b'"}],\n</>' else 1.0 for data in TOKEN_BYTES])


@pytest.fixture(scope="module")
def compiler():
    with contextlib.closing(GrammarCompiler(TOKENIZER, VOCAB, (END, OTHER_END))) as compiler:
        yield compiler


@pytest.fixture
def compiled(compiler):
    with contextlib.ExitStack() as held:

        def compiled(wanted, by=compiler):
            grammar = held.enter_context(contextlib.closing(by.compile(wanted)))
            grammar.compiled.result()
            return grammar

        yield compiled


def answer(value, kind="json", **fields):
    return Format("response_format", (kind, value), **fields)


def use(parameters, strict=True, others=(), **fields):
    return ToolUse({tool.name: tool for tool in (Tool("run", parameters, strict), *others)}, **fields)


def required(parameters, tool_format="xml", **fields):
    return Format("tool_choice", None, use(parameters, required=True, **fields), tool_format)


def allowed(constraint, taken=(), drafts=()):
    """bool[len(drafts) + 1, VOCAB], for a chain of drafts."""
    masks = constraint.masks(taken, [tuple(drafts[: end + 1]) for end in range(len(drafts))]).result()
    return np.unpackbits(masks.view(np.uint8), axis=1, bitorder="little")[:, :VOCAB].astype(bool)


def accepts(grammar, text):
    """Whether the text, in the longest tokens that the grammar lets through, is a whole reply."""
    constraint, rest = grammar.constraint(), text.encode()
    mask = allowed(constraint)[0]
    while rest:
        options = [token for token in np.flatnonzero(mask).tolist() if rest.startswith(TOKEN_BYTES[token])]
        if not options:
            return False
        token = max(options, key=lambda token: len(TOKEN_BYTES[token]))
        mask, rest = allowed(constraint, [token])[0], rest[len(TOKEN_BYTES[token]) :]
    return bool(mask[END])


def random_reply(grammar, rng):
    """What a model that knows nothing writes under the grammar, or None if it goes on too long."""
    constraint, tokens = grammar.constraint(), []
    while len(tokens) < 400:
        mask = allowed(constraint, tokens[-1:])[0]
        if mask[END]:
            return TOKENIZER.decode(tokens)
        tokens.append(int(rng.choice(VOCAB, p=mask * CLOSING / (mask * CLOSING).sum())))
    return None


def test_masks_for_drafts_equal_masks_token_by_token_wherever_the_thinking_ends(compiled):
    tokens = [*TOKENIZER.encode('a b c d e\n</think>\n\n{"age": 41}'), END]
    first = tokens.index(TOKENIZER.added["</think>"]) + 1
    grammar = compiled(answer(AGE, thinking=True))
    one = grammar.constraint()
    expected = [allowed(one, tokens[max(0, at - 1) : at])[0] for at in range(len(tokens))]
    assert all(mask[token] for mask, token in zip(expected, tokens, strict=True))
    assert all(np.flatnonzero(~mask).tolist() == sorted((END, OTHER_END)) for mask in expected[:first])
    assert expected[first].sum() < 20
    assert np.flatnonzero(expected[-1]).tolist() == sorted((END, OTHER_END))

    for run in (1, 2, 3, 4):
        other = grammar.constraint()
        for start in range(0, len(tokens), run):
            want = expected[start : start + 6]
            got = allowed(other, tokens[max(0, start - run) : start], tokens[start : start + 5])
            np.testing.assert_array_equal(got[: len(want)], want)


def test_a_forbidden_draft_leaves_the_grammar_as_it_was_and_a_forbidden_token_ends_one_reply(compiled):
    grammar, drafts = compiled(answer(AGE)), [*TOKENIZER.encode('{"'), *TOKENIZER.encode("name is")]
    masks = allowed(grammar.constraint(), drafts=drafts)
    assert not all(masks[i, draft] for i, draft in enumerate(drafts))
    with pytest.raises(RequestError, match="cannot be enforced"):
        allowed(grammar.constraint(), TOKENIZER.encode("name"))
    assert accepts(grammar, '{"age": 1}')


@pytest.mark.parametrize("vocab", [8191, 8192, 8193])
def test_ids_without_text_are_never_allowed(compiled, vocab):
    with contextlib.closing(GrammarCompiler(TOKENIZER, vocab, [END])) as compiler:
        masks = compiled(answer(".*", "regex"), compiler).constraint().masks([], []).result()
    bits = np.unpackbits(masks.view(np.uint8), bitorder="little")
    assert masks.shape == (1, -(-vocab // 32)) and bits[:SIZE].any() and not bits[SIZE:].any()


TWO = f"{call(age=1)}\n{call(age=2)}"
BY_ID = {"properties": {"id": {"type": "integer"}}, "required": ["id"]}
BY_ZIP = {"properties": {"zip": STRING}, "required": ["zip"]}
LOOSE = {
    "properties": {
        "mail": {"type": "string", "pattern": "^(?!x).+$", "maxLength": 5},
        "tags": {"type": "array", "items": {"type": "integer"}, "uniqueItems": True},
        "when": {"type": "object", "properties": {"at": {"type": "string", "format": "moment"}}},
        "odd": {"type": "colour"},
    }
}


@pytest.mark.parametrize(
    ("wanted", "good", "bad"),
    [
        (answer(AGE), ['{"age":1}', '{\n  "age": 1\n}'], ["{}", '{"age": "1"}', "{" + " " * 99 + '"age":1}']),
        (answer({"type": "object"}), ['{"a": [1, null]}'], ["[1]", "yes", "{" + "\n" * 9 + "}"]),
        (answer(["yes", 'n"é😀'], "choice"), ["yes", 'n"é😀'], ["ye", "maybe"]),
        (answer(r"\d+/\d+", "regex"), ["1/20"], ["1/", "a"]),
        (required(AGE), [call(age=1), TWO], ["hi", call(), call("x")]),
        (required(AGE, parallel=False), [call(age=1)], [TWO]),
        (required({}), [call()], [call(a=1)]),
        (
            Format("tools", None, use(AGE), "xml"),
            ["hi", f"So:\n\n{call(age=1)}", call(age=1), f"The tag\n<tool_call> starts one.\n{call(age=1)}"],
            [call(age="old"), call(age=1).removeprefix("<tool_call>\n")],
        ),
        (answer(AGE, use=use(AGE), tool_format="xml"), ['{"age": 1}', call(age=1)], ["hi"]),
        *(
            (required({union: [BY_ID, BY_ZIP]}), [call(id=1), call(zip="a")], [call(), call(id="a")])
            for union in ("oneOf", "anyOf")
        ),
        (
            required({"properties": {"a": STRING, "b": STRING}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}),
            [call(a=1), call(b=1)],
            [call()],
        ),
        (required({"allOf": [BY_ID, BY_ZIP]}), [call(id=1, zip="a")], [call(id=1)]),
        (
            required({"oneOf": [BY_ID, BY_ZIP]}, "json"),
            ['<tool_call>\n{"name": "run", "arguments": {"zip": "a"}}\n</tool_call>'],
            ['<tool_call>\n{"name": "run", "arguments": {}}\n</tool_call>'],
        ),
        (
            required(AGE, others=[Tool("loose", LOOSE)]),
            [call("loose", mail="x@y", tags="[1, 1]", when='{"at": "noon"}', odd="1"), call(age=1)],
            [call("loose", mail="too long"), call("loose", tags='["a"]'), call(age="old")],
        ),
    ],
)
def test_what_a_format_allows(compiled, wanted, good, bad):
    grammar = compiled(wanted)
    assert [text for text in good + bad if accepts(grammar, text)] == good


def test_bare_strings_follow_their_schema(compiled):
    properties = {
        "any": STRING,
        "person": {"properties": {"age": {"type": "integer"}}},
        "unit": {"$ref": "#/$defs/unit"},
        "code": {"type": "string", "pattern": "^[a-z]+$", "maxLength": 3},
        "units": {"type": "array", "items": {"$ref": "#/$defs/unit"}},
        "some": {"type": "string", "minLength": 20},
        "word": {"type": "string", "pattern": "word"},
    }
    grammar = compiled(required({"type": "object", "properties": properties, "$defs": {"unit": {"enum": ["c", "f"]}}}))
    assert accepts(grammar, call(any="if a < b:\n    </p>\n", unit="c", code="abc", units='["f"]'))
    assert accepts(grammar, call(any="")) and accepts(grammar, call(any="").replace("\n\n", "\n"))
    for wrong in ({"unit": '"c"'}, {"code": "abcd"}, {"code": "a1"}, {"person": '{"age": "x"}'}, {"units": '["k"]'}):
        assert not accepts(grammar, call(**wrong))
    for key in ("some", "word"):  # the parser would end these at the first tag, where they are not valid yet
        assert accepts(grammar, call(**{key: "a\n</p>\nlong enough, with a word"}))
        assert not accepts(grammar, call(**{key: "a\n</parameter>\nlong enough, with a word"}))
        assert not accepts(grammar, call(**{key: "</parameter>\nlong enough, with a word"}))


@pytest.mark.parametrize("limits", [{}, {"minLength": 5}, {"pattern": "source"}])
@pytest.mark.parametrize("length", [70, 300, 100_000])
def test_a_long_strict_string_may_hold_the_closing_tag_in_mid_line(compiled, length, limits):
    wanted = required({"properties": {"text": {"type": "string", "maxLength": length, **limits}}})
    grammar, value = compiled(wanted), ('source = "a</parameter>\n' * 20)[:length]
    assert accepts(grammar, call(text=value))
    assert accepts(grammar, call(text=value + "x")) == (length > len(value))
    assert parse_with(wanted.use, [call(text=value)], exact=True)[2] == [("run", {"text": value})]


@pytest.mark.parametrize("literal", ["a<think>b", "<|im_end|>", "<tool_call>", "e\u0301 \u212b"])
def test_a_literal_is_produced_exactly(compiled, literal):
    rng = np.random.default_rng(0)
    assert random_reply(compiled(answer([literal], "choice")), rng) == literal
    assert json.loads(random_reply(compiled(answer({"const": literal})), rng)) == literal
    wanted = required({"properties": {"a": {"const": literal}}, "required": ["a"]})
    assert random_reply(compiled(wanted), rng) == call(a=literal)


@pytest.mark.parametrize("tool_format", ["xml", "json"])
def test_a_required_call_parses_to_valid_arguments(compiled, tool_format):
    finished = 0
    for seed in range(25):
        schema = random_schema(random.Random(seed), top=True)
        wanted = required(schema, tool_format)
        text = random_reply(compiled(wanted), np.random.default_rng(seed))
        if text is not None:
            _, content, calls, finish = parse_with(wanted.use, [text], exact=True)
            assert (content, len(calls), finish) == (None, 1, "tool_calls"), text
            jsonschema.validate(calls[0][1], schema)
            finished += 1
    assert finished >= 20


@pytest.mark.parametrize(
    "wanted",
    [
        answer({"type": "array", "uniqueItems": True}),
        answer({"type": "integer", "minimum": 2, "maximum": 1}),
        answer({"$ref": "#/nowhere"}),
        answer({"$ref": "other.json"}),
        answer("(", "regex"),
        *(required({"properties": {key: schema}}) for key, schema in LOOSE["properties"].items()),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(compiled, wanted):
    with pytest.raises(RequestError, match=f"{wanted.param} cannot be enforced") as refusal:
        compiled(wanted)
    assert refusal.value.param == wanted.param and "limits" not in str(refusal.value)


def test_a_grammar_that_crashes_or_takes_too_long_ends_alone_and_its_worker_is_replaced(compiled, monkeypatch):
    monkeypatch.setattr(grammars, "MAX_SECONDS", 1)
    chain = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(20_000)}
    before = set(psutil.Process().children())
    with contextlib.closing(GrammarCompiler(TOKENIZER, VOCAB, [END])) as compiler:
        sound = compiled(answer(AGE), compiler)
        (worker,) = set(psutil.Process().children()) - before
        for schema in ({"$ref": "#/$defs/d0", "$defs": chain}, {"type": "integer", "multipleOf": 16777216}):
            with pytest.raises(RequestError, match="limits of 1 seconds a step and 192 MiB"):
                accepts(compiled(answer(schema), compiler), "16777216")
        (only,) = eventually(lambda: len(children := worker.children()) == 1 and children)

        worker.send_signal(signal.SIGKILL)
        eventually(lambda: worker.status() == psutil.STATUS_ZOMBIE)
        assert accepts(sound, '{"age": 1}') and accepts(compiled(answer(AGE), compiler), '{"age": 2}')
        (worker,) = set(psutil.Process().children()) - before
        extra = compiler.compile(answer(AGE))
        extra.compiled.result()
        assert len(worker.children()) == 2 and only.is_running()
        extra.close()
        eventually(lambda: len(worker.children()) == 1)
    assert set(psutil.Process().children()) == before


def test_the_first_grammar_needs_no_file_of_the_checkpoints(compiled, tmp_path):
    tokenizer = Tokenizer(write_checkpoint(tmp_path / "model"))
    shutil.rmtree(tmp_path / "model")
    with contextlib.closing(GrammarCompiler(tokenizer, 512, [tokenizer.end_token])) as compiler:
        masks = compiled(answer(["a", "b"], "choice"), compiler).constraint().masks([], []).result()
    assert np.flatnonzero(np.unpackbits(masks.view(np.uint8), bitorder="little")).tolist() == list(b"ab")


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", "2024-12-31", "2024-11-31"),
        ("time", "23:59:07.5+01:00", "24:00:00Z"),
        ("date-time", "2024-02-28T08:00:00Z", "tomorrow"),
        ("email", "a.b+c@mail.example", "a@"),
        ("hostname", "a-b.example", "a-.example"),
        ("ipv4", "192.0.2.255", "192.0.2.256"),
        ("uri", "https://a.example/b%20c?d=e#f", "no scheme"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123"),
    ],
)
def test_a_strict_tools_string_has_its_format(compiled, name, good, bad):
    grammar = compiled(required({"properties": {"a": {"type": "string", "format": name}}}))
    assert [text for text in (good, bad, "") if accepts(grammar, call(a=text))] == [good]


@pytest.mark.parametrize(
    "schema",
    [{"properties": {"a": STRING | {"format": "moment"}}}, {"properties": {"a": STRING}, "minProperties": 1}],
)
def test_a_rule_that_tags_cannot_enforce_is_refused_only_for_a_strict_tool(compiled, schema):
    with pytest.raises(RequestError, match="run is strict"):
        compiled(required(schema))
    assert accepts(compiled(required(schema, strict=False)), call(a="x"))
