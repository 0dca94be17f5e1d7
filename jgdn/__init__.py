"""jgdn: a JAX inference engine for Qwen3.5-style hybrid models."""

import importlib
from typing import TYPE_CHECKING, Any

from jgdn.engine.results import Completion, Token
from jgdn.errors import EngineError, RequestError

if TYPE_CHECKING:
    from jgdn.checkpoint.adapter import Adapter
    from jgdn.checkpoint.load import load
    from jgdn.checkpoint.save import save
    from jgdn.engine.engine import Engine
    from jgdn.engine.oneshot import generate
    from jgdn.pallas.xla import GPU_OPTIONS

__all__ = [
    "GPU_OPTIONS", "Adapter", "Completion", "Engine", "EngineError", "RequestError", "Token", "generate", "load", "save"
]  # fmt: skip

# These bring in jax, which the tokenizer, the scheduler and a command's --help do without.
_LAZY = {
    "Engine": "jgdn.engine.engine",
    "generate": "jgdn.engine.oneshot",
    "load": "jgdn.checkpoint.load",
    "save": "jgdn.checkpoint.save",
    "Adapter": "jgdn.checkpoint.adapter",
    "GPU_OPTIONS": "jgdn.pallas.xla",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'jgdn' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
