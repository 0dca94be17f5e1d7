"""The engine's options: each is an `Engine` keyword and a command-line flag."""
# ruff: noqa: RUF009 (`_option` gives a dataclass field)

import argparse
import json
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from decimal import Decimal
from typing import Annotated, Any, Literal, get_args, get_origin

from msgspec import Meta

from jgdn.common.table import DEFAULT_MAX_LOGPROBS
from jgdn.errors import refusal, validate
from jgdn.model.vision_config import VisionConfig
from jgdn.text.image_options import bounded, media_folder, most_media

MOST_REQUESTS = 128  # unless max_num_seqs says otherwise
Positive = Annotated[int, Meta(ge=1)]
Drafts = Annotated[int, Meta(ge=0)]
_COMMON = "quantization", "max_model_len", "max_num_seqs", "gpu_memory_utilization", "tensor_parallel_size"


def count(text: str) -> int | None:
    """A count as vLLM's flags write it: 32k is 32,000 and 32K is 32,768. auto and -1 leave it to the engine."""
    if text in ("auto", "-1"):
        return None
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmMgG])", text.strip())):
        return int(text)
    return int(Decimal(found[1]) * (1024 if found[2].isupper() else 1000) ** ("kmg".index(found[2].lower()) + 1))


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("must be a JSON object")
    return value


def lora_module(text: str) -> tuple[str, str]:
    """NAME=PATH, or vLLM's JSON with a name and a path."""
    given = (
        json_object(text)
        if text.lstrip().startswith("{")
        else dict(zip(("name", "path"), text.split("=", 1), strict=False))
    )
    if not all(isinstance(given.get(key), str) for key in ("name", "path")):
        raise argparse.ArgumentTypeError(f"must be NAME=PATH, or JSON with a name and a path, not {text!r}")
    return given["name"], given["path"]


