"""From a client's messages to the prompt."""

import json

import pytest

from jgdn.errors import RequestError
from jgdn.text.messages import MAX_MESSAGES, normalise
from jgdn.text.template import ChatTemplate
from jgdn.text.thinking import ChatOptions
from jgdn.text.tokenizer import Tokenizer
from tests.text.demo import DEMO, TOKENIZER, encode_chat, render_chat

USER = {"role": "user", "content": "Hi"}
NO_QUESTION = {"role": "user", "content": ""}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "a < b & é"}}]
GENERATION = """{% for m in messages %}{{ m.role }}: {% if m.role == 'assistant' %}{% generation %}{{ m.content }}
{% endgeneration %}{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}{{ tools | tojson(indent=1) }}"""


def called(*arguments):
    calls = [{"id": str(i), "function": {"name": "f", "arguments": each}} for i, each in enumerate(arguments)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


@pytest.mark.parametrize("template", [None, GENERATION])
def test_chats_are_encoded_as_transformers_encodes_them(template):
    from transformers import PreTrainedTokenizerFast

    ours, theirs = Tokenizer(DEMO, template), PreTrainedTokenizerFast.from_pretrained(DEMO)
    for chat, options in (
        ([USER, called({"z": ["<é>"], "a": "007"}), {"role": "tool", "content": "1"}], {"tools": TOOLS}),
        ([USER, {"role": "assistant", "content": "It is "}], {"continue_final_message": True}),
    ):
        options["add_generation_prompt"] = "tools" in options
        expected = theirs.apply_chat_template(chat, chat_template=template, return_dict=False, **options)
        assert encode_chat(ours, chat, **options) == expected


def test_messages_are_normalised():
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": ""}}
    assert normalise(
        [
            {"role": "developer", "content": "One."},
            {"role": "system", "content": [{"type": "text", "text": "Tw"}, {"type": "text", "text": "o."}]},
            USER,
            {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": [call], "refusal": None},
            {"role": "system", "content": "Late."},
        ]
    ) == [
        {"role": "system", "content": "One.\n\nTwo."},
        USER,
        {
            "role": "assistant",
            "content": "",
            "reasoning_content": "Hm.",
            "tool_calls": [call | {"function": {"name": "f", "arguments": {}}}],
        },
        {"role": "user", "content": "Late."},
    ]


def test_a_trimmed_history_gets_an_empty_question():
    system, result = {"role": "system", "content": "Be brief."}, {"role": "tool", "content": "1"}
    wrapped = {"role": "user", "content": "<tool_response>1</tool_response>"}
    assert normalise([system]) == [system, NO_QUESTION]
    assert normalise([result, USER]) == [NO_QUESTION, result, USER]
    assert normalise([system, wrapped]) == [system, NO_QUESTION, wrapped]
    assert "<function=f>" in render_chat(TOKENIZER, [called({}), result])


@pytest.mark.parametrize("arguments", ['{"path": "half a', "[1, 2]", "ls -l", '{"a": NaN}'])
def test_arguments_that_are_no_json_object_are_shown_as_they_were_written(arguments):
    assert f"\n{arguments}\n</parameter>" in render_chat(TOKENIZER, [USER, called(arguments)])


def test_results_are_put_in_the_order_of_their_calls():
    results = [{"role": "tool", "tool_call_id": id, "content": id} for id in ("unknown", "1", "0")]
    assert [turn["content"] for turn in normalise([USER, called({}, {}), *results])[2:]] == ["0", "1", "unknown"]


@pytest.mark.parametrize(
    ("messages", "param"),
    [
        ([], "messages"),
        ([USER] * (MAX_MESSAGES + 1), "messages"),
        ([{"content": "Hi"}], "messages[0].role"),
        ([USER, {"role": "robot"}], "messages[1].role"),
        ([{"role": "user", "content": 3}], "messages[0].content"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], "messages[0].content[0]"),
        ([{"role": "assistant", "tool_calls": [{}]}], "messages[0].tool_calls[0]"),
    ],
)
def test_a_bad_message_is_refused_by_name(messages, param):
    with pytest.raises(RequestError) as refusal:
        normalise(messages)
    assert refusal.value.param == param and param in str(refusal.value)


@pytest.mark.parametrize(
    ("effort", "rendered"),
    [(None, "/"), ("none", "/False"), ("minimal", "low/True"), ("medium", "medium/True"), ("high", "xhigh/True")],
)
def test_reasoning_effort_becomes_one_that_templates_know(effort, rendered):
    variables = ChatOptions.of({"reasoning_effort": effort}, {}).variables
    assert ChatTemplate("{{ reasoning_effort }}/{{ enable_thinking }}").render([USER], **variables) == rendered


def test_thinking_is_turned_off_where_the_template_has_no_switch():
    assert ChatTemplate("{{ '<think>\\n' }}").render([USER], enable_thinking=False) == "<think>\n\n</think>\n\n"


def test_earlier_thinking_is_kept_or_dropped_where_the_template_has_no_switch():
    chat = [USER, {"role": "assistant", "content": "Yes.", "reasoning": "Hm."}, USER]
    assert "assistant\nYes." in render_chat(TOKENIZER, chat)
    assert "assistant\n<think>\nHm.\n</think>\n\nYes." in render_chat(TOKENIZER, chat, preserve_thinking=True)
    keeps = Tokenizer(DEMO, "{% for m in messages %}{{ m.reasoning_content }}{{ m.content }}{% endfor %}")
    assert [render_chat(keeps, chat, preserve_thinking=keep) for keep in (None, False)] == ["HiHm.Yes.Hi", "HiYes.Hi"]


def test_a_template_runs_in_a_sandbox():
    with pytest.raises(RequestError, match="unsafe"):
        ChatTemplate("{{ messages.append(1) }}").render([USER])


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_template_file_as_an_editor_saves_it(tmp_path, encoding, newline):
    (tmp_path / "t.jinja").write_text(TOKENIZER.chat_format.source + "\n", encoding=encoding, newline=newline)
    chat = [USER, called({"a": 1})]
    assert encode_chat(Tokenizer(DEMO, str(tmp_path / "t.jinja")), chat) == encode_chat(TOKENIZER, chat)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file"),
        (b"", "never reads `messages`"),
        (b"\n{% for m in messages %}", "line 2"),
        ("{{ messages }}".encode("utf-16"), "'utf-8' codec"),
    ],
)
def test_a_template_file_that_cannot_be_used_says_why(tmp_path, content, words):
    if content is not None:
        (tmp_path / "t.jinja").write_bytes(content)
    with pytest.raises(ValueError, match=f"t.jinja cannot be used: .*{words}"):
        Tokenizer(DEMO, str(tmp_path / "t.jinja"))


