"""vLLM's flags and spellings, so that a command from a model card or a recipe works as it is pasted."""

import argparse
import contextlib
import json
import re
from collections.abc import Sequence
from typing import Any

from jgdn.common.sizes import BLOCK, pages_for
from jgdn.engine.options import json_object
from jgdn.errors import validate
from jgdn.text.images import CACHE_BYTES

_SHORT = {
    "-tp": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-q": "--quantization",
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
    "-O": "--optimization-level",
}

# These tune vLLM's internals, or turn on what jgdn always does.
_SWITCHES = """
    async-scheduling disable-cascade-attn disable-chunked-mm-input disable-custom-all-reduce
    disable-frontend-multiprocessing disable-hybrid-kv-cache-manager disable-log-requests disable-log-stats
    disable-mm-preprocessor-cache disable-uvicorn-access-log enable-auto-tool-choice enable-chunked-prefill enable-dbo
    enable-ep-weight-filter enable-eplb enable-expert-parallel enable-flashinfer-autotune enable-log-requests
    enable-prompt-tokens-details enable-reasoning enable-request-id-headers enable-server-load-tracking enforce-eager
    enable-sleep-mode fully-sharded-loras numa-bind skip-mm-profiling trust-remote-code use-tqdm-on-load
"""
_VALUED = """
    additional-config all2all-backend api-server-count attention-backend attention-config
    block-size code-revision compilation-config
    distributed-executor-backend eplb-config gdn-prefill-backend guided-decoding-backend kernel-config
    kv-offloading-backend linear-backend long-prefill-token-threshold
    mamba-backend mamba-block-size mamba-cache-mode master-addr master-port
    max-cpu-loras max-cudagraph-capture-size max-log-len max-num-partial-prefills max-parallel-loading-workers
    max-seq-len-to-capture mm-encoder-attn-backend mm-encoder-tp-mode mm-processor-cache-gb
    mm-processor-cache-type model-impl model-loader-extra-config moe-backend optimization-level
    performance-mode prefix-caching-hash-algo reasoning-parser safetensors-load-strategy stream-interval
    structured-outputs-config swap-space tool-call-parser uvicorn-log-level
"""
_LISTS = "cuda-graph-sizes cudagraph-capture-sizes"
_WHY = {
    "trust-remote-code": "no code from a checkpoint is ever run",
    "block-size": f"a page has {BLOCK} tokens, and --num-gpu-blocks-override is converted to those",
    "max-cpu-loras": "every loaded adapter stays in the host's memory",
    "enable-sleep-mode": "an engine can always sleep. Over HTTP, see --allowed-local-weights-path",
    "swap-space": "see --kv-offloading-size",
    "uvicorn-log-level": "see --log-level",
    **dict.fromkeys(
        ("mm-processor-cache-gb", "disable-mm-preprocessor-cache"),
        f"decoded images take up to {CACHE_BYTES >> 20} MiB of host memory",
    ),
}

