"""Where a checkpoint keeps its tokenizer."""

from pathlib import Path

TOKENIZER = "tokenizer.json"
COMPAT = "tokenizer-compat"  # Qwen4's folder for programs that do not run its Python

_VOCABULARIES = (TOKENIZER, f"{COMPAT}/{TOKENIZER}", "*.tiktoken", "tiktoken.model")  # the best first
TOKENIZER_FILES = (
    "tokenizer*.json",
    "*.tiktoken",
    "tiktoken.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    f"{COMPAT}/*.json",
    f"{COMPAT}/*.jinja",
)


def vocabulary_files(folder: Path) -> list[Path]:
    """The files that the vocabulary could be read from. Only tiktoken's can be several."""
    for pattern in _VOCABULARIES:
        if files := sorted(file for file in folder.glob(pattern) if file.is_file() and not file.name.startswith(".")):
            return files
    return []
