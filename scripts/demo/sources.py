"""The Python files of this installation, split into training and held-out sets by their import path."""

import hashlib
import os
import re
import site
import sysconfig
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

HELD_OUT_ONE_IN = 20
FILES_PER_PACKAGE = 1000  # so that no one library's habits fill the corpus
MAX_CHARACTERS = 100_000
# Vendored copies would bring held-out files back under another name.
SKIPPED_FOLDERS = {"site-packages", "dist-packages", "__pycache__", "_vendor", "_vendored", "vendor", "vendored"}
SKIPPED_FOLDERS |= {"_distutils", "thirdparty_files", "third_party", "extern", "externals"}
HEADER = re.compile(r"\A(?:#.*\n|\s*\n)+")


def _digest(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8])


def is_held_out(name: str) -> bool:
    """`name` is relative to the import root, as in "json/decoder.py", so every machine agrees."""
    return _digest(name) % HELD_OUT_ONE_IN == 0


def _walk(root: str) -> Iterator[tuple[str, Path]]:
    for folder, children, files in os.walk(root):
        children[:] = [child for child in children if child not in SKIPPED_FOLDERS]
        for file in files:
            if file.endswith(".py"):
                path = Path(folder, file)
                yield path.relative_to(root).as_posix(), path


def training_files() -> list[Path]:
    """The standard library and installed packages, in a fixed shuffled order."""
    roots = [sysconfig.get_path("stdlib"), *site.getsitepackages()]
    found = {name: path for root in roots for name, path in _walk(root) if not is_held_out(name)}
    taken: Counter[str] = Counter()
    files = []
    for name in sorted(found, key=_digest):
        package = name.partition("/")[0]
        taken[package] += 1
        if taken[package] <= FILES_PER_PACKAGE:
            files.append(found[name])
    return files


def held_out_texts() -> dict[str, str]:
    """The held-out modules of the standard library, which every installation has, less its optional tests."""
    files = sorted(_walk(sysconfig.get_path("stdlib")))
    texts = {name: read(path) for name, path in files if is_held_out(name) and not re.search("test|idlelib", name)}
    return {name: text for name, text in texts.items() if text}


def read(path: Path) -> str:
    """A file without its licence header; empty if it is unreadable, tiny, or a table rather than code."""
    try:
        text = HEADER.sub("", path.read_text(encoding="utf-8"))[:MAX_CHARACTERS]
    except (OSError, UnicodeDecodeError):
        return ""
    sample = text[:8000].encode()
    repetitive = len(zlib.compress(sample, 1)) < 0.2 * len(sample)
    generated = sum(map(sample.count, b"0123456789")) > 0.1 * len(sample)
    return "" if len(text) < 200 or repetitive or generated else text
