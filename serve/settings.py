"""The server's own options, and the flags that set them and the engine's."""

import argparse
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# vLLM needs these to serve the same models. Here they change nothing, and are accepted so that a command carries over.
_NEEDLESS_SWITCHES = ("--enable-auto-tool-choice", "--enable-chunked-prefill", "--language-model-only")
_NEEDLESS_OPTIONS = ("--reasoning-parser", "--tool-call-parser")


@dataclass(frozen=True)
class Settings:
    model_names: tuple[str, ...] = ()  # replies carry the first; with none, any name is accepted
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    allowed_origins: tuple[str, ...] = ()
    template_defaults: Mapping[str, Any] = field(default_factory=dict)
    max_concurrent_requests: int = 4096  # running and waiting, each choice counted
    shutdown_timeout: float = 30.0

    @classmethod
    def from_arguments(cls, args: argparse.Namespace) -> "Settings":
        from_environment = os.environ.get("JGDN_API_KEY") or os.environ.get("VLLM_API_KEY")
        return cls(
            model_names=tuple(args.served_model_name or [args.model]),
            api_keys=tuple(args.api_key or filter(None, [from_environment])),
            allowed_origins=tuple(args.allowed_origins),
            template_defaults=args.default_chat_template_kwargs,
            max_concurrent_requests=args.max_concurrent_requests,
            shutdown_timeout=args.shutdown_timeout,
        )


def argument_parser(program: str, description: str) -> argparse.ArgumentParser:
    from jgdn.engine.options import add_arguments

    parser = argparse.ArgumentParser(prog=program, description=description, allow_abbrev=False)
    parser.add_argument("model", nargs="?", default="demo", help="demo, a folder or a hub id (default: demo)")
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: loopback only)")
    add("--port", type=_port, default=8000, help="0 takes a free one (default: %(default)s)")
    add("--served-model-name", nargs="+", metavar="NAME", help="the names that clients use (default: the model's)")
    add("--api-key", nargs="+", type=_key, metavar="KEY", help="require one of these (default: $JGDN_API_KEY)")
    add("--allowed-origins", type=_origins, default=[], metavar="JSON", help="a list of web origins that may call")
    add("--default-chat-template-kwargs", type=_object, default={}, metavar="JSON", help="a request's own come first")
    add(
        "--max-concurrent-requests",
        type=positive,
        default=Settings.max_concurrent_requests,
        metavar="N",
        help="answer 429 when this many are running or waiting (default: %(default)s)",
    )
    add(
        "--shutdown-timeout",
        type=float,
        default=Settings.shutdown_timeout,
        metavar="SECONDS",
        help="how long open requests may go on after SIGTERM (default: %(default)s)",
    )
    for flag in _NEEDLESS_SWITCHES:
        add(flag, action="store_true", help=argparse.SUPPRESS)
    for flag in _NEEDLESS_OPTIONS:
        add(flag, help=argparse.SUPPRESS)
    add_arguments(parser)
    return parser


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError("must be from 0 to 65535")
    return int(text)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("must be a positive integer")
    return int(text)


def _key(text: str) -> str:
    if not text.strip():  # most likely an unset shell variable
        raise argparse.ArgumentTypeError("must not be empty")
    return text


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"is not JSON: {error}") from None


def _object(text: str) -> dict[str, Any]:
    if not isinstance(value := _json(text), dict):
        raise argparse.ArgumentTypeError("must be a JSON object")
    return value


def _origins(text: str) -> list[str]:
    if not isinstance(value := _json(text), list) or not all(isinstance(origin, str) for origin in value):
        raise argparse.ArgumentTypeError("must be a JSON list of strings")
    return value
