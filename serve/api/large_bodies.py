"""Takes the images and files out of a large JSON body, and puts them back once the rest has been decoded.

Every thread waits while one scans or decodes a body. Long base64 strings are decoded one at a time, so the limits that
bound that wait need apply only to the rest.
"""

import re
import string
import uuid
from collections.abc import Iterator
from typing import Any

import msgspec

from jgdn.text.schema import Json
from serve.api.errors import HttpError, too_large

MAX_TEXT_BYTES = 32 * 2**20  # of a body, apart from its files. It is Anthropic's limit for the whole

_SHORTEST, _LONGEST = 2**14, 96 * 2**20  # of a string that is taken out
_SLICE = 2**20
_BASE64 = (string.ascii_letters + string.digits + "+/=-_\\").encode()  # some encoders write "/" as "\/"
_DATA_URL = re.compile(rb"data:[\w.+/;=\\ -]{0,200},", re.IGNORECASE)
_FILE_FIELDS = {"data", "url", "file_data", "image", "image_url", "video", "video_url", "audio_url", "result"}
_ABOVE_FILES = _FILE_FIELDS | {"content", "output", "source", "file", "frames", "input_audio"}


class SplitBody:
    """A body as `text`, in which a short key stands for each file."""

    def __init__(self, data: bytes) -> None:
        self._files: dict[str, str] = {}
        self._size, self.text = 0, data
        if len(data) <= _SLICE:
            return
        mark, view, end, kept = uuid.uuid4().hex, memoryview(data), 0, list[Any]()
        for first, last in _file_spans(data):
            try:
                self._files[key := f"{mark}{len(self._files)}"] = msgspec.json.decode(view[first - 1 : last + 1])
            except ValueError:
                continue
            self._count(first - end)
            kept += view[end:first], key.encode()
            end = last
        self._count(len(data) - end)
        self.text = b"".join([*kept, view[end:]])

    def restore(self, body: Json) -> Json:
        """The decoded text with its strings back. One that is not where a part has its file counts as text."""
        if not self._files:
            return body
        return {
            self._restored(name, False, False): self.restore(value)  # a line of a batch file
            if name == "body" and isinstance(value, dict)
            else self._restored(value, name in ("messages", "input"), False)
            for name, value in body.items()
        }

    def _restored(self, node: Any, in_parts: bool, is_file: bool) -> Any:
        if isinstance(node, str) and node in self._files:
            self._count(0 if in_parts and is_file else len(self._files[node]))
            return self._files[node]
        if isinstance(node, dict):
            in_parts = in_parts and node.get("type") != "text"
            return {
                self._restored(key, False, False): self._restored(
                    value, in_parts and key in _ABOVE_FILES, key in _FILE_FIELDS
                )
                for key, value in node.items()
            }
        return [self._restored(value, in_parts, is_file) for value in node] if isinstance(node, list) else node

    def _count(self, size: int) -> None:
        self._size += size
        if self._size > MAX_TEXT_BYTES:
            raise text_too_large()


def text_too_large() -> HttpError:
    return too_large(f"The body is larger than {MAX_TEXT_BYTES // 2**20} MiB, apart from its images and files.")


def _file_spans(data: bytes) -> Iterator[tuple[int, int]]:
    """Where the long strings of base64 lie. Between two strings JSON has a comma or a colon, so each is a string."""
    last = 0
    while (last := data.find(b'"', (probe := last + _SHORTEST))) >= 0:
        first = data.rfind(b'"', probe - _SHORTEST, probe) + 1
        unescaped = b"\\" not in (data[first - 2 : first - 1], data[last - 1 : last])
        if first and _SHORTEST <= last - first <= _LONGEST and unescaped:
            start = head.end() if (head := _DATA_URL.match(data, first)) else first
            slices = (data[at : min(at + _SLICE, last)] for at in range(start, last, _SLICE))
            if not any(piece.translate(None, _BASE64) for piece in slices):
                yield first, last
