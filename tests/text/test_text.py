"""The tokenizer, streaming text, sampling parameters and chat messages."""

import json
import shutil

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from jgdn.errors import RequestError
from jgdn.schedule.sampling_params import SamplingParams
from jgdn.text.detokenizer import Detokenizer
from jgdn.text.template import ChatTemplate, ends_in_thinking, normalise
from jgdn.text.tokenizer import Tokenizer
from tests.serve.scripted import DEMO, TOKENIZER

BYTES = {TOKENIZER.token_bytes(id)[0]: id for id in range(TOKENIZER.size) if len(TOKENIZER.token_bytes(id)) == 1}
USER = {"role": "user", "content": "Hi"}


def stream(ids, **fields):
    """(the pieces released, whether a stop string ended them)."""
    text, pieces = Detokenizer(TOKENIZER, SamplingParams(**fields)), []
    for id in ids:
        piece, stopped = text.push(id)
        pieces.append(piece)
        if stopped:
            return pieces, True
    return [*pieces, text.flush()], False


def spelt(text):
    return [BYTES[byte] for byte in text.encode()]


def test_every_token_decodes_as_the_library_decodes_it():
    library = tokenizers.Tokenizer.from_file(str(DEMO / "tokenizer.json"))
    assert len(BYTES) == 256
    for id in range(TOKENIZER.size):
        assert TOKENIZER.decode([id]) == library.decode([id], skip_special_tokens=False)
    assert TOKENIZER.decode([TOKENIZER.end_token, TOKENIZER.message_start]) == "<|im_end|><|im_start|>"


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.text("ab é😀", max_size=16), st.lists(st.text("ab é😀", min_size=1, max_size=4), max_size=3), st.booleans())
def test_text_ends_at_the_first_stop_string_however_it_is_cut(text, stops, include):
    spans = sorted((text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text)
    expected = text[: spans[0][0 if include else 1]] if spans else text
    for ids in (TOKENIZER.encode(text), spelt(text)):
        pieces, stopped = stream(ids, stop=stops, include_stop_str_in_output=include)
        assert ("".join(pieces), stopped) == (expected, bool(spans))


def test_only_what_is_in_doubt_is_held_back():
    assert stream(spelt("aé"))[0] == ["a", "", "é", ""]
    assert stream(spelt("xaabx"), stop="abc")[0] == ["x", "", "a", "", "abx", ""]
    assert stream(spelt("😀")[:2])[0] == ["", "", ""]
    assert "".join(stream([BYTES[0xC3], *spelt("a")])[0]) == "\ufffda"


def test_stop_strings_wait_for_min_tokens():
    assert "".join(stream(spelt("a.b.c"), stop=".", min_tokens=2)[0]) == "a.b"


def test_special_tokens_and_ids_without_text():
    ids = [TOKENIZER.message_start, TOKENIZER.size + 5, TOKENIZER.added["</think>"]]
    assert "".join(stream(ids)[0]) == "</think>"
    assert "".join(stream(ids, skip_special_tokens=False)[0]) == "<|im_start|></think>"


def test_with_no_folder_text_is_refused():
    none = Tokenizer(None)
    assert (none.decode([1, 2]), none.end_token, none.message_start) == ("", None, None)
    for call, param in ((lambda: none.encode("x"), "prompt"), (lambda: none.encode_chat([USER]), "messages")):
        with pytest.raises(RequestError) as refusal:
            call()
        assert refusal.value.param == param


def test_a_template_may_live_in_the_tokenizers_config(tmp_path):
    shutil.copy(DEMO / "tokenizer.json", tmp_path)
    config = {"eos_token": {"content": "<|im_end|>"}, "chat_template": "{{ messages[0].content }}{{ eos_token }}"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert Tokenizer(tmp_path).encode_chat([USER]) == [*TOKENIZER.encode("Hi"), TOKENIZER.end_token]


def test_chats_render_as_in_transformers():
    from transformers.utils.chat_template_utils import render_jinja_template

    call = {"function": {"name": "f", "arguments": {"z": ["<é>"], "a": "007"}}}
    messages = [USER, {"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "1"}]
    tools = [{"type": "function", "function": {"name": "f", "description": "a < b & é"}}]
    prefilled = [USER, {"role": "assistant", "content": "It is "}]
    for chat, options in (
        (messages, {"tools": tools, "add_generation_prompt": True}),
        (prefilled, {"continue_final_message": True}),
    ):
        expected = render_jinja_template([chat], chat_template=TOKENIZER.template.source, **options)[0][0]
        assert TOKENIZER.render_chat(chat, **options) == expected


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


@pytest.mark.parametrize(
    ("effort", "rendered"),
    [(None, "/"), ("none", "/False"), ("minimal", "low/"), ("medium", "medium/"), ("high", "xhigh/")],
)
def test_reasoning_effort_becomes_one_that_templates_know(effort, rendered):
    assert (
        ChatTemplate("{{ reasoning_effort }}/{{ enable_thinking }}").render([USER], reasoning_effort=effort) == rendered
    )


def test_only_the_last_message_says_whether_a_reply_starts_in_thinking():
    assert ends_in_thinking(TOKENIZER.render_chat([USER]))
    assert not ends_in_thinking(TOKENIZER.render_chat([USER], enable_thinking=False))
    assert not ends_in_thinking("<|im_start|>user\n<think><|im_end|>\n<|im_start|>assistant\n")


def test_a_template_runs_in_a_sandbox():
    with pytest.raises(RequestError, match="unsafe"):
        ChatTemplate("{{ messages.append(1) }}").render([USER])


def test_parameters_are_brought_to_one_form():
    params = SamplingParams(top_k=-1, stop="x", stop_token_ids=[3, 3], logit_bias={5: -1e9}, seed=2**64 - 1)
    assert (params.top_k, params.stop, params.stop_token_ids, params.logit_bias) == (0, ("x",), (3,), {5: -100})


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("max_tokens", -1), ("max_tokens", True), ("temperature", -0.1), ("temperature", float("nan"))),
        *(("top_p", 0), ("top_k", -2), ("min_p", 1.1), ("presence_penalty", 3), ("repetition_penalty", 0)),
        *(("seed", 2**64), ("stop", [1]), ("stop_token_ids", range(33)), ("logit_bias", {1: float("nan")})),
        *(("logprobs", 21), ("ignore_eos", 1), ("min_tokens", 9)),
    ],
)
def test_a_bad_parameter_is_refused_by_name(field, value):
    with pytest.raises(RequestError, match=field) as refusal:
        SamplingParams(**{"max_tokens": 8, field: value})
    assert refusal.value.param == field
