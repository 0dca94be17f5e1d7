"""`jgdn.generate`: one call from a prompt to its completion."""

import contextlib
import os
import threading
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from jgdn.checkpoint.locate import locate
from jgdn.common.tokenizer_files import vocabulary_files
from jgdn.engine.engine import Engine
from jgdn.engine.options import Options
from jgdn.engine.prompts import Prompt

_kept: dict[str, Engine] = {}  # the last call's engine, by what it was made from
_lock = threading.Lock()


def generate(prompts: Prompt | Sequence[Prompt], model: str | os.PathLike[str] = "demo", **keywords: Any) -> Any:
    """Generates with an engine that is kept for the next call, as long as the options and the files stay the same.

    It takes the keywords of both `Engine` and `Engine.generate`. Programs compile at first use, unless `warmup=True`.
    """
    options = {f.name: keywords.pop(f.name) for f in fields(Options) if f.name in keywords}
    options.setdefault("warmup", False)
    chosen = Options(**options)
    others = chosen.mtp_model, chosen.chat_template, chosen.generation_config
    key = repr((model, chosen, _identity(model, chosen.revision), [_identity(name) for name in others if name]))
    with _lock:
        if key not in _kept or _kept[key].error:
            _kept.clear()  # the last engine closes once no other thread is using it
            _kept[key] = Engine(model, **options)
        engine = _kept[key]
    return engine.generate(prompts, **keywords)


def _identity(name: str | os.PathLike[str], revision: str | None = None) -> object:
    """What a name refers to now: a hub model's snapshot, or the inode, size and times of each of a model's files."""
    with contextlib.suppress(ValueError, OSError):  # it names no file, or the engine will say what is wrong with it
        if not (path := Path(os.path.expanduser(name))).is_file():
            path, repo = locate(name, revision)
            if repo:
                return path
        files = [path] if path.is_file() else sorted(path.iterdir())
        stats = [file.stat() for file in files if file == path or file.suffix in (".json", ".safetensors", ".jinja")]
        stats += [file.stat() for file in vocabulary_files(path)]
        return [(stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    return None
