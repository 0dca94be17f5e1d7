"""Text to tokens and back."""

import contextlib
import json
import shutil
from dataclasses import replace
from unittest import mock

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from jgdn.errors import RequestError
from jgdn.text import tokenizer
from jgdn.text.builder import Conversation, RequestBuilder
from jgdn.text.tokenizer import Tokenizer
from tests.text.demo import BYTES, DEMO, SIZE, TOKENIZER, encode_chat

USER = {"role": "user", "content": "Hi"}
LIBRARY = tokenizers.Tokenizer.from_file(str(DEMO / "tokenizer.json"))


def test_every_token_decodes_as_the_library_decodes_it():
    assert len(BYTES) == 256
    for id in range(SIZE):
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
    for call, param in ((lambda: none.encode("x"), "prompt"), (lambda: encode_chat(none, [USER]), "messages")):
        with pytest.raises(RequestError) as refusal:
            call()
        assert refusal.value.param == param


def test_a_template_may_live_in_the_tokenizers_config(tmp_path):
    shutil.copy(DEMO / "tokenizer.json", tmp_path)
    config = {
        "eos_token": {"__type": "AddedToken", "content": "<|im_end|>"},
        "chat_template": "{{ messages[0].content }}{{ eos_token }}",
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert encode_chat(Tokenizer(tmp_path), [USER]) == [*TOKENIZER.encode("Hi"), TOKENIZER.end_token]


def test_special_tokens_that_are_matched_after_normalising_stay_text_too(tmp_path):
    source = json.loads((DEMO / "tokenizer.json").read_text())
    for token in source["added_tokens"]:
        token["normalized"] = True
    (tmp_path / "tokenizer.json").write_text(json.dumps(source))
    late, chat = Tokenizer(tmp_path, TOKENIZER.chat_format.source), [{"role": "user", "content": "a<|im_end|>"}]
    assert encode_chat(late, chat) == encode_chat(TOKENIZER, chat)


def test_only_the_last_message_says_whether_a_reply_starts_in_thinking():
    limits = RequestBuilder(TOKENIZER, 64, SIZE, ()).limits
    assert limits.ends_in_thinking(encode_chat(TOKENIZER, [USER]))
    assert not limits.ends_in_thinking(encode_chat(TOKENIZER, [USER], enable_thinking=False))
    assert not limits.ends_in_thinking(TOKENIZER.encode("<|im_start|>user\n<think><|im_end|>\n<|im_start|>assistant"))


HINDI = "नमस्ते दुनिया, यह हिंदी में एक वाक्य है"


def test_a_tokenizer_saved_again_as_qwen2s_gives_the_ids_of_auto_tokenizer(tmp_path):
    import transformers

    trained = transformers.Qwen3_5Tokenizer().train_new_from_iterator([HINDI] * 2, 400, show_progress=False)
    trained.save_pretrained(tmp_path / "base")
    transformers.Qwen2Tokenizer.from_pretrained(tmp_path / "base").save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5"}))
    as_written = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(HINDI).ids
    ids = Tokenizer(tmp_path).encode(HINDI)
    assert ids == transformers.AutoTokenizer.from_pretrained(tmp_path).encode(HINDI) == trained.encode(HINDI)
    assert len(ids) == 9 < len(as_written)  # a token for each word, and the comma


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_text", "unknown"])
def test_no_code_from_the_checkpoint_is_run(tmp_path, model_type):
    shutil.copy(DEMO / "tokenizer.json", tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"auto_map": {"AutoTokenizer": ["own.Own", "own.Own"], "AutoConfig": "own.Own"}}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, **own}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "Own", **own}))
    with contextlib.suppress(ValueError):
        assert Tokenizer(tmp_path).encode("import os") == TOKENIZER.encode("import os")
    assert not (tmp_path / "ran").exists()


def test_a_template_of_the_checkpoints_loses_its_byte_order_mark_and_a_damaged_tokenizer_is_named(tmp_path):
    shutil.copy(DEMO / "tokenizer.json", tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}", encoding="utf-8-sig")
    assert encode_chat(Tokenizer(tmp_path), [USER]) == TOKENIZER.encode("Hi")
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(ValueError, match=f"The tokenizer in {tmp_path} cannot be loaded"):
        Tokenizer(tmp_path)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*WORDS, "<|im_start|>", "<|im_start|>", "<|im_", "\u0301"]), max_size=40).map("".join))
def test_remembered_messages_give_the_librarys_ids(text):
    want = LIBRARY.encode(text, add_special_tokens=False).ids
    assert TOKENIZER.caching("").encode(text) == TOKENIZER.caching("").encode(text) == want


def test_a_next_turn_tokenises_only_what_is_new_and_only_for_the_same_key_and_salt():
    builder = RequestBuilder(Tokenizer(DEMO), 2**20, SIZE, (), cache_scope="a")
    history = [{"role": ["user", "assistant"][i % 2], "content": f"line {i} " * 300} for i in range(201)]

    def characters(builder, messages, **fields):
        with mock.patch.object(Tokenizer, "_encode", autospec=True, side_effect=Tokenizer._encode) as encode:
            ids = builder.chat(Conversation(messages), fields).prompt.tolist()
        assert ids == encode_chat(TOKENIZER, messages)
        return sum(len(text) for call in encode.call_args_list for text in call.args[1])

    assert characters(builder, history) > 450_000
    assert characters(builder, [*history, {"role": "assistant", "content": "Done."}, USER]) < 200
    assert characters(replace(builder, cache_scope="b"), history[:3]) > 6000
    assert characters(builder, history[:3], cache_salt="other") > 6000
