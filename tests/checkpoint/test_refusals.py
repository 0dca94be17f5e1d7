"""What cannot run is refused by name when it is opened, before any weight is read."""

import json
import os
import shutil

import numpy as np
import pytest

import jgdn
from jgdn.checkpoint import CheckpointError, open_checkpoint
from jgdn.model.sharding import make_mesh
from tests.checkpoint.conftest import by_part, edit_config, numbered, store
from tests.checkpoints import FP8_CONFIG, PREFIX, quantize_tensors, write_checkpoint

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 5368709120\n"
DOWN = f"{PREFIX}layers.2.mlp.down_proj.weight"


def refusal(model, **options) -> str:
    with pytest.raises(CheckpointError) as caught:
        open_checkpoint(model, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("/no/such/model", "no folder /no/such/model"),
        ("./no-model", "no folder no-model"),
        ("no-model", "no folder no-model"),
        ("", "name is empty"),
        ("27B", "--load-format dummy"),
    ],
)
def test_names(name, words):
    assert words in refusal(name)


def test_a_file_for_a_folder(folder):
    assert "Give the folder" in refusal(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("file", "words"), [("notes.txt", "no config.json"), ("adapter_config.json", "Merge it"), ("q4.gguf", "GGUF")]
)
def test_folders_that_hold_something_else(tmp_path, file, words):
    (tmp_path / file).touch()
    assert words in refusal(tmp_path)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "model.safetensors.index.json"])
@pytest.mark.parametrize(("content", "words"), [(b'{"a": 1,}', "not valid JSON"), (b"[]", "object"), (POINTER, "LFS")])
def test_damaged_json(folder, file, content, words):
    (folder / file).write_bytes(content)
    assert file in refusal(folder) and words in refusal(folder)


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("model_type", "llama", 'model_type is "llama"; jgdn runs only'),
        ("hidden_size", ..., "hidden_size is missing"),
        ("hidden_size", "48", 'hidden_size is "48"'),
        ("num_key_value_heads", 0, "num_key_value_heads is 0"),
        ("num_key_value_heads", 3, "multiple of num_key_value_heads"),
        ("rms_norm_eps", [], "rms_norm_eps"),
        ("tie_word_embeddings", "false", 'tie_word_embeddings is "false"; Expected `bool'),
        ("eos_token_id", "<|im_end|>", "eos_token_id"),
        ("hidden_act", "gelu", 'hidden_act is "gelu"'),
        ("output_gate_type", "sigmoid", "output_gate_type"),
        ("attention_bias", True, "attention_bias"),
        ("attn_output_gate", False, "attn_output_gate"),
        ("norm_topk_prob", False, "norm_topk_prob"),
        ("mlp_only_layers", [1], "mlp_only_layers"),
        ("linear_conv_kernel_dim", 3, "linear_conv_kernel_dim"),
        ("layer_types", ["full_attention"], "num_hidden_layers (4)"),
        ("layer_types", ["sliding_attention"] * 4, "sliding_attention"),
        ("rope_parameters", {"rope_type": "llama3"}, 'rope_type is "llama3"'),
        ("rope_parameters", {"partial_rotary_factor": 2}, "partial_rotary_factor"),
        ("rope_scaling", {"type": "linear", "factor": 2}, 'rope_type is "linear"'),
        ("rope_scaling", {"factor": 4}, 'unless rope_type is "yarn"'),
        ("rope_scaling", {"type": "yarn"}, "factor is missing"),
        ("rope_scaling", "yarn", "Expected `object`"),
    ],
)
def test_config_fields(folder, field, value, words):
    edit_config(folder, **{field: value})
    assert words in refusal(folder)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "bits is 3"),
        ({"quantization_config": {"quant_method": "gptq", "dynamic": {"+:.*mlp": {"bits": 2}}}}, "bits is 2"),
        ({"quantization_config": {"quant_method": "gptq", "checkpoint_format": "marlin"}}, "marlin"),
        ({"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "gemv"),
        ({"quantization_config": {"quant_method": "auto-round", "data_type": "mx_fp"}}, "mx_fp"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}}, "W4A8_AWQ"),
        ({"quantization_config": {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"}}, "mxfp4"),
        ({"quantization_config": {"quant_method": "compressed-tensors", "transform_config": {"a": 1}}}, "transform"),
        ({"quantization_config": {"quantization": {"quant_algo": "int4_awq"}}}, "int4_awq"),
        ({"quantization_config": {**FP8_CONFIG, "weight_block_size": [64, 64]}}, "[64, 64]"),
        ({"quantization_config": {**FP8_CONFIG, "fmt": "e5m2"}}, "e5m2"),
        ({"quantization_config": {"quant_method": "gptq", "sym": "yes"}}, 'sym is "yes"'),
        ({"quantization": {"group_size": 64, "bits": 4}}, "group_size"),
    ],
)
def test_other_quantisations(folder, fields, words):
    edit_config(folder, top=fields)
    assert words in refusal(folder)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lambda whole: POINTER, "git lfs pull"),
        (lambda whole: b"", "cut off"),
        (lambda whole: whole[:100], "cut off"),
        (lambda whole: whole[:-1], "cut off"),
        (lambda whole: b"<!DOCTYPE html><title>403</title>", "not a safetensors file"),
        (lambda whole: whole.replace(b"data_offsets", b"data_effsets", 1), "damaged header"),
        (lambda whole: whole.replace(b"[512,48]", b"[513,48]", 1), "damaged header"),
    ],
)
def test_damaged_shard(folder, content, words):
    file = folder / "model.safetensors"
    file.write_bytes(content(file.read_bytes()))
    assert str(file) in refusal(folder) and words in refusal(folder)


