"""Images through the engine, against transformers. Steps hold 128 tokens, so most images here cross a chunk's edge."""

import json
import shutil
import time
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import jgdn
from jgdn.common.transfers import EncodeImage
from jgdn.engine.prompts import build
from jgdn.schedule.images import TowerCost
from tests.checkpoints import BLOCK_SHAPE, FP8_CONFIG, expand_scale, quantize_tensors
from tests.engine.conftest import HOT, PLAIN, start
from tests.engine.driver import Reply, assert_all_memory_is_back, before_each_plan, forget_prefixes, prompt_of, submit
from tests.engine.probe import Probe
from tests.pictures import PAD, VIDEO_PAD, data_url, picture, user

pytest.importorskip("torch")

import torch

from tests import torch_reference, videos, vision

slow = pytest.mark.slow
TOLERANCE = 1e-3
NO_PAD = {"logit_bias": {PAD: -100, VIDEO_PAD: -100}}  # transformers cannot read a reply that has one
WIDE, TALL, SMALL = picture(150, 70), picture(50, 130), picture(9, 11)  # of 171, 96 and 6 tokens
ONE = [user("What is ", WIDE, " of?")]
SEVERAL = [user(TALL, SMALL, "and"), {"role": "assistant", "content": "Two."}, user("Now", WIDE)]


def made(tmp_path_factory, moe):
    model = vision.build(moe)
    head = torch_reference.MTPHead(model)
    return SimpleNamespace(model=model, head=head, folder=vision.save(model, tmp_path_factory.mktemp("seeing"), head))


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return made(tmp_path_factory, moe=False)


@pytest.fixture(scope="module")
def plain(dense):
    with start(dense.folder, **PLAIN) as engine:
        yield engine


@pytest.fixture(scope="module")
def busy(dense):
    """Drafts, the prefix cache and two requests at a time, in pages for 1,024 tokens."""
    with start(dense.folder, max_num_seqs=2, num_speculative_tokens=3, num_gpu_blocks_override=16) as engine:
        yield engine


@pytest.fixture
def fresh(busy):
    forget_prefixes(busy)
    busy.generate([user(picture(8, 8, seed=99))], max_tokens=1)  # the device keeps the last image that it has read
    return busy


def error_of(engine, model, messages, *, tokens=12, bounds=None, inputs=None, **sampling):
    """The completion, and how far its log-probabilities are from transformers' at worst."""
    prompt, pixels = inputs or vision.inputs(messages, **bounds or {})
    sampling |= {"max_tokens": tokens, "logprobs": 5, "seed": 1, "mm_processor_kwargs": bounds}
    out = engine.generate(messages, **HOT | NO_PAD | sampling)
    assert out.usage.prompt_tokens == len(prompt)
    want, ids = vision.logprobs(model, prompt, pixels, out.token_ids), [*prompt, *out.token_ids]
    scores = [*(out.prompt_logprobs or [None])[1:], *out.logprobs]
    first = len(ids) - len(scores)
    pairs = [(at, *pair) for at, s in enumerate(scores, first) for pair in [(ids[at], s.logprob), *s.top]]
    return out, max(abs(want[at - 1, token] - logprob) for at, token, logprob in pairs)


def encoded(engine):
    return engine.stats().images_encoded


@pytest.mark.parametrize("messages", [ONE, SEVERAL], ids=["one", "several"])
def test_logprobs_match_transformers(plain, dense, messages):
    before = encoded(plain)
    assert error_of(plain, dense.model, messages, prompt_logprobs=3)[1] < TOLERANCE
    assert encoded(plain) - before == (1 if messages is ONE else 3)


