"""Times vLLM's offline engine for `--vllm`. It imports nothing of jgdn's, so vLLM may have its own Python."""

import itertools
import json
import math
import random
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import vllm
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.sampling_params import RequestOutputKind

STEP_TOKENS = 8192  # as `vllm serve` has on an H100
GRAPH_TOKENS = 512  # likewise: with `max_num_seqs` lowered, vLLM would capture no graph for a short prompt
WARMUP, TIMED = 32, 60  # steps
_names = map(str, itertools.count())


@dataclass(frozen=True)
class Job:
    folder: str  # has a config.json, and gets report.json
    drafts: int
    acceptance: float  # forced: the chance that a draft is accepted, if those before it were
    sampling: dict[str, Any]
    options: dict[str, Any]  # for `vllm.LLM`, over those chosen here
    loads: Sequence[tuple[int, int]] = ()  # requests that decode together, and the prompt tokens in each
    prefill: Sequence[int] = ()
    batch: Sequence[int] = ()  # the lengths of prompts that all come at once
    max_tokens: int = 0  # of each of those

    def steps(self, rows: int, context: int) -> int:
        """The steps that a load takes, prefill included."""
        return math.ceil(rows * context / STEP_TOKENS) + WARMUP + TIMED

    def tokens(self, rows: int, context: int) -> int:
        """A `max_tokens` that no request reaches in those steps, even if every draft is accepted."""
        return (self.steps(rows, context) + 1) * (self.drafts + 1)


@register_model_loader("dummy")  # in place of its own, since some of its models look for that name
class RandomWeights(DummyModelLoader):
    """Random weights at jgdn's scales. vLLM's are so small that FP8 holds them as zeros, which multiply faster."""

    @torch.no_grad()
    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        config, largest = model_config.hf_text_config, torch.finfo(torch.float8_e4m3fn).max
        named = dict(model.named_parameters())
        for name, values in named.items():
            if name.endswith(("_scale", "_scale_inv", ".scales")):
                continue
            if values.dtype == torch.float8_e4m3fn:
                values.copy_(torch.empty_like(values, dtype=torch.bfloat16).uniform_(-largest, largest))
                scales = next(named[key] for key in (f"{name}_scale_inv", f"{name}_scale") if key in named)
                scales.uniform_(0.75, 1.25).mul_(_bound(name, values.shape[-1], config) / largest)
            elif name.endswith(".qweight"):  # eight levels in a word, down the inner dimension
                values.random_(-(2**31), 2**31)
                scales = named[name.replace(".qweight", ".scales")]
                scales.uniform_(0.75, 1.25).mul_(_bound(name, 8 * len(values), config) / 8)
            elif not values.is_floating_point():
                continue
            elif values.ndim > 1:
                values.uniform_(-1, 1).mul_(_bound(name, values.shape[-1], config))
            elif values.ndim == 1:
                _draw_vector(name, values)


def _bound(name: str, inputs: int, config: Any) -> float:
    if "conv1d" in name:
        return 0.5
    if "embed_tokens" in name and not config.tie_word_embeddings:
        return math.sqrt(3)
    ends_a_layer = any(part in name for part in ("o_proj", "out_proj", "down_proj", "w2_weight"))
    return math.sqrt(3 / inputs / (config.num_hidden_layers if ends_a_layer else 1))


def _draw_vector(name: str, values: torch.Tensor) -> None:
    match name.split(".")[-3:]:
        case [*_, "A_log"]:
            values.copy_(torch.empty(values.shape).uniform_(1, 16).log())
        case [*_, "dt_bias"]:
            values.copy_((10 ** torch.empty(values.shape).uniform_(-3, -1)).expm1().log())
        case ["linear_attn", "norm", "weight"]:  # the one norm that does not add 1 to its weight
            values.normal_(1, 0.1)
        case _:
            values.normal_(0, 0.1)


def start(job: Job) -> Any:
    rates = [job.acceptance**n for n in range(1, job.drafts + 1)]
    forced = {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": rates}
    drafts = {"method": "mtp", "num_speculative_tokens": job.drafts, **forced} | job.options.pop(
        "speculative_config", {}
    )
    lengths = [*(load[1] + job.tokens(*load) for load in job.loads), *job.prefill, *job.batch]
    options = {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "language_model_only": True,
        "enable_prefix_caching": False,
        "max_model_len": max(lengths) + job.max_tokens + 1,
        "max_num_seqs": max([len(job.batch), *(rows for rows, _ in job.loads)]),
        "max_num_batched_tokens": STEP_TOKENS,
        "max_cudagraph_capture_size": GRAPH_TOKENS,
        "speculative_config": drafts if job.drafts else None,
    }
    return vllm.LLM(job.folder, **options | job.options).llm_engine


def _request(engine: Any, job: Job, length: int, max_tokens: int) -> tuple[Any, ...]:
    """The arguments of `add_request`, for a random prompt."""
    prompt = {"prompt_token_ids": random.choices(range(engine.model_config.get_vocab_size()), k=length)}
    options = {"max_tokens": max_tokens, "detokenize": False, "output_kind": RequestOutputKind.DELTA}
    return next(_names), prompt, vllm.SamplingParams(**job.sampling | options)


def step_seconds(engine: Any, job: Job, rows: int, context: int) -> float | None:
    """The median interval between steps' outputs, or None if the requests have no room to run together."""
    requests = [engine.add_request(*_request(engine, job, context, job.tokens(rows, context))) for _ in range(rows)]
    served, times = [], []
    for _ in range(job.steps(rows, context)):
        served.append(len(engine.step()))
        times.append(time.perf_counter())
    engine.abort_request(requests, internal=True)
    if min(served[-TIMED:]) < rows:
        return None
    return statistics.median(after - before for before, after in itertools.pairwise(times[-TIMED:]))


def batch_seconds(engine: Any, job: Job, lengths: Sequence[int], max_tokens: int) -> float:
    """The time for requests that all come at once to an idle engine."""
    time.sleep(0.2)  # for steps that were under way
    requests, began = [_request(engine, job, length, max_tokens) for length in lengths], time.perf_counter()
    for request in requests:
        engine.add_request(*request)
    while engine.has_unfinished_requests():
        engine.step()
    return time.perf_counter() - began


def prefill_seconds(engine: Any, job: Job, length: int) -> float:
    """The time to first token, after a warm-up: the best of three, or one run of a long prompt."""
    batch_seconds(engine, job, [min(length, 2 * STEP_TOKENS)], 1)
    return min(batch_seconds(engine, job, [length], 1) for _ in range(3 if length <= STEP_TOKENS else 1))


def report(engine: Any, job: Job) -> dict[str, Any]:
    decode = [step_seconds(engine, job, *load) for load in job.loads]
    prefill = [prefill_seconds(engine, job, length) for length in job.prefill]
    # vLLM compiles some kernels at their first use, so the first run is a warm-up.
    batch = min(batch_seconds(engine, job, job.batch, job.max_tokens) for _ in range(2))
    return {"decode": decode, "prefill": prefill, "batch": batch}


if __name__ == "__main__":
    job = Job(**json.loads(sys.argv[1]))
    Path(job.folder, "report.json").write_text(json.dumps(report(start(job), job)))
