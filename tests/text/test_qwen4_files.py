"""Opening a tokenizer in Qwen4's layout."""

import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jgdn.text.qwen4 import Qwen4Format
from jgdn.text.template import ChatTemplate
from jgdn.text.tokenizer import Tokenizer
from tests.text.demo import DEMO, render_chat
from tests.text.qwen4_files import ADDED, ORDINARY, TEMPLATE, library_tokenizer, write_text_files

LIBRARY = library_tokenizer()
SAMPLE = "def add(a, b):\n\treturn 12 + a  # it's 東京<think>\n\n"
USER = {"role": "user", "content": "Hi"}


@pytest.fixture
def folder(tmp_path):
    yield write_text_files(tmp_path)
    assert not (tmp_path / "ran").exists()


def edit_settings(folder, **changes):
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_ranks_give_the_ids_of_the_merges_that_they_were_trained_with(folder):
    tokenizer, code = Tokenizer(folder), (DEMO.parent / "text" / "tokenizer.py").read_text()
    assert tokenizer.encode(code + SAMPLE) == LIBRARY.encode(code + SAMPLE).ids
    assert tokenizer.added == {tag: id for id, tag in enumerate(ADDED, len(ORDINARY))}
    assert tokenizer.decode([tokenizer.end_token]) == "<|im_end|>"

    @settings(max_examples=100, derandomize=True, deadline=None)
    @given(st.text())
    def nothing_is_lost(text):
        assert tokenizer.decode(tokenizer.encode(text)) == text

    nothing_is_lost()


def test_a_vocabulary_under_its_other_name_and_as_git_on_windows_saves_it(folder):
    (folder / "tiktoken.model").write_bytes((folder / "qwen.tiktoken").read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    (folder / "qwen.tiktoken").rename(folder / "._qwen.tiktoken")
    assert Tokenizer(folder).encode(SAMPLE) == LIBRARY.encode(SAMPLE).ids


def test_the_split_pattern_and_the_added_tokens_ids_are_the_checkpoints(folder):
    spaced = {len(ORDINARY) + 3 * index + 1: {"content": tag} for index, tag in enumerate(ADDED)}
    edit_settings(folder, pretokenize_regex="(?m:.)", added_tokens_decoder=spaced, eos_token={"content": ADDED[0]})
    tokenizer = Tokenizer(folder)
    assert len(tokenizer.encode("return")) == 6
    assert tokenizer.encode("".join(ADDED)) == list(spaced)
    assert tokenizer.decode([tokenizer.end_token]) == "<|im_end|>"  # or no reply would end


def test_the_tokenizer_for_other_programs_says_how_text_is_normalised(folder):
    assert Tokenizer(folder).encode("e\u0301") != LIBRARY.encode("é").ids
    LIBRARY.save(str(folder / "tokenizer-compat" / "tokenizer.json"))
    tokenizer = Tokenizer(folder)
    assert tokenizer.encode(SAMPLE + "e\u0301") == LIBRARY.encode(SAMPLE + "é").ids
    assert isinstance(tokenizer.chat_format, Qwen4Format)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[: text.index("\n", len(text) // 2)], "does not fit qwen.tiktoken .* may be cut off"),
        (lambda text: text[:-3], "qwen.tiktoken is cut off"),
        (lambda text: "", "qwen.tiktoken is cut off"),
        (lambda text: "version https://git-lfs.github.com/spec/v1\n", "line 1 of qwen.tiktoken .*git-lfs"),
    ],
)
def test_a_damaged_vocabulary_is_named(folder, damage, words):
    (file := folder / "qwen.tiktoken").write_text(damage(file.read_text()))
    with pytest.raises(ValueError, match=words):
        Tokenizer(folder)


def test_missing_tokens_and_too_many_or_too_few_vocabularies_are_named(folder):
    (folder / "tokenizer_config.json").unlink()
    with pytest.raises(ValueError, match=r"lacks <\|im_start\|>"):
        Tokenizer(folder)
    shutil.copy(folder / "qwen.tiktoken", folder / "other.tiktoken")
    with pytest.raises(ValueError, match=r"several vocabularies: other\.tiktoken, qwen\.tiktoken"):
        Tokenizer(folder)
    with pytest.raises(FileNotFoundError, match="no tiktoken vocabulary"):
        Tokenizer(folder / "tokenizer-compat")


@pytest.mark.parametrize(
    ("model_type", "template", "kind"),
    [
        ("qwen4_moe", None, Qwen4Format),
        ("qwen4_text", TEMPLATE, Qwen4Format),  # as when the files of tokenizer-compat are copied up
        ("qwen4_moe", TEMPLATE.replace("high.", "high. Be brief."), ChatTemplate),
        ("qwen4_exp", TEMPLATE, ChatTemplate),
    ],
)
def test_beside_a_tokenizer_json_the_models_type_and_its_template_choose_the_format(folder, model_type, template, kind):
    LIBRARY.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    tokenizer = Tokenizer(folder)
    assert type(tokenizer.chat_format) is kind and tokenizer.encode(SAMPLE) == LIBRARY.encode(SAMPLE).ids


def test_a_fine_tunes_template_and_a_chosen_one_replace_the_format(folder):
    assert type(Tokenizer(folder, str(folder / "tokenizer-compat" / "chat_template.jinja")).chat_format) is ChatTemplate
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}{{ eos_token }}")
    assert render_chat(Tokenizer(folder), [USER]) == "Hi<|im_end|>"
