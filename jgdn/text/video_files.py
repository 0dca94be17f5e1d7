"""Reads a video file's frames with PyAV, from its bytes alone. PyAV is imported only when a video comes."""

import contextlib
import io
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import numpy as np

from jgdn.errors import RequestError
from jgdn.text.image_files import refused

MAX_FRAME_PIXELS = 2**24  # lower than an image's, since a decoder holds some twenty frames
MAX_FILE_FRAMES = 2**18

# FFmpeg's other formats include playlists, which name files and URLs. It may use no protocol to open any.
_CONTAINER = {"format_whitelist": "mov,matroska,avi,gif", "protocol_whitelist": "none"}
_DECODER = {"codec_whitelist": "h264,hevc,vp8,vp9,libdav1d,mpeg4,mjpeg,gif", "max_pixels": str(MAX_FRAME_PIXELS)}
_THREADS = 4


class Header(NamedTuple):
    size: tuple[int, int]  # width and height
    frames: int
    fps: float


def header_of(data: bytes, name: str) -> Header:
    """Counts the packets and decodes none, since a file's own count may be absent, as in WebM, or wrong."""
    with _opened(data, name) as (container, stream):
        times = []
        for packet in container.demux(stream):
            if packet.is_corrupt:
                raise refused(name, "the video is damaged or cut short.")
            if packet.size and not packet.is_discard:
                times.append(packet.pts or 0)
            if len(times) > MAX_FILE_FRAMES:
                raise refused(name, f"the video has more than {MAX_FILE_FRAMES:,} frames.")
        if not times:
            raise refused(name, "the video has no frames.")
        seconds = (max(times) - min(times)) * stream.time_base
        fps = stream.average_rate or ((len(times) - 1) / seconds if seconds else 1)  # a browser's recording has no rate
        return Header((stream.width, stream.height), len(times), float(fps))


def frames_of(data: bytes, name: str) -> Generator[Any, None, None]:
    """Decodes every frame in order. Close it to stop early."""
    with _opened(data, name) as (container, stream):
        stream.codec_context.options = dict(_DECODER)
        stream.thread_type, stream.thread_count = "AUTO", _THREADS
        yield from container.decode(stream)


def pixels_of(frame: Any, name: str) -> np.ndarray:
    """u8[height, width, 3], turned upright as a player would show it."""
    with _refusing(name):
        return np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))


@contextlib.contextmanager
def _opened(data: bytes, name: str) -> Iterator[tuple[Any, Any]]:
    import av

    try:
        container = av.open(io.BytesIO(data), "r", options=_CONTAINER | _DECODER)
    except Exception:
        raise refused(name, "the video is not an MP4, MOV, WebM, MKV, AVI or GIF file, or it is damaged.") from None
    with container, _refusing(name):
        if not container.streams.video:
            raise refused(name, "the file has no video track.")
        stream = container.streams.video[0]
        if not stream.codec_context or stream.codec_context.name not in _DECODER["codec_whitelist"].split(","):
            raise refused(name, "the video's codec is not H.264, H.265, VP8, VP9, AV1, MPEG-4, MJPEG or GIF.")
        if not 0 < stream.width * stream.height <= MAX_FRAME_PIXELS:
            raise refused(name, f"the video's frames have more than {MAX_FRAME_PIXELS:,} pixels, or no known size.")
        yield container, stream


@contextlib.contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except Exception as error:  # each demuxer and decoder has its own errors
        raise refused(name, f"the video is damaged: {str(getattr(error, 'strerror', error))[:200]}.") from None
