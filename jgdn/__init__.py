"""jgdn: a JAX inference engine for Qwen3.5-style hybrid models."""

import importlib
from typing import TYPE_CHECKING, Any

from jgdn.engine.results import Completion, Token
from jgdn.errors import EngineError, RequestError

if TYPE_CHECKING:
    from jgdn.engine.engine import Engine
    from jgdn.engine.oneshot import generate

__all__ = ["Completion", "Engine", "EngineError", "RequestError", "Token", "generate"]


def __getattr__(name: str) -> Any:
    """These two bring in jax, which the tokenizer, the scheduler and a command's --help do without."""
    if name not in ("Engine", "generate"):
        raise AttributeError(f"module 'jgdn' has no attribute {name!r}")
    return getattr(importlib.import_module("jgdn.engine" if name == "Engine" else "jgdn.engine.oneshot"), name)
