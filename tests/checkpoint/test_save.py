"""`jgdn.save` writes what transformers loads, in the base's own layout."""

import json
import os

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jgdn
from jgdn.checkpoint import CheckpointError, save
from jgdn.checkpoint.convert import convert
from tests.checkpoint.conftest import assert_same
from tests.checkpoints import BLOCK_SHAPE, TWO_LAYERS, write_checkpoint
from tests.gptq import write_gptq

IDS = np.random.default_rng(0).integers(0, 256, (1, 20))


def stored(folder):
    return {name: x for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}


def changed(params):
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda x: np.asarray(x) * rng.uniform(0.5, 1.5, x.shape).astype(np.float32), params)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "tied", "how"),
    [
        ("qwen3_5_text", True, {}),
        ("qwen3_5_moe_text", False, {"save_original_format": False}),
        ("qwen3_next", False, {}),
        ("qwen3_5_moe", False, {}),
        ("qwen4_moe", False, {}),
    ],
    ids=["text", "stacked experts", "Qwen3-Next", "multimodal", "Qwen4"],
)
def test_transformers_loads_it_with_nothing_missing(tmp_path, monkeypatch, model_type, tied, how):
    pytest.importorskip("torch")
    from tests import qwen4, torch_reference, vision

    multimodal, base = model_type.endswith("_moe"), tmp_path / "base"
    if model_type == "qwen4_moe":
        head = qwen4.MTPHead(theirs := qwen4.build())
    else:
        theirs = vision.build(moe=True) if multimodal else torch_reference.build(model_type, tied=tied)
        head = torch_reference.MTPHead(theirs)
    (vision if multimodal else torch_reference).save(theirs, base, head, **how)
    model, params = jgdn.load(base)
    assert "mtp" in params and ("visual" in params) == multimodal

    monkeypatch.setattr(save, "FILE_BYTES", 300_000)
    assert_same(stored(jgdn.save(params, tmp_path / "same", base=base)), stored(base))
    folder = jgdn.save(params := changed(params), tmp_path / "new", base=base)
    assert len(list(folder.glob("model-*.safetensors"))) > 1
    assert_same(jgdn.load(folder)[1], params)
    assert {file.name for file in base.glob("*.j*")} <= set(os.listdir(folder))

    loaded, report = type(theirs).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    assert all(name.startswith("mtp.") for name in report["unexpected_keys"])
    want = torch_reference.logits(loaded.requires_grad_(False), IDS[0].tolist())
    np.testing.assert_allclose(jax.jit(model.apply)({"params": params}, IDS)[0], want, atol=1e-3)


@pytest.mark.parametrize("stored_as", ["fp8", "gptq"])
def test_a_quantised_base_is_written_unquantised(tmp_path, stored_as):
    base = plain = write_checkpoint(tmp_path / "plain", moe=True, **BLOCK_SHAPE, **TWO_LAYERS)
    if stored_as == "fp8":
        base = write_checkpoint(tmp_path / "base", moe=True, fp8=True, **TWO_LAYERS)
    else:
        write_gptq(plain, base := tmp_path / "base")
    params = jgdn.load(base, quantization="auto")[1]
    assert hasattr(params["layers_0"]["moe"]["down"], "dense")
    del params["mtp"]
    folder = jgdn.save(params, tmp_path / "new", base=base)
    assert stored(folder).keys() == stored(plain).keys()
    assert "quantization_config" not in json.loads((folder / "config.json").read_text())
    assert_same(jgdn.load(folder)[1], jgdn.load(base)[1])


def test_types_are_the_bases_or_those_asked_for(tmp_path):
    params = changed(jgdn.load("demo")[1])
    assert {x.dtype.name for x in stored(jgdn.save(params, tmp_path / "a", base="demo")).values()} == {"bfloat16"}
    folder = jgdn.save({"params": params}, tmp_path / "b", base="demo", dtype="float32")
    assert_same(jgdn.load(folder)[1], params)
    assert json.loads((folder / "config.json").read_text())["dtype"] == "float32"
    assert len({file.stat().st_mode for file in folder.iterdir()}) == 1


def test_a_refused_save_leaves_nothing(original, tmp_path, monkeypatch):
    monkeypatch.setattr(save, "FILE_BYTES", 100_000)  # some files are written before the NaN is met
    params, out = jgdn.load(original)[1], tmp_path / "out"
    spoilt = params | {"mtp": params["mtp"] | {"norm": np.full(48, np.nan)}}
    for tree, base, message in [
        (spoilt, original, r"mtp\.norm\.weight, as float32, has values that are not finite"),
        (params | {"norm": np.zeros(3), "extra": np.zeros(1)}, original, r"norm is \[3\], not \[48\], extra is left"),
        ({key: params[key] for key in params if key != "head"}, original, "head is missing"),
        (params, convert(original, tmp_path / "converted"), "is a conversion"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            jgdn.save(tree, out / "model", base=base)
        assert not list(out.glob("*"))
    with pytest.raises(CheckpointError, match="exists already"):
        jgdn.save(params, original, base=original)
