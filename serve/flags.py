"""The server's command line, and the file that --config names."""

import argparse
import json
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from jgdn.engine.command import version
from jgdn.engine.options import Options, add_arguments, from_arguments, json_object
from serve import vllm_flags
from serve.api.thinking import default_settings
from serve.settings import Settings


@dataclass(frozen=True)
class Replicas:
    count: int
    ray_address: str | None
    gpus_each: float | None


@dataclass(frozen=True)
class Launch:
    """All that a command line says."""

    model: str
    options: dict[str, Any]  # the engine's keywords
    settings: Settings
    host: str
    port: int
    replicas: Replicas
    environment: dict[str, str]
    notes: list[str]  # one line for each flag that has no effect here


def parse(argv: Sequence[str] | None = None, *, replicated: bool = False) -> Launch:
    """Exits with a message that names the flag at fault."""
    parser = _parser(replicated)
    try:
        arguments = vllm_flags.respelt(sys.argv[1:] if argv is None else argv)
        args = parser.parse_args(arguments)
        if args.config:  # the command line comes second, and so wins
            from_file = parser.parse_args(vllm_flags.respelt(_config_arguments(parser, args.config)))
            args = parser.parse_args(arguments, from_file)
        args.model = args.model or args.model_flag or "demo"
        notes = vllm_flags.apply(args)
        options = from_arguments(args)
        Options(**options)
        default_settings(args.default_chat_template_kwargs)
    except ValueError as error:
        parser.error(str(error))
    key = os.environ.get("JGDN_API_KEY") or os.environ.get("VLLM_API_KEY")
    settings = Settings(
        model_names=tuple(args.served_model_name or [args.model]),
        api_keys=tuple(args.api_key or filter(None, [key])),
        allowed_origins=tuple(args.allowed_origins),
        template_defaults=args.default_chat_template_kwargs,
        max_concurrent_requests=args.max_concurrent_requests,
        shutdown_timeout=args.shutdown_timeout,
        stop_in_thinking=args.stop_in_thinking,
        allowed_media_domains=tuple(args.allowed_media_domains),
        allowed_local_media_path=args.allowed_local_media_path,
        seed=args.seed,
    )
    replicas = Replicas(args.num_replicas, args.ray_address, args.gpus_per_replica)
    hub = {"HF_HUB_CACHE": args.download_dir, "HF_TOKEN": args.hf_token}
    environment = {name: value for name, value in hub.items() if value}
    return Launch(args.model, options, settings, args.host, args.port, replicas, environment, notes)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> Any:
        """One line, which a page of usage would bury."""
        self.exit(2, f"{self.prog}: error: {message}\n")