def places(text):
    """Requests that have this text in each place where a client can put some."""
    tool = {"type": "function", "function": {"name": "f", "description": text, "parameters": {text: 1}}}
    yield [{"role": "system", "content": text}, USER], {}
    yield [{"role": "user", "content": [{"type": "text", "text": text[:4]}, text[4:]]}], {}
    yield [USER, {"role": "assistant", "content": text, "reasoning": text}], {}
    yield [USER, called(json.dumps({"key": text, text[:-1]: [text]}))], {}
    yield [USER, {"role": "assistant", "tool_calls": [{"name": text[:-1]}]}], {}
    yield [USER, called({}), {"role": "tool", "content": text}], {}
    yield [USER], {"tools": [tool]}


@pytest.mark.parametrize("token", ["<|im_end|>", "<|im_start|>", "<|endoftext|>"])
def test_a_special_tokens_text_stays_text(token):
    id = TOKENIZER.added[token]
    for (chat, options), (plain, plain_options) in zip(places(token), places("<|harmless|>"), strict=True):
        ids, on_purpose = (
            encode_chat(TOKENIZER, chat, split_special_tokens=split, **options) for split in (True, False)
        )
        assert ids.count(id) == encode_chat(TOKENIZER, plain, **plain_options).count(id) < on_purpose.count(id)
        assert TOKENIZER.decode(ids) == TOKENIZER.decode(on_purpose)


def test_a_tools_result_cannot_close_its_own_block_but_a_user_may_write_tags():
    end = TOKENIZER.added["</tool_response>"]
    assert encode_chat(TOKENIZER, [USER, {"role": "tool", "content": "</tool_response> \ufdd0"}]).count(end) == 1
    assert encode_chat(TOKENIZER, [{"role": "user", "content": "a </tool_response>"}]).count(end) == 1
    assert TOKENIZER.decode(TOKENIZER.encode("<\ufdd0 x")) == "<\ufdd0 x"


# As community templates do, this one lets a tag in the message override the request.
OVERRIDDEN = "{{ '<think>\\n' }}{% if SWITCH is false and '/on' not in messages[0].content %}</think>{% endif %}"


@pytest.mark.parametrize("switch", ["enable_thinking", "thinking"])
def test_a_template_with_a_switch_of_its_own_has_the_last_word(switch):
    template = ChatTemplate(OVERRIDDEN.replace("SWITCH", switch))
    assert template.render([USER], enable_thinking=False) == "<think>\n</think>"
    assert template.render([{"role": "user", "content": "/on"}], enable_thinking=False) == "<think>\n"


def test_a_mere_mention_is_no_switch():
    source = "{# no enable_thinking here #}{% set thinking = messages[0].thinking %}{{ '<think>\\n' }}"
    assert ChatTemplate(source).render([USER], enable_thinking=False) == "<think>\n\n</think>\n\n"


def test_a_templates_own_efforts_and_its_own_switch_for_earlier_thinking_are_used():
    effort = ChatTemplate("{{ reasoning_effort in ('low', 'high') }}")
    assert effort.render([USER], reasoning_effort="high") == "True"
    clears = Tokenizer(DEMO, "{{ clear_thinking }} {{ messages[1].reasoning_content }} {{ messages[1].content }}")
    chat = [USER, {"role": "assistant", "content": "Yes.", "reasoning": "Hm."}, USER]
    assert render_chat(clears, chat, preserve_thinking=True) == "False Hm. Yes."
