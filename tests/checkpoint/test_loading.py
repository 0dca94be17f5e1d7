"""FP8, each device's share, slabs, and random weights."""

import tracemalloc

import jax
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import NamedSharding

from jgdn.checkpoint import Checkpoint, open_checkpoint, stream
from jgdn.checkpoint.convert import convert
from jgdn.checkpoint.tensor import FP8
from jgdn.model.architectures import parameter_specs
from jgdn.model.config import SHAPES
from jgdn.model.sharding import check_size, make_mesh
from jgdn.pallas.grouped import Grouped
from jgdn.pallas.weights import BlockFP8
from tests.checkpoint.conftest import assert_same, edit_config, load, store
from tests.checkpoints import (
    BLOCK_SHAPE,
    FP8_CONFIG,
    PREFIX,
    expand_scale,
    quantize_tensors,
    random_tensors,
    text_config,
    write_checkpoint,
)

TWO_LAYERS = {"num_hidden_layers": 2, "full_attention_interval": 2}
WIDE = {**BLOCK_SHAPE, **TWO_LAYERS, "hidden_size": 256}


def dequantized_tensors(tensors):
    scales = {name.removesuffix("_scale_inv"): scale for name, scale in tensors.items() if name.endswith("_scale_inv")}
    return {
        name: tensor.astype(np.float32) * expand_scale(scales[name], tensor.shape) if name in scales else tensor
        for name, tensor in tensors.items()
        if not name.endswith("_scale_inv")
    }


def dequantized(params):
    def plain(node):
        if not is_fp8(node):
            return np.asarray(node)
        return np.asarray(node.w).astype(np.float32) * expand_scale(node.scale, node.shape)

    def is_fp8(node):
        return isinstance(node, BlockFP8)

    return jax.tree.map(plain, params, is_leaf=is_fp8)


def fp8_names(params):
    return {path[-2].key for path, leaf in jax.tree.leaves_with_path(params) if leaf.dtype == FP8}


def load_beside_its_dequantised_twin(folder, tensors):
    """Checks that the values are the same, and returns the FP8 one."""
    store(folder, dequantized_tensors(tensors))
    want = load(folder)
    store(folder, tensors)
    got = load(folder)
    assert_same(dequantized(got), want)
    return got


