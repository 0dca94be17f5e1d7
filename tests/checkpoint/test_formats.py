"""Checkpoints written by each format's own library, against transformers on the weights that it unpacks."""

import json
import shutil
from functools import cache

import jax
import numpy as np
import pytest

import jgdn
from jgdn.checkpoint import CheckpointError, open_checkpoint, stream
from jgdn.checkpoint.convert import convert
from jgdn.model.transformer import Transformer
from jgdn.pallas.grouped import Grouped
from jgdn.pallas.weights import BlockFP8, Weight
from tests.checkpoint.conftest import assert_same, load
from tests.checkpoint.test_finite import spoil
from tests.checkpoints import BLOCK_SHAPE, PREFIX, write_checkpoint
from tests.engine.conftest import HOT, start

pytestmark = pytest.mark.slow
SHAPE = {**BLOCK_SHAPE, "hidden_size": 256, "num_hidden_layers": 2, "full_attention_interval": 2, "num_experts": 3}
IDS = np.random.default_rng(0).integers(0, 512, (1, 20))
GPTQ, CT, MODELOPT = ({"quant_method": name} for name in ("gptq", "compressed-tensors", "modelopt"))
PACKED, FLOAT, INT = (f"{kind}QuantizationCompressor" for kind in ("Packed", "Float", "Int"))
GROUPS, FP8 = {"strategy": "group", "group_size": 32}, {"num_bits": 8, "type": "float"}

