"""`Engine` and `generate` as a program meets them."""

import gc
import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jgdn
from jgdn.engine import oneshot
from tests.checkpoints import write_checkpoint
from tests.engine.conftest import HOT, PLAIN, start
from tests.engine.driver import assert_all_memory_is_back, enqueue, on_its_thread, prompt_of, submit
from tests.text.demo import encode_chat

SAMPLING = HOT | {"seed": 1, "max_tokens": 20}


def test_prompts_are_text_ids_or_messages_alone_or_in_a_list(crowded):
    messages = [{"role": "user", "content": "Hi"}]
    text, ids, chat = crowded.generate(["abc", [97, 98, 99], messages], **SAMPLING)
    assert text.token_ids == ids.token_ids == crowded.generate(np.array([97, 98, 99]), **SAMPLING).token_ids
    assert chat.token_ids == crowded.generate(encode_chat(crowded.tokenizer, messages), **SAMPLING).token_ids
    tokens = list(crowded.stream(messages, **SAMPLING))
    assert "".join(token.text for token in tokens) == chat.text
    assert [token.finish_reason for token in tokens] == [None] * 19 + ["length"]
    assert chat.tokens_per_step == 19 / (chat.usage.steps - 1) > 1


def test_generate_takes_both_kinds_of_keyword_and_keeps_its_engine(tiny, solo, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # so that it finds no program compiled
    options = PLAIN | {"max_num_batched_tokens": 128}
    assert jgdn.generate("abc", tiny, **options, **SAMPLING).text == solo.generate("abc", **SAMPLING).text
    (engine,) = oneshot._kept.values()
    jgdn.generate("abc", model=tiny, **options, max_tokens=1)
    assert list(oneshot._kept.values()) == [engine]
    assert engine.stats().compilations_after_ready > 0  # it skipped the warm-up, and the counter saw that


def test_without_a_seed_replies_differ(crowded):
    first, second = crowded.generate([[1], [1]], **HOT, max_tokens=20)
    assert first.token_ids != second.token_ids


def test_prompt_logprobs_are_those_of_the_same_tokens_generated(crowded):
    made = crowded.generate(prompt_of(120), **SAMPLING, logprobs=3)
    read = crowded.generate(prompt_of(120) + made.token_ids, max_tokens=0, prompt_logprobs=3)
    assert (read.token_ids, read.finish_reason, read.prompt_logprobs[0]) == ([], "length", None)
    for one, other in zip(made.logprobs, read.prompt_logprobs[120:], strict=True):
        assert one.logprob == pytest.approx(other.logprob, abs=1e-4)
        assert len(one.top) == 3 and np.allclose(one.top, other.top, atol=1e-4)


def test_end_tokens_min_tokens_and_ignore_eos(crowded):
    eager = {"temperature": 0, "max_tokens": 12, "logit_bias": {crowded.end_tokens[0]: 100}}
    lengths = [
        len(crowded.generate([1], **eager, **more).token_ids) for more in ({}, {"min_tokens": 4}, {"ignore_eos": True})
    ]
    assert lengths == [1, 5, 12]


def test_many_threads(crowded, solo):
    prompts = [prompt_of(5 + index) for index in range(12)]
    with ThreadPoolExecutor(12) as threads:
        streams = list(threads.map(lambda p: [token.id for token in crowded.stream(p, **SAMPLING)], prompts))
    assert streams == [completion.token_ids for completion in solo.generate(prompts, **SAMPLING)]


def test_closing_a_stream_frees_its_slot_before_the_next_step(crowded):
    stream = crowded.stream([1], temperature=0, ignore_eos=True)
    next(stream)
    assert on_its_thread(crowded, lambda: len(crowded._loop.scheduler.running)) == 1
    stream.close()
    assert on_its_thread(crowded, lambda: len(crowded._loop.scheduler.running)) == 0
    assert_all_memory_is_back(crowded)


@pytest.mark.parametrize(
    ("prompt", "sampling", "message"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([1] * 640, {}, "maximum context length is 640 tokens, but the request needs 641"),
        ([1] * 600, {"max_tokens": 41}, "600 in the prompt and 41 for the completion"),
        ([1, 512], {}, "from 0 to 511"),
        ([1, -1], {}, "from 0 to 511"),
        ([1, 2.5], {}, "integers"),
        ([1, [2]], {}, "integers"),
        ([1, 2**80], {}, "integers"),
        (None, {}, "not NoneType"),
        ([1], {"logit_bias": {512: 1}}, "logit_bias"),
        ([1], {"stop_token_ids": [512]}, "stop_token_ids"),
        ([1], {"temprature": 1}, "temprature"),
    ],
)
def test_bad_requests_are_refused_at_once(crowded, prompt, sampling, message):
    for call in (crowded.generate, crowded.stream):
        with pytest.raises(jgdn.RequestError, match=message):
            call(prompt, **sampling)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_num_seqs": 0}, "max_num_seqs is not valid.*>= 1"),
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"gpu_memory_utilization": 90}, "gpu_memory_utilization is not valid.*<= 1"),
        ({"max_num_seqs": True}, "max_num_seqs is not valid"),
        ({"kv_offloading_size": float("nan")}, "kv_offloading_size is not valid"),
        ({"warmup": "no"}, "warmup is not valid"),
        ({"num_speculative_tokens_per_batch_size": [[1, 4, 2], [4, 8, 1]]}, "do not overlap"),
        ({"gpu_memory_utilization": 1e-9}, "does not fit"),
        ({"max_model_len": 4096}, "only 2048 positions"),
        ({"max_model_len": 2048, "num_gpu_blocks_override": 4}, "hold 256 tokens"),
        ({"num_speculative_tokens": 99}, "at most 15"),
        ({"kernels": "pallas"}, "the device is a CPU"),
        ({"tensor_parallel_size": 3}, "Sizes that work: 1, 2, 4"),
        ({"max_len": 3}, "max_len"),
    ],
)
def test_bad_options_are_refused(tiny, options, message):
    with pytest.raises((ValueError, TypeError, jgdn.EngineError), match=message):
        jgdn.Engine(tiny, **options)


