"""The process that reads one PDF: python pdf_worker.py SECONDS CHARACTERS PAGES PIXELS < FILE.

PDFium is not thread-safe, and a file can crash it or keep it busy for ever. It writes one line of JSON for each thing
that it finds, the text first, so that what was read before a fault is kept. documents.py is the other end.
"""

import base64
import contextlib
import io
import json
import math
import resource
import signal
import sys
from collections.abc import Iterator
from typing import Any

import pypdfium2

MAX_MEMORY = 2**30
MAX_IMAGE_BYTES = 64 * 2**20  # in all of its pages
MAX_SIDE = 4096


def findings(file: bytes, characters: int, pages: int, pixels: int) -> Iterator[tuple[str, Any]]:
    """The number of pages, the text of each up to `characters` in all, and the first `pages` as JPEG files."""
    try:
        document = pypdfium2.PdfDocument(file)
    except pypdfium2.PdfiumError as error:
        locked = error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY)
        yield "fault", "the PDF needs a password" if locked else "the PDF is damaged"
        return
    document.init_forms()  # or a form's filled fields are not drawn
    yield "count", len(document)
    for index in range(len(document)):
        try:
            with contextlib.closing(document[index]) as page:
                text = page.get_textpage().get_text_bounded().replace("\r\n", "\n")[:characters]
        except pypdfium2.PdfiumError:
            text = "[This page is damaged.]"
        yield "text", text
        if (characters := characters - len(text) - 10) <= 0:
            break
    size = 0
    for index in range(min(pages, len(document))):
        with contextlib.suppress(pypdfium2.PdfiumError), contextlib.closing(document[index]) as page:
            width, height = page.get_size()
            scale = min(math.sqrt(pixels / (width * height)), MAX_SIDE / max(width, height))
            page.render(scale).to_pil().convert("RGB").save(image := io.BytesIO(), "JPEG", quality=92, subsampling=0)
            if (size := size + image.tell()) > MAX_IMAGE_BYTES:
                break
            yield "image", (index, base64.b64encode(image.getvalue()).decode())


def main() -> None:
    seconds, *limits = map(int, sys.argv[1:])
    signal.alarm(seconds)  # it has no handler, so it ends the process wherever that is
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # only Linux has it
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
    for finding in findings(sys.stdin.buffer.read(), *limits):
        print(json.dumps(finding), flush=True)


if __name__ == "__main__":
    main()