def _parser(replicated: bool) -> argparse.ArgumentParser:
    description = "Serve a model through OpenAI's and Anthropic's APIs. A command line of vLLM's works as it is."
    parser = _Parser("python -m serve.replicas" if replicated else "jgdn serve", None, description, allow_abbrev=False)
    parser.add_argument("model", nargs="?", help="demo, a folder or a hub id (default: demo)")
    parser.add_argument("--model", dest="model_flag", metavar="MODEL", help="the same")
    parser.add_argument("--config", metavar="FILE", help="a YAML file of these flags, without their dashes")
    parser.add_argument("--version", action="version", version=version())

    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: loopback only)")
    add("--port", type=_port, default=8000, help="0 takes a free one (default: %(default)s)")
    add("--served-model-name", nargs="+", metavar="NAME", help="the names that clients use (default: the model's)")
    add("--api-key", nargs="+", type=_key, metavar="KEY", help="require one of these (default: $JGDN_API_KEY)")
    add("--allowed-origins", type=_origins, default=[], metavar="JSON", help="a list of web origins that may call")
    add(
        "--allowed-media-domains", nargs="+", default=[], metavar="HOST", help="fetch images from these (default: none)"
    )
    add("--allowed-local-media-path", type=_folder, metavar="FOLDER", help="read file: URLs under this (default: none)")
    add(
        "--default-chat-template-kwargs",
        type=json_object,
        default={},
        metavar="JSON",
        help="a request's own come first",
    )
    add("--stop-in-thinking", action=argparse.BooleanOptionalAction, default=True, help="where stop strings apply")
    add("--seed", type=int, help="makes the seeds of requests that bring none, in the order in which they come")
    add(
        "--max-concurrent-requests",
        type=_positive,
        default=Settings.max_concurrent_requests,
        metavar="N",
        help="answer 429 when this many are running or waiting (default: %(default)s)",
    )
    add(
        "--shutdown-timeout",
        type=_seconds,
        default=Settings.shutdown_timeout,
        metavar="SECONDS",
        help="how long open requests may go on after SIGTERM (default: %(default)s)",
    )
    add("--download-dir", metavar="FOLDER", help="where hub models are kept (default: Hugging Face's cache)")
    add("--hf-token", nargs="?", metavar="TOKEN", help="for the hub (default: $HF_TOKEN, or the one that is stored)")

    add = parser.add_argument_group("replicas, on Ray Serve").add_argument
    count = 2 if replicated else 1
    add(
        "--num-replicas", "--data-parallel-size", type=_positive, default=count, metavar="N", help=f"(default: {count})"
    )
    add("--ray-address", metavar="ADDRESS", help="join this cluster, or `auto` (default: start a local Ray)")
    add("--gpus-per-replica", type=float, metavar="N", help="(default: the tensor-parallel size, if Ray has GPUs)")

    add_arguments(parser)
    vllm_flags.add_arguments(parser)
    return parser


def _config_arguments(parser: argparse.ArgumentParser, file: str) -> list[str]:
    import yaml

    try:
        content = Path(file).expanduser().read_bytes()
        # A scalar is taken as it is written, as on a command line: YAML would make the key 0123 into 83.
        typed, written = yaml.safe_load(content), yaml.load(content, yaml.BaseLoader)
    except (OSError, yaml.YAMLError) as error:
        raise ValueError(f"--config {file} cannot be read: {' '.join(str(error).split())}") from None
    if not isinstance(typed, dict):
        raise ValueError(f"--config {file} must have a line like `port: 8000` for each flag")
    arguments = []
    for (name, text), value in zip(written.items(), typed.values(), strict=True):
        flag = "--" + name.lstrip("-").replace("_", "-")
        action = parser._option_string_actions.get(flag)
        if action is None or flag == "--config":
            raise ValueError(f"--config {file}: {name} is not a flag that it can set")
        if value is None:
            continue
        if action.nargs == 0:
            on = {"true": True, "false": False}.get(str(value).lower())
            if on is None:
                raise ValueError(f"--config {file}: {name} must be true or false, not {text!r}")
            opposite = flag.replace("--no-", "--", 1) if flag.startswith("--no-") else f"--no-{flag[2:]}"
            arguments += [flag] if on else [opposite] * (opposite in action.option_strings)
        elif isinstance(value, list) and action.nargs == "+":
            arguments += [flag, *map(str, text)]
        else:
            arguments.append(f"{flag}={text if isinstance(text, str) else json.dumps(value, default=str)}")
    return arguments


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError("must be from 0 to 65535")
    return int(text)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("must be a positive integer")
    return int(text)


def _seconds(text: str) -> float:
    if math.isnan(seconds := float(text)) or seconds < 0:
        raise argparse.ArgumentTypeError("must be a number of seconds")
    return seconds


def _key(text: str) -> str:
    if not text.strip():  # most likely an unset shell variable
        raise argparse.ArgumentTypeError("must not be empty")
    return text


def _folder(text: str) -> str | None:
    if not text:  # vLLM's default, which must not come to mean the working folder
        return None
    if not (path := Path(text).expanduser()).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return str(path.resolve())


def _origins(text: str) -> list[str]:
    try:
        return msgspec.json.decode(text, type=list[str])
    except ValueError:
        raise argparse.ArgumentTypeError("must be a JSON list of strings") from None
