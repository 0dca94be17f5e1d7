"""Measures the built-in model's draft acceptance and perplexity, on standard-library files it was not trained on."""

import argparse
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jgdn import Engine
from jgdn.device.mtp_drafter import CHILDREN, MTPDrafter
from scripts.bench import Row
from scripts.demo.sources import held_out_texts

PROMPT_CHARACTERS = 1000
REPEAT = 8  # a token is repetition if the run of this many that it ends has occurred before
WINDOW = 1024  # tokens scored together: the length that the model was trained at
PRECISIONS: dict[str, dict[str, Any]] = {
    "float32": {"dtype": "float32", "kernels": "xla"},  # the kernels take bf16 only
    "bfloat16": {"dtype": "bfloat16"},
    "fp8": {"dtype": "bfloat16", "quantization": "fp8"},
    "int4": {"dtype": "bfloat16", "quantization": "int4"},
    "fp8-cache": {"dtype": "bfloat16", "kv_cache_dtype": "fp8"},
}
SAMPLINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 1, "top_k": 20, "top_p": 0.95},
}
PARTS = ["acceptance", "runners-up", *PRECISIONS]


@dataclass(frozen=True)
class RunnerUp(MTPDrafter):
    """Drafts the MTP head's choice of this rank, in place of its first."""

    rank: int = 0

    def sample(self, *arguments: Any) -> tuple[jax.Array, jax.Array]:
        *inputs, _ = arguments
        inputs.append(CHILDREN)
        tokens, chances = super().sample(*inputs)
        return tokens[:, self.rank, None], chances[:, :1]


def held_out_prompts(count: int) -> list[str]:
    """The text up to the end of a function's signature, taken from each file in turn."""
    found = []
    for text in held_out_texts().values():
        ends = [match.end() for match in re.finditer(r"^ *def .*:\n", text, re.MULTILINE)]
        for rank, end in enumerate(np.random.default_rng(0).permutation(ends).tolist()):
            found.append((rank, text[text.rfind("\n", 0, max(0, end - PROMPT_CHARACTERS)) + 1 : end]))
    return [prompt for _, prompt in sorted(found, key=lambda entry: entry[0])[:count]]


def repeats(context: Sequence[int], output: Sequence[int]) -> np.ndarray:
    """bool[len(output)]: which tokens only carry on a copy, of the context or of earlier output."""
    tokens = [*context, *output]
    first_end: dict[tuple[int, ...], int] = {}
    repeated = np.zeros(len(tokens), bool)
    for end in range(REPEAT, len(tokens) + 1):
        repeated[end - 1] = first_end.setdefault(tuple(tokens[end - REPEAT : end]), end) < end
    return repeated[len(context) :]


def acceptance(engine: Engine, prompts: Sequence[str], **sampling: Any) -> Row:
    """Each step yields one token that is not a draft."""
    drafted, repeated, looped = [], [], []
    for seed, prompt in enumerate(prompts):
        ids = engine.tokenizer.encode(prompt)
        tokens = list(engine.stream(ids, seed=seed, **sampling))
        output = [token.id for token in tokens]
        drafted += [token.drafted for token in tokens[1:]]  # the first comes from prefill
        repeated += repeats(ids, output)[1:].tolist()
        looped += repeats([], output)[1:].tolist()
    steps, fresh = ~np.array(drafted), ~np.array(repeated)
    return {
        "tokens": len(steps),
        "tokens_per_step": len(steps) / steps.sum(),
        "tokens_per_step_without_repetition": fresh.sum() / steps[fresh].sum(),
        "repetition": np.mean(repeated),
        "repetition_of_own_output": np.mean(looped),
    }


def perplexity(engine: Engine) -> Row:
    """Perplexity over the first window of every held-out file."""
    windows = [engine.tokenizer.encode(text)[:WINDOW] for text in held_out_texts().values()]
    scored = engine.generate(windows, max_tokens=0, prompt_logprobs=0)
    logprobs = [entry.logprob for completion in scored for entry in completion.prompt_logprobs or () if entry]
    return {"tokens": len(logprobs), "perplexity": np.exp(-np.mean(logprobs))}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="demo")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--kernels", choices=["auto", "pallas", "portable", "xla"], default="auto")
    parser.add_argument("--prompts", type=int, default=48)
    parser.add_argument("--max-tokens", type=int, default=128)


def run(args: argparse.Namespace) -> Iterator[Row]:
    options: dict[str, Any] = {"max_num_seqs": 1, "max_model_len": 2048, "num_gpu_blocks_override": 64, "warmup": False}
    options |= {"enable_prefix_caching": False, "kernels": args.kernels}
    prompts = held_out_prompts(args.prompts)

    def accepted(engine: Engine, sampling: str) -> Row:
        return acceptance(engine, prompts, max_tokens=args.max_tokens, **SAMPLINGS[sampling])

    for drafts in (None, 8) if "acceptance" in args.only else ():
        with Engine(args.model, num_speculative_tokens=drafts, **options) as engine:
            row = {"kernels": engine.backend, "drafts": drafts or "default"}
            yield from (row | {"sampling": sampling} | accepted(engine, sampling) for sampling in SAMPLINGS)
    for rank in range(CHILDREN) if "runners-up" in args.only else ():
        with Engine(args.model, num_speculative_tokens=1, drafter=RunnerUp(rank=rank), **options) as engine:
            yield {"choice": rank + 1} | {name: accepted(engine, name)["tokens_per_step"] - 1 for name in SAMPLINGS}
    for part in filter(PRECISIONS.__contains__, args.only):
        with Engine(args.model, **options | PRECISIONS[part]) as engine:
            yield {"part": part, "kernels": engine.backend} | perplexity(engine)
