"""New weights for a running engine, and sleep."""

import gc
import shutil

import jax
import numpy as np
import pytest

import jgdn
from jgdn.checkpoint import CheckpointError
from jgdn.checkpoint.huggingface import named_tensors
from jgdn.checkpoint.replacement import Replacement
from jgdn.pallas.weights import Weight
from tests.checkpoint.conftest import load
from tests.checkpoint.test_finite import spoil
from tests.checkpoints import BLOCK_SHAPE, write_checkpoint
from tests.engine.conftest import HOT, start, start_optimised
from tests.engine.driver import assert_all_memory_is_back, before_each_plan, prompt_of, submit
from tests.serve.process import eventually

PROMPT, SAMPLING = prompt_of(100), {"temperature": 1, "seed": 1, "max_tokens": 20, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture
def engine(crowded, tiny):
    yield crowded
    crowded.wake_up()
    crowded.update_weights(tiny)
    assert crowded.stats().compilations_after_ready == 0
    assert_all_memory_is_back(crowded)


def answer(engine):
    return engine.generate(PROMPT, **SAMPLING)


@pytest.mark.parametrize("kind", ["folder", "parameters", "names", "torch"])
def test_replies_are_then_transformers_on_the_new_weights(engine, other, kind):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    theirs, (model, params) = transformers.Qwen3_5ForCausalLM.from_pretrained(other), jgdn.load(other)
    sources = {
        "folder": other,
        "parameters": params,
        "names": named_tensors(model.config, params),
        "torch": theirs.state_dict(),
    }
    before = answer(engine)
    if kind == "torch":
        with pytest.raises(CheckpointError, match=r"model\.norm\.weight has values that are not finite"):
            engine.update_weights(sources[kind] | {"model.norm.weight": torch.tensor([1] * 47 + [torch.nan])})
    engine.update_weights(sources[kind])
    jax.tree.map(lambda x: x.delete(), params)  # as a trainer's next step does
    after = answer(engine)
    assert after.usage.cached_tokens == 0 and after.token_ids != before.token_ids
    scores = theirs(input_ids=torch.tensor([PROMPT + after.token_ids])).logits[0, 99:-1].detach().log_softmax(1)
    np.testing.assert_allclose(
        [entry.logprob for entry in after.logprobs], scores[range(20), after.token_ids], atol=1e-4
    )


def test_an_iterator_may_reuse_its_buffer_and_parts_add_up_to_the_whole(engine, other, tiny):
    model, params = jgdn.load(other)
    names, buffer = named_tensors(model.config, params), np.empty(2**16, np.float32)

    def pairs(is_wanted):
        for name in filter(is_wanted, names):
            (view := buffer[: names[name].size].reshape(names[name].shape))[...] = names[name]
            yield name, view

    before = answer(engine).logprobs
    engine.update_weights(pairs(bool))
    whole = answer(engine).logprobs
    engine.update_weights(tiny)
    for source, words in [({}, "none of"), (pairs(lambda name: "3.self_attn.q_proj" in name), "missing.*k_proj")]:
        with pytest.raises(CheckpointError, match=words):
            engine.update_weights(source, partial=True)
    engine.update_weights(pairs(lambda name: "layers.2." not in name), partial=True)
    assert answer(engine).logprobs not in (before, whole)
    engine.update_weights({"layers_2": params["layers_2"]}, partial=True)
    assert answer(engine).logprobs == whole != before


def test_the_drafter_is_renewed_too(engine, other):
    def drafter(engine):
        return jax.tree.map(np.asarray, (engine._loop.runner.draft_weights, engine._loop.runner.params["mtp"]))

    engine.update_weights(other)
    with start_optimised(other, max_num_seqs=1) as fresh:
        jax.tree.map(np.testing.assert_array_equal, drafter(engine), drafter(fresh))


def test_a_refused_source_leaves_the_old_weights_whole(engine, other, tmp_path):
    (model, params), before = jgdn.load(other), answer(engine)
    names, last = named_tensors(model.config, params), "model.layers.3.mlp.down_proj.weight"
    cut = shutil.copytree(other, tmp_path / "cut")
    (cut / "model.safetensors").write_bytes((other / "model.safetensors").read_bytes()[:-9])
    spoil(spoilt := shutil.copytree(other, tmp_path / "spoilt"), "mtp.norm.weight")
    (gone := params["norm"] + 1).delete()
    for source, words in [
        (params | {"norm": params["norm"][1:]}, r"norm is \[47\], not \[48\]"),
        ({name: value for name, value in params.items() if name != "layers_3"}, "layers_3.attention.k_norm is missing"),
        (params | {"extra": params["norm"]}, "extra is left over"),
        (params | {"norm": gone}, "donated"),
        (names | {last: names[last].T}, "misshapen.*layers.3.mlp.down_proj"),
        (names | {last: names[last].astype(int)}, "down_proj.weight is int64"),
        (params | {"norm": params["norm"].at[3].set(np.nan)}, "norm has values that are not finite"),
        (names | {last: np.full_like(names[last], -np.inf)}, "down_proj.weight has values that are not finite"),
        (spoilt, "mtp.norm.weight in .* not finite"),
        ({}, "missing tensors"),
        ([1], "a folder, a tree"),
        (cut, "cut off"),
        (write_checkpoint(tmp_path / "eps", rms_norm_eps=0.1), "rms_norm_eps 0.1"),
    ]:
        with pytest.raises(CheckpointError, match=words):
            engine.update_weights(source)
    assert (again := answer(engine)).token_ids == before.token_ids and again.usage.cached_tokens


def test_an_update_that_fails_part_way_serves_nothing_until_another_succeeds(engine, other, monkeypatch):
    made = Replacement.made
    with monkeypatch.context() as patch:
        patch.setattr(
            Replacement, "made", lambda new, p, mesh: 1 / 0 if p.path[0] == "layers_2" else made(new, p, mesh)
        )
        with pytest.raises(ZeroDivisionError):
            engine.update_weights(other)
    with pytest.raises(jgdn.EngineError, match="failed part way"):
        answer(engine)
    engine.update_weights(other)
    assert len(answer(engine).token_ids) == 20


def test_running_requests_end_on_the_old_weights_and_later_ones_wait_for_the_new(engine, other, solo):
    long, sent = HOT | {"seed": 2, "max_tokens": 300}, []

    def once_the_update_waits(scheduler):
        if scheduler.waiting and not sent:
            eventually(lambda: engine._loop._backlog or not engine._loop._commands.empty())
            sent.extend(submit(engine, PROMPT, **SAMPLING) for _ in range(2))
            sent[1].cancel()

    with before_each_plan(engine, once_the_update_waits):
        early = submit(engine, [5], **long)
        engine.update_weights(other)
    assert early.ended.is_set() and early.ids == solo.generate([5], **long).token_ids
    assert sent[0].wait().ids == answer(engine).token_ids != answer(solo).token_ids and not sent[1].updates


def test_sleep_frees_the_device_and_waking_gives_the_same_replies(engine, other):
    def on_device():
        gc.collect()
        return sum(x.nbytes for x in jax.live_arrays() if x.sharding.memory_kind != "pinned_host")

    before, awake, sizes = answer(engine), on_device(), engine._memory
    engine.sleep()
    engine.sleep()
    assert awake - on_device() >= sizes.weights + sizes.pages * sizes.page_size + sizes.slots * sizes.slot_size
    for call in (lambda: answer(engine), lambda: engine.update_weights(other)):
        with pytest.raises(jgdn.EngineError, match="asleep"):
            call()
    engine.wake_up()
    after = answer(engine)
    assert (after.token_ids, after.usage.steps, after.usage.cached_tokens) == (before.token_ids, before.usage.steps, 0)


def test_reset_prefix_cache(engine):
    assert [answer(engine).usage.cached_tokens for _ in range(2)][1] == 64
    engine.reset_prefix_cache()
    assert answer(engine).usage.cached_tokens == 0


@pytest.mark.parametrize(("quantization", "devices"), [("fp8", 1), ("int4", 1), ("int4", 2)])
def test_quantised_copies_and_shares_are_made_anew(tmp_path, quantization, devices):
    shape = {"moe": True, "num_hidden_layers": 2, "full_attention_interval": 2, "num_experts": 2, **BLOCK_SHAPE}
    old, new = (write_checkpoint(tmp_path / str(seed), seed=seed, **shape) for seed in range(2))
    with start(old, quantization=quantization, tensor_parallel_size=devices, max_num_seqs=1) as engine:
        engine.update_weights(jgdn.load(new)[1])
        got, want = engine._loop.runner.params, load(new, quantization=quantization, devices=devices)
    assert isinstance(got["layers_0"]["moe"]["down"], Weight)
    assert jax.tree.map(lambda x: x.sharding, got) == jax.tree.map(lambda x: x.sharding, want)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(np.float32(a), np.float32(b), rtol=1e-6), got, want)
