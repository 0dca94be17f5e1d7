"""Serving LoRA adapters: many in one batch, against the real PEFT and against the model that training runs."""

import jax
import numpy as np
import pytest

import jgdn
from jgdn.checkpoint import CheckpointError
from jgdn.common.transfers import WriteAdapter
from jgdn.errors import RequestError
from tests.checkpoints import BLOCK_SHAPE, TWO_LAYERS, write_checkpoint
from tests.engine.conftest import HOT, start
from tests.engine.driver import prompt_of

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
SCORED = HOT | {"max_tokens": 12, "seed": 1, "logprobs": 0}


def write_adapter(folder, base, seed, **settings):
    rng, new = np.random.default_rng(seed), jgdn.Adapter.new(base, **{"r": 4, "lora_alpha": 4, **settings})
    return jax.tree.map(lambda x: rng.normal(0, 0.08, x.shape).astype(np.float32), new).save(folder)


def mixed(engine, names, length=70, **sampling):
    """One prompt's reply under each of these adapters, all asked for at once."""
    return engine.generate([prompt_of(length)] * len(names), [{"lora_request": n} for n in names], **SCORED | sampling)


def scores(reply):
    return [each.logprob for each in reply.logprobs]


def watch(engine, monkeypatch):
    """Notes the adapters that share each step, and each one that is written to the device."""
    scheduler, steps, writes = engine._loop.scheduler, [], []

    def plan(plan=scheduler.plan):
        if step := plan():
            steps.append({request.adapter for request in step.requests})
            writes.extend(each for each in step.transfers if isinstance(each, WriteAdapter))
        return step

    monkeypatch.setattr(scheduler, "plan", plan)
    return steps, writes


class Trained:
    """What the model that training runs says of a reply."""

    def __init__(self, base, **options):
        self.base, (model, self.params) = base, jgdn.load(base, **options)
        self.score = jax.jit(lambda params, ids: model.apply({"params": params}, ids, method="logprobs"))

    def check(self, reply, folder, length=70):
        params = jgdn.Adapter.load(folder, base=self.base).apply(self.params) if folder else self.params
        want = self.score(params, np.array([[*prompt_of(length), *reply.token_ids]]))[0, length - 1 :]
        np.testing.assert_allclose(scores(reply), want, atol=1e-3)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    base = write_checkpoint(root / "base", **TWO_LAYERS)
    some = {"target_modules": ["v_proj", "in_proj_a", "up_proj"], "r": 16}
    return base, {name: write_adapter(root / name, base, i, **(some if i == 1 else {})) for i, name in enumerate("abc")}


@pytest.fixture(scope="module")
def engine(folders):
    options = {"max_loras": 2, "max_num_seqs": 4, "num_gpu_blocks_override": 24, "kv_offloading_size": 0.01}
    with start(folders[0], lora_modules=folders[1], **options) as engine:
        yield engine


@pytest.mark.slow
def test_more_adapters_than_slots_take_turns_beside_the_base_with_trees_of_drafts(engine, folders, monkeypatch):
    (steps, writes), names, trained = watch(engine, monkeypatch), ["a", None, "b", "c", "a"], Trained(folders[0])
    assert all(bucket.is_tree for bucket in engine._loop.scheduler.buckets)
    replies = mixed(engine, names)
    for name, reply in zip(names, replies, strict=True):
        trained.check(reply, folders[1].get(name))
    assert min(np.abs(np.subtract(scores(replies[1]), scores(each))).max() for each in replies[2:]) > 0.05
    assert max(map(len, steps)) == 3 and max(len(step - {None}) for step in steps) == 2 and len(writes) >= 3
    assert all(reply.usage.accepted_drafts for reply in replies)


@pytest.mark.slow
def test_the_prefix_cache_keeps_adapters_apart_on_the_device_and_on_the_host(engine, monkeypatch):
    engine.reset_prefix_cache()
    names, cache = [None, "a", "b"], engine._loop.scheduler.cache
    first = [mixed(engine, [name], 150)[0] for name in names]
    assert [reply.usage.cached_tokens for reply in first] == [0, 0, 0]
    engine.generate(prompt_of(1300)[::-1], max_tokens=1)
    assert cache._on_host
    for name, old in zip(names, first, strict=True):
        new = mixed(engine, [name], 150)[0]
        assert new.usage.cached_tokens > 100
        np.testing.assert_allclose(scores(new), scores(old), atol=1e-4)


@pytest.mark.slow
def test_one_is_loaded_replaced_and_unloaded_with_nothing_compiled(engine, folders):
    a, b = (scores(mixed(engine, [name])[0]) for name in "ab")
    compiled = engine.stats().compilations_after_ready, set(engine._loop.runner._compiled)
    engine.load_lora_adapter("new", folders[1]["a"])
    np.testing.assert_allclose(scores(mixed(engine, ["new"])[0]), a, atol=1e-4)
    with pytest.raises(RequestError, match="loaded already"):
        engine.load_lora_adapter("new", folders[1]["b"])
    engine.load_lora_adapter("new", folders[1]["b"], load_inplace=True)
    stream = engine.stream(prompt_of(70), lora_request="new", **SCORED)
    engine.unload_lora_adapter("new")
    np.testing.assert_allclose([token.logprobs.logprob for token in stream], b, atol=1e-4)
    assert (engine.stats().compilations_after_ready, set(engine._loop.runner._compiled)) == compiled
    with pytest.raises(RequestError, match=r"lora_request must be the name of a loaded adapter \(a, b, c\)"):
        mixed(engine, ["new"])


