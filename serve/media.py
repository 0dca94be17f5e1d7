"""Fetches the images, videos and documents that a request names by URL. Flags must allow each host and folder."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import aiohttp
from yarl import URL

from jgdn.errors import RequestError, validate
from jgdn.text.history import DOCUMENT_TYPES, document_file, part_type
from jgdn.text.image_files import check_bytes, read_allowed_file, refused
from jgdn.text.images import ImageReader
from jgdn.text.messages import IMAGE_TYPES, VIDEO_TYPES, Part, Source, source_of
from serve.api.protocol import Json
from serve.settings import Settings

FETCH_SECONDS = 10.0  # for all of a request's images
MAX_FETCHED_BYTES = 128 * 2**20  # likewise
MAX_REDIRECTS = 5
MAX_URLS = 100  # of documents
_CONNECTIONS = 8  # of one request

_KINDS = dict.fromkeys(IMAGE_TYPES, "image") | dict.fromkeys(VIDEO_TYPES, "video") | {"computer_screenshot": "image"}
_KINDS |= dict.fromkeys(DOCUMENT_TYPES, "document")


class Found(NamedTuple):
    part: Json
    source: Source  # its value is the URL to fetch, or None


def media_parts(node: Json, path: str = "") -> Iterator[Found]:
    """A body's images, videos and documents, in any dialect, inside tool results too."""
    if path and (kind := _KINDS.get(part_type(node))):
        name, url = path[:-1], None
        with contextlib.suppress(RequestError):  # the request builder decides what becomes of such a part
            given = document_file(node) if kind == "document" else None
            url = source_of(validate(node | {"type": kind}, Part), name).value if given is None else given
        yield Found(node, Source(url if isinstance(url, str) and url[:5].lower() != "data:" else None, name, kind))
    for name in ("content", "output", "source", "frames") if path else ("messages", "input"):
        if isinstance(inner := node.get(name), dict):
            yield from media_parts(inner, f"{path}{name}.")
        elif isinstance(inner, list):
            for index, item in enumerate(inner):
                if isinstance(item, dict):
                    yield from media_parts(item, f"{path}{name}[{index}].")


class Fetcher:
    """Fetches one request's files, within limits that they share."""

    def __init__(self, settings: Settings, images: ImageReader) -> None:
        self._domains = {domain.lower() for domain in settings.allowed_media_domains}
        self._images, self._folder = images, images.folder
        self._received = 0

    async def fill_in(self, parts: Sequence[Found]) -> None:
        """Gives each part that has a URL, other than a data URL, its `image`: the file's bytes, or why it has none."""
        if not (named := [found for found in parts if found.source.value is not None]):
            return
        counted = Counter[str]()

        async def one(part: Json, source: Source) -> None:
            try:
                counted[source.kind] += 1
                if source.kind != "document":
                    self._images.admit([source])
                if counted[source.kind] > (most := self._images.most.get(source.kind, MAX_URLS)):
                    raise refused(source.name, f"a prompt may have {most} {source.kind}s at most by URL.")
                part["image"] = await self._load(session, source.value, source.name)
            except RequestError as error:
                part["image"] = RequestError(str(error), error.param)  # without the frames, which hold the body

        connector = aiohttp.TCPConnector(limit=_CONNECTIONS)
        async with (
            aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar()) as session,
            asyncio.TaskGroup() as group,
        ):
            for index, found in enumerate(reversed(named)):  # the newest are the ones to keep
                group.create_task(one(*found))
                if index % 100 == 99:
                    await asyncio.sleep(0)

    async def _load(self, session: aiohttp.ClientSession, text: str, name: str) -> bytes:
        try:
            async with asyncio.timeout(FETCH_SECONDS):
                url = URL(text)
                if url.scheme == "file":
                    return await asyncio.to_thread(self._read, text, name)
                return await self._download(session, url, name)
        except RequestError:
            raise
        except TimeoutError:
            raise refused(name, f"the file did not arrive within {FETCH_SECONDS:g} seconds.") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise refused(name, f"the file could not be fetched ({type(error).__name__}).") from None

    async def _download(self, session: aiohttp.ClientSession, url: URL, name: str) -> bytes:
        """Follows redirects itself. It fetches the object that it checked, so no two parsers can disagree on a host."""
        for redirects in range(MAX_REDIRECTS + 1):
            if url.scheme not in ("http", "https"):
                raise refused(name, "the URL must start with data:, http:, https: or file:.")
            if not {url.host, url.raw_host} & self._domains:
                how = "is redirected to" if redirects else "is on"
                why = f"the file {how} {(url.host or '')[:100]!r}, which --allowed-media-domains does not name."
                raise refused(name, f"{why} A data URL always works.")
            async with session.get(url, allow_redirects=False) as response:
                if response.status in (301, 302, 303, 307, 308) and "Location" in response.headers:
                    url = url.join(URL(response.headers["Location"]))
                    continue
                if response.status != 200:
                    raise refused(name, f"the file's server answered {response.status}.")
                check_bytes(response.content_length or 0, name)
                data = bytearray()
                async for chunk in response.content.iter_chunked(2**16):
                    data += chunk
                    check_bytes(len(data), name)
                    self._count(len(chunk), name)
                return bytes(data)
        raise refused(name, f"the file is redirected more than {MAX_REDIRECTS} times.")

    def _read(self, url: str, name: str) -> bytes:
        self._count(0, name)  # before it is read, since the request's other files are being read too
        data = read_allowed_file(url, name, self._folder)
        self._count(len(data), name)
        return data

    def _count(self, size: int, name: str) -> None:
        self._received += size
        if self._received > MAX_FETCHED_BYTES:
            raise refused(name, f"a request's URLs may give {MAX_FETCHED_BYTES // 2**20} MiB in all.")
