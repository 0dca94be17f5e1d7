"""Traffic with real acceptance, prefix hits and preemption, against transformers' log-probabilities."""

import jax.numpy as jnp
import numpy as np
import pytest

import jgdn
from jgdn.device import sampling
from tests.checkpoints import IM_START
from tests.engine.driver import forget_prefixes, on_its_thread, prompt_of, submit
from tests.gpu.test_deterministic import shorten

pytestmark = pytest.mark.usefixtures("deep_drafts")
# So hot that the noise, which the drafter shares, decides most draws: random weights then accept runs of any length.
HOT = {"temperature": 6.0, "ignore_eos": True}
OPTIONS = {"kernels": "pallas", "max_num_seqs": 4, "max_num_batched_tokens": 512, "gpu_memory_utilization": 0.2}


def traffic(engine):
    """(prompt, seed, reply) of each request. The last round asks for no log-probabilities, so is multi-step."""
    sent = []

    def together(prompts, **options):
        seeds = range(len(sent), len(sent) + len(prompts))
        replies = on_its_thread(
            engine, lambda: [submit(engine, p, **HOT, seed=s, **options) for p, s in zip(prompts, seeds, strict=True)]
        )
        sent.extend(zip(prompts, seeds, [reply.wait() for reply in replies], strict=True))
        return [prompt + reply.ids for prompt, reply in zip(prompts, replies, strict=True)]

    (history,) = together([[IM_START, *prompt_of(300), IM_START, 1]], max_tokens=40, logprobs=0)
    together([history + prompt_of(9), [*history[:303], *prompt_of(70)]], max_tokens=40, logprobs=0)
    assert [reply.updates[-1].usage.cached_tokens for *_, reply in sent] == [0, len(history) - 1, 256]
    forget_prefixes(engine)
    together([prompt_of(length) for length in (1, 9, 130, 200, 65)], max_tokens=engine._memory.pages * 16, logprobs=0)
    assert engine.stats().preemptions
    together([prompt_of(length, 1) for length in (3, 100, 64)], max_tokens=150)
    return sent


@pytest.mark.parametrize("kernels", ["pallas", "portable"])
@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
@pytest.mark.parametrize("shape", ["27B", "35B-A3B"])
def test_the_engine_is_as_close_to_float32_as_transformers_at_its_precision(make_reference, shape, fp8, kernels):
    reference = make_reference(shape, fp8)
    with jgdn.Engine(
        reference.folder, num_gpu_blocks_override=64, num_scheduler_steps=3, **OPTIONS | {"kernels": kernels}
    ) as engine:
        sent = traffic(engine)
        assert engine.backend == OPTIONS["kernels"] and engine.stats().compilations_after_ready == 0
        assert engine._loop.runner.params["layers_0"]["delta"]["qkvz"].takes_fp8 if fp8 else True
        assert [b.is_tree for b in engine._loop.scheduler.buckets if not b.prefill] == [True, True, False]
    assert {run for *_, reply in sent for run in reply.runs} >= set(range(1, 10))

    ours, theirs, regrets = [], [], []
    scored = reference.logprobs([prompt + reply.ids[:-1] for prompt, _, reply in sent])
    for (prompt, seed, reply), want, peer in zip(sent, *scored, strict=True):
        want, peer, drawn = want[len(prompt) - 1 :], peer[len(prompt) - 1 :], (np.arange(len(reply.ids)), reply.ids)
        if reply.tokens[0].logprobs:
            ours.append(np.abs([token.logprobs.logprob for token in reply.tokens] - want[drawn]))
            theirs.append(np.abs(peer[drawn] - want[drawn]))
        # How far each token fell short of the one that float32 draws with the same noise.
        noise = sampling.gumbel(jnp.uint32([[0, seed]]), len(prompt) + drawn[0][None], jnp.arange(want.shape[1]))
        scores = want + HOT["temperature"] * np.asarray(noise[0])
        regrets.append((scores.max(axis=1) - scores[drawn]).mean())

    distance, allowed = np.concatenate(ours).mean(), np.concatenate(theirs).mean()
    runs, worst = [run for *_, reply in sent for run in reply.runs], max(map(np.mean, ours))
    print(f"\n{shape} {'FP8' if fp8 else 'bf16'}: {distance:.4f} nats from float32, transformers {allowed:.4f}")
    print(f"worst reply {worst:.4f}, worst regret {max(regrets):.4f}, {np.mean(runs):.1f} tokens a step")
    assert distance < 1.15 * allowed
    assert worst < 2 * allowed
    assert max(regrets) < allowed / 4


def test_deterministic_is_as_close(make_reference, monkeypatch):
    monkeypatch.setitem(OPTIONS, "deterministic", True)
    test_the_engine_is_as_close_to_float32_as_transformers_at_its_precision(make_reference, "27B", False, "pallas")


def test_a_step_of_8192_tokens_reads_a_prompt_as_small_steps_do(gpu, monkeypatch):
    """At this size XLA would pass the kernels slices of the table that are not aligned."""
    shorten(monkeypatch, "35B-A3B")

    def scored(tokens):
        options = OPTIONS | {"max_num_batched_tokens": tokens, "num_speculative_tokens": 0, "warmup": False}
        with jgdn.Engine("35B-A3B", load_format="dummy", num_gpu_blocks_override=128, **options) as engine:
            entries = engine.generate(prompt_of(5000), max_tokens=0, prompt_logprobs=0).prompt_logprobs[1:]
        return np.array([entry.logprob for entry in entries])

    assert np.abs(scored(8192) - scored(128)).mean() < 0.1  # a broken path is off by more than 1


@pytest.mark.parametrize("kernels", ["pallas", "portable"])
@pytest.mark.parametrize("shape", ["27B", "35B-A3B"])
def test_int4_and_an_fp8_cache_are_as_close_to_float32_on_the_kernels_as_on_xla(make_reference, shape, kernels):
    """The CPU tests hold the XLA path to transformers for these formats."""
    folder = make_reference(shape, False).folder
    options = OPTIONS | {"quantization": "int4", "kv_cache_dtype": "fp8", "num_gpu_blocks_override": 128}
    with jgdn.Engine(folder, num_scheduler_steps=3, **options | {"kernels": kernels}) as engine:
        sent = [(prompt, reply) for prompt, _, reply in traffic(engine) if reply.tokens[0].logprobs]
        assert engine.backend == "pallas"

    def scored(dtype):
        plain = {"kernels": "xla", "dtype": dtype, "num_speculative_tokens": 0, "warmup": False}
        with jgdn.Engine(folder, **options | plain) as engine:
            scores = [
                engine.generate(p + r.ids, max_tokens=0, prompt_logprobs=0).prompt_logprobs[len(p) :] for p, r in sent
            ]
        return np.array([entry.logprob for own in scores for entry in own])

    got, want = [token.logprobs.logprob for _, reply in sent for token in reply.tokens], scored("float32")
    distance, allowed = (np.abs(x - want).mean() for x in (got, scored("bfloat16")))
    print(f"\n{shape} int4 with an FP8 cache: {distance:.4f} nats from float32, XLA {allowed:.4f}")
    assert distance < 1.15 * allowed
