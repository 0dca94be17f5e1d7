"""Builds a byte-level tokenizer from a vocabulary's file and the settings in tokenizer_config.json.

In tiktoken's format, each line is a token's bytes in base64 and its rank, which is also its id.
"""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct, convert
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

# How Qwen3.5 and Qwen4 split text into words, for settings that do not say.
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# A byte-level vocabulary spells a visible byte as itself, and these others as U+0100 onwards.
BYTES_BY_LETTER = dict(enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD], 0x100))
_LETTERS_BY_BYTE = {byte: letter for letter, byte in BYTES_BY_LETTER.items()}
_MAX_RESERVED = 1024  # ids between two added tokens that no token has


class _Added(Struct):
    content: str
    special: bool = False


class _Settings(Struct):
    added_tokens_decoder: dict[int, _Added] = {}
    pretokenize_regex: str | None = None


def read(file: Path, config: Mapping[str, Any]) -> Tokenizer:
    """`file` is a tokenizer.json, which is taken as it is written, or is in tiktoken's format."""
    settings = convert(config, _Settings, str_keys=True)
    if file.suffix == ".json":
        tokenizer = Tokenizer.from_file(str(file))
    else:
        tokenizer = _from_ranks(_read_ranks(file), settings.pretokenize_regex or WORDS)
    _add_tokens(tokenizer, settings.added_tokens_decoder, file)
    return tokenizer


def _read_ranks(file: Path) -> dict[str, int]:
    """The rank of each token, by its byte-level spelling."""
    ranks = {}
    for number, line in enumerate(file.read_text("utf-8-sig", errors="replace").splitlines(), 1):
        try:
            if line.strip():
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True).decode("latin-1").translate(_LETTERS_BY_BYTE)] = int(rank)
        except ValueError:
            raise ValueError(f"line {number} of {file.name} is not a token and its rank: {line[:60]!r}") from None
    if sorted(ranks.values()) != list(range(len(ranks))) or not ranks.keys() >= {*pre_tokenizers.ByteLevel.alphabet()}:
        raise ValueError(f"{file.name} is cut off or damaged: it lacks some ranks, or a token for some byte.")
    return ranks


def _from_ranks(ranks: dict[str, int], words: str) -> Tokenizer:
    """tiktoken merges whichever neighbours make the token of lowest rank, so each way to cut a token is a merge."""
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    tokenizer = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))  # a word that is a token is that token
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(words), "isolated"), to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _add_tokens(tokenizer: Tokenizer, added: Mapping[int, _Added], file: Path) -> None:
    """Adds tokens at their ids. The library numbers them in turn, so each id that they skip gets a placeholder."""
    size = tokenizer.get_vocab_size()
    reserved = range(size, min(max(added, default=0), size + len(added) + _MAX_RESERVED))
    tokens = {id: _Added(f"<|reserved_token_{id}|>", special=True) for id in reserved} | dict(added)
    tokenizer.add_tokens(
        [AddedToken(t.content, special=t.special, normalized=False) for _, t in sorted(tokens.items())]
    )
    for id, token in added.items():
        if tokenizer.token_to_id(token.content) != id:
            message = f"tokenizer_config.json gives {token.content} the id {id}, which does not fit {file.name}"
            raise ValueError(f"{message} and its {size:,} tokens. That file may be cut off, or another model's.")
