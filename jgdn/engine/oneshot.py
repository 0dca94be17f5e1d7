"""`jgdn.generate`: one call from a prompt to its completion."""

import os
import threading
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from jgdn.engine.engine import Engine
from jgdn.engine.options import Options
from jgdn.engine.prompts import Prompt

_kept: dict[tuple[str, Options], Engine] = {}
_lock = threading.Lock()


def generate(prompts: Prompt | Sequence[Prompt], model: str | os.PathLike[str] = "demo", **keywords: Any) -> Any:
    """Takes the keywords of both `Engine` and `Engine.generate`, and keeps the engine for the next call like it.

    Programs are compiled as they are needed, unless `warmup=True`.
    """
    options = {"warmup": False} | {f.name: keywords.pop(f.name) for f in fields(Options) if f.name in keywords}
    key = os.fspath(model), Options(**options)  # type: ignore[arg-type]
    with _lock:
        if key not in _kept or _kept[key].error:
            _kept.clear()  # the last engine closes once no other thread is using it
            _kept[key] = Engine(model, **options)
        engine = _kept[key]
    return engine.generate(prompts, **keywords)