@pytest.mark.parametrize("kind", ["file", "frames"])
def test_a_videos_logprobs_match_transformers(plain, dense, tmp_path, kind):
    """The file has 7 frames sampled, so its last pair repeats one. The frames have an image beside them."""
    (path := tmp_path / "clip.mp4").write_bytes(videos.encoded(frames := videos.frames(37)))
    messages, before = videos.watching(path if kind == "file" else frames), encoded(plain)
    messages[0]["content"] += [{"type": "image", "image": SMALL}] * (kind == "frames")
    inputs = videos.processed(dense.folder, messages)
    assert error_of(plain, dense.model, messages, inputs=inputs, prompt_logprobs=3)[1] < TOLERANCE
    assert encoded(plain) - before == (4 if kind == "file" else 3)


@slow
def test_videos_with_drafts_and_the_prefix_cache(fresh, dense):
    """The second video differs only in the second frame of its last pair."""
    frames, cached = videos.frames(4), []
    for video in (frames, frames, [*frames[:3], frames[0]]):
        messages = videos.watching(video, text="What happens? " * 5)
        out, error = error_of(fresh, dense.model, messages, inputs=videos.processed(dense.folder, messages), tokens=30)
        assert error < TOLERANCE and out.usage.accepted_drafts
        cached.append(out.usage.cached_tokens)
    assert cached[0] == 0 and cached[2] <= 128 < cached[1]


def test_the_towers_last_output_serves_only_the_same_salt(plain):
    def encodes(salt):
        before = encoded(plain)
        plain.generate(ONE, max_tokens=1, cache_salt=salt)
        return encoded(plain) - before

    assert [encodes(salt) for salt in ("ours", "ours", "theirs")] == [1, 0, 1]


@slow
def test_a_chunk_may_end_anywhere(plain, dense):
    """The small image is tokens 7 to 12, so these end before it, on its first token, in it and after it."""
    for size in (6, 7, 8, 12, 13, 64):
        with before_each_plan(plain, lambda scheduler, size=size: setattr(scheduler, "max_prompt_tokens", size)):
            assert error_of(plain, dense.model, [user(SMALL, TALL)], tokens=2, prompt_logprobs=0)[1] < TOLERANCE


@slow
def test_speculation_changes_no_token(plain, fresh, dense):
    for messages in (ONE, SEVERAL):
        out, error = error_of(fresh, dense.model, messages, tokens=30)
        assert error < TOLERANCE and out.usage.accepted_drafts and out.usage.rejected_drafts
        assert out.token_ids == error_of(plain, dense.model, messages, tokens=30)[0].token_ids


@slow
def test_experts_and_the_drafts_match_transformers(tmp_path_factory):
    moe = made(tmp_path_factory, moe=True)
    prompt, pixels = vision.inputs(SEVERAL)
    with Probe(moe.folder, dtype="float32", max_num_batched_tokens=128, num_speculative_tokens=3) as engine:
        for messages in (ONE, SEVERAL):
            assert error_of(engine, moe.model, messages, prompt_logprobs=3)[1] < TOLERANCE
        out, _, drafts = engine.run(SEVERAL, max_tokens=12, seed=1, **HOT)
    assert len(drafts) > 2
    for last, (tokens, logits) in drafts.items():
        reply = out.token_ids[: last + 1 - len(prompt)]
        want = vision.draft_logits(moe.model, moe.head, prompt, pixels, reply, tokens.tolist())
        np.testing.assert_allclose(logits, want, atol=TOLERANCE, rtol=0)


@slow
def test_other_pixels_never_share_a_state(fresh, dense):
    nearly = WIDE.copy()
    nearly.putpixel((75, 69), (255, 0, 0))  # in its last row of tokens
    grey = [Image.new("RGB", size, "grey") for size in ((96, 64), (64, 96))]  # the same patches in another shape
    cases = [
        (WIDE, picture(150, 70, seed=1), None),
        (WIDE, nearly, None),
        (*grey, None),
        (WIDE, WIDE, {"max_pixels": 8000}),
    ]
    for first, second, bounds in cases:
        forget_prefixes(fresh)
        fresh.generate([user("What is ", first, " of?")], max_tokens=1)
        assert fresh.generate([user("What is ", first, " of?")], max_tokens=1).usage.cached_tokens > 96
        before = encoded(fresh)
        out, error = error_of(fresh, dense.model, [user("What is ", second, " of?")], tokens=2, bounds=bounds)
        assert error < TOLERANCE and out.usage.cached_tokens == 0 and encoded(fresh) == before + 1


