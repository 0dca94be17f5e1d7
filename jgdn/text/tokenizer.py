"""Text to tokens and back."""

import codecs
import copy
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from jgdn.errors import RequestError
from jgdn.text.chat_format import ChatFormat
from jgdn.text.escapes import Escaper
from jgdn.text.loading import load
from jgdn.text.message_cache import MessageCache
from jgdn.text.messages import Turn, parts_of
from jgdn.text.tags import END_THINK, END_TOOL_CALL, IMAGE_TAGS, MESSAGE_START, THINK, TOOL_CALL, VIDEO_PAD
from jgdn.text.vocabulary import BYTES_BY_LETTER

# Replies are parsed by these, so they keep their text even where a tokenizer marks them as special.
_TAGS = (THINK, END_THINK, TOOL_CALL, END_TOOL_CALL)
# The library needs some 400 bytes for each character, so long text is encoded this many characters at a time.
_PIECE = 2**17
_FEW_TEXTS = 8  # as a turn adds. Encoding them one by one is quicker than waking the library's threads
# The last place where a word ends before a space, a comma or a full stop. No token reaches across such a place.
_LAST_WORD_END = re.compile(r"(?s:.*)[^\W_](?=[\s,.，。])")


class Tokenizer:
    """A checkpoint's byte-level tokenizer and its chat format. It is thread-safe.

    With no folder, as for dummy weights, prompts must be token ids and no id has any text. `chat_template` replaces the
    checkpoint's: it is a file, or the template itself.
    """

    def __init__(self, folder: str | os.PathLike[str] | None, chat_template: str | None = None) -> None:
        self.folder = None if folder is None else Path(folder).absolute()
        self.serialised = b""  # as in tokenizer.json, for grammars: the folder may change while the engine runs
        self._chat_format: ChatFormat | None = None
        self.end_token: int | None = None
        self.added: dict[str, int] = {}  # tokens that are matched whole, such as <think>
        self.special: frozenset[int] = frozenset()  # those of them that skip_special_tokens hides
        self._backend: tokenizers.Tokenizer | None = None
        self._bytes: dict[int, bytes] = {}  # filled on use: the whole table takes a quarter of a second to build
        self._messages = MessageCache()
        self._scope: str | None = None  # with none, nothing is cached
        self._can_cut = False  # whether text can be cut before a message without changing a token
        if self.folder:
            self._load(self.folder, chat_template)
        self.message_start = self.added.get(MESSAGE_START)
        self.own_turns = self._chat_format.own_turns if self._chat_format else 0

    def _load(self, folder: Path, chat_template: str | None) -> None:
        backend, self.end_token, self._chat_format = load(folder, chat_template)
        self._backend = backend
        if not isinstance(backend.decoder, tokenizers.decoders.ByteLevel):
            raise ValueError(f"{folder} does not have a byte-level tokenizer, which all supported models have.")
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = False  # the template's own must be matched, and `Escaper` hides the others
        self.serialised = backend.to_str().encode()
        added = backend.get_added_tokens_decoder()
        self.added = {token.content: id for id, token in added.items()}
        self.special = frozenset(id for id, token in added.items() if token.special and token.content not in _TAGS)
        self._bytes = {id: token.content.encode() for id, token in added.items()}
        self._can_cut = any(t.content == MESSAGE_START and not (t.lstrip or t.single_word) for t in added.values())
        image_tags = [tag for tag in (*IMAGE_TAGS, VIDEO_PAD) if tag in self.added]
        self._escape_special = Escaper({*(added[id].content for id in self.special), *image_tags})
        self._escape_image_tags = Escaper(image_tags)
        self._escape_added = Escaper(self.added)
        self._escape_added.install(backend)

    @property
    def chat_format(self) -> ChatFormat:
        if self._chat_format is None:
            raise RequestError("This model has no chat template, so it takes prompts and not messages.", "messages")
        return self._chat_format

    def caching(self, scope: str) -> "Tokenizer":
        """The same tokenizer, which remembers the ids of the messages that it encodes for this scope."""
        scoped = copy.copy(self)
        scoped._scope = scope if self._can_cut else None
        return scoped

    def encode(self, text: str, most: float = math.inf) -> list[int]:
        """The token ids. Once there are more than `most`, the rest of the text is left unread."""
        return self.encode_apart([text], most).tolist()

    def encode_apart(self, texts: Iterable[str], most: float = math.inf) -> np.ndarray:
        """The same for several texts in a row, as int32s. No token reaches from one into the next."""
        if self._backend is None:
            raise RequestError("This model has no tokenizer, so a prompt must be token ids and not text.", "prompt")
        if self._scope is not None:
            texts = (message for text in texts for message in _messages(text))
        runs, count = [np.zeros(0, np.int32)], 0
        for pieces in _batches(piece for text in texts if text for piece in _pieces(text)):
            try:
                "".join(pieces).encode()
            except UnicodeEncodeError:
                raise RequestError("The text is not valid Unicode: it holds half a surrogate pair.", "prompt") from None
            new = (
                self._encode(pieces)
                if self._scope is None
                else self._messages.encode(pieces, self._scope, self._encode)
            )
            runs += new
            if (count := count + sum(map(len, new))) > most:
                break
        return np.concatenate(runs)

    def _encode(self, texts: list[str]) -> list[np.ndarray]:
        assert self._backend  # only its batch calls release the GIL
        encode = partial(self._backend.encode_batch_fast, add_special_tokens=False)
        encoded = encode(texts) if len(texts) > _FEW_TEXTS else [encode([text])[0] for text in texts]
        return [np.array(each.ids, np.int32) for each in encoded]

    def render_turns(
        self, turns: Sequence[Turn], /, *, split_special_tokens: bool = True, **variables: Any
    ) -> list[str]:
        """The prompt, for `encode_apart`. A special token's text in a message stays text if `split_special_tokens`.

        Beside an image, the image tags always stay text. Where the format lets tags such as <think> be written on
        purpose, they stay text only in tools and their results.
        """
        chat_format = self.chat_format
        if split_special_tokens:
            in_message = self._escape_special if chat_format.takes_tags else self._escape_added
            turns = [(self._escape_added if turn["role"] == "tool" else in_message)(turn) for turn in turns]
            variables = self._escape_added(variables)
        elif any(part["type"] != "text" for turn in turns for part in parts_of(turn["content"])):
            turns, variables = self._escape_image_tags((turns, variables))
        return chat_format.pieces(turns, **variables)

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self.decode_runs([ids]))

    def decode_runs(self, runs: Iterable[Iterable[int]]) -> Iterator[str]:
        """Decodes one text a piece at a time. A character may begin in one run of ids and end in the next."""
        return codecs.iterdecode((b"".join(map(self.token_bytes, run)) for run in runs), "utf-8", errors="replace")

    def spelling(self, id: int) -> str | None:
        """A token as the vocabulary writes it, with Ġ for a space."""
        return self._backend.id_to_token(id) if self._backend else None

    def token_bytes(self, id: int) -> bytes:
        """A token's bytes, which need not be whole characters. An id that the tokenizer lacks has none."""
        if id not in self._bytes and self._backend and 0 <= id < 2**32 and (spelling := self._backend.id_to_token(id)):
            self._bytes[id] = spelling.translate(BYTES_BY_LETTER).encode("latin-1", errors="replace")
        return self._bytes.get(id, b"")


def _pieces(text: str) -> Iterator[str]:
    """Cuts long text at the ends of words, where that changes no token. Text with no such end is cut anyway."""
    start = 0
    while len(text) - start > _PIECE:
        end = start + _PIECE
        if word := _LAST_WORD_END.match(text, start, end):
            end = word.end()
        elif (tag := text.rfind("<", end - 64, end)) > 0:  # not through an added token
            end = tag
        yield text[start:end]
        start = end
    yield text[start:]


def _messages(text: str) -> Iterator[str]:
    """Cuts a chat before each message."""
    start = 0
    while (end := text.find(MESSAGE_START, start + 1)) > 0:
        yield text[start:end]
        start = end
    yield text[start:]


def _batches(pieces: Iterable[str]) -> Iterator[list[str]]:
    """Groups pieces, to be encoded together, up to _PIECE characters."""
    batch: list[str] = []
    size = 0
    for piece in pieces:
        if (size := size + len(piece)) > _PIECE and batch:
            yield batch
            batch, size = [], len(piece)
        batch.append(piece)
    if batch:
        yield batch
