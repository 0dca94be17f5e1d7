"""A file of chats as packed rows of tokens, in which the assistant's are marked."""

import bisect
import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from jgdn.errors import validate
from jgdn.text.images import ImageReader
from jgdn.text.thinking import ChatOptions
from jgdn.text.tokenizer import Tokenizer


class Document(NamedTuple):
    ids: list[int]
    trained: list[bool]


class Rows(NamedTuple):
    """Each is [rows, length]."""

    ids: np.ndarray
    segment_ids: np.ndarray  # from 1, and 0 for padding
    trained: np.ndarray

    def batches(self, size: int, order: np.ndarray) -> Iterator["Rows"]:
        """These rows, so many at a time. The last batch is filled with padding."""
        for start in range(0, len(order), size):
            taken = order[start : start + size]
            yield Rows(*(np.pad(x[taken], ((0, size - len(taken)), (0, 0))) for x in self))


class _Chat(Struct):
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None


def read_chats(file: Path, tokenizer: Tokenizer, end_tokens: Collection[int], most: int) -> list[list[Document]]:
    """The documents of each line. A bad line, or one with a document of more than `most` tokens, is refused."""
    content, chats = file.read_bytes(), []
    text = content.decode(json.detect_encoding(content), errors="surrogateescape")  # the tokenizer refuses those
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                chats.append(documents := _documents(json.loads(line), tokenizer, end_tokens))
                if (longest := max(len(document.ids) for document in documents)) > most:
                    raise ValueError(f"It has {longest:,} tokens, and a row holds {most:,}. See --max-length.")
        except json.JSONDecodeError as error:
            cause = f"It is not JSON: {error.msg}, at column {error.colno}. Each line must hold one whole chat."
            raise ValueError(f"{file}, line {number}: {cause}") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{file}, line {number}: {error}") from None
    if not chats:
        raise ValueError(f"{file} has no chats.")
    return chats


def _documents(record: Any, tokenizer: Tokenizer, end_tokens: Collection[int]) -> list[Document]:
    """Each reply comes after the very prompt that a server would give the model for it.

    Replies share a document while each prompt continues the one before. A template that drops earlier thinking
    rewrites the history, and there a new document starts.
    """
    if not isinstance(record, dict) or "messages" not in record:
        raise ValueError('It must be an object with "messages", as in a chat request.')
    chat = validate(record, _Chat)
    _refuse_lost_fields(chat.messages)
    given = {name: value for name, value in record.items() if value is not None}  # a table's export has every column
    variables = ({"tools": chat.tools} if chat.tools else {}) | ChatOptions.of(given, {}).variables

    def encoded(count: int, opens_reply: bool) -> list[int]:
        settings = variables | {"add_generation_prompt": opens_reply}
        return ImageReader("Training takes text only.").chat(tokenizer, chat.messages[:count], settings).ids.tolist()

    documents: list[Document] = []
    history: list[int] = []
    for index, message in enumerate(chat.messages):
        if message.get("role") != "assistant" or message.get("weight") == 0 or not index:
            continue
        whole = encoded(index + 1, False)
        prompt, reply = _split(encoded(index, True), whole, tokenizer)
        if not documents or prompt[: len(history)] != history:
            documents.append(Document([], []))
            history = []
        length = max((at + 1 for at, token in enumerate(reply) if token in end_tokens), default=len(reply))
        documents[-1].ids.extend(prompt[len(history) :] + reply)
        documents[-1].trained.extend([False] * (len(prompt) - len(history)) + [at < length for at in range(len(reply))])
        history = whole
    if not documents:
        encoded(len(chat.messages), False)  # names a wrong role
        raise ValueError("It has no reply from the assistant to learn.")
    return documents


def _refuse_lost_fields(messages: Sequence[dict[str, Any]]) -> None:
    """A request may leave out a message's content. In a data set that means that its text is under another key."""
    for index, message in enumerate(messages):
        if message.get("content") is None and not message.get("tool_calls"):
            raise ValueError(f'messages[{index}] has no "content".')
        if message.get("weight") not in (None, 0, 1):
            raise ValueError(f"messages[{index}].weight must be 0 or 1.")


def _split(prompt: list[int], whole: list[int], tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The prompt, and the reply that makes it `whole`. A token that reaches across the two is cut."""
    shared = next((at for at, token in enumerate(prompt) if whole[at : at + 1] != [token]), len(prompt))
    rest, across = tokenizer.decode(prompt[shared:]), tokenizer.decode(whole[shared : shared + 1])
    if rest and across.startswith(rest) and whole[shared] not in tokenizer.added.values():
        return prompt, tokenizer.encode(across.removeprefix(rest)) + whole[shared + 1 :]
    return whole[:shared], whole[shared:]


def packed(chats: Sequence[Sequence[Document]], length: int) -> Rows:
    """Each document goes into the fullest row that has room for it."""
    rows: list[list[Document]] = []
    rooms: list[tuple[int, int]] = []  # sorted: a row's free tokens, and its index
    for document in (document for chat in chats for document in chat):
        at = bisect.bisect_left(rooms, (len(document.ids), 0))
        room, row = rooms.pop(at) if at < len(rooms) else (length, len(rows))
        rows += [[]] * (row == len(rows))
        rows[row].append(document)
        bisect.insort(rooms, (room - len(document.ids), row))

    out = Rows(*(np.zeros((len(rows), length), dtype) for dtype in (np.int32, np.int32, bool)))
    for row, documents in enumerate(rows):
        end = 0
        for segment, (ids, trained) in enumerate(documents, 1):
            place = row, slice(end, end := end + len(ids))
            out.ids[place], out.segment_ids[place], out.trained[place] = ids, segment, trained
    return out