@pytest.mark.slow
def test_adapters_outlast_sleep_and_new_weights(engine, folders, tmp_path):
    mixed(engine, ["a"])
    engine.sleep()
    engine.wake_up()
    engine.update_weights(other := write_checkpoint(tmp_path, seed=5, **TWO_LAYERS))
    Trained(other).check(mixed(engine, ["a"])[0], folders[1]["a"])
    engine.update_weights(folders[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "more"),
    [
        ("qwen3_next", {"use_rslora": True, "rank_pattern": {"[qv]_proj": 2}}),
        ("qwen3_5_moe_text", {"target_parameters": [*EXPERTS, "gate.weight"]}),
    ],
    ids=["fused projections and shared experts", "routed experts and routers"],
)
def test_a_batch_of_pefts_adapters_and_the_base_has_pefts_logits(tmp_path, model_type, more, monkeypatch):
    peft, torch = pytest.importorskip("peft"), pytest.importorskip("torch")
    from tests import torch_reference

    references = {None: torch_reference.build(model_type)}
    base = torch_reference.save(references[None], tmp_path / "base", torch_reference.MTPHead(references[None]))
    for seed, (name, settings) in enumerate({"x": more, "y": {"target_modules": ["k_proj", "down_proj"]}}.items()):
        config = peft.LoraConfig(**{"r": 3 + seed, "lora_alpha": 5, "target_modules": "all-linear", **settings})
        references[name] = model = peft.get_peft_model(torch_reference.build(model_type), config)
        for key, parameter in model.named_parameters():
            if "lora_B" in key:
                parameter.data.normal_(0, 0.08, generator=torch.manual_seed(seed + parameter.numel()))
        model.eval().requires_grad_(False).save_pretrained(tmp_path / name)
    options = {"max_num_seqs": 3, "max_logprobs": -1, "num_speculative_tokens": 2, "max_num_batched_tokens": 256}
    with start(base, lora_modules={name: tmp_path / name for name in "xy"}, **options) as engine:
        steps, _ = watch(engine, monkeypatch)
        replies = mixed(engine, list(references), 20, logprobs=-1)
    assert max(map(len, steps)) == 3
    for (name, model), reply in zip(references.items(), replies, strict=True):
        ids = [*prompt_of(20), *reply.token_ids[:-1]]
        want, plain = (jax.nn.log_softmax(torch_reference.logits(m, ids)[19:]) for m in (model, references[None]))
        np.testing.assert_allclose([[p for _, p in sorted(each.top)] for each in reply.logprobs], want, atol=1e-3)
        assert name is None or np.abs(want - plain).max() > 0.1


@pytest.mark.slow
@pytest.mark.parametrize(("quantization", "moe"), [("fp8", True), ("int4", False)])
def test_over_a_quantised_base_on_two_devices(tmp_path, quantization, moe):
    base = write_checkpoint(tmp_path / "base", moe=moe, mtp=False, **BLOCK_SHAPE, **TWO_LAYERS)
    folder = write_adapter(tmp_path / "a", base, 0, target_modules=["all-linear", *EXPERTS * moe])
    options = {"quantization": quantization, "tensor_parallel_size": 2, "max_num_seqs": 1}
    with start(base, lora_modules={"a": folder}, enable_prefix_caching=False, **options) as engine:
        Trained(base, quantization=quantization).check(mixed(engine, ["a"])[0], folder)


@pytest.mark.slow
def test_under_deterministic_its_bits_depend_on_no_other_adapter_and_on_no_slot(tmp_path):
    base = write_checkpoint(tmp_path / "base", moe=True, mtp=False, **TWO_LAYERS)
    targets = {"target_modules": ["all-linear", *EXPERTS]}
    modules = {name: write_adapter(tmp_path / name, base, seed, **targets) for seed, name in enumerate("ab")}
    options = {"deterministic": True, "max_num_seqs": 3, "enable_prefix_caching": False}
    with start(base, lora_modules=modules, **options) as engine:
        alone = mixed(engine, ["a"], 20)[0]
        engine.load_lora_adapter("again", modules["a"])
        assert scores(mixed(engine, ["b", None, "again"], 20)[2]) == scores(alone)
    Trained(base).check(alone, modules["a"], 20)


def test_an_adapter_that_does_not_fit_is_refused_by_name(engine, folders, solo, tmp_path):
    base, adapters = folders
    with pytest.raises(CheckpointError, match=r"rank 17 in layers\.1\.self_attn\.q_proj, and max_lora_rank is 16"):
        engine.load_lora_adapter("x", write_adapter(tmp_path / "x", base, 0, r=17, target_modules="q_proj"))
    with pytest.raises(CheckpointError, match=r"keeps no room for.*layers\.0\.linear_attn\.in_proj_a"):
        start(base, lora_modules={"b": adapters["b"]}, lora_target_modules=["v_proj", "up_proj"])
    with pytest.raises(CheckpointError, match=r"adapter_config\.json"):
        engine.load_lora_adapter("x", tmp_path)
    with pytest.raises(RequestError, match="enable_lora"):
        solo.load_lora_adapter("a", adapters["a"])
    assert list(engine.builder.adapters) == ["a", "b", "c"]


def test_their_memory_is_planned_with_the_weights(engine):
    held = engine._loop.runner.params, engine._loop.runner.draft_weights
    assert engine._memory.weights == sum(leaf.nbytes for leaf in jax.tree.leaves(held))
    assert held[0]["layers_1"]["attention"]["qkv"].updates.a.shape == (3 * 64, 48)
