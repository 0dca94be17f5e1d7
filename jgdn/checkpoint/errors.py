"""`CheckpointError`, and helpers that word it."""

import contextlib
from collections.abc import Iterable, Iterator
from io import BufferedReader
from pathlib import Path


class CheckpointError(ValueError):
    """The model cannot be loaded. The message names the file, field or tensor at fault."""


@contextlib.contextmanager
def reading(file: Path) -> Iterator[BufferedReader]:
    """Opens a checkpoint's file, and refuses one that cannot be read or is a Git LFS pointer."""
    try:
        with file.open("rb") as stream:
            if stream.peek().startswith(b"version https://git-lfs"):
                raise CheckpointError(f"{file} is a Git LFS pointer. Run `git lfs pull` in {file.parent}.")
            yield stream
    except OSError as error:
        raise CheckpointError(f"{file} cannot be read: {error.strerror}") from error


def first_few(names: Iterable[object], limit: int = 4) -> str:
    """The first few of what may be thousands of names."""
    texts = [str(name) for name in names]
    return ", ".join(texts[:limit]) + (f" and {len(texts) - limit} more" if len(texts) > limit else "")
