"""Qwen4 in the engine, against transformers. Its sparse budget is so small that most queries choose their groups."""

import random
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("torch")

import torch

from jgdn.device.programs import Shapes
from jgdn.engine import plan
from jgdn.engine.fit import MemoryPlanner
from jgdn.model.parameter import is_on_host
from tests import qwen4, torch_reference, videos, vision
from tests.checkpoints import END_OF_TEXT, IM_START
from tests.engine.conftest import HOT, PLAIN, start
from tests.engine.driver import assert_all_memory_is_back, before_each_plan, on_its_thread, poisoner, submit
from tests.engine.probe import Probe
from tests.engine.same_bits import ALONE, cases_alone, differing
from tests.engine.test_adapters import Trained, mixed, write_adapter
from tests.engine.test_images import NO_PAD, SEVERAL, SMALL, error_of

TOLERANCE = 1e-3
GAMMA = 3
TEXT_ONLY = {"language_model_only": True, "max_model_len": 448}
# End tokens come often, so that n-grams stop at them among the drafts too.
SAMPLING = HOT | {"logprobs": 0, "logit_bias": NO_PAD["logit_bias"] | {END_OF_TEXT: 20}}
slow = pytest.mark.slow


def made(folder, model_type="qwen4_moe", **shape):
    model = qwen4.build(model_type, **shape)
    head = qwen4.MTPHead(model)
    return SimpleNamespace(model=model, head=head, folder=vision.save(model, folder, head))


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return made(tmp_path_factory.mktemp("qwen4"))


@pytest.fixture(scope="module")
def plain(moe):
    with start(moe.folder, **PLAIN, max_model_len=448) as engine:
        yield engine


def log_softmax(logits):
    return torch.tensor(logits).log_softmax(-1).numpy()


@pytest.mark.parametrize("model_type", ["qwen4_moe", pytest.param("qwen4_text", marks=slow)])
def test_target_and_drafts_match_transformers(moe, tmp_path, model_type):
    """One reply crosses the sparse budget. The other follows three chunks, and crosses into a fourth page."""
    own, accepted = moe if model_type == "qwen4_moe" else made(tmp_path, model_type), set()
    options = {"dtype": "float32", "max_num_batched_tokens": 63, "num_speculative_tokens": GAMMA}
    sampling = {"temperature": 2.0, "logit_bias": {END_OF_TEXT: 8}, "ignore_eos": True, "seed": 0, "max_tokens": 32}
    with Probe(own.folder, **options, **TEXT_ONLY) as probe:
        for prompt in (qwen4.tokens(qwen4.BUDGET - 10), qwen4.tokens(175)):
            out, logits, drafts = probe.run(prompt, **sampling)
            tokens = prompt + out.token_ids
            want = log_softmax(torch_reference.logits(own.model, tokens[:-1]))
            np.testing.assert_allclose(log_softmax(logits), want, atol=TOLERANCE, rtol=0)
            for last, (drafted, got) in drafts.items():
                want = own.head.draft_logits(own.model, tokens[: last + 1], drafted.tolist())
                np.testing.assert_allclose(got, want, atol=TOLERANCE, rtol=0)
            accepted |= {after - before - 1 for before, after in pairwise(sorted(drafts))}
            assert END_OF_TEXT in out.token_ids
    assert {0, GAMMA} < accepted


@slow
def test_images_and_video_match_transformers(plain, moe):
    """The n-grams hash each token as its placeholder, which differs between the two."""
    assert error_of(plain, moe.model, SEVERAL, prompt_logprobs=3)[1] < TOLERANCE
    messages = videos.watching(videos.frames(4))
    messages[0]["content"].append({"type": "image", "image": SMALL})
    inputs = videos.processed(moe.folder, messages)
    assert error_of(plain, moe.model, messages, inputs=inputs, prompt_logprobs=3)[1] < TOLERANCE


def with_tables_on_host(planner):
    """A CPU would never choose that."""
    return replace(planner, checkpoint=replace(planner.checkpoint, tables_on_host=True))._largest_as_placed()


def assert_as_alone(plain, prompt, sampling, reply):
    alone = plain.generate(prompt, **sampling)
    assert reply.wait().ids == alone.token_ids
    got, want = ([s.logprob for s in own] for own in ([token.logprobs for token in reply.tokens], alone.logprobs))
    assert got == pytest.approx(want, abs=TOLERANCE)


