"""Reads a document's file as text and, for a PDF, as images of its pages. pdf_worker.py does the PDF's part."""

import base64
import contextlib
import hashlib
import json
import math
import os
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from cachetools import LRUCache

from jgdn.model.vision_config import VisionConfig
from jgdn.text.image_files import size_of, token_grid
from jgdn.text.tokenizer import Tokenizer

MAX_SECONDS = 15  # for one PDF
MAX_PAGE_IMAGES = 100
PAGE_PIXELS = 1_500_000  # a page of A4 at 125 dots an inch
CACHE_BYTES = 256 * 2**20  # a conversation sends its documents again with every turn
# Of the context: a document's text is cut at the first, and its pages are images while it stays within the second.
TEXT_SHARE, IMAGE_SHARE = 0.75, 0.5
_CHARACTERS_A_TOKEN = 8  # more than any prose has


class Room(NamedTuple):
    """What the model can take. A document's rendering depends on nothing else, so it is the same in every turn."""

    context: int
    tower: VisionConfig | None
    most_images: int


@dataclass
class Document:
    pieces: list[str | bytes] = field(default_factory=list)  # text, and image files
    lost: str | None = None  # why it is not all there

    @property
    def size(self) -> int:
        return 1000 + sum(map(sys.getsizeof, self.pieces))


class DocumentReader:
    """Reads documents, and caches them. It never fails: what cannot be read is `lost`. Safe to share among threads."""

    def __init__(self) -> None:
        self._cache: LRUCache[object, Document] = LRUCache(CACHE_BYTES, lambda document: document.size)
        self._lock = threading.Lock()

    def read(self, file: bytes, tokenizer: Tokenizer, room: Room, scope: object, in_time: bool = True) -> Document:
        """Only requests of one `scope` share the cache. One that is not `in_time` gets only what is cached."""
        key = hashlib.sha256(file).digest(), room, scope
        with self._lock:
            if cached := self._cache.get(key):
                return cached
        if not in_time:
            return Document(lost="the request's other documents took too long")
        document = _pdf(file, tokenizer, room) if b"%PDF-" in file[:1024] else _plain(file, tokenizer, room)
        with self._lock, contextlib.suppress(ValueError):  # larger than the cache
            self._cache[key] = document
        return document


def _plain(file: bytes, tokenizer: Tokenizer, room: Room) -> Document:
    most = int(room.context * TEXT_SHARE)
    start = file[: 4 * _CHARACTERS_A_TOKEN * most]
    text = start.decode("utf-16" if start[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")
    if "\0" in text:
        return Document(lost="the file is neither a PDF nor text")
    if len(ids := tokenizer.encode(text, most)) > most or len(start) < len(file):
        return Document([tokenizer.decode(ids[:most])], "the rest of the text is too long for the context")
    return Document([text])


def _pdf(file: bytes, tokenizer: Tokenizer, room: Room) -> Document:
    most, pages, pixels = int(room.context * TEXT_SHARE), 0, PAGE_PIXELS
    if room.tower:
        pixels = min(pixels, room.tower.max_pixels)
        fitting = math.ceil(room.context * IMAGE_SHARE * room.tower.token_side**2 / pixels)
        pages = min(MAX_PAGE_IMAGES, room.most_images, fitting)
    found, finished = _run_worker(file, _CHARACTERS_A_TOKEN * most, pages, pixels)
    if not found["count"]:
        return Document(lost=found["fault"][0] if found["fault"] else "the PDF could not be opened in its limits")
    (count,), texts, tokens, lost = found["count"], [], 0, None
    for number, text in enumerate(found["text"], 1):
        ids = tokenizer.encode(text := f"\n[Page {number}]\n{text}\n", most - tokens)
        if tokens + len(ids) > most:
            texts.append(tokenizer.decode(ids[: most - tokens]))
            lost = f"the rest of the PDF, from within page {number} of {count}, is too long for the context"
            tokens = most
            break
        texts.append(text)
        tokens += len(ids)
    if not lost and len(texts) < count:
        why = "is too long for the context" if finished else "could not be read in its limits"
        lost = f"the rest of the PDF, from page {len(texts) + 1} of {count}, {why}"

    images = {}
    for index, data in found["image"]:
        assert room.tower
        image = base64.b64decode(data)
        tokens += 2 + math.prod(token_grid(size_of(image, "A page"), room.tower))
        if tokens > room.context * IMAGE_SHARE or index >= len(texts):
            break
        images[index] = image
    if room.tower and not lost and len(images) < count:
        lost = f"{count - len(images)} of the PDF's {count} pages have their text alone, without their images"
    return Document([piece for index, text in enumerate(texts) for piece in (text, images.get(index)) if piece], lost)


def _run_worker(file: bytes, *limits: int) -> tuple[dict[str, list], bool]:
    """The worker's findings by kind, and whether it ended by itself."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("pdf_worker.py")), *map(str, (MAX_SECONDS, *limits))]
    environment = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    found: dict[str, list] = {kind: [] for kind in ("fault", "count", "text", "image")}
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command,
        stdin=pipe,
        stdout=pipe,
        stderr=subprocess.DEVNULL,  # a crash may quote the file, which is not for the log
        env=os.environ | environment,
        start_new_session=True,  # Ctrl-C is for the server, whose open requests go on
    ) as worker:
        assert worker.stdin and worker.stdout
        with contextlib.suppress(BrokenPipeError), worker.stdin:
            worker.stdin.write(file)
        for line in worker.stdout:
            if line.endswith(b"\n"):
                kind, value = json.loads(line)
                found[kind].append(value)
    return found, worker.returncode == 0
