"""The engine: its options, its start-up, the thread that steps it, and the results that it hands back."""

from typing import Any


def __getattr__(name: str) -> Any:
    """`Engine` brings in jax, which the options and the results do without."""
    if name != "Engine":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from jgdn.engine.engine import Engine

    return Engine
