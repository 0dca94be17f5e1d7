"""Measures the built-in model's draft acceptance and perplexity, on standard-library files it was not trained on."""

import argparse
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jgdn import Engine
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
PARTS = ["acceptance", *PRECISIONS]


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


def acceptance(engine: Engine, prompts: Sequence[str], max_tokens: int) -> Row:
    """Draft acceptance in greedy decoding, for a new engine. Each step yields one token that is not a draft."""
    drafted, repeated, looped = [], [], []
    for prompt in prompts:
        ids = engine.tokenizer.encode(prompt)
        tokens = list(engine.stream(ids, max_tokens=max_tokens, temperature=0))
        output = [token.id for token in tokens]
        drafted += [token.drafted for token in tokens[1:]]  # the first comes from prefill
        repeated += repeats(ids, output)[1:].tolist()
        looped += repeats([], output)[1:].tolist()
    steps, fresh = ~np.array(drafted), ~np.array(repeated)
    stats = engine.stats()
    return {
        "tokens": len(steps),
        "tokens_per_step": len(steps) / steps.sum(),
        "tokens_per_step_without_repetition": fresh.sum() / steps[fresh].sum(),
        "repetition": np.mean(repeated),
        "repetition_of_own_output": np.mean(looped),
        "accepted_by_position": [round(count / stats.drafts, 3) for count in stats.accepted_by_position],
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
    for part in args.only:
        with Engine(args.model, **options | PRECISIONS.get(part, {})) as engine:
            row = perplexity(engine) if part in PRECISIONS else acceptance(engine, prompts, args.max_tokens)
            yield {"part": part, "kernels": engine.backend} | row
