"""The token ids of recent messages. An agent sends its whole history with each turn, and tokenising a long one takes
several times as long as the device needs for what is new in it."""

import hashlib
import threading
from collections.abc import Callable, Sequence

import numpy as np
from cachetools import LRUCache

MAX_TOKENS = 2**23
_ENTRY = 64  # tokens' worth of memory that an entry takes beside its own


class MessageCache:
    """Thread-safe. It keeps scopes apart, since how long a prompt takes would tell one caller what another has sent."""

    def __init__(self) -> None:
        self._ids: LRUCache[bytes, np.ndarray] = LRUCache(MAX_TOKENS, lambda ids: len(ids) + _ENTRY)
        self._lock = threading.Lock()

    def encode(
        self, texts: Sequence[str], scope: str, encode: Callable[[list[str]], list[np.ndarray]]
    ) -> list[np.ndarray]:
        """The ids of each text. Those that are not known go to `encode` together."""
        salt = hashlib.sha256(scope.encode(errors="surrogatepass")).digest()
        keys = [hashlib.sha256(salt + text.encode()).digest() for text in texts]
        with self._lock:
            found = {key: ids for key in keys if (ids := self._ids.get(key)) is not None}
        missing = {key: text for key, text in zip(keys, texts, strict=True) if key not in found}
        new = dict(zip(missing, encode([*missing.values()]), strict=True))
        with self._lock:
            self._ids.update(new)
        found |= new
        return [found[key] for key in keys]
