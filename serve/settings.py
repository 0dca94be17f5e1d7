"""The server's own options, as opposed to the engine's."""

import ipaddress
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

# No web page can make a browser take one of these names for its own site. The last two are a container's for its host.
_LOCAL_NAMES = "localhost", "*.localhost", "0.0.0.0", "::", "host.docker.internal", "host.containers.internal"
_PRIVATE_SUFFIXES = ".localhost", ".local", ".internal", ".home.arpa", ".svc"


@dataclass(frozen=True)
class Settings:
    model_names: tuple[str, ...] = ()  # replies carry the first; with none, any name is accepted
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    allowed_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()  # patterns for the Host header; with none, `Gate` has a default
    template_defaults: Mapping[str, Any] = field(default_factory=dict)
    max_concurrent_requests: int = 4096  # running and waiting, each choice counted
    shutdown_timeout: float = 30.0
    stop_in_thinking: bool = True  # the default of that field, on every route but /v1/messages
    return_tokens_as_token_ids: bool = False  # the default of that field
    enable_force_include_usage: bool = False  # whatever a request's stream_options say
    allowed_media_domains: tuple[str, ...] = ()  # the only hosts that images are fetched from
    allowed_local_weights_path: str | None = None  # turns on the routes of `rollouts.py`, which read only under it
    shared_prefix_cache: bool = False  # all API keys share the prefix and image caches
    seed: int | None = None  # makes the seeds of requests that bring none
    root_path: str = ""  # the prefix under which a proxy offers the routes, whether or not it takes that off
    openapi: bool = True  # serve /openapi.json
    log_level: str = "info"  # for the commands

    def __post_init__(self) -> None:
        object.__setattr__(self, "api_keys", tuple(key.strip() for key in self.api_keys))
        object.__setattr__(self, "root_path", f"/{self.root_path.strip('/')}".rstrip("/"))
        if not all(self.api_keys):
            raise ValueError("an API key is empty. Give one (in YAML, in quotes), or leave the setting out for no key")

    def bound_to(self, host: str, address: str) -> Self:
        """The settings for a socket at this address. Without a key, one on loopback answers only to local names."""
        if not self.allowed_hosts and (self.api_keys or not is_loopback(address)):
            return self
        return replace(self, allowed_hosts=(*self.allowed_hosts, host, *_LOCAL_NAMES))


def environment_keys() -> tuple[str, ...]:
    """The API key in the first of the two variables that is set."""
    for name in filter(os.environ.__contains__, ("JGDN_API_KEY", "VLLM_API_KEY")):
        if not os.environ[name].strip():
            raise ValueError(f"{name} is empty. Give it a key, or unset it for no key")
        return (os.environ[name],)
    return ()


def is_private_name(name: str) -> bool:
    """Whether no public DNS record can have this name, so that no site's page can be rebound to it."""
    return "." not in name or name.endswith(_PRIVATE_SUFFIXES) or bool(re.fullmatch(r"[\d.]+|.*:.*", name))


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False
