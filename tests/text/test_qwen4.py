"""Qwen4's prompts, replies and grammars."""

import contextlib
import json
from dataclasses import replace
from unittest import mock

import pytest

from jgdn.errors import RequestError
from jgdn.model.vision_config import VisionConfig
from jgdn.schedule.sampling_params import SamplingParams
from jgdn.text.builder import Conversation, RequestBuilder
from jgdn.text.detokenizer import Detokenizer
from jgdn.text.events import Deltas, join_deltas
from jgdn.text.grammar import GrammarCompiler
from jgdn.text.images import ImageReader
from jgdn.text.tokenizer import Tokenizer
from tests.pictures import SETTINGS, picture
from tests.text.demo import call
from tests.text.qwen4_files import ADDED, library_tokenizer, write_text_files
from tests.text.test_template import places

LIBRARY, PLAIN = library_tokenizer(), library_tokenizer()
PLAIN.encode_special_tokens = True
SIZE = LIBRARY.get_vocab_size()

USER = {"role": "user", "content": "Hi"}
PARAMETERS = {"type": "object", "properties": {"code": {"type": "string"}, "times": {"type": "integer"}}}
TOOL = {"type": "function", "function": {"name": "run", "description": "In 東京", "parameters": PARAMETERS}}
OPENING = "<|im_start|>system\n¦Reasoning effort is set to high.¦<|im_end|>\n¦"
HI = "<|im_start|>user\n¦Hi¦<|im_end|>\n¦"
REPLY = "<|im_start|>assistant\n¦<think>"


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    tokenizer = Tokenizer(write_text_files(tmp_path_factory.mktemp("qwen4")))
    pads = {f"{kind}_token_id": tokenizer.added[f"<|{kind}_pad|>"] for kind in ("image", "video")}
    images = ImageReader(VisionConfig(patch_size=4, **pads).with_bounds(SETTINGS, "settings"))
    return RequestBuilder(tokenizer, 2**20, SIZE, (tokenizer.end_token,), images)


def ids_of(text):
    """Each piece between two ¦ is encoded alone, and one that starts with ¬ has no added tokens."""
    encoded = ((PLAIN if piece[:1] == "¬" else LIBRARY).encode(piece.removeprefix("¬")) for piece in text.split("¦"))
    return [id for each in encoded for id in each.ids]


def build(builder, messages, **fields):
    return builder.chat(Conversation.of(messages, fields), fields)


def prompt(builder, messages, **fields):
    return build(builder, messages, **fields).prompt.tolist()


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def test_pieces_are_tokenised_apart_and_system_messages_stay_where_they_are(builder):
    parts = [{"type": "text", "text": text} for text in ("ret", "urn")]
    messages = [said("system", " One. "), said("developer", "Two."), said("user", "\n\nhi\n"), said("system", parts)]
    expected = (
        f"{OPENING}<|im_start|>system\n¦ One. ¦<|im_end|>\n¦<|im_start|>system\n¦Two.¦<|im_end|>\n¦"
        f"<|im_start|>user\n¦\n\nhi\n¦<|im_end|>\n¦<|im_start|>system\n¦ret¦urn¦<|im_end|>\n¦{REPLY}"
    )
    assert prompt(builder, messages) == ids_of(expected)
    assert ids_of("user\n¦\n\nhi") != ids_of("user\n\n\nhi") and ids_of("ret¦urn") != ids_of("return")


