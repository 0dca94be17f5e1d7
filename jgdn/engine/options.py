"""The engine's options: each is an `Engine` keyword and a command-line flag."""

import argparse
import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from decimal import Decimal
from typing import Any

from jgdn.model.vision_config import VisionConfig
from jgdn.text.image_options import bounded, media_folder, most_images

MOST_REQUESTS = 32  # unless max_num_seqs says otherwise


def count(text: str) -> int | None:
    """Tokens as vLLM's flags count them: 32k is 32,000 and 32K is 32,768. auto and -1 leave it to the engine."""
    if text in ("auto", "-1"):
        return None
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", text.strip())):
        return int(text)
    return int(Decimal(found[1]) * {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[found[2]])


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("must be a JSON object")
    return value


def _option(
    default: Any, kind: Callable[[str], Any], text: str, *, choices: tuple[str, ...] = (), least: int = 1
) -> Any:
    about = {"kind": kind, "help": text, "choices": choices, "least": least}
    return field(default=default, hash=kind is not json_object, metadata=about)


@dataclass(frozen=True, kw_only=True)
class Options:
    dtype: str = _option(
        "auto", str, "activation type; auto is bfloat16 on a GPU, else float32", choices=("auto", "bfloat16", "float32")
    )
    quantization: str | None = _option(None, str, "fp8 or int4, to quantise as it loads; or the checkpoint's format")
    kv_cache_dtype: str = _option(
        "auto",
        str,
        "fp8 holds twice the tokens; the others follow dtype",
        choices=("auto", "bfloat16", "fp8", "fp8_e4m3"),
    )
    load_format: str = _option("auto", str, "dummy makes random weights on the device", choices=("auto", "dummy"))
    mtp_model: str | None = _option(None, str, "borrow the MTP head from this checkpoint")
    revision: str | None = _option(None, str, "the branch, tag or commit of a hub model")
    hf_overrides: Mapping[str, Any] | None = _option(None, json_object, "fields to replace in config.json, as JSON")
    generation_config: str = _option(
        "auto", str, "where sampling defaults come from: auto is the checkpoint, vllm is nowhere, or name a folder"
    )
    override_generation_config: Mapping[str, Any] | None = _option(None, json_object, "sampling defaults, as JSON")
    chat_template: str | None = _option(None, str, "a Jinja file, or the template itself, in place of the checkpoint's")
    language_model_only: bool = _option(False, bool, "leave out the vision tower, and refuse images")
    limit_mm_per_prompt: Mapping[str, Any] | None = _option(None, json_object, 'the most images, as {"image": 16}')
    mm_processor_kwargs: Mapping[str, Any] | None = _option(
        None, json_object, "min_pixels and max_pixels, the areas that images are resized to, as JSON"
    )
    allowed_local_media_path: str | None = _option(None, str, "read images that messages name under this folder")
    max_model_len: int | None = _option(
        None, count, "prompt plus output, as 32768 or 32K; auto is the longest that fits"
    )
    max_num_seqs: int | None = _option(
        None, int, f"requests that run together; by default up to {MOST_REQUESTS}, as fit"
    )
    max_num_batched_tokens: int | None = _option(None, count, "tokens in a step; by default up to 2048, MoE 4096")
    num_speculative_tokens: int | None = _option(None, int, "drafts a step; by default 8 with an MTP head", least=0)
    num_speculative_tokens_per_batch_size: tuple[tuple[int, int, int], ...] | None = _option(
        None, json.loads, "fewer drafts under load, as JSON: [[least requests, most requests, drafts], ...]"
    )
    num_scheduler_steps: int | None = _option(None, int, "multi-step decoding: steps in a call; by default as fit")
    draft_vocab_size: int | None = _option(None, int, "draft only from this many leading tokens; by default from all")
    gpu_memory_utilization: float = _option(0.9, float, "fraction of each device's memory to use")
    num_gpu_blocks_override: int | None = _option(None, int, "KV pages of 64 tokens; by default all that fit")
    enable_prefix_caching: bool = _option(True, bool, "reuse the work on earlier prompts and replies")
    kv_offloading_size: float = _option(0.0, float, "GiB of host memory for prefixes that the device has no room for")
    tensor_parallel_size: int = _option(1, int, "devices to split the model over")
    kernels: str = _option(
        "auto",
        str,
        "pallas fails where auto would fall back to xla; portable also leaves out the Hopper kernels",
        choices=("auto", "pallas", "portable", "xla"),
    )
    deterministic: bool = _option(False, bool, "give a request the same bits whatever else runs, at a cost in speed")
    step_timeout: int | None = _option(None, int, "seconds after which a step is given up; by default 60, on a CPU 600")
    warmup: bool = _option(True, bool, "compile every program at start-up, not at its first use")

    def __post_init__(self) -> None:
        for option in fields(self):
            value, about = getattr(self, option.name), option.metadata
            if value is None and option.default is None:
                continue
            if about["choices"] and value not in about["choices"]:
                raise ValueError(f"{option.name} must be one of {', '.join(about['choices'])}, not {value!r}")
            if about["kind"] in (int, count) and (type(value) is not int or value < about["least"]):
                raise ValueError(f"{option.name} must be an integer of at least {about['least']}, not {value!r}")
            if about["kind"] is bool and not isinstance(value, bool):
                raise ValueError(f"{option.name} must be True or False, not {value!r}")
            if about["kind"] is json_object and not isinstance(value, Mapping):
                raise ValueError(f"{option.name} must be a mapping, not {value!r}")
        share = self.gpu_memory_utilization
        if not isinstance(share, int | float) or not 0 < share <= 1:
            raise ValueError(f"gpu_memory_utilization must be above 0 and at most 1, not {share!r}")
        if not isinstance(self.kv_offloading_size, int | float) or not 0 <= self.kv_offloading_size < math.inf:
            raise ValueError(f"kv_offloading_size must be a number of GiB, not {self.kv_offloading_size!r}")
        most_images(self.limit_mm_per_prompt)
        media_folder(self.allowed_local_media_path)
        bounded(VisionConfig(), self.mm_processor_kwargs or {})
        if (table := self.num_speculative_tokens_per_batch_size) is not None:
            object.__setattr__(self, "num_speculative_tokens_per_batch_size", _draft_table(table))


def _draft_table(table: Any) -> tuple[tuple[int, int, int], ...]:
    rows, covered = [], 0
    for row in table if isinstance(table, list | tuple) and table else [None]:
        match row:
            case [int(least), int(most), int(drafts)] if covered < least <= most and drafts >= 0:
                rows.append((least, most, drafts))
                covered = most
            case _:
                raise ValueError(
                    "num_speculative_tokens_per_batch_size must be a list of [least requests, most requests, drafts] "
                    f"whose ranges rise and do not overlap, not {table!r}"
                )
    return tuple(rows)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for option in fields(Options):
        about = option.metadata
        how: dict[str, Any] = {"type": about["kind"], "choices": about["choices"] or None}
        if about["kind"] is bool:
            how = {"action": argparse.BooleanOptionalAction}
        parser.add_argument("--" + option.name.replace("_", "-"), default=option.default, help=about["help"], **how)


def from_arguments(arguments: argparse.Namespace) -> dict[str, Any]:
    return {option.name: getattr(arguments, option.name) for option in fields(Options)}