def test_without_an_mtp_head_it_runs_plainly_and_says_so_once(tmp_path, caplog):
    folder = write_checkpoint(tmp_path, mtp=False, mtp_num_hidden_layers=1)
    with caplog.at_level(logging.WARNING), start(folder, max_num_seqs=1, enable_prefix_caching=False) as engine:
        assert engine.num_speculative_tokens == 0
        assert engine.generate([1], **SAMPLING).tokens_per_step == 1
    assert caplog.text.count("without speculation") == 1
    with pytest.raises(jgdn.EngineError, match="no MTP head"):
        start(folder, num_speculative_tokens=2)


def test_a_failure_ends_every_request_and_refuses_new_ones(tiny):
    engine = start(tiny, **PLAIN)
    engine._loop.runner.forward = lambda plan: 1 / 0
    replies = on_its_thread(engine, lambda: [submit(engine, [1]) for _ in range(3)])
    assert all("ZeroDivisionError" in str(reply.wait().updates[-1].error) for reply in replies)
    with pytest.raises(jgdn.EngineError, match="ZeroDivisionError"):
        engine.generate([1])


def test_a_failing_sink_or_grammar_ends_only_its_own_request(crowded, solo):
    class Broken:
        def masks(self, taken, drafts):
            raise KeyError("broken")

    enqueue(crowded, [1], lambda update: 1 / 0)
    broken, sound = submit(crowded, [1], Broken()), submit(crowded, [1], **SAMPLING)
    assert isinstance(broken.wait().updates[-1].error, KeyError)
    assert sound.wait().ids == solo.generate([1], **SAMPLING).token_ids
    assert_all_memory_is_back(crowded)


def test_an_engine_closes_when_it_is_dropped(tiny):
    engine = start(tiny, **PLAIN)
    reply, thread = submit(engine, [1], ignore_eos=True), engine._loop._thread
    del engine
    gc.collect()
    thread.join(10)
    assert not thread.is_alive()
    assert "closed" in str(reply.wait().updates[-1].error)
