"""The command lines of the server and of run-batch, and the file that --config names."""

import argparse
import json
import os
import ssl
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec

from jgdn.engine.command import version
from jgdn.engine.options import Options, add_arguments, from_arguments, json_object
from jgdn.model.config import SHAPES
from jgdn.text.thinking import default_settings
from serve import rollouts, tls, vllm_flags
from serve.settings import Settings, environment_keys

# The flags whose own values may look like a model's name.
_TAKE_PATHS = {"config", "allowed_local_media_path", "allowed_origins", "ray_address", "lora_modules"}
_TAKE_PATHS |= {"allowed_local_weights_path"}
_TAKE_PATHS |= {"mtp_model", "chat_template", "generation_config", "num_speculative_tokens_per_batch_size"}
_TAKE_PATHS |= {"input_file", "output_file", "root_path", "ssl_certfile", "ssl_keyfile", "ssl_ca_certs"}
_LOG_LEVELS = "debug", "info", "warning", "error", "critical"


@dataclass(frozen=True)
class Launch:
    """A parsed command line."""

    model: str
    options: dict[str, Any]  # the engine's keywords
    settings: Settings
    environment: dict[str, str]
    notes: list[str]  # one line for each flag that has no effect here
    # The rest is the server's alone.
    host: str = ""
    port: int = 0
    tls: ssl.SSLContext | None = None
    replicas: int = 0  # on Ray; with 0, the engine runs in the command's own process
    ray_address: str | None = None
    gpus_per_replica: float | None = None


def parse(argv: Sequence[str] | None = None, *, replicated: bool = False) -> Launch:
    """Parses the server's command line, or exits with a message that names the flag at fault."""
    parser = _parser(replicated)
    try:
        args, launch = _parse(parser, argv)
        settings = replace(launch.settings, api_keys=args.api_key or environment_keys())
        count, context = args.num_replicas if replicated or args.num_replicas > 1 else 0, tls.context_of(args)
        if count and context:
            raise ValueError("--ssl-certfile is not supported with replicas. Put a proxy in front for TLS")
        if settings.allowed_local_weights_path is not None:
            rollouts.allowed_folder(settings)
            if count:
                raise ValueError("--allowed-local-weights-path is not supported with replicas. Run a server for each")
    except ValueError as error:
        parser.error(str(error))
    if args.ssl_ca_certs and not args.ssl_cert_reqs:
        launch.notes.append("--ssl-ca-certs has no effect: clients need no certificate without --ssl-cert-reqs 2.")
    ray = {"replicas": count, "ray_address": args.ray_address, "gpus_per_replica": args.gpus_per_replica}
    return replace(launch, settings=settings, host=args.host, port=args.port, tls=context, **ray)


def parse_batch(argv: Sequence[str] | None = None) -> tuple[Launch, Path, Path]:
    """Likewise for run-batch, with its input and its output."""
    parser = _batch_parser()
    try:
        args, launch = _parse(parser, argv)
        if not (args.input_file and args.output_file):  # not argparse's check, since --config may name them
            raise ValueError("-i and -o must name the input and the output")
    except ValueError as error:
        parser.error(str(error))
    return launch, Path(args.input_file).expanduser(), Path(args.output_file).expanduser()


def _parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> tuple[argparse.Namespace, Launch]:
    arguments = vllm_flags.normalise(sys.argv[1:] if argv is None else argv)
    args, typed = parser.parse_args(arguments), parser.parse_args(arguments)
    if args.config:  # the command line comes second, and so wins
        from_file = parser.parse_args(vllm_flags.normalise(_config_arguments(parser, args.config)))
        args = parser.parse_args(arguments, from_file)
    args.model = next(name for name in (args.model, args.model_flag, "demo") if name is not None)
    notes = vllm_flags.apply(args)
    if not (typed.model or typed.model_flag):
        _check_no_model_swallowed(parser, typed, args.model_flag)
    options = from_arguments(args)
    Options(**options)
    default_settings(args.template_defaults)
    settings = msgspec.convert(vars(args) | {"model_names": args.served_model_name or [args.model]}, Settings)
    for name in {*settings.model_names} & {*(options["lora_modules"] or ())}:
        raise ValueError(f"--lora-modules gives an adapter the model's own name, {name}")
    hub = {"HF_HUB_CACHE": args.download_dir, "HF_TOKEN": args.hf_token}
    return args, Launch(args.model, options, settings, {name: value for name, value in hub.items() if value}, notes)