# These would change the answer, the device's memory, or who can reach it. Each has the values at which it does not.
_REFUSED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("pipeline-parallel-size", "decode-context-parallel-size", "nnodes"), (1,)),
    **dict.fromkeys(("node-rank", "cpu-offload-gb"), (0,)),
    **dict.fromkeys(("mamba-cache-dtype", "mamba-ssm-cache-dtype"), ("auto", "float32")),
    "chat-template-content-format": ("auto", "openai"),
    "media-io-kwargs": ({}, {"video": {"num_frames": -1}}),  # the processor picks the frames, as it does here
    "tokenizer-mode": ("auto", "hf"),
    "config-format": ("auto", "hf"),
    "task": ("auto", "generate"),
    "runner": ("auto", "generate"),
    "convert": ("auto", "none"),
    "response-role": ("assistant",),
    **dict.fromkeys(("tokenizer", "tokenizer-revision", "hf-config-path", "skip-tokenizer-init", "headless"), ()),
    "lora-dtype": ("auto",),
    **dict.fromkeys(("logits-processors", "enable-prompt-embeds", "kv-transfer-config", "default-mm-loras"), ()),
    **dict.fromkeys(("tool-parser-plugin", "reasoning-parser-plugin", "reasoning-config", "middleware"), ()),
    **dict.fromkeys(("exclude-tools-when-tool-choice-none", "enable-ssl-refresh", "uds"), ()),
}
_OTHER_LOADERS = ("safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "hf")


def normalise(arguments: Sequence[str]) -> list[str]:
    """Normalises spellings: short flags in full, underscores as hyphens, and --flag.key VALUE as --flag JSON."""
    result: list[str] = []
    dotted: dict[str, dict[str, Any]] = {}
    rest = iter(arguments)
    for argument in rest:
        found = re.fullmatch(r"(-O(?=\d)|--?[A-Za-z][\w-]*)(\.[^=]+)?(?:(?:=|(?<=-O))(.*))?", argument, re.DOTALL)
        if not found:
            result.append(argument)
            continue
        flag, keys, value = _SHORT.get(found[1], found[1].replace("_", "-")), found[2], found[3]
        if keys:
            value = next(rest, "") if value is None else value
            *outer, last = keys[1:].replace("-", "_").split(".")
            node = dotted.setdefault(flag, {})
            for key in outer:
                if not isinstance(node.get(key), dict):
                    node[key] = {}
                node = node[key]
            node[last] = _json_or_text(value)
        else:
            result.append(flag if value is None else f"{flag}={value}")
    for flag in dotted.keys() & {argument.partition("=")[0] for argument in result}:
        raise ValueError(f"{flag} is given both whole and by its keys. Give it in one way")
    return result + [f"{flag}={json.dumps(value)}" for flag, value in dotted.items()]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds vLLM's flags. Call it after adding jgdn's own, which win where a name is the same."""
    add = parser.add_argument_group("as in vLLM").add_argument
    add(
        "--speculative-config",
        type=json_object,
        metavar="JSON",
        help="num_speculative_tokens, and its table by batch size",
    )
    add("--rope-scaling", type=json_object, help=argparse.SUPPRESS)
    kinds: list[tuple[Sequence[str], dict[str, Any]]] = [
        (_SWITCHES.split(), {"action": argparse.BooleanOptionalAction}),
        (_VALUED.split(), {}),
        (_LISTS.split(), {"nargs": "+"}),
        (list(_REFUSED), {"nargs": "?", "const": "on"}),
    ]
    for names, how in kinds:
        for name in names:
            with contextlib.suppress(argparse.ArgumentError):
                add(f"--{name}", dest=f"vllm {name}", default=argparse.SUPPRESS, help=argparse.SUPPRESS, **how)
    for flag in ("--load-format", "--dtype"):  # `apply` translates vLLM's values, and `Options` checks what is left
        action = parser._option_string_actions[flag]
        action.metavar, action.choices = "{" + ",".join(action.choices or ()) + "}", None


def apply(args: argparse.Namespace) -> list[str]:
    """Turns vLLM's flags into jgdn's, and returns a line for each that has no effect. A refusal is a ValueError."""
    notes, same = [], {"tokenizer": args.model, "tokenizer-revision": args.revision}
    for key, value in vars(args).items():
        if (name := key.removeprefix("vllm ")) == key:
            continue
        if name not in _REFUSED:
            why = _WHY.get(name, "it tunes vLLM, and jgdn does not need it")
            notes.append(f"--{'no-' * (value is False)}{name} has no effect: {why}.")
        elif value != same.get(name) and _json_or_text(value) not in _REFUSED[name]:
            raise ValueError(f"--{name}{'' if value == 'on' else f' {value}'} is not supported")
    formats = validate(
        _json_or_text(getattr(args, "vllm structured-outputs-config", "{}")), dict, "--structured-outputs-config"
    )
    for key in {key for key, value in formats.items() if value} - {"backend", "reasoning_parser"}:
        raise ValueError(f"--structured-outputs-config's {key} is not supported")
    if args.num_gpu_blocks_override and (size := getattr(args, "vllm block-size", None)):
        args.num_gpu_blocks_override = pages_for(
            args.num_gpu_blocks_override * validate(_json_or_text(size), int, "--block-size")
        )
    if args.load_format in _OTHER_LOADERS:
        notes.append(f"--load-format {args.load_format} has no effect: jgdn has one loader.")
        args.load_format = "auto"
    args.dtype = "float32" if args.dtype == "float" else args.dtype
    if args.rope_scaling:
        args.hf_overrides = {**(args.hf_overrides or {}), "rope_scaling": args.rope_scaling}
    return notes + _speculate(args, dict(args.speculative_config or {}))


def _speculate(args: argparse.Namespace, config: dict[str, Any]) -> list[str]:
    head = config.pop("model", args.model)
    method = str(config.pop("method", "mtp" if head == args.model else "draft_model"))
    if not method.endswith("mtp"):  # no drafter changes the answer, so jgdn's own will do
        return [f"--speculative-config has no effect: jgdn drafts with the checkpoint's MTP head, not by {method}."]
    config["mtp_model"] = None if head == args.model else head
    for name in ("num_speculative_tokens", "num_speculative_tokens_per_batch_size", "mtp_model"):
        if (value := config.pop(name, None)) is not None:
            if getattr(args, name) not in (None, value):
                raise ValueError(f"--speculative-config and --{name.replace('_', '-')} disagree")
            setattr(args, name, value)
    return [f"--speculative-config's {name} has no effect: it tunes vLLM." for name in config]


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