def test_a_shard_cut_off_after_opening(folder):
    checkpoint = open_checkpoint(folder)
    os.truncate(folder / "model.safetensors", 100_000)
    with pytest.raises(CheckpointError, match="cut off"):
        checkpoint.load("float32", None, make_mesh(1))


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("dangling", [False, True])
def test_missing_shard(folder, tensors, index, dangling):
    store(folder, tensors, numbered, index=index)
    shard = folder / "model-00002-of-00003.safetensors"
    shard.unlink()
    if dangling:  # a snapshot that was copied out of the hub cache without its blobs
        shard.symlink_to("../../blobs/0123")
    assert f"lacks {shard.name}" in refusal(folder)


def test_index_that_points_elsewhere(folder):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {DOWN: "../other.safetensors"}}))
    assert "outside the checkpoint's folder" in refusal(folder)


def test_no_weights_and_pickles(folder):
    (folder / "model.safetensors").unlink()
    assert "no .safetensors files" in refusal(folder)
    (folder / "pytorch_model.bin").touch()
    assert "only pickles (pytorch_model.bin)" in refusal(folder)


@pytest.mark.parametrize("name", [DOWN, "lm_head.weight", "mtp.fc.weight", f"{PREFIX}layers.0.linear_attn.A_log"])
def test_missing_tensor(folder, tensors, name):
    del tensors[name]
    store(folder, tensors)
    assert refusal(folder).endswith(f"missing tensors: {name}")


def test_misshapen_tensor(folder, tensors):
    store(folder, tensors | {DOWN: tensors[DOWN].T.copy()})
    assert f"{DOWN} is [80, 48] where the config implies [48, 80]" in refusal(folder)


@pytest.mark.parametrize("name", [f"{PREFIX}layers.3.self_attn.q_proj.bias", f"{DOWN}_scale_inv", "score"])
def test_left_over_tensor(folder, tensors, name):
    store(folder, tensors | {name: np.ones(2, np.float32)})
    assert refusal(folder).endswith(f"left-over tensors: {name}")


def test_integer_tensor(folder, tensors):
    store(folder, tensors | {DOWN: tensors[DOWN].astype(np.int8)})
    assert DOWN in refusal(folder) and "int8" in refusal(folder)