def _option(default: Any, parse: Callable[[str], Any], text: str, each: str = "") -> Any:
    """`parse` reads the flag's text. The field's annotation then checks the value, wherever it came from.
    A flag that takes several values says what `each` is."""
    metadata = {"parse": parse, "help": text, "each": each}
    return field(default=default, hash=parse not in (json_object, lora_module), metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Options:
    dtype: Literal["auto", "bfloat16", "float32"] = _option(
        "auto", str, "activation type; auto is bfloat16 on a GPU, else float32"
    )
    quantization: str | None = _option(None, str, "fp8 or int4, to quantise as it loads; or the checkpoint's format")
    kv_cache_dtype: Literal["auto", "bfloat16", "fp8", "fp8_e4m3"] = _option(
        "auto", str, "fp8 holds twice the tokens; the others follow dtype"
    )
    load_format: Literal["auto", "dummy"] = _option("auto", str, "dummy makes random weights on the device")
    mtp_model: str | None = _option(None, str, "borrow the MTP head from this checkpoint")
    revision: str | None = _option(None, str, "the branch, tag or commit of a hub model")
    hf_overrides: Mapping[str, Any] | None = _option(None, json_object, "fields to replace in config.json, as JSON")
    generation_config: str = _option(
        "auto", str, "where sampling defaults come from: auto is the checkpoint, vllm is nowhere, or name a folder"
    )
    override_generation_config: Mapping[str, Any] | None = _option(None, json_object, "sampling defaults, as JSON")
    chat_template: str | None = _option(None, str, "a Jinja file, or the template itself, in place of the checkpoint's")
    language_model_only: bool = _option(False, bool, "leave out the vision tower, and refuse images and video")
    limit_mm_per_prompt: Mapping[str, Any] | None = _option(
        None, json_object, 'the most in a prompt, as {"image": 16, "video": 1}'
    )
    mm_processor_kwargs: Mapping[str, Any] | None = _option(
        None, json_object, "how images and videos are sized and sampled, as JSON: min_pixels, max_pixels, fps"
    )
    allowed_local_media_path: str | None = _option(None, str, "read media that messages name under this folder")
    enable_lora: bool = _option(False, bool, "keep room for LoRA adapters; lora_modules implies it")
    lora_modules: Mapping[str, str] | None = _option(None, lora_module, "PEFT's adapters to serve", "NAME=PATH")
    max_loras: Positive | None = _option(None, int, "adapters in a step; by default as many as have 64 ranks in all")
    max_lora_rank: Annotated[int, Meta(ge=1, le=512)] = _option(16, int, "the highest rank of an adapter")
    lora_target_modules: tuple[str, ...] | None = _option(
        None, str, "what adapters may change; by default all-linear, and all that lora_modules change", "MODULE"
    )
    max_model_len: Positive | None = _option(
        None, count, "prompt plus output, as 32768 or 32K; auto is the longest that fits"
    )
    max_num_seqs: Positive | None = _option(
        None, int, f"requests that run together; by default up to {MOST_REQUESTS}, as fit"
    )
    max_num_batched_tokens: Positive | None = _option(None, count, "tokens in a step; by default up to 2048, MoE 4096")
    num_speculative_tokens: Drafts | None = _option(
        None, int, "a chain of so many drafts in every step; by default a tree or a chain, to suit the load"
    )
    num_speculative_tokens_per_batch_size: tuple[tuple[Positive, Positive, Drafts], ...] | None = _option(
        None, json.loads, "chains of drafts by load, as JSON: [[least requests, most requests, drafts], ...]"
    )
    scheduling_policy: Literal["fcfs", "priority"] = _option(
        "fcfs", str, "priority lets a request give one, and lower runs sooner; equals take fair turns either way"
    )
    num_scheduler_steps: Positive | None = _option(None, int, "multi-step decoding: steps in a call; by default as fit")
    draft_vocab_size: Positive | None = _option(
        None, int, "draft only from this many leading tokens; by default from all"
    )
    max_logprobs: Annotated[int, Meta(ge=-1)] = _option(
        DEFAULT_MAX_LOGPROBS, int, "the most alternatives that a request may ask for; -1 is the whole vocabulary"
    )
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = _option(
        "raw_logprobs", str, "processed_logprobs are those that a token was drawn with: after penalties and filters"
    )
    gpu_memory_utilization: Annotated[float, Meta(gt=0, le=1)] = _option(
        0.9, float, "fraction of each device's memory to use"
    )
    num_gpu_blocks_override: Positive | None = _option(None, int, "KV pages of 64 tokens; by default all that fit")
    kv_cache_memory_bytes: Positive | None = _option(None, count, "the same in bytes on each device, as 20G")
    enable_prefix_caching: bool = _option(True, bool, "reuse the work on earlier prompts and replies")
    kv_offloading_size: Annotated[float, Meta(ge=0, le=sys.float_info.max)] = _option(
        0.0, float, "GiB of host memory for prefixes that the device has no room for"
    )
    tensor_parallel_size: Positive = _option(1, int, "devices to split the model over")
    kernels: Literal["auto", "pallas", "portable", "xla"] = _option(
        "auto", str, "pallas fails where auto would fall back to xla; portable also leaves out the Hopper kernels"
    )
    deterministic: bool = _option(False, bool, "give a request the same bits whatever else runs, at a cost in speed")
    step_timeout: Positive | None = _option(
        None, int, "seconds after which a step is given up; by default 60, on a CPU 600"
    )
    warmup: bool = _option(True, bool, "compile every program at start-up, not at its first use")

    def __post_init__(self) -> None:
        if isinstance(self.lora_modules, Mapping):
            paths = {
                name: str(path) if isinstance(path, os.PathLike) else path for name, path in self.lora_modules.items()
            }
            object.__setattr__(self, "lora_modules", paths)
        for option in fields(self):
            value = getattr(self, option.name)
            if (choices := _choices(option.type)) and value not in choices:
                raise refusal(option.name, f"one of {', '.join(choices)}", value)
            value = os.fspath(value) if isinstance(value, os.PathLike) else value
            object.__setattr__(self, option.name, validate(value, option.type, option.name))
        if self.kv_cache_memory_bytes and self.num_gpu_blocks_override:
            raise ValueError("kv_cache_memory_bytes and num_gpu_blocks_override both size the KV cache: give one")
        most_media(self.limit_mm_per_prompt)
        media_folder(self.allowed_local_media_path)
        bounded(VisionConfig(), self.mm_processor_kwargs or {})
        covered = 0
        for least, most, _ in (table := self.num_speculative_tokens_per_batch_size) or ():
            if not covered < least <= most:
                expected = "a list of [least requests, most requests, drafts] whose ranges rise and do not overlap"
                raise refusal("num_speculative_tokens_per_batch_size", expected, table)
            covered = most

    def most_logprobs(self, vocab_size: int) -> int:
        return vocab_size if self.max_logprobs < 0 else min(self.max_logprobs, vocab_size)


def _choices(annotation: Any) -> tuple[str, ...] | None:
    return get_args(annotation) if get_origin(annotation) is Literal else None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds a flag for each option: the common ones beside the parser's own first flags, and the rest in a group."""
    others = parser.add_argument_group("the engine")
    for option in fields(Options):
        how: dict[str, Any] = {"type": option.metadata["parse"], "choices": _choices(option.type)}
        if not how["choices"]:
            how["metavar"] = {str: "TEXT", json_object: "JSON", json.loads: "JSON"}.get(how["type"], "N")
        if option.metadata["each"]:
            how |= {"nargs": "+", "metavar": option.metadata["each"]}
        if option.type is bool:
            how = {"action": argparse.BooleanOptionalAction}
        flag = "--" + option.name.replace("_", "-")
        group = parser if option.name in _COMMON else others
        group.add_argument(flag, default=option.default, help=option.metadata["help"], **how)


def from_arguments(arguments: argparse.Namespace) -> dict[str, Any]:
    options = {option.name: getattr(arguments, option.name) for option in fields(Options)}
    if pairs := options["lora_modules"]:
        options["lora_modules"] = dict(pairs)
        if len(options["lora_modules"]) < len(pairs):
            raise ValueError("--lora-modules gives one name to two adapters")
    return options