def test_tools_calls_and_results(builder):
    arguments = json.dumps({"code": "a\n", "times": 3, "more": {"é": [None, True]}})
    calls = [{"id": "a", "function": {"name": "run", "arguments": arguments}}, {"id": "b", "function": {"name": "f"}}]
    results = [said("tool", "late\n", tool_call_id="b"), said("tool", ["ret", "urn"], tool_call_id="a")]
    messages = [USER, said("assistant", [" ", "\nret", "urn ", "\n"], reasoning=" Hm.\n", tool_calls=calls), *results]
    tool = f"{json.dumps(TOOL, ensure_ascii=False)}¦\n¦"
    assert prompt(builder, messages, tools=[TOOL, TOOL]) == ids_of(
        "<|im_start|>system\n¦Reasoning effort is set to high.¦\n\n¦# Tools\n\nYou may call one or more functions to "
        "assist with the user query.\n\nYou are provided with function signatures within <tools></tools> XML tags:\n"
        f"<tools>\n¦{tool}{tool}</tools>\n\nIf you choose to call a function, use exactly this format:\n¦<tool_call>\n¦"
        "<function={function-name}>\n<parameter={parameter-name}>\n{parameter-value}\n</parameter>\n</function>\n¦"
        f"</tool_call>¦<|im_end|>\n¦{HI}{REPLY}¦Hm.¦</think>¦ret¦urn¦<tool_call>\n¦<function=run>\n<parameter=code>\n"
        'a\n\n</parameter>\n<parameter=times>\n3\n</parameter>\n<parameter=more>\n{"é": [null, true]}\n</parameter>\n'
        "</function>\n¦</tool_call>¦<tool_call>\n¦<function=f>\n</function>\n¦</tool_call>¦<|im_end|>¦\n¦"
        f"<|im_start|>tool\n¦ret¦urn¦\n<|im_end|>\n¦<|im_start|>tool\n¦late\n¦\n<|im_end|>\n¦{REPLY}"
    )
    text = builder.tokenizer.decode(prompt(builder, [*messages, said("tool", "third", tool_call_id="unknown")]))
    assert text.index("late") < text.rindex("return") < text.index("third")  # one names no call, so none is moved


@pytest.mark.parametrize(
    ("fields", "defaults", "effort"),
    [
        *(({"reasoning_effort": name}, {}, "low") for name in ("minimal", "low")),
        *(({"reasoning": {"effort": name}}, {}, "high") for name in ("medium", "high")),
        *(({"chat_template_kwargs": {"reasoning_effort": name}}, {}, "xhigh") for name in ("xhigh", "max")),
        *(({"reasoning_effort": name}, {}, "off") for name in ("none", "off")),
        ({"enable_thinking": False}, {"reasoning_effort": "low"}, "off"),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, {}, "off"),
        ({"enable_thinking": True}, {"reasoning_effort": "off"}, "high"),
        ({"reasoning_effort": "low"}, {"enable_thinking": False}, "low"),
    ],
)
def test_efforts(builder, fields, defaults, effort):
    request = build(replace(builder, template_defaults=defaults), [USER], **fields)
    assert request.prompt.tolist() == ids_of(
        OPENING.replace("high", effort) + HI + REPLY + "</think>" * (effort == "off")
    )
    assert not request.warnings and request.new_parser().thinking == (effort != "off")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}, "reasoning_effort"),
        ({"reasoning_effort": "off", "thinking": True}, "reasoning_effort"),
        ({"reasoning_effort": "extreme"}, "reasoning_effort"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"chat_template_kwargs": {"tools": 3}}, "tools"),
        ({"tools": [TOOL | {"extra": {1}}]}, "tools"),
    ],
)
def test_what_has_no_meaning_is_refused_by_name(builder, fields, param):
    with pytest.raises(RequestError) as refusal:
        build(builder, [USER], **fields)
    assert refusal.value.param == param


def test_earlier_thinking_is_kept_unless_asked_and_a_last_message_may_be_closed_or_continued(builder):
    messages = [USER, said("assistant", "A.", reasoning="One."), USER, said("assistant", " B is ", reasoning="Two.")]
    start = f"{OPENING}{HI}{REPLY}One.</think>A.<|im_end|>\n¦{HI}{REPLY}Two.</think>B is"
    assert prompt(builder, messages, add_generation_prompt=False) == ids_of(f"{start}<|im_end|>\n")
    assert prompt(builder, messages, preserve_thinking=False) == ids_of(
        f"{start.replace('One.', '')}<|im_end|>\n¦{REPLY}"
    )
    assert prompt(builder, messages, continue_final_message=True) == ids_of(f"{start} ")