# name: (its config, its writer given the module of writers, what the device then holds)
FORMATS = {
    "gptq": (GPTQ, lambda q: q.gptq(), "int4 128"),
    "gptq, asymmetric": (GPTQ, lambda q: q.gptq(group=64, symmetric=False), "int4 64 zeros"),
    "gptq, 8 bits by row": (GPTQ | {"bits": 8}, lambda q: q.gptq(8, group=-1), "int8 128"),
    "gptq, activation order": (GPTQ, lambda q: q.gptq(group=32, symmetric=False, shuffled=True), "int4 32 zeros order"),
    "gptq, symmetric with true zeros": (GPTQ | {"sym": True}, lambda q: q.gptq(true_zeros=True), "int4 128"),
    "gptq v2": (GPTQ | {"checkpoint_format": "gptq_v2"}, lambda q: q.gptq(true_zeros=True), "int4 128"),
    "auto-round": (
        {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"},
        lambda q: q.gptq(),
        "int4 128",
    ),
    "auto-round, true zeros": (
        {"quant_method": "auto-round", "packing_format": "auto_round"},
        lambda q: q.gptq(symmetric=False, true_zeros=True),
        "int4 128 zeros",
    ),
    "awq": ({"quant_method": "awq", "version": "gemm"}, lambda q: q.awq(), "int4 128 zeros"),
    "ct int4": (CT, lambda q: q.compressed(PACKED, num_bits=4, **GROUPS), "int4 32"),
    "ct int4, asymmetric": (CT, lambda q: q.compressed(PACKED, num_bits=4, symmetric=False, **GROUPS), "int4 32 zeros"),
    "ct int8, packed": (CT, lambda q: q.compressed(PACKED, num_bits=8, strategy="channel"), "int8 128"),
    "ct int8, asymmetric": (CT, lambda q: q.compressed(INT, symmetric=False, strategy="channel"), "int8 128 zeros"),
    "ct fp8 by row": (CT, lambda q: q.compressed(FLOAT, **FP8, strategy="channel"), "e4m3 128"),
    "ct fp8 by tensor": (CT, lambda q: q.compressed(FLOAT, **FP8, strategy="tensor"), "e4m3 128"),
    "ct fp8 by block": (
        CT,
        lambda q: q.compressed(FLOAT, **FP8, strategy="block", block_structure=[128, 128]),
        "block",
    ),
    "ct nvfp4": (
        CT,
        lambda q: q.compressed(
            "NVFP4PackedCompressor",
            **{"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16},
            scale_dtype=q.torch.float8_e4m3fn,
        ),
        "e2m1 16 factor",
    ),
    "modelopt nvfp4": (MODELOPT | {"quant_algo": "NVFP4"}, lambda q: q.modelopt_nvfp4, "e2m1 16 factor"),
    "modelopt fp8": (MODELOPT | {"quant_algo": "FP8"}, lambda q: q.modelopt_fp8, "e4m3 128"),
    "modelopt w8a16": (MODELOPT | {"quant_algo": "W8A16_FP8"}, lambda q: q.modelopt_fp8, "e4m3 128"),
    "modelopt, named modelopt_fp4": (
        {"quant_method": "modelopt_fp4", "quantization": {"quant_algo": "nvfp4"}},
        lambda q: q.modelopt_nvfp4,
        "e2m1 16 factor",
    ),
    "modelopt fp8 by block": ({"quant_algo": "fp8_pb_wo"}, lambda q: q.modelopt_fp8_blocks, "block"),
    "modelopt int8": (MODELOPT | {"quant_algo": "INT8_PB_WO"}, lambda q: q.modelopt_int8_groups, "int8 64"),
    "modelopt mxfp8": (MODELOPT | {"quant_algo": "MXFP8"}, lambda q: q.modelopt_mxfp8, "e4m3 32"),
    "fp8 by tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, lambda q: q.modelopt_fp8, "e4m3 128"),
    "fp8 by tensor, as transformers names it": (
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        lambda q: q.renamed(q.modelopt_fp8, weight_scale="weight_scale_inv", input_scale="activation_scale"),
        "e4m3 128",
    ),
}


@pytest.fixture(scope="module")
def q():
    return pytest.importorskip("tests.checkpoint.quantisers")


def held(weight):
    if not isinstance(weight, Grouped):
        return "block" if isinstance(weight, BlockFP8) else "dense"
    extras = [name for name in ("zeros", "factor", "order") if getattr(weight, name) is not None]
    return " ".join([weight.code.name, str(weight.group), *extras])


_widen = jax.jit(lambda weight: weight.dense(np.float32))


def on_device(params, rank=0):
    return jax.tree.map(lambda x: np.asarray(x.addressable_data(rank)), params)


def assert_stands_for(params, twin):
    wide = jax.tree.map(
        lambda w: _widen(w) if isinstance(w, Weight) else w, params, is_leaf=lambda w: isinstance(w, Weight)
    )
    jax.tree.map(lambda got, want: np.testing.assert_allclose(got, want, rtol=1e-6), wide, twin)


def pair(q, tmp_path, declared, writer_of, **shape):
    """A quantised checkpoint and its dequantised twin."""
    twin = write_checkpoint(tmp_path / "twin", **{**SHAPE, **({} if shape.get("moe") else {"num_experts": 0}), **shape})
    folder = shutil.copytree(twin, tmp_path / "model")
    q.save_file(q.quantise(folder, declared, writer_of), twin / "model.safetensors")
    return folder, twin


def large(write):
    """As most checkpoints are: all but the embedding, the head and the delta rule's gates."""
    return lambda name: None if name.endswith(("embed_tokens", "lm_head", "proj_a", "proj_b")) else write


@cache
def _apply(config):
    return jax.jit(Transformer(config).apply)


def assert_logits_match_transformers(q, folder, twin, params):
    import transformers

    config = open_checkpoint(folder).config
    kind = transformers.Qwen3_5MoeForCausalLM if config.num_experts else transformers.Qwen3_5ForCausalLM
    want = kind.from_pretrained(twin)(input_ids=q.torch.tensor(IDS), use_cache=False).logits.detach().numpy()
    np.testing.assert_allclose(_apply(config)({"params": params}, IDS), want, atol=1e-4)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_transformers_logits_and_stays_packed(q, tmp_path, name):
    declared, writer, kept = FORMATS[name]
    folder, twin = pair(q, tmp_path, declared, large(writer(q)))
    params = load(folder)
    for layer, mixer, first in [("layers_0", "delta", "qkvz"), ("layers_1", "attention", "qkv")]:
        weights = params[layer][mixer][first], params[layer][mixer]["out"], *params[layer]["mlp"].values()
        assert set(map(held, weights)) == {kept}
    assert held(params["mtp"]["layer"]["attention"]["qkv"]) == kept
    assert_logits_match_transformers(q, folder, twin, on_device(params))


@pytest.mark.parametrize("name", ["gptq, activation order", "awq", "ct int4, asymmetric", "modelopt nvfp4"])
def test_experts_slabs_devices_and_conversion_keep_the_values(q, tmp_path, monkeypatch, name):
    declared, writer, kept = FORMATS[name]
    folder, twin = pair(q, tmp_path, declared, large(writer(q)), moe=True)
    monkeypatch.setattr(stream, "SLAB_VALUES", 256 * 256)
    params = load(folder)
    assert held(params["layers_0"]["moe"]["down"]) == kept
    assert_logits_match_transformers(q, folder, twin, on_device(params))
    assert_stands_for(on_device(params), on_device(load(twin)))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), jgdn.load(folder)[1], load(twin))

    converted = convert(folder, tmp_path / "converted")
    assert json.loads((converted / "jgdn.json").read_text())["format_version"] == 2
    assert_same(load(converted), params)
    if "order" in kept:
        with pytest.raises(CheckpointError, match=r"activation order.*tensor_parallel_size 1"):
            load(folder, devices=2)
        return
    shared = load(folder, devices=2)
    assert_stands_for(on_device(shared, 1), on_device(load(twin, devices=2), 1))
    assert_same(load(converted, devices=2), shared)


@pytest.mark.parametrize("name", ["ct int4, asymmetric", "ct nvfp4"])
@pytest.mark.parametrize("fused", [False, True])
def test_stacked_experts(q, tmp_path, name, fused):
    from compressed_tensors.entrypoints.convert.converters.moe_expert_packer import MoEExpertPacker

    declared, writer, _ = FORMATS[name]
    folder, _ = pair(q, tmp_path, declared, large(writer(q)), moe=True)
    want, file = load(folder), folder / "model.safetensors"
    stacked = MoEExpertPacker.from_pretrained(folder, fuse_gate_up=fused).process(q.load_file(file))
    assert f"{PREFIX}layers.0.mlp.experts.{'gate_up' if fused else 'gate'}_proj.weight_packed" in stacked
    q.save_file(stacked, file)
    assert_same(load(folder), want)