@slow
def test_batches_prefix_hits_preemption_and_offloading_change_no_token(plain, moe):
    """Chunks end anywhere, and whatever is free is filled with NaN between steps."""
    options = {"max_num_seqs": 3, "num_gpu_blocks_override": 22, "kv_offloading_size": 0.02}
    with start(moe.folder, num_speculative_tokens=GAMMA, **options, **TEXT_ONLY) as engine:
        rng, poison, sent = random.Random(0), poisoner(engine), []

        def meddle(scheduler):
            scheduler.max_prompt_tokens = rng.choice([rng.randint(1, 9), rng.randint(10, 128), 128])
            poison()

        def send(prompts):
            requests = [(p, SAMPLING | {"seed": rng.randrange(99), "max_tokens": rng.randint(5, 50)}) for p in prompts]
            replies = on_its_thread(engine, lambda: [submit(engine, p, **sampling) for p, sampling in requests])
            sent.extend((*request, reply.wait()) for request, reply in zip(requests, replies, strict=True))

        with before_each_plan(engine, meddle):
            send([IM_START, *qwen4.tokens(n), IM_START, *qwen4.tokens(70)] for n in (3, 70, 101, 130, 150, 163))
            first = list(sent)
            send([*prompt, *reply.ids, IM_START, 5] for prompt, _, reply in first)
            send([*prompt[:-70], 7, 8] for prompt, *_ in first)

        def preempt(scheduler):
            for request in scheduler.running:
                if request.length > 50 and not request.was_preempted:
                    return scheduler._preempt(request)

        with before_each_plan(engine, preempt):
            send(qwen4.tokens(n) for n in (45, 48))

        hits = [reply.updates[-1].usage.cached_tokens for *_, reply in sent]
        assert {hit % 4 for hit in hits if hit} > {0} and engine.stats().preemptions
        assert engine._loop.runner._compiled.keys() >= {("read_pages",), ("write_pages",), ("copy_page",)}
        assert {run for *_, reply in sent for run in reply.runs} == set(range(1, GAMMA + 2))
        assert_all_memory_is_back(engine)
    for request in sent:
        assert_as_alone(plain, *request)


@slow
def test_four_devices_segments_multi_step_and_a_table_on_the_host_change_no_token(plain, moe, monkeypatch):
    monkeypatch.setattr(MemoryPlanner, "_largest", with_tables_on_host)
    monkeypatch.setattr(plan, "Shapes", lambda *fields, **named: Shapes(*fields, **named | {"segmented": True}))
    requests = [(qwen4.tokens(n), SAMPLING | {"seed": n, "max_tokens": 30}) for n in (9, 150)]
    options = {"max_num_seqs": 1, "num_speculative_tokens": GAMMA, "num_scheduler_steps": 2}
    with start(moe.folder, tensor_parallel_size=4, **options, **TEXT_ONLY) as engine:
        for prompt, sampling in requests:
            assert_as_alone(plain, prompt, sampling, submit(engine, prompt, **sampling))
            sampling = sampling | {"logprobs": None, "logit_bias": None}
            assert engine.generate(prompt, **sampling).token_ids == plain.generate(prompt, **sampling).token_ids
            engine.sleep(), engine.wake_up(), engine.update_weights(moe.folder)
        runner = engine._loop.runner
        table = runner.params["layers_1"]["ngrams"]["table_0"]
        assert is_on_host(table) and table.addressable_data(0).shape == (1009, 16 // 4)
        assert {"segment", "multi_step"} < {key[0] for key in runner._compiled}


@slow
def test_deterministic_has_the_same_bits(moe):
    options = {"deterministic": True, "language_model_only": True}
    with start(moe.folder, **ALONE, **options) as alone:
        cases = cases_alone(alone, 8)
    crowded = {"max_num_seqs": 4, "num_gpu_blocks_override": 24, "num_speculative_tokens": GAMMA}
    with start(moe.folder, **crowded, **options) as engine:
        assert not differing(engine, cases, meddle=poisoner(engine))


@slow
def test_adapters_reach_the_index_and_those_of_the_stream_mixers_are_refused(moe, tmp_path):
    served = write_adapter(tmp_path / "a", moe.folder, 0, target_modules=["index_qk_proj", "q_proj", "up_proj"])
    with start(moe.folder, lora_modules={"a": served}, **PLAIN, **TEXT_ONLY) as engine:
        Trained(moe.folder).check(mixed(engine, ["a"])[0], served)
        with pytest.raises(ValueError, match=r"only merged.*hyper_connection"):
            engine.load_lora_adapter("all", write_adapter(tmp_path / "all", moe.folder, 0))
