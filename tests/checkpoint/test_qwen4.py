"""Qwen4's n-gram tables and hashes: in the published layouts, quantised, converted, saved and refused."""

import json
import shutil
from dataclasses import replace
from functools import partial

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import jgdn
from jgdn.checkpoint import CheckpointError, open_checkpoint, stream
from jgdn.checkpoint.convert import convert
from jgdn.checkpoint.dummy import generate
from jgdn.checkpoint.replacement import replacement
from jgdn.model.architectures import parameters
from jgdn.model.config import ATTENTION, DELTA, SHAPES
from jgdn.model.parameter import Kind, is_on_host
from jgdn.model.sharding import make_mesh
from jgdn.pallas.grouped import Grouped
from jgdn.pallas.ngrams import hashed_rows, ngram_lookup
from jgdn.pallas.weights import BlockFP8, RowFP8
from tests.checkpoint.conftest import assert_same, edit_config, load, store
from tests.checkpoints import BLOCK_SHAPE, FP8_CONFIG, quantize_tensors

pytest.importorskip("torch")

from tests import qwen4, vision

PLE = "model.language_model.layers.1.ple.ple_embedding."
TABLE, PARTS, SCALE = PLE + "ngram_embedding.", 12, 2.0**-8
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    model = qwen4.build(**BLOCK_SHAPE, num_experts=2, indexer_head_dim=48, indexer_n_heads=2)
    return vision.save(model, tmp_path_factory.mktemp("qwen4"), qwen4.MTPHead(model))


@pytest.fixture
def tensors(original):
    return load_file(original / "model.safetensors")


@pytest.fixture(scope="module")
def in_fp8(original, tmp_path_factory):
    """As Qwen publishes it: only the routed experts and the table, which has one scale. Also the table's values."""
    folder, tensors = (
        shutil.copytree(original, tmp_path_factory.mktemp("fp8") / "m"),
        load_file(original / "model.safetensors"),
    )
    parts = [f"{TABLE}shard_{i}.weight" for i in range(PARTS)]
    tensors |= quantize_tensors({name: x for name, x in tensors.items() if ".experts." in name})
    tensors |= {name: (tensors[name] / SCALE).astype(ml_dtypes.float8_e4m3fn) for name in parts}
    store(folder, tensors | {TABLE + "weight_scale": np.full(1, SCALE, ml_dtypes.bfloat16)})
    edit_config(folder, top={"quantization_config": FP8_CONFIG})
    return folder, np.concatenate([tensors[name] for name in parts]).astype("f") * SCALE


def table_of(params):
    """Every head's rows. Under tensor parallelism each device has a copy of the scales."""
    heads = [params["layers_1"]["ngrams"][f"table_{i}"] for i in range(4)]
    return np.concatenate([np.float32(x.w) * np.asarray(x.scale)[:, :1] if isinstance(x, RowFP8) else x for x in heads])


def test_the_stored_names_are_fixed():
    """Converted checkpoints and users' trees have these, beside those of Qwen3.5's mixers and MLPs."""
    names = {".".join(p.path) for p in parameters(SHAPES["Qwen4-35B-A3B"])}
    old = {".".join(p.path) for p in parameters(SHAPES["35B-A3B"])}
    mixer = ["norm", "down", "up"]
    in_layer = [f"{own}_mixer.{name}" for own in ("input", "post") for name in [*mixer, "inject"]]
    index = [f"attention.index_{name}" for name in ("qk", "q_norm", "k_norm")]
    ngrams = ["key", "value", "query_norm", "key_norm", "conv_norm", "conv", *(f"table_{i}" for i in range(16))]
    want = {f"{own}mixer.{name}" for own in ("", "mtp.") for name in mixer} | {"mtp.embedding_fc", "mtp.hidden_fc"}
    want |= {f"layers_{i}.{name}" for i in range(40) for name in in_layer + index * (i % 4 == 3)}
    want |= {f"mtp.layer.{name}" for name in in_layer + index} | {f"layers_1.ngrams.{name}" for name in ngrams}
    assert names - old == want
    assert {name.rpartition(".")[2] for name in old - names} == {"norm", "fc", "input_norm", "post_norm"}


def test_the_hash_and_the_parts_come_from_the_files_and_not_from_the_config(folder, tensors):
    whole = np.concatenate([tensors.pop(f"{TABLE}shard_{i}.weight") for i in range(PARTS)])
    tensors |= {f"{TABLE}shard_{i}.weight": part for i, part in enumerate(np.split(whole, [5, 5, 3000]))}
    store(folder, tensors)
    edit_config(
        folder, ngram_vocab_size_base=..., split_ngram_parts=..., seed=..., layer_types=[DELTA, DELTA, ATTENTION]
    )
    (own,) = open_checkpoint(folder).config.ngrams.hashes
    assert own.multipliers == tuple(tensors[PLE + "layer_multipliers"]) and own.sizes == (1009, 1013, 1019, 1021)
    assert_same(table_of(load(folder)), whole[: sum(own.sizes)])