def test_fp8_tensor_without_its_scale(folder, tensors):
    store(folder, tensors | {DOWN: quantize_tensors(tensors)[DOWN]})
    assert f"missing tensors: {DOWN}_scale_inv" in refusal(folder)


def test_one_tensor_under_two_names(folder, tensors):
    store(folder, tensors | {"model.norm.weight": tensors[f"{PREFIX}norm.weight"]})
    assert "same tensor twice" in refusal(folder)


def test_one_tensor_in_two_files(folder, tensors):
    store(folder, tensors, by_part)
    shutil.copy(folder / "mtp.safetensors", folder / "mtp (1).safetensors")
    assert "is in both" in refusal(folder)


def test_a_lender_without_a_head_or_of_another_shape(original, tmp_path):
    assert "has no MTP tensors" in refusal(original, mtp_model=write_checkpoint(tmp_path / "a", mtp=False))
    assert "mtp.fc.weight is [32, 64]" in refusal(original, mtp_model=write_checkpoint(tmp_path / "b", hidden_size=32))


@pytest.mark.parametrize(("quantization", "words"), [("awq", "awq"), ("fp8", r"48 \(hidden_size\)")])
def test_quantising_on_load(original, quantization, words):
    with pytest.raises(CheckpointError, match=words):
        open_checkpoint(original).load("float32", quantization, make_mesh(1))


@pytest.mark.parametrize(
    ("declared", "accepted", "refused"),
    [
        ({"quant_method": "gptq"}, "gptq gptq_marlin auto_gptq moe_wna16", "awq modelopt"),
        ({"quant_method": "awq"}, "awq awq_marlin", "gptq_marlin"),
        ({"quant_method": "auto-round"}, "auto-round inc gptq_marlin", "awq"),
        ({"quant_method": "compressed-tensors"}, "compressed-tensors", "awq"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "modelopt modelopt_fp4", "compressed-tensors"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "modelopt fp8", "modelopt_fp4"),
        (None, "", "gptq_marlin bitsandbytes"),
    ],
)
def test_quantization_may_name_the_checkpoints_own_format_and_no_other(folder, declared, accepted, refused):
    edit_config(folder, top={"quantization_config": declared})
    for name in accepted.split():
        checkpoint = open_checkpoint(folder, quantization=name)
        assert name == "fp8" or checkpoint.dtypes("float32", name, 1, True) == checkpoint.dtypes(
            "float32", None, 1, True
        )
    for name in refused.split():
        stored = "is in the format " + declared["quant_method"] if declared else "declares no quantisation"
        with pytest.raises(CheckpointError, match=f"quantization is '{name}', but the checkpoint {stored}"):
            jgdn.Engine(folder, quantization=name)


def test_a_quantisers_own_file_is_checked_too(folder):
    (folder / "quantize_config.json").write_text('{"bits": 3}')
    assert "quantize_config.json: bits is 3" in refusal(folder)


@pytest.mark.parametrize(
    ("field", "value"),
    [("top_k", 2.5), ("top_k", -5), ("temperature", float("nan")), ("top_p", 0), ("min_p", 2), ("temperature", "hot")],
)
def test_a_sampling_default_that_no_request_could_have_stops_the_start(folder, field, value):
    with pytest.raises(CheckpointError, match=f"override_generation_config: {field} is"):
        jgdn.Engine(folder, override_generation_config={field: value})
    (folder / "generation_config.json").write_text(json.dumps({field: value}))
    with pytest.raises(CheckpointError, match=f"generation_config.json: {field} is"):
        jgdn.Engine(folder)


def test_an_override_that_cannot_be_served_is_named(folder):
    assert "with hf_overrides: hidden_act" in refusal(folder, hf_overrides={"text_config": {"hidden_act": "gelu"}})
    with pytest.raises(ValueError, match="num_beams is not supported"):
        jgdn.Engine(folder, override_generation_config={"num_beams": 4})