@pytest.mark.parametrize("scale_type", [ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize("layout", ["dense", "one by one", "fused", "next"])
def test_fp8_stays_fp8(tmp_path, layout, scale_type):
    shape = {"moe": layout != "dense", **WIDE}
    folder, tensors = write_checkpoint(tmp_path, fp8=True, **shape), random_tensors(text_config(**shape))
    at = f"{PREFIX}layers.0"
    if layout == "fused":
        gate, up, down = (
            np.stack([tensors.pop(f"{at}.mlp.experts.{e}.{part}_proj.weight") for e in range(6)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{at}.mlp.experts.gate_up_proj": np.hstack([gate, up]), f"{at}.mlp.experts.down_proj": down}
    if layout == "next":
        parts = [tensors.pop(f"{at}.linear_attn.in_proj_{part}.weight") for part in ("qkv", "z")]
        tensors[f"{at}.linear_attn.in_proj_qkvz.weight"] = np.vstack(parts)
    tensors = {n: t.astype(scale_type) if "scale_inv" in n else t for n, t in quantize_tensors(tensors).items()}
    params = load_beside_its_dequantised_twin(folder, tensors)
    assert open_checkpoint(folder).quantized
    assert fp8_names(params["layers_0"]) == {"qkvz", "out", "gate_up", "down"}
    assert fp8_names(params["mtp"]) == {"qkv", "out", "gate_up", "down"}


def test_fp8_goes_by_each_tensors_type(tmp_path, caplog):
    folder, plain = write_checkpoint(tmp_path, fp8=True, **WIDE), random_tensors(text_config(**WIDE))
    kept = {name: plain.pop(name) for name in list(plain) if "layers.0.linear_attn" in name or "1.self_attn.k_" in name}
    params = load_beside_its_dequantised_twin(folder, quantize_tensors(plain) | kept)
    assert fp8_names(params["layers_0"]) == {"gate_up", "down"}
    assert fp8_names(params["layers_1"]) == {"out", "gate_up", "down"}  # q and v cannot fuse with k in FP8
    assert "dequantised" in caplog.text


def test_fp8_with_partial_blocks_is_dequantised(tmp_path, caplog):
    shape = {"hidden_size": 160, "intermediate_size": 200}
    folder = write_checkpoint(tmp_path, **shape)
    edit_config(folder, top={"quantization_config": FP8_CONFIG})
    params = load_beside_its_dequantised_twin(folder, quantize_tensors(random_tensors(text_config(**shape))))
    assert not fp8_names(params) and not open_checkpoint(folder).quantized
    assert "dequantised" in caplog.text


@pytest.mark.parametrize("stored", [np.float32, ml_dtypes.bfloat16, np.float16])
def test_quantising_on_load(tmp_path, stored):
    folder, tensors = write_checkpoint(tmp_path, moe=True, **WIDE), random_tensors(text_config(moe=True, **WIDE))
    block = tensors[f"{PREFIX}layers.0.mlp.experts.1.down_proj.weight"]
    block[:128, :128], block[128:, 128:], block[200, 3] = 0, block[128:, 128:] / 100, -30
    store(folder, {name: tensor.astype(stored) for name, tensor in tensors.items()})
    exact, params = load(folder), load(folder, quantization="fp8")
    assert fp8_names(params) == {"qkvz", "qkv", "out", "gate_up", "down"}
    down, want = params["layers_0"]["moe"]["down"], np.asarray(exact["layers_0"]["moe"]["down"])
    largest = np.abs(want).reshape(6, 2, 128, 2, 128).max(axis=(2, 4))
    np.testing.assert_allclose(down.scale, largest / 448, rtol=1e-6, atol=1e-20)
    for got, want in zip(jax.tree.leaves(dequantized(params)), jax.tree.leaves(exact), strict=True):
        # e4m3 rounds to within 2^-4 of a value, or to 2^-10 of the scale where it runs out of exponent
        np.testing.assert_allclose(got, want, rtol=1.01 * 2**-4, atol=np.abs(want).max() / 448 * 2**-10)


@pytest.mark.parametrize("fp8", [False, True])
def test_rounding_to_int4_on_load_errs_by_half_a_step_on_any_number_of_devices(tmp_path, fp8):
    folder = write_checkpoint(tmp_path, moe=True, fp8=fp8, **WIDE)
    params, exact = load(folder, quantization="int4"), dequantized(load(folder))
    assert isinstance(params["mtp"]["layer"]["attention"]["qkv"], Grouped)
    down, want = params["layers_0"]["moe"]["down"], exact["layers_0"]["moe"]["down"].reshape(6, 256, 2, 128)
    error = np.abs(np.asarray(down.dense(np.float32)).reshape(want.shape) - want).max(axis=3)
    assert (error <= 0.54 * np.ptp(want, axis=3) / 15).all()  # a scale in bfloat16 may be short by 15 / 2⁹ steps
    assert down.q.nbytes == want.size // 2
    assert_same(load(folder, quantization="int4", devices=2)["layers_0"]["moe"]["down"], down)


@pytest.mark.parametrize("tied", [False, True])
def test_int4_keeps_the_embedding_and_the_head_in_8_bits(tmp_path, tied):
    folder = write_checkpoint(tmp_path / "source", tie_word_embeddings=tied, **WIDE)
    params, exact, split = load(folder, quantization="int4"), load(folder), load(folder, quantization="int4", devices=2)
    converted = load(convert(folder, tmp_path / "converted", quantization="int4"))
    for name in ["embed"] if tied else ["embed", "head"]:
        want = np.asarray(exact[name]).reshape(-1, 128)
        error = np.abs(np.asarray(params[name].dense(np.float32)).reshape(want.shape) - want)
        assert params[name].q.nbytes == want.size
        assert 0.2 < (error / (np.ptp(want, axis=1, keepdims=True) / 255)).mean() < 0.3  # even rounding errs by 1/4
        assert_same(split[name], params[name])
        assert_same(converted[name], params[name])


def test_random_int4_weights_are_the_same_on_any_number_of_devices(tmp_path):
    folder = write_checkpoint(tmp_path, **WIDE)
    edit_config(folder, top={"quantization_config": {"quant_method": "awq"}})
    one, two = (load(folder, load_format="dummy", devices=n)["layers_0"]["mlp"]["down"] for n in (1, 2))
    assert_same(one, two)
    assert 0.8 < np.asarray(one.dense(np.float32)).std() * (2 * 256) ** 0.5 < 1.2


def test_a_borrowed_head_is_quantised_like_its_model(tmp_path):
    model, lender = (
        write_checkpoint(tmp_path / "a", fp8=True, mtp=False, **WIDE),
        write_checkpoint(tmp_path / "b", **WIDE),
    )
    assert_same(load(model, mtp_model=lender)["mtp"], load(lender, quantization="fp8")["mtp"])


def local(params, rank):
    device = jax.local_devices()[rank]
    return jax.tree.map(lambda x: next(np.asarray(s.data) for s in x.addressable_shards if s.device == device), params)


def test_each_device_holds_its_own_heads_and_columns(original, tensors):
    params = load(original, devices=4)
    for rank in range(4):
        own = local(params, rank)

        def part(name, parts=4, index=rank, axis=0):
            return np.split(tensors[PREFIX + name] if isinstance(name, str) else name, parts, axis)[index]

        delta, attention = "layers.0.linear_attn.", "layers.3.self_attn."
        qkv, conv = (
            np.vstack([part(x) for x in np.split(tensors[PREFIX + delta + name], [64, 128])])
            for name in ("in_proj_qkv.weight", "conv1d.weight")
        )
        want = {
            "qkvz": np.vstack([qkv, part(delta + "in_proj_z.weight")]),
            "ba": np.vstack([part(delta + "in_proj_b.weight"), part(delta + "in_proj_a.weight")]),
            "conv": conv[:, 0].T,
            "A_log": part(delta + "A_log"),
            "dt_bias": part(delta + "dt_bias"),
            "norm": tensors[PREFIX + delta + "norm.weight"],
            "out": part(delta + "out_proj.weight", axis=1),
        }
        assert_same(own["layers_0"]["delta"], want)
        keys = [part(f"{attention}{name}_proj.weight", 2, rank // 2) for name in "kv"]  # two devices to a KV head
        assert_same(own["layers_3"]["attention"]["qkv"], np.vstack([part(attention + "q_proj.weight"), *keys]))
        gate_up = np.vstack([part(f"layers.1.mlp.{name}_proj.weight") for name in ("gate", "up")])
        assert_same(own["layers_1"]["mlp"]["gate_up"], gate_up)
        assert_same(own["embed"], part("embed_tokens.weight"))


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_fp8_scales_are_shared_out_with_their_blocks(tmp_path, load_format):
    folder = write_checkpoint(tmp_path, fp8=True, moe=True, **WIDE)
    one, two = (load(folder, devices=n, load_format=load_format) for n in (1, 2))
    assert fp8_names(two) == {"qkvz", "qkv", "out", "gate_up", "down"}
    whole = dequantized(one)["layers_0"]["moe"]
    for rank in range(2):
        own = dequantized(local(two, rank))["layers_0"]["moe"]
        assert_same(own["gate_up"], np.hstack(np.split(whole["gate_up"], 4, axis=1)[rank::2]))
        assert_same(own["down"], np.split(whole["down"], 2, axis=2)[rank])


@pytest.mark.parametrize(("fp8", "quantization"), [(False, None), (True, None), (False, "fp8")])
def test_slabs_join_into_the_tree_that_was_promised(tmp_path, monkeypatch, fp8, quantization):
    checkpoint, mesh = open_checkpoint(write_checkpoint(tmp_path, moe=True, fp8=fp8, **WIDE)), make_mesh(2)
    want = checkpoint.load("bfloat16", quantization, mesh)
    monkeypatch.setattr(stream, "SLAB_VALUES", 4 * 128 * 256)
    assert stream.slab_length((768, 256)) == 384 and stream.slab_length((6, 256, 256)) == 2
    got = checkpoint.load("bfloat16", quantization, mesh)
    assert_same(got, want)
    trees = got, checkpoint.abstract("bfloat16", quantization, mesh), parameter_specs(checkpoint.config, got)
    for array, promised, spec in zip(*map(jax.tree.leaves, trees), strict=True):
        assert (array.shape, array.dtype) == (promised.shape, promised.dtype)
        assert array.sharding == promised.sharding == NamedSharding(mesh, spec)


def test_the_host_holds_a_few_slabs_and_never_a_whole_tensor(tmp_path, monkeypatch):
    checkpoint = open_checkpoint(write_checkpoint(tmp_path, vocab_size=1 << 16, hidden_size=128, tied=True))  # 32 MiB
    monkeypatch.setattr(stream, "SLAB_VALUES", 1 << 16)
    monkeypatch.setattr(stream, "THREADS", 2)
    dtypes = checkpoint.dtypes("float32", None, 1, mtp=True)
    tracemalloc.start()
    try:
        slabs = sum(1 for _ in stream.stream(dtypes, checkpoint.matrices, make_mesh(1), ""))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert slabs > 128 and 1 << 18 < peak < 8 << 20


@pytest.mark.parametrize(
    ("shape", "n", "quantized", "words"),
    [
        ("27B", 3, False, r"linear_num_key_heads is 16\. Sizes that work: 1, 2, 4, 8\."),
        ("27B", 16, True, r"num_attention_heads is 24\. Sizes that work: 1, 2, 4, 8\."),
        ("35B-A3B", 8, True, r"64 \(moe_intermediate_size\).*Sizes that work: 1, 2, 4\."),
        ("9B", 0, False, "at least 1"),
    ],
)
def test_a_size_that_does_not_divide_is_refused_with_those_that_do(shape, n, quantized, words):
    with pytest.raises(ValueError, match=words):
        check_size(SHAPES[shape], n, quantized)


def test_more_devices_than_there_are():
    with pytest.raises(ValueError, match="tensor_parallel_size is 64, but JAX sees"):
        make_mesh(64)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_share_has_the_shapes_of_the_smaller_config(shape):
    config = SHAPES[shape]
    whole = Checkpoint(config).abstract("bfloat16", "fp8", make_mesh(4))
    part = Checkpoint(config.shard(4)).abstract("bfloat16", "fp8", make_mesh(1))
    assert jax.tree.map(lambda x: x.sharding.shard_shape(x.shape), whole) == jax.tree.map(lambda x: x.shape, part)


def test_random_weights_need_only_a_config(tmp_path):
    folder = write_checkpoint(tmp_path, fp8=True, moe=True, **WIDE)
    for name in ("model.safetensors", "tokenizer.json"):
        (folder / name).unlink()
    checkpoint = open_checkpoint(folder, load_format="dummy")
    assert checkpoint.quantized and checkpoint.folder is None
    params = dequantized(load(folder, load_format="dummy"))
    experts = params["layers_0"]["moe"]["gate_up"]
    assert experts.std() == pytest.approx(256**-0.5, rel=0.1)
    others = (
        params["layers_1"]["moe"]["gate_up"][0],
        experts[1],
        np.roll(experts[0], 1, 0),
        np.roll(experts[0], 1, 1),
    )
    for other in others:
        assert abs(np.corrcoef(experts[0].ravel(), other.ravel())[0, 1]) < 0.02
