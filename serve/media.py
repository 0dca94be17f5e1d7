"""Fetches the images and videos that a request names by URL. The server's flags must allow each host and folder."""

import asyncio
from collections.abc import Iterator, Sequence
from pathlib import Path

import aiohttp
from yarl import URL

from jgdn.errors import RequestError, validate
from jgdn.text.image_files import check_bytes, read_allowed_file, refused
from jgdn.text.messages import IMAGE_TYPES, VIDEO_TYPES, Part, Source, source_of
from serve.api.protocol import Json
from serve.settings import Settings

FETCH_SECONDS = 10.0  # for all of a request's images
MAX_FETCHED_BYTES = 128 * 2**20  # likewise
MAX_REDIRECTS = 5
_CONNECTIONS = 8  # of one request

Found = tuple[str, Json]  # a part's place in the body, and the part


def image_parts(node: Json, path: str = "") -> Iterator[Found]:
    """A body's image and video parts, in any dialect, inside tool results too."""
    if path and node.get("type") in IMAGE_TYPES + VIDEO_TYPES:
        yield path[:-1], node
    for name in ("content", "output") if path else ("messages", "input"):
        for index, item in enumerate(node[name] if isinstance(node.get(name), list) else ()):
            if isinstance(item, dict):
                yield from image_parts(item, f"{path}{name}[{index}].")


def sources_of(parts: Sequence[Found]) -> list[Source]:
    return [source_of(validate(part, Part, name), name) for name, part in parts]


class Fetcher:
    """Fetches one request's images, within limits that they share."""

    def __init__(self, settings: Settings, folder: Path | None) -> None:
        self._domains = {domain.lower() for domain in settings.allowed_media_domains}
        self._folder = folder
        self._received = 0

    async def fill_in(self, parts: Sequence[Found], sources: Sequence[Source]) -> None:
        """Gives each part that has a URL, other than a data URL, that file's bytes as its `image`."""
        named = [(name, part, source.value) for (name, part), source in zip(parts, sources, strict=True)]
        named = [(name, part, url) for name, part, url in named if isinstance(url, str) and url[:5].lower() != "data:"]
        if not named:
            return

        async def one(name: str, part: Json, url: str) -> None:
            part["image"] = await self._load(session, url, name)

        connector = aiohttp.TCPConnector(limit=_CONNECTIONS)
        async with aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar()) as session:
            try:
                async with asyncio.TaskGroup() as group:
                    for each in named:
                        group.create_task(one(*each))
            except* RequestError as failures:
                raise failures.exceptions[0] from None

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
