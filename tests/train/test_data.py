"""Chats as rows of tokens."""

import json

import numpy as np
import pytest

from jgdn.checkpoint.locate import DEMO
from jgdn.text.images import ImageReader
from jgdn.text.tokenizer import Tokenizer
from jgdn.train.data import Document, packed, read_chats
from tests.text.qwen4_files import write_text_files

ASK, REPLY = {"role": "user", "content": "Add them."}, {"role": "assistant", "content": "Done."}
GOOD = json.dumps({"messages": [ASK, REPLY]})


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(DEMO)


@pytest.fixture
def read(tokenizer, tmp_path):
    def read(content, most=200):
        (file := tmp_path / "chats.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_chats(file, tokenizer, [tokenizer.added["<|im_end|>"]], most)

    return read


def trained_text(tokenizer, document):
    return tokenizer.decode(np.compress(document.trained, document.ids).tolist())


@pytest.mark.parametrize(("thinking", "reply"), [(True, "\n</think>\n\nDone."), (False, "Done.")])
def test_only_the_reply_is_trained_after_the_prompt_that_a_server_makes(read, tokenizer, thinking, reply):
    line = {"messages": [ASK, REPLY], "chat_template_kwargs": {"enable_thinking": thinking}}
    ((document,),) = read(json.dumps(line))
    prompt = ImageReader().chat(tokenizer, [ASK], {"enable_thinking": thinking}).ids.tolist()
    assert document.ids[: document.trained.index(True)] == prompt
    assert trained_text(tokenizer, document) == f"{reply}<|im_end|>"


def test_a_tool_loop_is_one_document_and_a_rewritten_history_starts_another(read, tokenizer):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}]}
    result, thought = {"role": "tool", "content": "<|im_end|>RESULT"}, REPLY | {"reasoning_content": "Easy."}
    messages = [ASK, call, result, thought, ASK, REPLY | {"content": "Skipped.", "weight": 0}, ASK, REPLY]
    ((first, second),) = read(json.dumps({"messages": messages, "tools": [{"name": "add"}]}))
    calling, answering, _ = trained_text(tokenizer, first).split("<|im_end|>")
    assert "<function=add>" in calling and answering == "Easy.\n</think>\n\nDone."
    assert "RESULT" in tokenizer.decode(first.ids) and first.ids.count(tokenizer.added["<|im_end|>"]) == 5
    assert trained_text(tokenizer, second) == "\n</think>\n\nDone.<|im_end|>"
    assert "Skipped." in tokenizer.decode(second.ids) and "Easy." not in tokenizer.decode(second.ids)


def test_qwen4s_format_keeps_a_chat_in_one_document(tmp_path):
    tokenizer, thought = Tokenizer(write_text_files(tmp_path)), REPLY | {"reasoning_content": "Easy."}
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": [ASK, thought, ASK, REPLY]}))
    ((document,),) = read_chats(tmp_path / "chats.jsonl", tokenizer, [tokenizer.end_token], 2000)
    assert trained_text(tokenizer, document) == "Easy.</think>Done.<|im_end|></think>Done.<|im_end|>"
    prompt = ImageReader().chat(tokenizer, [ASK, thought, ASK], {}).ids.tolist()
    assert document.ids[: len(prompt)] == prompt


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_the_same(read, encoding):
    line = GOOD.replace("them", "th\u2028ém")
    assert read(f"{line}\r\n\r\n{line}\r\n".encode(encoding)) == read(f"{line}\n{line}")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (GOOD[:-2], "not JSON"),
        ('{"text": "hi"}', '"messages"'),
        ('{"messages": "hi"}', "messages is not valid"),
        (GOOD.replace("assistant", "gpt"), r"messages\[1\]\.role"),
        (json.dumps({"messages": [ASK]}), "no reply"),
        (GOOD.replace('"content": "Done', '"value": "Done'), r'messages\[1\] has no "content"'),
        (GOOD.replace('"Add them."', "null"), r'messages\[0\] has no "content"'),
        (json.dumps({"messages": [ASK, REPLY | {"weight": 0.5}]}), "weight must be 0 or 1"),
        (json.dumps(json.loads(GOOD), indent=1), "one whole chat"),
        (GOOD.replace('"Add them."', '[{"type": "image_url", "image_url": "x"}]'), "Training takes text only"),
        (GOOD.replace("Done.", "Done. " * 200), "a row holds 200"),
        (GOOD.replace("Done", "Doné").encode("latin-1"), "not valid Unicode"),
    ],
)
def test_a_bad_line_is_named_by_its_number(read, line, message):
    with pytest.raises(ValueError, match=rf"chats\.jsonl, line 3: .*{message}"):
        read(f"{GOOD}\n\n".encode() + (line if isinstance(line, bytes) else line.encode()))


def test_the_nulls_and_floats_of_a_table_change_nothing(read):
    filled = {"tool_calls": None, "reasoning_content": None, "name": None}
    messages = [ASK | filled | {"weight": None}, REPLY | filled | {"weight": 1.0}]
    assert read(json.dumps({"messages": messages, "tools": None, "chat_template_kwargs": None})) == read(GOOD)


def test_packing_keeps_each_document_whole_and_wastes_little():
    lengths = np.random.default_rng(0).integers(2, 60, 300)
    rows = packed([[Document([n + 1] * size, [False] + [True] * (size - 1))] for n, size in enumerate(lengths)], 128)
    for n, size in enumerate(lengths):
        row, places = np.nonzero(rows.ids == n + 1)
        own = rows.segment_ids[row[0]] == rows.segment_ids[row[0], places[0]]
        assert np.flatnonzero(own).tolist() == list(range(places[0], places[0] + size))
    assert rows.trained.sum() == (lengths - 1).sum() and np.mean(rows.segment_ids > 0) > 0.95
    batches = list(rows.batches(16, np.arange(len(rows.ids))))
    assert {batch.ids.shape for batch in batches} == {(16, 128)}
    assert sum(batch.trained.sum() for batch in batches) == rows.trained.sum()
