"""Text to tokens and back."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from jgdn.errors import RequestError
from jgdn.text.template import END_THINK, END_TOOL_CALL, MESSAGE_START, THINK, TOOL_CALL, ChatTemplate, Message

# Replies are parsed by these, so they keep their text even where a tokenizer marks them as special.
_TAGS = (THINK, END_THINK, TOOL_CALL, END_TOOL_CALL)


def _byte_alphabet() -> dict[int, int]:
    """A byte-level vocabulary spells a visible byte as itself, and the others as U+0100 onwards."""
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    return {0x100 + index: byte for index, byte in enumerate(hidden)}


_ALPHABET = _byte_alphabet()


class Tokenizer:
    """A checkpoint's byte-level tokenizer and chat template. Safe to share between threads.

    With no folder, as for dummy weights, prompts must be token ids and no id has any text.
    """

    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        self.template: ChatTemplate | None = None
        self.end_token: int | None = None
        self.added: dict[str, int] = {}  # tokens that are matched whole, such as <think>
        self.special: frozenset[int] = frozenset()  # those of them that skip_special_tokens hides
        self._backend: tokenizers.Tokenizer | None = None
        self._bytes: dict[int, bytes] = {}  # filled on use: the whole table takes a quarter of a second to build
        if folder is not None:
            self._load(Path(folder))
        self.message_start = self.added.get(MESSAGE_START)

    def _load(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        if not path.is_file():
            raise FileNotFoundError(f"{folder} has no tokenizer.json.")
        backend = self._backend = tokenizers.Tokenizer.from_file(str(path))
        if not isinstance(backend.decoder, tokenizers.decoders.ByteLevel):
            raise ValueError(f"{path} is not a byte-level tokenizer, which all supported models have.")
        backend.no_truncation()
        backend.no_padding()
        added = backend.get_added_tokens_decoder()
        self.added = {token.content: id for id, token in added.items()}
        self.special = frozenset(id for id, token in added.items() if token.special and token.content not in _TAGS)
        self._bytes = {id: token.content.encode() for id, token in added.items()}

        settings = _read_json(folder / "special_tokens_map.json") | _read_json(folder / "tokenizer_config.json")
        named = {
            name: value["content"] if isinstance(value, dict) else value
            for name in ("bos_token", "eos_token", "pad_token", "unk_token")
            if (value := settings.get(name))
        }
        if "eos_token" in named:
            self.end_token = backend.token_to_id(named["eos_token"])
        if source := _template_source(folder, settings):
            self.template = ChatTemplate(source, named)

    @property
    def size(self) -> int:
        """How many ids have text. The model's vocabulary may be larger."""
        return self._backend.get_vocab_size() if self._backend else 0

    def to_json(self) -> str | None:
        """The whole tokenizer, for a library that builds its own tables from it."""
        return self._backend.to_str() if self._backend else None

    def encode(self, text: str) -> list[int]:
        if self._backend is None:
            raise RequestError("This model has no tokenizer, so a prompt must be token ids and not text.", "prompt")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError("The text is not valid Unicode: it holds half a surrogate pair.", "prompt") from None
        # Only the batch calls release the GIL.
        return self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def render_chat(self, messages: Sequence[Message], /, **template_kwargs: Any) -> str:
        if self.template is None:
            raise RequestError("This model has no chat template, so it takes prompts and not messages.", "messages")
        return self.template.render(messages, **template_kwargs)

    def encode_chat(self, messages: Sequence[Message], /, **template_kwargs: Any) -> list[int]:
        return self.encode(self.render_chat(messages, **template_kwargs))

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        hidden = self.special if skip_special_tokens else ()
        return b"".join(self.token_bytes(id) for id in ids if id not in hidden).decode(errors="replace")

    def token_bytes(self, id: int) -> bytes:
        """A token's bytes, which need not be whole characters. An id that the tokenizer lacks has none."""
        known = self._bytes.get(id)
        if known is not None:
            return known
        spelling = self._backend.id_to_token(id) if self._backend and 0 <= id < 2**32 else None
        if spelling is None:
            return b""
        known = self._bytes[id] = spelling.translate(_ALPHABET).encode("latin-1", errors="replace")
        return known


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _template_source(folder: Path, settings: dict[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").is_file():
        return path.read_text(encoding="utf-8")
    source = settings.get("chat_template") or _read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(source, list):
        return next((entry["template"] for entry in source if entry["name"] == "default"), None)
    return source
