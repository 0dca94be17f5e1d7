"""Keep the text of a token such as <|im_end|> from becoming that token.

A tokenizer matches its added tokens first and normalises the rest afterwards. So a mark after the text's first
character hides it from the matching, and a normaliser that takes the mark out leaves it to be encoded as other text is.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import tokenizers
from tokenizers import normalizers

MARK = "\ufdd0"  # Unicode sets this code point aside for a program's own use


class Escaper:
    def __init__(self, tokens: Iterable[str]) -> None:
        # A token's last character is left off, since the template may write it: a call's name is followed by ">".
        stems = [token[:-1] for token in tokens if len(token) > 2]
        self._pattern = re.compile("|".join(map(re.escape, stems)) or "(?!)")
        self._marked = {stem: stem[0] + MARK + stem[1:] for stem in stems}  # a text may hold a million of them

    def __call__(self, value: Any) -> Any:
        """A copy of JSON-like data with every string escaped."""
        if isinstance(value, str):
            return self._pattern.sub(lambda found: self._marked[found[0]], value)
        if isinstance(value, Mapping):
            return {self(key): self(item) for key, item in value.items()}
        return [self(item) for item in value] if isinstance(value, list | tuple) else value

    def install(self, backend: tokenizers.Tokenizer) -> None:
        """Adds the normaliser that removes these marks, and no others."""
        following = "|".join(re.escape(stem[1:]) for stem in self._marked) or "(?!)"
        steps = [normalizers.Replace(tokenizers.Regex(f"{MARK}(?={following})"), ""), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        added = backend.get_added_tokens_decoder().values()
        late = [token for token in added if token.normalized]  # these would be matched after the marks had gone
        backend.add_tokens([tokenizers.AddedToken(t.content, special=t.special, normalized=False) for t in late])
