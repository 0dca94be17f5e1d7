"""Reads, decodes and resizes an image, and cuts it into the vision tower's patches."""

import base64
import contextlib
import hashlib
import io
import itertools
import math
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

import numpy as np
from PIL import Image as Pillow
from PIL import ImageOps

from jgdn.errors import RequestError
from jgdn.model.vision_config import MAX_ASPECT_RATIO, VisionConfig
from jgdn.schedule.images import Image

MAX_FILE_BYTES = 32 * 2**20
MAX_PIXELS = 2**26  # before resizing
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")  # not all of Pillow's: some of those start other programs
STRIPS = 8

File = bytes | Pillow.Image


def refused(name: str, why: str) -> RequestError:
    return RequestError(f"{name}: {why}", name)


def file_of(value: Any, name: str, folder: Path | None) -> File:
    """`value` is a PIL image, bytes, a data URL or an `os.PathLike`. Other text must name a file under `folder`."""
    if isinstance(value, Pillow.Image):
        return value
    return bytes_of(
        value, name, folder, "an image must be a data URL or, in Python, a PIL image, bytes or a pathlib.Path."
    )


def bytes_of(value: Any, name: str, folder: Path | None, otherwise: str) -> bytes:
    """A file's bytes. `otherwise` is the refusal for a value that is no file."""
    if isinstance(value, str) and value[:5].lower() == "data:":
        value = _from_data_url(value, name)
    elif isinstance(value, str):
        value = read_allowed_file(value, name, folder)
    elif isinstance(value, os.PathLike):
        value = _read_file(Path(value).expanduser(), name)
    if not isinstance(value, bytes | bytearray | memoryview):
        raise refused(name, otherwise)
    check_bytes(len(value), name)
    return bytes(value)


def check_bytes(size: int, name: str) -> None:
    if size > MAX_FILE_BYTES:
        raise refused(name, f"the file is larger than {MAX_FILE_BYTES // 2**20} MiB.")


def read_allowed_file(text: str, name: str, folder: Path | None) -> bytes:
    """Reads a path or a file: URL that came as text, and so may be anyone's, if it resolves to under `folder`."""
    url, path = re.fullmatch(r"file:(?://(?:localhost)?)?(/(?!/)[^?#]*).*", text, re.IGNORECASE), None
    if folder and (url or "://" not in text):
        with contextlib.suppress(ValueError, OSError, RuntimeError):
            path = Path(unquote(url[1]) if url else text).expanduser().resolve()
    if not (folder and path and path.is_relative_to(folder)):
        why = "the file is not a data URL or a pathlib.Path, and not under --allowed-local-media-path."
        raise refused(name, why)
    return _read_file(path, name)


def _read_file(path: Path, name: str) -> bytes:
    try:
        if not path.is_file():  # a pipe would never end
            raise refused(name, f"there is no file {str(path)[:200]!r}.")
        check_bytes(path.stat().st_size, name)
        return path.read_bytes()
    except OSError as error:
        raise refused(name, f"the file cannot be read: {error.strerror}.") from None


def size_of(file: File, name: str) -> tuple[int, int]:
    """An image's width and height, from its header alone."""
    with _opened(file, name) as image:
        return image.size


def token_grid(size: tuple[int, int], config: VisionConfig) -> tuple[int, int]:
    """An image's rows and columns of tokens. A strip too thin for transformers' processor is stretched."""
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    width, height = (max(side, math.ceil(max(size) / MAX_ASPECT_RATIO)) for side in size)
    height, width = smart_resize(height, width, config.token_side, config.min_pixels, config.max_pixels)
    return height // config.token_side, width // config.token_side


def decode(file: File, name: str, config: VisionConfig) -> Image:
    """Decodes and resizes as transformers does. Normalising is left to the device, so a value travels as a byte."""
    image = upright_rgb(file, name)
    rows, columns = token_grid(image.size, config)
    return cut(resized(image, columns * config.token_side, rows * config.token_side, config.resample)[None], config)


def upright_rgb(file: File, name: str) -> Pillow.Image:
    with _opened(file, name) as image:
        image.load()
        with contextlib.suppress(Exception):  # damaged EXIF, which viewers ignore too
            if image is file:  # the caller's own, which must not change
                image = ImageOps.exif_transpose(image)
            else:
                ImageOps.exif_transpose(image, in_place=True)
        return _rgb(image)