@pytest.mark.parametrize("name", ["gptq, asymmetric", "ct fp8 by row", "modelopt nvfp4"])
def test_a_quantised_vision_tower_loads_and_converts(q, tmp_path, monkeypatch, name):
    from tests import vision

    declared, writer, _ = FORMATS[name]
    monkeypatch.setattr(vision, "_VISION", vision._VISION | {"hidden_size": 64, "intermediate_size": 128})
    twin = vision.save(vision.build(hidden_size=64), tmp_path / "twin")
    folder = shutil.copytree(twin, tmp_path / "model")
    tensors = q.quantise(folder, declared, lambda name: writer(q) if "visual" in name else None)
    q.save_file(tensors, twin / "model.safetensors")
    assert "model.visual.blocks.1.attn.qkv." + ("scales" if "gptq" in name else "weight_scale") in q.load_file(
        folder / "model.safetensors"
    )
    got, want = jgdn.load(folder)[1], jgdn.load(twin)[1]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), got["visual"], want["visual"])
    assert_same(jgdn.load(convert(folder, tmp_path / "converted"))[1], got)


def test_a_global_scale_of_zero_is_refused(q, tmp_path):
    folder, _ = pair(q, tmp_path, CT, large(FORMATS["ct nvfp4"][1](q)))
    spoil(folder, name := f"{PREFIX}layers.0.mlp.up_proj.weight_global_scale", 0)
    with pytest.raises(CheckpointError, match=f"{name} in .* not finite"):
        load(folder)


def test_parts_that_cannot_be_fused_are_widened_with_a_warning(q, tmp_path, caplog):
    others = {"k_proj": None, "in_proj_z": q.gptq(8), "up_proj": q.gptq(group=32, symmetric=False)}
    folder, twin = pair(q, tmp_path, GPTQ, lambda name: others.get(name.split(".")[-1], large(q.gptq())(name)))
    params = load(folder)
    assert held(params["layers_0"]["mlp"]["gate_up"]) == "int4 32 zeros"
    assert "dequantised: layers_0.delta.qkvz, layers_1.attention.qkv" in caplog.text
    assert_stands_for(on_device(params), on_device(load(twin)))
    rounded = load(folder, quantization="int4")  # what is in 4 bits already is not rounded again
    assert held(rounded["layers_1"]["attention"]["qkv"]) == "int4 128 zeros"
    assert_same(rounded["layers_0"]["mlp"], params["layers_0"]["mlp"])


def test_an_engine_speculates_on_mixed_formats_with_a_quantised_embedding_and_head(q, tmp_path):
    def writer_of(name):
        return q.modelopt_nvfp4 if "mlp" in name or name.endswith(("lm_head", "proj_a", "proj_b")) else q.modelopt_fp8

    folder, twin = pair(q, tmp_path, MODELOPT | {"quant_algo": "MIXED_PRECISION"}, writer_of, moe=True)
    with start(folder, max_num_seqs=1, tensor_parallel_size=2) as engine:
        assert held(engine._loop.runner.params["head"]) == "e2m1 16 factor"
        assert held(engine._loop.runner.params["embed"]).startswith("e4m3")
        reply = engine.generate(IDS[0], **HOT, seed=0, max_tokens=20, logprobs=0)
    import transformers

    model = transformers.Qwen3_5MoeForCausalLM.from_pretrained(twin)
    scores = model(input_ids=q.torch.tensor([[*IDS[0], *reply.token_ids]])).logits[0, 19:-1].detach().log_softmax(1)
    got = [entry.logprob for entry in reply.logprobs]
    np.testing.assert_allclose(got, scores[range(20), reply.token_ids], atol=1e-4)
    assert reply.tokens_per_step > 2


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda t, at: t.pop(f"{at}.scales"), "down_proj.scales is missing"),
        (lambda t, at: t.update({f"{at}.qweight": t[f"{at}.qweight"][:24]}), "down_proj.qweight has 3 bits"),
        (lambda t, at: t.update({f"{at}.qzeros": t[f"{at}.qzeros"][:1]}), r"down_proj.qzeros is \[1, 32\]"),
        (lambda t, at: t[f"{at}.g_idx"].zero_(), "g_idx does not put 128 columns in each group"),
        (lambda t, at: t.update({f"{at}.bias": t[f"{at}.scales"][0] + 1}), "left-over tensors.*down_proj.bias"),
    ],
)
def test_a_damaged_module_is_refused_by_name(q, tmp_path, damage, words):
    folder, _ = pair(q, tmp_path, GPTQ, lambda name: q.gptq() if name.endswith("down_proj") else None)
    damage(tensors := q.load_file(folder / "model.safetensors"), f"{PREFIX}layers.0.mlp.down_proj")
    q.save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=words):
        open_checkpoint(folder)
