"""Loads a checkpoint's tokenizer, and chooses its chat format. No code from the checkpoint is run."""

import json
import logging
import threading
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from jgdn.common.tokenizer_files import COMPAT, TOKENIZER, vocabulary_files
from jgdn.text import qwen4, vocabulary
from jgdn.text.chat_format import ChatFormat
from jgdn.text.tags import MESSAGE_END
from jgdn.text.template import ChatTemplate

_importing = threading.Lock()  # transformers' lazy imports are not thread-safe


class Loaded(NamedTuple):
    backend: tokenizers.Tokenizer
    end_token: int | None
    chat_format: ChatFormat | None


class _Files(NamedTuple):
    """What a folder's files say."""

    backend: tokenizers.Tokenizer
    special_tokens: dict[str, str]  # by their roles, such as eos_token
    template: str | None


def load(folder: Path, chat_template: str | None) -> Loaded:
    """`chat_template` replaces the checkpoint's chat format: it is a file, or the template itself."""
    if not (found := vocabulary_files(folder)):
        raise FileNotFoundError(f"{folder} has no {TOKENIZER}, there or in {COMPAT}, and no tiktoken vocabulary.")
    is_standard = found == [folder / TOKENIZER]
    try:
        model_type = _read_json(folder / "config.json").get("model_type", "")
        backend, special_tokens, source = _standard(folder, model_type) if is_standard else _as_qwen4s(folder, found)
    except Exception as error:  # the tokenizers library raises a bare Exception
        raise ValueError(f"The tokenizer in {folder} cannot be loaded: {error}") from error

    source = source if chat_template is None else _chosen_template(chat_template)
    template = ChatTemplate(source.removeprefix("\ufeff"), special_tokens) if source else None
    is_qwen4 = chat_template is None and (model_type in qwen4.MODEL_TYPES or not is_standard)
    if is_qwen4 and (template is None or qwen4.is_written_by(template)):
        if missing := [tag for tag in qwen4.TAGS if backend.token_to_id(tag) is None]:
            raise ValueError(f"The tokenizer in {folder} lacks {missing[0]}, which Qwen4's chat format needs.")
        return Loaded(backend, backend.token_to_id(MESSAGE_END), qwen4.Qwen4Format())
    end = special_tokens.get("eos_token")
    return Loaded(backend, backend.token_to_id(end) if end else None, template)


def _standard(folder: Path, model_type: str) -> _Files:
    """By the folder's `AutoTokenizer`, which may correct tokenizer.json by the model's type."""
    with _importing:
        (log := logging.getLogger("transformers")).addFilter(quiet := lambda record: "PyTorch" not in str(record.msg))
        from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer, PreTrainedConfig

        log.removeFilter(quiet)  # it has hidden the warning that there is no PyTorch

    # Only the type is passed on, since transformers need not accept the rest of the config.
    config = AutoConfig.for_model(model_type) if model_type in CONFIG_MAPPING else PreTrainedConfig()
    loaded: Any = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False, local_files_only=True)
    source = loaded.chat_template or _read_json(folder / "chat_template.json").get("chat_template")
    source = source.get("default") if isinstance(source, dict) else source
    return _Files(loaded.backend_tokenizer, loaded.special_tokens_map, source)


def _as_qwen4s(folder: Path, found: list[Path]) -> _Files:
    """From a folder in Qwen4's layout, for which `AutoTokenizer` would need the checkpoint's Python."""
    if len(found) > 1:
        raise ValueError(f"it has several vocabularies: {', '.join(file.name for file in found)}.")
    settings = _read_json(folder / "tokenizer_config.json")
    roles = {role: settings.get(role) for role in ("bos_token", "eos_token", "pad_token", "unk_token")}
    special_tokens = {role: each["content"] if isinstance(each, dict) else each for role, each in roles.items() if each}
    own = folder / "chat_template.jinja"  # a fine-tune's
    return _Files(
        vocabulary.read(found[0], settings), special_tokens, own.read_text("utf-8") if own.is_file() else None
    )


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise ValueError(f"{path.name} is not JSON: {error}") from None


def _chosen_template(choice: str) -> str:
    """The source for the chat_template option, which is a file or the template itself."""
    with _importing:
        from transformers.utils.chat_template_utils import render_jinja_template

    inline = "{{" in choice or "{%" in choice
    try:
        source = choice if inline else Path(choice).expanduser().read_text(encoding="utf-8")
        if "messages" not in source:
            raise ValueError("it never reads `messages`")
        render_jinja_template([], chat_template=source)
    except Exception as error:
        line = f"line {error.lineno} is not valid Jinja: " if hasattr(error, "lineno") else ""
        raise ValueError(f"chat_template {'' if inline else choice + ' '}cannot be used: {line}{error}") from error
    return source
