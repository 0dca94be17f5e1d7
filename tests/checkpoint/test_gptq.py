"""GPTQ's zero points, however they are stored and declared."""

import json

import jax
import numpy as np
import pytest

from jgdn.checkpoint import CheckpointError, open_checkpoint
from jgdn.checkpoint.convert import convert
from tests.checkpoint.conftest import assert_same, edit_config, load, store
from tests.checkpoints import BLOCK_SHAPE, PREFIX, TWO_LAYERS, random_tensors, text_config, write_checkpoint
from tests.engine.conftest import start
from tests.gptq import SETTINGS, write_gptq

SHAPE = BLOCK_SHAPE | TWO_LAYERS
DOWN = f"{PREFIX}layers.0.mlp.down_proj.weight"
AUTO_ROUND = {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", "sym": True}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("source"), **SHAPE)


def down(folder):
    return load(folder)["layers_0"]["mlp"]["down"]


def assert_is_the_rounded_weight(weight, rounded):
    assert weight.zeros is None
    np.testing.assert_array_equal(jax.jit(lambda w: w.dense(np.float32))(weight), rounded[DOWN])


@pytest.mark.parametrize(("bits", "stored_zero"), [(4, 8), (4, 7), (8, 128), (8, 127)])
@pytest.mark.parametrize(
    ("in_config", "in_own_file"),
    [
        (SETTINGS, None),
        (..., {"group_size": 128, "sym": True}),
        ({"quant_method": "gptq"}, None),
        (..., None),
        (SETTINGS | {"checkpoint_format": "gptq_v2"}, None),
        (SETTINGS | {"dynamic": {"+:.*attn.*": {"sym": False}}}, None),
        (AUTO_ROUND, None),
        (AUTO_ROUND | {"packing_format": "auto_round"}, None),
    ],
)
def test_symmetric_weights_have_the_middle_zero(source, tmp_path, bits, stored_zero, in_config, in_own_file):
    rounded = write_gptq(source, folder := tmp_path / "gptq", bits=bits, stored_zero=stored_zero)
    edit_config(folder, top={"quantization_config": in_config})
    if in_own_file:
        (folder / "quantize_config.json").write_text(json.dumps(in_own_file | {"bits": bits}))
    assert_is_the_rounded_weight(down(folder), rounded)


@pytest.mark.parametrize(
    ("in_config", "in_own_file", "zero"),
    [
        (..., {"sym": True}, None),
        (..., {"sym": False}, 4),
        (..., {"sym": False, "checkpoint_format": "gptq_v2"}, 3),
        ({"quant_method": "gptq", "sym": False}, {"sym": True, "checkpoint_format": "gptq_v2"}, 3),
        (SETTINGS | {"dynamic": {"+:.*mlp.*": {"sym": False}}}, {}, 4),
    ],
)
def test_the_settings_say_what_a_stored_zero_means(source, tmp_path, in_config, in_own_file, zero):
    write_gptq(source, folder := tmp_path / "gptq", stored_zero=3)
    edit_config(folder, top={"quantization_config": in_config})
    (folder / "quantize_config.json").write_text(json.dumps(in_own_file))
    assert np.unique(down(folder).zeros).tolist() == [zero]


def test_an_engine_on_experts_stored_as_qwens_gives_transformers_tokens(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    source = write_checkpoint(tmp_path / "source", moe=True, num_experts=3, **SHAPE)
    write_gptq(source, tmp_path / "gptq", twin=tmp_path / "twin")
    prompt = list(range(40, 60))
    with start(tmp_path / "gptq", quantization="gptq_marlin", max_num_seqs=1, num_speculative_tokens=0) as engine:
        assert engine._loop.runner.params["layers_0"]["moe"]["down"].code.name == "int4"
        reply = engine.generate(prompt, temperature=0, max_tokens=16, ignore_eos=True, logprobs=0)
    model = transformers.Qwen3_5MoeForCausalLM.from_pretrained(tmp_path / "twin")
    scores = model(input_ids=torch.tensor([prompt + reply.token_ids])).logits[0, 19:-1].detach().log_softmax(1)
    assert reply.token_ids == scores.argmax(1).tolist()
    np.testing.assert_allclose([entry.logprob for entry in reply.logprobs], scores.amax(1), atol=1e-4)


def test_the_writer_takes_stacked_experts_in_bfloat16(tmp_path):
    shape = {"moe": True, "num_experts": 2, **SHAPE}
    source, at = write_checkpoint(tmp_path / "source", **shape), f"{PREFIX}layers.0.mlp.experts"
    tensors = {name: x.astype("bfloat16") for name, x in random_tensors(text_config(**shape)).items()}
    store(source, tensors)
    write_gptq(source, tmp_path / "apart", twin=tmp_path / "twin of apart")
    gate, up, down = (
        np.stack([tensors.pop(f"{at}.{e}.{part}_proj.weight") for e in range(2)]) for part in ("gate", "up", "down")
    )
    store(source, tensors | {f"{at}.gate_up_proj": np.hstack([gate, up]), f"{at}.down_proj": down})
    write_gptq(source, tmp_path / "stacked", twin=tmp_path / "twin of stacked")
    for name in ("", "twin of "):
        assert_same(load(tmp_path / f"{name}stacked"), load(tmp_path / f"{name}apart"))


@pytest.mark.parametrize("misread_as", [9, 7])
def test_a_conversion_is_right_and_one_with_misread_zeros_is_refused(source, tmp_path, misread_as):
    rounded = write_gptq(source, folder := tmp_path / "gptq", stored_zero=misread_as - 1)
    assert_is_the_rounded_weight(down(convert(folder, tmp_path / "right")), rounded)

    edit_config(folder, top={"quantization_config": SETTINGS | {"sym": False}})  # so that it is read as it once was
    wrong = convert(folder, tmp_path / "wrong")
    assert np.unique(down(wrong).zeros).tolist() == [misread_as]
    edit_config(wrong, top={"quantization_config": SETTINGS if misread_as == 9 else ...})
    with pytest.raises(CheckpointError, match=r"misread GPTQ's zero points.*Convert the source again"):
        open_checkpoint(wrong)