def _check_no_model_swallowed(parser: argparse.ArgumentParser, typed: argparse.Namespace, in_file: str | None) -> None:
    """For a command line that names no model: refuses a flag whose last value may have been meant as the model.

    That is so in `--api-key a b MODEL`, and in `--api-key $UNSET MODEL`. The value is not shown, as it may be a key.
    """
    for action in parser._actions:
        value = getattr(typed, action.dest, None)
        if not value or not isinstance(value, str | list) or action.dest in _TAKE_PATHS:
            continue
        *others, last = value if isinstance(value, list) else [value]
        like_a_model = "/" in last or last in ("demo", *SHAPES) or os.path.isdir(last)
        if (others and like_a_model) if in_file else (others or like_a_model):
            flag = action.option_strings[0]
            raise ValueError(
                f"no model is named, unless {flag} took it as a value. "
                f"Put the model first, as in: {parser.prog} MODEL {flag} ... (the built-in one is demo)"
            )


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> Any:
        """Exits with one line, and no page of usage to bury it."""
        self.exit(2, f"{self.prog}: error: {message}\n")


def _new_parser(program: str, usage: str, description: str) -> argparse.ArgumentParser:
    """A parser whose own flags, which --help shows first, are those that most people need."""
    parser = _Parser(program, f"%(prog)s {usage}", description, allow_abbrev=False, add_help=False)
    parser.add_argument("model", nargs="?", metavar="MODEL", help="demo, a folder or a hub id (default: demo)")
    parser.add_argument("--served-model-name", nargs="+", metavar="NAME", help="its names in requests (default: MODEL)")
    return parser