def cut(frames: np.ndarray, config: VisionConfig) -> Image:
    """Cuts u8[frames, y, x, 3] into patches, and hashes them."""
    rows, columns = (length // config.token_side for length in frames.shape[1:3])
    merge, side = config.spatial_merge_size, config.patch_size
    squares = frames.reshape(-1, rows, merge, side, columns, merge, side, 3).transpose(1, 4, 2, 5, 0, 3, 6, 7)
    patches = np.empty(squares.shape, np.uint8)

    def fill(source: np.ndarray, target: np.ndarray) -> bytes:
        target[...] = source
        return hashlib.sha256(target.ravel().data).digest()

    with ThreadPoolExecutor(STRIPS) as threads:
        digests = b"".join(threads.map(fill, np.array_split(squares, STRIPS), np.array_split(patches, STRIPS)))
    digest = hashlib.sha256(b"%d %d " % (rows, columns) + digests).digest()
    return Image(patches.reshape(-1, len(frames) * side, side, 3), rows, columns, merge, digest)


def resized(image: Pillow.Image, width: int, height: int, resample: int) -> np.ndarray:
    """`image.resize`, on several cores. Pillow goes across and then down, and each pass may be cut into strips."""
    if min(*image.size, width, height) < 512 or image.height > 16 * image.width:  # it takes a tall one down first
        return np.asarray(image.resize((width, height), resample))

    def cuts(length: int) -> Iterator[tuple[int, int]]:
        return itertools.pairwise(length * i // STRIPS for i in range(STRIPS + 1))

    def across(top: int, bottom: int) -> None:
        strip = image.crop((0, top, image.width, bottom))
        wide.paste(strip.resize((width, strip.height), resample), (0, top))

    def down(left: int, right: int) -> None:
        strip = wide.crop((left, 0, right, wide.height))
        pixels[:, left:right] = np.asarray(strip.resize((strip.width, height), resample))

    wide = image if image.width == width else Pillow.new("RGB", (width, image.height))
    pixels = np.empty((height, width, 3), np.uint8)
    with ThreadPoolExecutor(STRIPS) as threads:
        if wide is not image:
            list(threads.map(across, *zip(*cuts(image.height), strict=True)))
        list(threads.map(down, *zip(*cuts(width), strict=True)))
    return pixels


def _from_data_url(url: str, name: str) -> bytes:
    """A data URL's bytes. Its media type is ignored, since that is often wrong."""
    head, _, text = url.partition(",")
    try:
        data = unquote_to_bytes(text)
        return base64.b64decode(data + b"==", altchars=b"-_") if head.lower().endswith(";base64") else data
    except ValueError:
        raise refused(name, "the file's data is not valid base64.") from None


@contextlib.contextmanager
def _opened(file: File, name: str) -> Iterator[Pillow.Image]:
    too_large = f"the image has more than {MAX_PIXELS:,} pixels."
    try:
        image = Pillow.open(io.BytesIO(file), formats=FORMATS) if isinstance(file, bytes) else file
        if not 0 < image.width * image.height <= MAX_PIXELS:
            raise refused(name, too_large if image.width * image.height else "the image has no pixels.")
        yield image
    except RequestError:
        raise
    except (Pillow.DecompressionBombError, Pillow.DecompressionBombWarning):
        raise refused(name, too_large) from None
    except Pillow.UnidentifiedImageError:
        raise refused(name, "the image is not a PNG, JPEG, WebP, GIF or BMP file, or its header is damaged.") from None
    except Exception as error:  # each decoder has its own errors
        raise refused(name, f"the image is damaged: {str(error)[:200]}.") from None


def _rgb(image: Pillow.Image) -> Pillow.Image:
    """The image in 8-bit RGB, with transparency composited on white."""
    if image.mode.startswith("I;16"):  # Pillow would clip these values, not scale them
        values = np.asarray(image)
        image = Pillow.fromarray(np.where(values == image.info.get("transparency"), 255, values >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Pillow.alpha_composite(Pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
