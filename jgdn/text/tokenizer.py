"""Text to tokens and back."""

import codecs
import copy
import json
import logging
import math
import os
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from jgdn.errors import RequestError
from jgdn.text.escapes import Escaper
from jgdn.text.message_cache import MessageCache
from jgdn.text.messages import Turn
from jgdn.text.tags import END_THINK, END_TOOL_CALL, IMAGE_TAGS, MESSAGE_START, THINK, TOOL_CALL, VIDEO_PAD
from jgdn.text.template import ChatTemplate

# Replies are parsed by these, so they keep their text even where a tokenizer marks them as special.
_TAGS = (THINK, END_THINK, TOOL_CALL, END_TOOL_CALL)
# The library needs some 400 bytes for each character, so long text is encoded this many characters at a time.
_PIECE = 2**17
# The last place where a word ends before a space, a comma or a full stop. No token reaches across such a place.
_LAST_WORD_END = re.compile(r"(?s:.*)[^\W_](?=[\s,.，。])")
# A byte-level vocabulary spells a visible byte as itself, and these others as U+0100 onwards.
_ALPHABET = dict(enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD], 0x100))
_importing = threading.Lock()  # transformers' lazy imports are not thread-safe


class Tokenizer:
    """A checkpoint's byte-level tokenizer and chat template, as `AutoTokenizer` loads them. It is thread-safe.

    With no folder, as for dummy weights, prompts must be token ids and no id has any text. `chat_template` replaces the
    checkpoint's: it is a file, or the template itself.
    """

    def __init__(self, folder: str | os.PathLike[str] | None, chat_template: str | None = None) -> None:
        self.folder = None if folder is None else Path(folder).absolute()
        self.serialised = b""  # as in tokenizer.json, for grammars: the folder may change while the engine runs
        self.template: ChatTemplate | None = None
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

    def _load(self, folder: Path, chat_template: str | None) -> None:
        loaded = _auto_tokenizer(folder)
        backend = self._backend = loaded.backend_tokenizer
        if not isinstance(backend.decoder, tokenizers.decoders.ByteLevel):
            raise ValueError(f"{folder} does not have a byte-level tokenizer, which all supported models have.")
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = False  # the template's own must be matched, and `Escaper` hides the others
        self.serialised, self.end_token = backend.to_str().encode(), loaded.eos_token_id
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

        source = loaded.chat_template or _read_json(folder / "chat_template.json").get("chat_template")
        source = source if chat_template is None else _chosen_template(chat_template)
        if source := source.get("default") if isinstance(source, dict) else source:
            self.template = ChatTemplate(source.removeprefix("\ufeff"), loaded.special_tokens_map)

    def caching(self, scope: str) -> "Tokenizer":
        """The same tokenizer, which remembers the ids of the messages that it encodes for this scope."""
        scoped = copy.copy(self)
        scoped._scope = scope if self._can_cut else None
        return scoped

    def encode(self, text: str, most: float = math.inf) -> list[int]:
        """The token ids. Once there are more than `most`, the rest of the text is left unread."""
        if self._backend is None:
            raise RequestError("This model has no tokenizer, so a prompt must be token ids and not text.", "prompt")
        ids: list[int] = []
        for pieces in ([piece] for piece in _pieces(text)) if self._scope is None else _messages(text):
            try:
                "".join(pieces).encode()
            except UnicodeEncodeError:
                raise RequestError("The text is not valid Unicode: it holds half a surrogate pair.", "prompt") from None
            scope = self._scope
            ids += self._encode(pieces)[0] if scope is None else self._messages.encode(pieces, scope, self._encode)
            if len(ids) > most:
                break
        return ids

    def _encode(self, texts: list[str]) -> list[list[int]]:
        assert self._backend  # only its batch calls release the GIL
        return [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)] if texts else []

    def render_turns(self, turns: Sequence[Turn], /, *, split_special_tokens: bool = True, **variables: Any) -> str:
        """The prompt's text, for `encode`. A special token's text in a message stays text if `split_special_tokens`.

        Beside an image, the image tags always stay text. Tags such as <think> are not special, and may be written on
        purpose, so they stay text only in tools and their results.
        """
        if self.template is None:
            raise RequestError("This model has no chat template, so it takes prompts and not messages.", "messages")
        if split_special_tokens:
            turns = [(self._escape_added if turn["role"] == "tool" else self._escape_special)(turn) for turn in turns]
            variables = self._escape_added(variables)
        elif any(isinstance(turn["content"], list) for turn in turns):
            turns, variables = self._escape_image_tags((turns, variables))
        return self.template.render(turns, **variables)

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
            self._bytes[id] = spelling.translate(_ALPHABET).encode("latin-1", errors="replace")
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


def _messages(text: str) -> Iterator[list[str]]:
    """Cuts a chat before each message, and a long message further. Pieces come in groups of about _PIECE characters."""
    group, size, start = [], 0, 0
    while start < len(text):
        end = found if (found := text.find(MESSAGE_START, start + 1)) > 0 else len(text)
        for piece in _pieces(text[start:end]):
            group.append(piece)
            if (size := size + len(piece)) >= _PIECE:
                yield group
                group, size = [], 0
        start = end
    if group:
        yield group


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _auto_tokenizer(folder: Path) -> Any:
    """The folder's `AutoTokenizer`, which may correct tokenizer.json by the model's type. No code in it is run."""
    if not (folder / "tokenizer.json").is_file():
        raise FileNotFoundError(f"{folder} has no tokenizer.json.")
    with _importing:
        (log := logging.getLogger("transformers")).addFilter(quiet := lambda record: "PyTorch" not in str(record.msg))
        from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer, PreTrainedConfig

        log.removeFilter(quiet)  # it has hidden the warning that there is no PyTorch

    try:
        kind = _read_json(folder / "config.json").get("model_type", "")  # transformers need not accept the rest
        config = AutoConfig.for_model(kind) if kind in CONFIG_MAPPING else PreTrainedConfig()
        return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # the tokenizers library raises a bare Exception
        raise ValueError(f"The tokenizer in {folder} cannot be loaded: {error}") from error


def _chosen_template(choice: str) -> str:
    """The source for the chat_template option, which is a file or the template itself."""
    from transformers.utils.chat_template_utils import render_jinja_template

    inline = "{{" in choice or "{%" in choice
    try:
        source = choice if inline else Path(choice).expanduser().read_text(encoding="utf-8")
        if "messages" not in source:
            raise ValueError("it never reads `messages`")
        render_jinja_template([], chat_template=source)
    except Exception as error:
        line = f"line {error.lineno} is not valid Jinja: " if hasattr(error, "lineno") else ""
        raise ValueError(f"chat_template {'' if inline else choice + ' '}cannot be used: {line}{error}") from error
    return source
