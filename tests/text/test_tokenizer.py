"""Text to tokens and back."""

import json
import shutil

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from jgdn.errors import RequestError
from jgdn.text import tokenizer
from jgdn.text.tokenizer import Tokenizer
from tests.text.demo import BYTES, DEMO, TOKENIZER

USER = {"role": "user", "content": "Hi"}
LIBRARY = tokenizers.Tokenizer.from_file(str(DEMO / "tokenizer.json"))


def test_every_token_decodes_as_the_library_decodes_it():
    assert len(BYTES) == 256
    for id in range(TOKENIZER.size):
        assert TOKENIZER.decode([id]) == LIBRARY.decode([id], skip_special_tokens=False)
    assert TOKENIZER.decode([TOKENIZER.end_token, TOKENIZER.message_start]) == "<|im_end|><|im_start|>"


WORDS = ["def", "x1", "it's", "é", "e\u0301", "汉字。", " ", "  ", "\n\n", ".", ",", "(", "<|im_end|>", "12", "_", "😀"]


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.sampled_from(WORDS), max_size=5), max_size=30))
def test_text_encoded_in_pieces_has_the_tokens_of_the_whole(stretches):
    text = "a ".join(map("".join, stretches))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenizer, "_PIECE", 70)
        assert TOKENIZER.encode(text) == LIBRARY.encode(text, add_special_tokens=False).ids


def test_text_with_no_word_is_cut_between_added_tokens_and_read_no_further_than_asked(monkeypatch):
    monkeypatch.setattr(tokenizer, "_PIECE", 77)
    assert TOKENIZER.encode("<|im_end|>" * 100) == [TOKENIZER.end_token] * 100
    assert 10 < len(TOKENIZER.encode("<|im_end|>" * 100, most=10)) < 20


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


def test_special_tokens_that_are_matched_after_normalising_stay_text_too(tmp_path):
    source = json.loads((DEMO / "tokenizer.json").read_text())
    for token in source["added_tokens"]:
        token["normalized"] = True
    (tmp_path / "tokenizer.json").write_text(json.dumps(source))
    late, chat = Tokenizer(tmp_path, TOKENIZER.template.source), [{"role": "user", "content": "a<|im_end|>"}]
    assert late.encode_chat(chat) == TOKENIZER.encode_chat(chat)


def test_only_the_last_message_says_whether_a_reply_starts_in_thinking():
    assert TOKENIZER.ends_in_thinking(TOKENIZER.encode_chat([USER]))
    assert not TOKENIZER.ends_in_thinking(TOKENIZER.encode_chat([USER], enable_thinking=False))
    assert not TOKENIZER.ends_in_thinking(
        TOKENIZER.encode("<|im_start|>user\n<think><|im_end|>\n<|im_start|>assistant")
    )
