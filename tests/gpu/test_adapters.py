"""Adapters on the kernels, at the published widths, against the same random weights on XLA."""

import json
from dataclasses import replace

import numpy as np
import pytest

import jgdn
from jgdn.model.config import SHAPES, interleave_layers
from scripts.bench.adapters import write_adapter
from scripts.bench.configs import published_config
from tests.engine.driver import prompt_of

OPTIONS = {"load_format": "dummy", "language_model_only": True, "warmup": False, "gpu_memory_utilization": 0.06}
OPTIONS |= {"max_num_seqs": 4, "max_num_batched_tokens": 256, "max_model_len": 512, "num_gpu_blocks_override": 32}
OPTIONS |= {"enable_prefix_caching": False, "num_scheduler_steps": 1}


@pytest.mark.parametrize(("shape", "routed"), [("27B", False), ("35B-A3B", True)])
def test_a_mixed_batch_is_scored_as_xla_scores_it(gpu, tmp_path, shape, routed):
    config = replace(SHAPES[shape], layer_types=interleave_layers(2, 2), vocab_size=8192)
    config = replace(config, num_experts=min(config.num_experts, 64))
    (tmp_path / "config.json").write_text(json.dumps(published_config(config, "fp8")))
    modules = {name: write_adapter(tmp_path / name, config, seed, routed) for seed, name in enumerate("ab")}
    prompt, each = prompt_of(50), [{"lora_request": name} for name in ("a", None, "b")]

    with jgdn.Engine(tmp_path, kernels="pallas", lora_modules=modules, num_speculative_tokens=3, **OPTIONS) as engine:
        replies = engine.generate([prompt] * 3, each, max_tokens=60, temperature=6, seed=0, ignore_eos=True, logprobs=0)
        assert engine.backend == "pallas" and all(reply.usage.accepted_drafts for reply in replies)
    with jgdn.Engine(tmp_path, kernels="xla", lora_modules=modules, num_speculative_tokens=0, **OPTIONS) as engine:

        def distances(fields):
            scored = engine.generate([prompt + r.token_ids for r in replies], fields, max_tokens=0, prompt_logprobs=0)
            pairs = (zip(r.logprobs, s.prompt_logprobs[50:], strict=True) for r, s in zip(replies, scored, strict=True))
            return np.array([np.mean([abs(a.logprob - b.logprob) for a, b in pair]) for pair in pairs])

        right, wrong = distances(each), distances(each[1:] + each[:1])
    print(f"\n{shape}: {right.round(4)} nats from XLA, and {wrong.round(4)} from XLA with other adapters")
    assert right.max() < 0.2 * wrong.min()