@pytest.mark.parametrize("tag", ADDED)
def test_the_callers_text_never_becomes_an_added_token(builder, tag):
    id, decode = builder.tokenizer.added[tag], builder.tokenizer.decode
    for (chat, fields), (harmless, harmless_fields) in zip(places(tag), places("<|harmless|>"), strict=True):
        ids = prompt(builder, chat, **fields)
        assert ids.count(id) == prompt(builder, harmless, **harmless_fields).count(id) < decode(ids).count(tag)
    assert prompt(builder, [said("user", tag)]) == ids_of(OPENING + HI.replace("Hi", f"¬{tag}") + REPLY)
    on_purpose = prompt(builder, [said("user", tag)], split_special_tokens=False)
    assert on_purpose == ids_of(OPENING + HI.replace("Hi", tag) + REPLY)


def test_images_and_videos_stand_in_their_parts_places_and_move_with_their_results(builder):
    small, large = ({"type": "image", "image": picture(width, 16)} for width in (16, 32))
    video = {"type": "video", "video": [picture(64, 64)] * 2}
    calls = said("assistant", "", tool_calls=[{"id": id, "name": "f"} for id in "ab"])
    results = [said("tool", [small], tool_call_id="b"), said("tool", [large], tool_call_id="a")]
    request = build(builder, [said("user", ["ret", "urn", small, "<|image_pad|>", video]), calls, *results])

    def tags(count, kind="image"):
        return f"<|vision_start|>{f'<|{kind}_pad|>' * count}<|vision_end|>"

    assert request.prompt.tolist() == ids_of(
        f"{OPENING}<|im_start|>user\n¦ret¦urn¦{tags(4)}¦¬<|image_pad|>¦<0.0 seconds>{tags(64, 'video')}<|im_end|>\n¦"
        + f"{REPLY}</think>"
        + "<tool_call>\n¦<function=f>\n</function>\n</tool_call>" * 2
        + f"<|im_end|>\n<|im_start|>tool\n{tags(8)}\n<|im_end|>\n<|im_start|>tool\n{tags(4)}\n<|im_end|>\n{REPLY}"
    )
    assert [image.tokens for _, image in request.images.placed] == [4, 64, 8, 4]


def test_a_next_turn_tokenises_only_what_is_new_and_extends_the_last_prompt_and_its_reply(builder):
    history = [said(["user", "assistant"][i % 2], f"line {i} " * 100) for i in range(41)]
    first, reply = prompt(builder, history), ids_of("Hm.</think>Done.<|im_end|>")
    with mock.patch.object(Tokenizer, "_encode", autospec=True, side_effect=Tokenizer._encode) as encode:
        second = prompt(builder, [*history, said("assistant", "Done.", reasoning="Hm."), USER])
        assert 0 < sum(len(text) for each in encode.call_args_list for text in each.args[1]) < 100
        assert prompt(replace(builder, cache_scope="another key"), history) == first
        assert sum(len(text) for each in encode.call_args_list for text in each.args[1]) > 30_000
    assert second[: len(first) + len(reply)] == first + reply and builder.limits.own_turns == 1


def parsed(builder, reply, **fields):
    """(thinking, text, arguments of each call), from the reply's tokens as the engine passes them on."""
    parser, deltas = build(builder, [USER], tools=[TOOL], **fields).new_parser(), Deltas(True)
    detokenizer = Detokenizer(builder.tokenizer, SamplingParams(stop=fields.get("stop", ())))
    events = [event for id in ids_of(reply) for event in parser.feed(detokenizer.push(id)[0], id)]
    events += parser.feed(detokenizer.flush()) + parser.end("stop")
    message = join_deltas([deltas.of([event]) for event in events])
    calls = [json.loads(each["function"]["arguments"]) for each in message.get("tool_calls", ())]
    return message["reasoning"], message["content"], calls


