"""Reads a conversation's documents, and decides what becomes of an image, a video or audio that cannot be read.

That is refused while its sender can still take it back. Once it is part of a history, it gives way to a note that
tells the model why, and the conversation goes on.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from jgdn.errors import RequestError
from jgdn.text import image_files
from jgdn.text.documents import DocumentReader, Room
from jgdn.text.history import Attachment, Mixed
from jgdn.text.images import MAX_PROMPT_PIXELS, ImageReader
from jgdn.text.messages import Source, as_parts, piece_of
from jgdn.text.tokenizer import Tokenizer

T = TypeVar("T")

DOCUMENT_SECONDS = 15.0  # after this long, a request starts on no more documents
_DOCUMENT_FORMS = "a document needs its data or a URL. File ids are not supported."
_RETRIES = 8
_DROPPED_TOGETHER = 16  # images: each drop changes the prompt's start, and so misses the prefix cache

# Where an unreadable attachment is refused: anywhere; in a new question, or before the first reply; only before that.
Refuse = Literal["always", "question", "opening"]
Messages = Sequence[Mapping[str, Any]]


def attachments_of(messages: Messages, refuse: Refuse) -> Iterator[tuple[Attachment, str, bool]]:
    """Each attachment, its message's role, and whether it is refused if it cannot be read."""
    roles = [message["role"] for message in messages]
    asks = roles[-2:] == ["assistant", "user"] and not messages[-2].get("tool_calls")
    first = 0 if refuse == "always" or "assistant" not in roles else len(roles) - (asks and refuse == "question")
    for index, message in enumerate(messages):
        for piece in message["content"] if isinstance(message["content"], Mixed) else ():
            if isinstance(piece, Attachment):
                yield piece, roles[index], index >= first


def forgiving(build: Callable[[], T], messages: Messages, refuse: Refuse) -> T:
    """Builds a request again without each attachment whose fault shows only once it is decoded."""
    for retries in reversed(range(_RETRIES)):
        try:
            return build()
        except RequestError as error:
            optional = [each for each, _, refused in attachments_of(messages, refuse) if not (refused or each.fault)]
            if not (faulty := [each for each in optional if _is_within(error.param or "", each.name)]):
                raise
            for each in faulty if retries else optional:
                each.fault = _reason(error) if each in faulty else "too many of the prompt's files cannot be read"
    return build()


@dataclass(frozen=True)
class _Media:
    source: Source
    pixels: int
    droppable: bool
    page: bool = False  # of a PDF, whose text stays if it is dropped


@dataclass(frozen=True)
class AttachmentReader:
    """Reads the attachments of one request."""

    tokenizer: Tokenizer
    images: ImageReader
    documents: DocumentReader
    context: int
    scope: object  # of the caches
    abandoned: threading.Event
    left_out: dict[str, str]  # gains a reason for each place that is not read in full

    def read(self, messages: Messages, refuse: Refuse) -> Messages:
        """The messages with only text and media that the model takes."""
        attachments, deadline = list(attachments_of(messages, refuse)), time.monotonic() + DOCUMENT_SECONDS
        if not attachments:
            return messages
        for attachment, role, refused in attachments:
            if attachment.pieces is None and not attachment.fault:
                sees = role in ("user", "tool", "function")
                try:
                    attachment.pieces = self._pieces(attachment, sees, refused, deadline)
                except RequestError as error:
                    if refused and (refuse == "always" or attachment.part.type != "document"):
                        raise
                    attachment.fault = _reason(error)
        read = [piece for attachment, *_ in attachments if not attachment.fault for piece in attachment.pieces or ()]
        media = [piece for piece in read if isinstance(piece, _Media)]
        dropped = {id(each) for kind in self.images.most for each in self._oldest_over_the_limits(media, kind)}

        def shown(piece: Any) -> Iterator[Any]:
            if isinstance(piece, Attachment) and piece.fault:
                yield self._note(piece.name, piece.fault)
            elif isinstance(piece, Attachment):
                yield from (each for inner in piece.pieces or () for each in shown(inner))
            elif id(piece) in dropped:
                note = self._note(piece.source.name, f"an earlier {piece.source.kind}, since the prompt has too many")
                yield "" if piece.page else note
            else:
                yield piece.source if isinstance(piece, _Media) else piece

        return [
            {**message, "content": as_parts(each for piece in message["content"] for each in shown(piece))}
            if isinstance(message["content"], Mixed)
            else message
            for message in messages
        ]

    def _pieces(self, attachment: Attachment, sees: bool, refused: bool, deadline: float) -> list[Any]:
        part, name = attachment.part, attachment.name
        if isinstance(part.image, RequestError):  # its URL could not be fetched
            raise RequestError(str(part.image), part.image.param)
        if part.type == "document":
            return self._document(part.image, name, sees, deadline)
        source = piece_of(part, name)
        assert isinstance(source, Source)
        if not sees:
            raise image_files.refused(name, "an image or a video can only be in a user's message or a tool's result.")
        self.images.admit([source])
        if source.kind == "video":
            return [_Media(source, 0, not refused)]
        file = image_files.file_of(source.value, name, self.images.folder)
        return [_Media(replace(source, value=file), math.prod(image_files.size_of(file, name)), not refused)]

    def _document(self, value: Any, name: str, sees: bool, deadline: float) -> list[Any]:
        file = image_files.bytes_of(value, name, self.images.folder, _DOCUMENT_FORMS)
        room = Room(self.context, self.images.tower if sees else None, self.images.most["image"])
        in_time = time.monotonic() < deadline and not self.abandoned.is_set()
        document = self.documents.read(file, self.tokenizer, room, self.scope, in_time)
        pieces: list[Any] = [
            piece
            if isinstance(piece, str)
            else _Media(Source(piece, name), math.prod(image_files.size_of(piece, name)), droppable=True, page=True)
            for piece in document.pieces
        ]
        return [*pieces, self._note(name, document.lost)] if document.lost else pieces

    def _oldest_over_the_limits(self, media: Sequence[_Media], kind: str) -> list[_Media]:
        """Those of this kind to drop, so that the rest are within the limits on their number and their pixels."""
        images, most = [each for each in media if each.source.kind == kind], self.images.most[kind]
        droppable = [image for image in images if image.droppable]
        step = max(1, min(_DROPPED_TOGETHER, most // 2))
        count, pixels, dropped = len(images), sum(image.pixels for image in images), 0
        while (count > most or pixels > MAX_PROMPT_PIXELS) and (oldest := droppable[dropped : dropped + step]):
            count, pixels = count - len(oldest), pixels - sum(image.pixels for image in oldest)
            dropped += len(oldest)
        return droppable[:dropped]

    def _note(self, name: str, why: str) -> str:
        self.left_out[name] = why
        return f"\n[Left out: {why.removesuffix('.')}.]\n"


def _is_within(place: str, name: str) -> bool:
    return place == name or place.startswith((f"{name}.", f"{name}["))


def _reason(error: RequestError) -> str:
    """An attachment's error without its place, which would change the prompt if the client shortened its history."""
    return str(error).removeprefix(f"{error.param}: ")