@pytest.mark.parametrize("devices", [1, 2])
def test_the_published_fp8_layout_loads_as_it_is_stored(in_fp8, devices):
    params, want = load(in_fp8[0], devices=devices), in_fp8[1]
    layer = params["layers_1"]
    assert isinstance(layer["ngrams"]["table_3"], RowFP8) and isinstance(layer["moe"]["down"], BlockFP8)
    assert layer["delta"]["qkvz"].dtype == layer["moe"]["shared"]["down"].dtype == np.float32
    assert_same(table_of(params), want[: len(table_of(params))])


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize("random", [False, True])
def test_fp8_rows_are_looked_up_on_the_device_and_on_the_host(in_fp8, random, on_host):
    checkpoint = replace(open_checkpoint(in_fp8[0], load_format="dummy" if random else "auto"), tables_on_host=on_host)
    dtypes = {p: dtype for p, dtype in checkpoint.dtypes("float32", None, 1, False).items() if p.kind is Kind.TABLE}
    mesh, (own,) = make_mesh(1), checkpoint.config.ngrams.hashes
    params = generate(checkpoint.config, dtypes, mesh) if random else stream.load(dtypes, checkpoint.matrices, mesh)
    tables = [params["layers_1"]["ngrams"][f"table_{i}"] for i in range(4)]
    assert {is_on_host(leaf) for leaf in jax.tree.leaves(tables)} == {on_host}
    tokens = np.random.default_rng(0).integers(512, size=(8, 3))
    got = jax.jit(partial(ngram_lookup.reference, multipliers=own.multipliers, dtype="float32"))(tokens, tables)
    assert_same(got, table_of(params)[np.asarray(hashed_rows(tokens, own.multipliers, own.sizes)) + own.offsets])


@slow
@pytest.mark.parametrize("quantization", [None, "int4"])
def test_a_conversion_has_the_same_bits_and_format_3(original, tmp_path, monkeypatch, quantization):
    monkeypatch.setattr(stream, "SLAB_VALUES", 1 << 13)  # so that a table is several chunks
    converted = convert(original, tmp_path / "out", quantization=quantization)
    assert json.loads((converted / "jgdn.json").read_text())["format_version"] == 3
    assert open_checkpoint(converted).config == open_checkpoint(original).config
    assert_same(params := load(converted), load(original, quantization=quantization))
    if quantization:
        exact = table_of(load(original))
        assert isinstance(params["layers_1"]["moe"]["down"], Grouped)
        assert 0.01 < np.linalg.norm(table_of(params) - exact) / np.linalg.norm(exact) < 0.03


@slow
def test_what_is_saved_from_fp8_loads_again(in_fp8, tmp_path):
    params = jax.tree.map(lambda x: 2 * x, jgdn.load(in_fp8[0])[1])
    assert_same(table_of(params), 2 * in_fp8[1][: len(table_of(params))])
    assert_same(jgdn.load(jgdn.save(params, tmp_path / "out", base=in_fp8[0], dtype="float32"))[1], params)


def test_new_weights_may_be_named_with_the_same_hash_only(original, tensors):
    checkpoint = open_checkpoint(original)
    config, dtypes = checkpoint.config, checkpoint.dtypes("float32", "fp8", 1, mtp=False)
    table = next(p for p in dtypes if p.path[-1] == "table_2")
    made = replacement(tensors, config, dtypes, None, None).made(table, make_mesh(1))
    assert_same(
        made, stream.load({table: dtypes[table]}, checkpoint.matrices, make_mesh(1))["layers_1"]["ngrams"]["table_2"]
    )
    with pytest.raises(CheckpointError, match="layer_multipliers differs"):
        replacement(tensors | {PLE + "layer_multipliers": np.arange(3)}, config, dtypes, None, None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({TABLE + "shard_4.weight": None}, "ends with .*shard_3.weight.*Is a part missing"),
        ({TABLE + "shard_0.weight": None}, "missing tensors: .*shard_0.weight"),
        ({TABLE + "shard_0.weight": np.zeros((400, 8), "f")}, "implies rows of 16 floats"),
        (
            {TABLE + "shard_0.weight": np.zeros((400, 16), ml_dtypes.float8_e4m3fn)},
            "needs one number in .*weight_scale",
        ),
        ({PLE + "layer_multipliers": None}, "missing tensors: .*layer_multipliers"),
        ({PLE + "layer_multipliers": np.ones(3, "f")}, r"float32\[3\] where the config implies int64\[3\]"),
        ({PLE + "layer_multipliers": np.array([1, 2**62, 3])}, "layer_multipliers .* has a value outside"),
        ({PLE + "ngram_heads_vocab_sizes": np.arange(4)}, "ngram_heads_vocab_sizes .* has a value outside 1"),
    ],
)
def test_damaged_tables_are_refused(folder, tensors, change, message):
    store(folder, {name: x for name, x in (tensors | change).items() if x is not None})
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("hc_count", 1), ("output_gate_type", "relu"), ("eos_token_id", [])],
        *[("indexer_kv_heads", 2), ("indexer_compress_ratio", 3), ("indexer_budget", 10), ("indexer_head_dim", 8)],
        *[("ple_layer_ids", [4]), ("ple_layer_ids", [0]), ("ple_embed_dim", 30), ("ple_conv_kernel_size", 40)],
    ],
)
def test_a_field_that_cannot_be_run_is_refused_by_name(folder, field, value):
    edit_config(folder, **{field: value})
    with pytest.raises(CheckpointError, match=f"{field} is "):
        open_checkpoint(folder)