def _add_shared(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("requests").add_argument
    template: dict[str, Any] = {"dest": "template_defaults", "type": json_object, "default": {}, "metavar": "JSON"}
    add("--default-chat-template-kwargs", **template, help="the chat template's variables; a request's own win")
    add("--stop-in-thinking", action=argparse.BooleanOptionalAction, default=True, help="where stop strings apply")
    add("--return-tokens-as-token-ids", action="store_true", help="makes that request field true by default")
    add("--enable-force-include-usage", action="store_true", help="put usage in every chat and completion event")
    add("--seed", type=int, help="makes the seeds of requests that bring none")
    add(
        "--allowed-media-domains", nargs="+", default=[], metavar="HOST", help="fetch images from these (default: none)"
    )

    add_arguments(parser)
    vllm_flags.add_arguments(parser)

    add = parser.add_argument_group("the command").add_argument
    add("--model", dest="model_flag", metavar="MODEL", help="the same as MODEL")
    add("--config", metavar="FILE", help="a YAML file of these flags, without their dashes")
    add("--log-level", type=str.lower, choices=_LOG_LEVELS, default=Settings.log_level, help="(default: %(default)s)")
    add("--download-dir", metavar="FOLDER", help="where hub models are kept (default: Hugging Face's cache)")
    add("--hf-token", nargs="?", metavar="TOKEN", help="for the hub (default: $HF_TOKEN, or the one that is stored)")
    add("--version", action="version", version=version())
    add("-h", "--help", action="help", help="show this page")


def _batch_parser() -> argparse.ArgumentParser:
    description = "Answer a file of requests in OpenAI's batch format. To resume a run, give the same command again."
    parser = _new_parser("jgdn run-batch", "--model MODEL -i in.jsonl -o out.jsonl [flags]", description)
    parser.add_argument("-i", "--input-file", metavar="FILE", help="a request on each line")
    parser.add_argument("-o", "--output-file", metavar="FILE", help="gets a result for each")
    _add_shared(parser)
    return parser


def _parser(replicated: bool) -> argparse.ArgumentParser:
    description = "Serve a model through OpenAI's and Anthropic's APIs. A command line of vLLM's works as it is."
    program = "python -m serve.replicas" if replicated else "jgdn serve"
    parser = _new_parser(program, "MODEL [--host 0.0.0.0] [--port 8000] [--api-key KEY] [flags]", description)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: loopback only)")
    add("--port", type=_typed(int, 0, 65535), default=8000, help="0 takes a free one (default: %(default)s)")
    add("--api-key", nargs="+", metavar="KEY", help="require one of these (default: $JGDN_API_KEY)")

    add = parser.add_argument_group("the server").add_argument
    add("--allowed-origins", type=_origins, default=[], metavar="JSON", help="a list of web origins that may call")
    several: dict[str, Any] = {"nargs": "+", "default": [], "metavar": "HOST"}
    add("--allowed-hosts", **several, help="names that clients may reach it by, besides local ones; * is a wildcard")
    add("--root-path", default="", metavar="/PREFIX", help="the path under which a proxy offers the routes")
    add("--disable-fastapi-docs", dest="openapi", action="store_false", help="leave out /openapi.json")
    add(
        "--allowed-local-weights-path",
        metavar="FOLDER",
        help="let those who have a key pause the engine, and load adapters and weights from under this folder",
    )
    add("--shared-prefix-cache", action="store_true", help="let API keys share the prefix and image caches")
    add(
        "--max-concurrent-requests",
        type=_typed(int, 1),
        default=Settings.max_concurrent_requests,
        metavar="N",
        help="answer 429 when this many are running or waiting (default: %(default)s)",
    )
    add(
        "--shutdown-timeout",
        type=_typed(float, 0),
        default=Settings.shutdown_timeout,
        metavar="SECONDS",
        help="how long open requests may go on after SIGTERM (default: %(default)s)",
    )
    tls.add_arguments(parser)

    add = parser.add_argument_group("replicas, on Ray Serve").add_argument
    names, count = ("--num-replicas", "--data-parallel-size"), 2 if replicated else 1
    add(*names, type=_typed(int, 1), default=count, metavar="N", help=f"(default: {count})")
    add("--ray-address", metavar="ADDRESS", help="join this cluster, or `auto` (default: start a local Ray)")
    add("--gpus-per-replica", type=_typed(float, 0), metavar="N", help="(default: the tensor-parallel size, or 0)")

    _add_shared(parser)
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
        if flag == "--api-key":  # a null, as YAML reads `api-key: #Xy12!`, is an empty key, which stops start-up
            pairs = zip(text, value, strict=True) if isinstance(value, list) else [(text, value)]
            keys = ["" if parsed is None else f" {key}" for key, parsed in pairs]  # the space protects a leading -
            arguments += [flag, *(keys or [""])]
        elif value is None:
            continue
        elif action.nargs == 0:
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


def _typed(kind: type, least: int, most: int | None = None) -> Callable[[str], Any]:
    """An argparse type for a number in this range."""

    def convert(text: str) -> Any:
        try:
            return msgspec.convert(kind(text), Annotated[kind, msgspec.Meta(ge=least, le=most)])
        except ValueError:
            raise argparse.ArgumentTypeError(f"must be from {least} {f'to {most}' if most else 'up'}") from None

    return convert


def _origins(text: str) -> list[str]:
    try:
        return msgspec.json.decode(text, type=list[str])
    except ValueError:
        raise argparse.ArgumentTypeError("must be a JSON list of strings") from None