@slow
@pytest.mark.parametrize("image", [WIDE, picture(88, 88), TALL], ids=["171", "121", "96"])
def test_a_second_turn_reuses_the_image_and_a_new_one_spoils_nothing(fresh, dense, image):
    """The question is so short that no whole block ends between the image and the end of its message."""
    first = [user(image, "?")]
    asked = fresh.generate(first, max_tokens=1).usage.prompt_tokens
    fresh.generate([user(SMALL)], max_tokens=1)
    second, before = [*first, {"role": "assistant", "content": "Noise. " * 10}, user("Sure?")], encoded(fresh)
    out, error = error_of(fresh, dense.model, second)
    assert error < TOLERANCE and out.usage.cached_tokens >= asked - 15 and encoded(fresh) == before

    third = [*second, {"role": "assistant", "content": "Yes."}, user("And this?", picture(60, 90))]
    later, error = error_of(fresh, dense.model, third)
    assert error < TOLERANCE and later.usage.cached_tokens > asked and encoded(fresh) == before + 1


@slow
def test_a_hit_may_end_before_an_image_or_inside_it(fresh, dense):
    system = {"role": "system", "content": "Be brief. " * 8}
    fresh.generate([system, user("Hello")], max_tokens=1)
    out, error = error_of(fresh, dense.model, [system, user(WIDE, "a" * 70)])
    assert error < TOLERANCE and out.usage.cached_tokens == 64

    for question in "bc":  # the first parts from the prompt above at 256, and the second resumes there
        fresh.generate([user(SMALL)], max_tokens=1)
        out, error = error_of(fresh, dense.model, [system, user(WIDE, question * 70)])
    assert error < TOLERANCE and 97 < out.usage.cached_tokens < 97 + 171


@slow
def test_images_share_steps_with_decoding_and_survive_preemption(plain, fresh):
    chats = [[user(picture(120, 100 + 8 * i, seed=i), "Go on", SMALL)] for i in range(3)]
    prompts = [chats[0], chats[1], prompt_of(40), chats[2]]
    sampling, kinds, before = {"max_tokens": 330, "seed": 3, **HOT}, set(), fresh.stats().preemptions

    def watch(scheduler):
        kinds.add(frozenset((bool(r.images), r.prefilled < r.prefill_end) for r in scheduler.running))

    with before_each_plan(fresh, watch):
        outs = fresh.generate(prompts, **sampling)
    assert fresh.stats().preemptions > before and frozenset({(True, True), (True, False)}) in kinds
    assert [out.token_ids for out in outs] == [plain.generate(prompt, **sampling).token_ids for prompt in prompts]
    assert_all_memory_is_back(fresh)


@slow
def test_beside_a_stream_a_slow_tower_runs_one_block_a_step_and_gives_the_same_answer(fresh, dense, monkeypatch):
    feed, runner, runs = fresh._loop.scheduler._images, fresh._loop.runner, []
    depth, transfer = feed.cost.depth, runner.transfer

    def record(each):
        if isinstance(each, EncodeImage):
            runs.append((fresh.stats().steps, (each.last or depth) - each.first))
        transfer(each)

    monkeypatch.setattr(feed, "cost", TowerCost(depth, lambda tokens: 0.9))
    monkeypatch.setattr(runner, "transfer", record)
    stream = submit(fresh, [1], **HOT, max_tokens=450)
    while not stream.updates:
        time.sleep(0.01)
    assert error_of(fresh, dense.model, SEVERAL)[1] < TOLERANCE
    stream.cancel()
    steps, blocks = zip(*runs, strict=True)
    assert depth > 1 and blocks == (1,) * 3 * depth and len(set(steps)) == len(steps)