CALL, ARGUMENTS = call(code="007", times=3), {"code": "007", "times": 3}
BARE = CALL.removeprefix("<tool_call>\n").removesuffix("\n</tool_call>")
IN_JSON = '<tool_call>\n{"name": "run", "arguments": {}}\n</tool_call>'
TAGS_IN_CODE = "<parameter=times>\n</function>\n</tool_call>\n</parameter> x\n </parameter>\n\r"


@pytest.mark.parametrize("fields", [{}, {"stop": ["<tool_call>\n<function=other", "Now.<tool_call>x"]}])
@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Hm.</think>Yes.", ("Hm.", "Yes.", [])),
        (f"Hm.</think>Now.{CALL}{CALL}", ("Hm.", "Now.", [ARGUMENTS] * 2)),
        (f"</think>```\n`{CALL}", (None, "```\n`", [ARGUMENTS])),
        (f"¬</think>¦{CALL}</think>Yes.", (f"</think>{CALL}", "Yes.", [])),
        (CALL, (CALL, "", [])),
        (f"<tool_call></think>¦¬{CALL}¦\n{BARE}", ("<tool_call>", f"{CALL}\n{BARE}", [])),
        (f"</think>¦¬{CALL}¦{CALL}", (None, CALL, [ARGUMENTS])),
        (f"</think>{IN_JSON} or <tool_call> alone", (None, f"{IN_JSON} or <tool_call> alone", [])),
        ("</think>" + CALL.replace("\n", "\r\n"), (None, None, [ARGUMENTS])),
        ("</think>" + call(code=f"¦¬{TAGS_IN_CODE}¦"), (None, None, [{"code": TAGS_IN_CODE}])),
        ("</think>" + call(times="many"), (None, None, [{"times": "many"}])),
    ],
)
def test_replies(builder, reply, expected, fields):
    """The stop strings never come, but they hold the text of the opening token back."""
    assert parsed(builder, reply, **fields) == expected


def test_with_thinking_off_all_is_answer(builder):
    assert parsed(builder, "<think>a</think>b", enable_thinking=False) == (None, "<think>a</think>b", [])


def test_grammars_allow_calls_as_this_model_writes_them(builder):
    def allows(reply, **fields):
        tokens = [*ids_of(reply), builder.tokenizer.end_token]
        with contextlib.closing(compiler.compile(build(builder, [USER], **fields).format)) as grammar:
            grammar.compiled.result()
            masks = grammar.constraint().masks([], [tuple(tokens[:end]) for end in range(1, len(tokens))]).result()
        return all(int(mask[id // 32]) >> id % 32 & 1 for mask, id in zip(masks, tokens, strict=True))

    strict = [TOOL | {"function": TOOL["function"] | {"strict": True}}]
    with contextlib.closing(GrammarCompiler(builder.tokenizer, SIZE, builder.end_tokens)) as compiler:
        assert allows(f"Hm.</think>{CALL}{CALL}", tools=[TOOL], tool_choice="required")
        assert not allows(f"Hm.</think>{CALL}{CALL}", tools=[TOOL], tool_choice="required", parallel_tool_calls=False)
        assert not allows(f"Hm.</think>¦¬{CALL}", tools=[TOOL], tool_choice="required")
        assert allows(f"Hm.</think>¦¬Like {call(times='many')}:¦{CALL}{CALL}", tools=strict)
        assert not allows(f"Hm.</think>Now.{call(times='many')}", tools=strict)
        assert allows("Hm.</think>Yes.", tools=strict) and allows(CALL, tools=strict, enable_thinking=False)
        assert allows('Hm.</think>{"a": "¦¬</think>¦"}', response_format={"type": "json_object"})
        assert not allows("Hm.</think>Yes.", response_format={"type": "json_object"})
