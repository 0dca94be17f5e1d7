"""The page's files by their paths, and the headers that they are sent with. They need no key."""

import base64
import hashlib
import re
from pathlib import Path

_FOLDER = Path(__file__).parent
TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_INDEX = _FOLDER / "index.html"
FILES = {"/": _INDEX} | {f"/page/{file.name}": file for file in _FOLDER.iterdir() if file.suffix in (".css", ".js")}

(_INLINE_SCRIPT,) = re.findall(r"<script>(.*?)</script>", _INDEX.read_text("utf-8"), re.DOTALL)
_INLINE_HASH = base64.b64encode(hashlib.sha256(_INLINE_SCRIPT.encode()).digest()).decode()
HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; script-src 'self' 'sha256-{_INLINE_HASH}'; style-src 'self'; connect-src 'self'; "
        "img-src blob: data:; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # of the hosts that a reply links to
    "Cache-Control": "no-cache",  # or an upgrade could mix old files with new
}