@slow
def test_a_request_that_leaves_in_mid_image_harms_no_other(fresh, dense):
    request = build(fresh.builder, ONE, {})
    with before_each_plan(fresh, lambda s: [fresh._loop.cancel(r) for r in s.running if r.images is request.images]):
        fresh.client.enqueue(request, reply := Reply(), None)
        assert error_of(fresh, dense.model, SEVERAL)[1] < TOLERANCE
    assert not reply.tokens


@slow
def test_an_image_is_a_pil_image_bytes_a_path_or_a_data_url(plain, tmp_path):
    TALL.save(path := tmp_path / "a picture.png")
    parts = [{"type": "image", "image": each} for each in (TALL, path.read_bytes(), path)]
    parts += [{"type": "image", "path": path}, {"type": "image_url", "image_url": {"url": data_url(TALL)}}]
    outs = plain.generate([[{"role": "user", "content": [p]}] for p in parts], max_tokens=2, temperature=0, logprobs=0)
    assert len({repr(out.logprobs) for out in outs}) == 1
    assert [token.id for token in plain.stream([user(TALL)], max_tokens=2, temperature=0)] == outs[0].token_ids
    with pytest.raises(jgdn.RequestError, match=r"messages\[0\].content\[0\]: there is no file"):
        plain.generate([user(tmp_path / "absent.png")])


@slow
def test_fp8_weights_on_two_devices(tmp_path):
    """The reference has the same rounded weights, and the tower is left whole, as in Qwen's FP8 checkpoints."""
    model = vision.build(**BLOCK_SHAPE, rope_parameters=None)
    tensors = load_file(vision.save(model, tmp_path) / "model.safetensors")
    stored = quantize_tensors({name: tensor for name, tensor in tensors.items() if "visual" not in name})
    for name, parameter in model.named_parameters():
        if (scale := stored.get(f"{name}_scale_inv")) is not None:
            parameter.data = torch.tensor(stored[name].astype(np.float32) * expand_scale(scale, parameter.shape))
    save_file(tensors | stored, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": FP8_CONFIG}))
    with start(tmp_path, **PLAIN, tensor_parallel_size=2) as engine:
        assert engine._loop.runner.params["layers_0"]["mlp"]["down"].takes_fp8
        assert error_of(engine, model, ONE, tokens=1, prompt_logprobs=3)[1] < TOLERANCE


@slow
def test_without_its_tower_an_engine_takes_less_memory_and_says_why(plain, dense, tmp_path):
    with start(dense.folder, **PLAIN, language_model_only=True) as engine:
        runner = engine._loop.runner
        assert runner.tower is None and runner.cache.image_rows is None and runner.shapes.config.vision is None
        assert engine._memory.for_images == 0 < plain._memory.for_images
        with pytest.raises(jgdn.RequestError, match=r"content\[1\]: .*'image' is not supported.*language_model_only"):
            engine.generate(ONE)

    folder = shutil.copytree(dense.folder, tmp_path / "blind")
    tensors = load_file(folder / "model.safetensors")
    save_file({name: t for name, t in tensors.items() if "visual" not in name}, folder / "model.safetensors")
    with start(folder, **PLAIN) as engine, pytest.raises(jgdn.RequestError, match="tensors are missing"):
        engine.generate(ONE)


@slow
def test_a_step_with_an_image_has_longer_before_it_is_given_up(dense, monkeypatch):
    with start(dense.folder, **PLAIN, step_timeout=1) as engine:
        runner = engine._loop.runner
        encode = runner._encode
        monkeypatch.setattr(runner, "_encode", lambda order: (encode(order), time.sleep(2)))
        assert engine.generate(ONE, max_tokens=1).token_ids and encoded(engine) == 1
