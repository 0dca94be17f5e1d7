"""LoRA adapters, against the real PEFT."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jgdn
from jgdn.checkpoint import CheckpointError
from jgdn.checkpoint.adapter import CONFIG, WEIGHTS
from jgdn.pallas.grouped import Grouped
from jgdn.pallas.linear import project
from jgdn.pallas.weights import BlockFP8, Dense, LowRank, typed
from tests.checkpoints import BLOCK_SHAPE, TWO_LAYERS, write_checkpoint

IDS = np.random.default_rng(0).integers(0, 256, (1, 20))
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def trained(adapter):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: rng.normal(0, 0.08, x.shape).astype(np.float32), adapter)


def logits(model, params):
    return np.asarray(jax.jit(model.apply)({"params": params}, IDS)[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "ours", "theirs"),
    [
        (
            "qwen3_5",
            "all-linear",
            {"use_rslora": True, "rank_pattern": {"[qv]_proj": 2}, "alpha_pattern": {r"layers\.1\..*z": 3}},
        ),
        ("qwen3_5_moe_text", ["all-linear", *EXPERTS], {"target_parameters": [*EXPERTS, "gate.weight"]}),
        ("qwen3_5_moe_text", ["layers.3.self_attn.k_proj", EXPERTS[0]], {"target_parameters": EXPERTS[1:]}),
        ("qwen3_next", "all-linear", {}),
        ("qwen4_moe_text", "all-linear", {}),
    ],
    ids=["multimodal", "experts", "one of the experts' matrices", "Qwen3-Next", "Qwen4"],
)
def test_peft_loads_ours_and_we_load_its_with_equal_logits(tmp_path, model_type, ours, theirs):
    peft, torch = pytest.importorskip("peft"), pytest.importorskip("torch")
    from tests import qwen4, torch_reference

    build = qwen4.build if "qwen4" in model_type else torch_reference.build
    base = torch_reference.save(build(model_type), tmp_path / "base")
    model, params = jgdn.load(base)
    unadapted = torch_reference.logits(build(model_type), IDS[0].tolist())

    def check(adapter, reference):
        want = torch_reference.logits(reference.eval().requires_grad_(False), IDS[0].tolist())
        assert np.abs(want - unadapted).max() > 0.1
        np.testing.assert_allclose(logits(model, adapter.apply(params)), want, atol=1e-3)
        return want

    adapter = trained(jgdn.Adapter.new(base, r=4, lora_alpha=6, target_modules=ours))
    reference = peft.PeftModel.from_pretrained(build(model_type), adapter.save(tmp_path / "ours"))
    assert peft.get_peft_model_state_dict(reference).keys() == load_file(tmp_path / "ours" / WEIGHTS).keys()
    want = check(adapter, reference)
    merged = type(reference.get_base_model()).from_pretrained(
        jgdn.save(adapter.apply(params), tmp_path / "m", base=base)
    )
    np.testing.assert_allclose(torch_reference.logits(merged.requires_grad_(False), IDS[0].tolist()), want, atol=1e-3)

    settings = peft.LoraConfig(r=3, lora_alpha=5, target_modules="all-linear", **theirs)
    reference, generator = peft.get_peft_model(build(model_type), settings), torch.manual_seed(0)
    for name, parameter in reference.named_parameters():
        if "lora_B" in name and "visual" not in name:
            parameter.data.normal_(0, 0.08, generator=generator)
    reference.save_pretrained(tmp_path / "theirs")
    check(jgdn.Adapter.load(tmp_path / "theirs", base=base), reference)


@pytest.mark.slow
@pytest.mark.parametrize(("quantization", "held"), [("fp8", BlockFP8), ("int4", Grouped)])
def test_gradients_over_a_quantised_base_are_those_over_its_values(tmp_path, quantization, held):
    base = write_checkpoint(tmp_path, moe=True, mtp=False, **BLOCK_SHAPE, **TWO_LAYERS)
    model, params = jgdn.load(base, quantization=quantization)
    assert isinstance(params["layers_0"]["moe"]["down"], held)
    dense = jax.tree.map(lambda w: typed(w).dense("float32"), params, is_leaf=lambda w: isinstance(w, held))

    @jax.jit
    @jax.grad
    def gradients(adapter, params):
        return model.apply({"params": adapter.apply(params)}, IDS, method="logprobs").sum()

    adapter = trained(jgdn.Adapter.new(base, r=2, lora_alpha=1, target_modules=["all-linear", *EXPERTS]))
    for got, want in zip(*(jax.tree.leaves(gradients(adapter, each)) for each in (params, dense)), strict=True):
        assert np.linalg.norm(got - want) < 1e-3 * np.linalg.norm(want)


def test_an_update_too_small_for_a_bfloat16_weight_is_not_lost():
    x, weight = jax.numpy.array([[1, -1]], "bfloat16"), Dense(jax.numpy.ones((1, 2), "bfloat16"))
    assert project(x, LowRank(weight, np.float32([[1, 0]]), np.float32([[2**-12]]))) == 2**-12


def test_a_new_adapter_changes_nothing_and_comes_back_as_it_was_saved(original, tmp_path):
    params, adapter = jgdn.load(original)[1], jgdn.Adapter.new(original, target_modules=["v_proj", "in_proj_a"])
    assert sorted(adapter.factors) == [
        *(f"layers.{i}.linear_attn.in_proj_a" for i in range(3)),
        "layers.3.self_attn.v_proj",
    ]
    assert all(np.any(a) and not np.any(b) for a, b in adapter.factors.values())
    loaded = jgdn.Adapter.load(trained(adapter).save(tmp_path / "adapter"), base=original)
    jax.tree.map(np.testing.assert_array_equal, loaded.apply(params), trained(adapter).apply(params))
    with pytest.raises(ValueError, match=r"'w_proj', which this model lacks.*o_proj"):
        jgdn.Adapter.new(original, target_modules=["v_proj", "w_proj"])
    with pytest.raises(ValueError, match="r is 0"):
        jgdn.Adapter.new(original, r=0)
    with pytest.raises(ValueError, match="not the adapter's base's"):
        adapter.apply(jgdn.load("demo")[1])


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"use_dora": True}, [], "use_dora is true"),
        ({"init_lora_weights": "pissa"}, [], "init_lora_weights"),
        ({"r": 8}, [], r"v_proj\.lora_A\.weight.*a rank of 8"),
        ({}, ["lm_head.weight"], r"lm_head\.weight"),
        ({}, ["model.layers.3.self_attn.q_proj.lora_A.weight"], r"q_proj\.lora_A"),
        ({}, [f"model.layers.9.mlp.up_proj.lora_{x}.weight" for x in "AB"], r"layers\.9\.mlp\.up_proj"),
        ({}, [f"model.layers.3.self_attn.v_proj.lora_{x}.weight" for x in "AB"], r"layers\.3\.self_attn\.v_proj"),
        ({}, [f"model.visual.blocks.0.attn.qkv.lora_{x}.weight" for x in "AB"], r"visual\.blocks\.0\.attn\.qkv"),
        ({}, [f"model.embed_tokens.lora_embedding_{x}" for x in "AB"], r"embed_tokens\.lora_embedding_A"),
    ],
)
def test_an_adapter_that_cannot_be_applied_whole_is_refused_by_name(original, tmp_path, settings, tensors, message):
    folder = jgdn.Adapter.new(original, target_modules="v_proj").save(tmp_path / "adapter")
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | settings))
    added = {f"base_model.model.{name}": np.ones((16, 16), np.float32) for name in tensors}
    save_file(load_file(folder / WEIGHTS) | added, folder / WEIGHTS)
    with pytest.raises(CheckpointError, match=message):
        jgdn.Adapter.load(folder, base=original)
