"""The server's own options."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Settings:
    model_names: tuple[str, ...] = ()  # replies carry the first; with none, any name is accepted
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    allowed_origins: tuple[str, ...] = ()
    template_defaults: Mapping[str, Any] = field(default_factory=dict)
    max_concurrent_requests: int = 4096  # running and waiting, each choice counted
    shutdown_timeout: float = 30.0
    stop_in_thinking: bool = True  # the default of that field, on every route but /v1/messages
    allowed_media_domains: tuple[str, ...] = ()  # the only hosts that images are fetched from
    allowed_local_media_path: str | None = None  # the only folder that they are read from
    seed: int | None = None  # makes the seeds of requests that bring none
