"""The tower in a checkpoint, and in the Flax model."""

import json
import shutil
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

pytest.importorskip("torch")

import torch

import jgdn
from jgdn.checkpoint import CheckpointError, open_checkpoint
from jgdn.checkpoint.convert import convert
from jgdn.checkpoint.replacement import replacement
from jgdn.checkpoint.vision import Tower, open_tower
from jgdn.model.transformer import Transformer
from tests import vision
from tests.checkpoint.test_finite import spoil
from tests.pictures import SETTINGS, picture, user

QKV = "model.visual.blocks.1.attn.qkv.weight"


@pytest.fixture(scope="module")
def theirs():
    return vision.build()


@pytest.fixture(scope="module")
def folder(theirs, tmp_path_factory):
    return vision.save(theirs, tmp_path_factory.mktemp("seeing"))


def tower_of(folder):
    return open_tower(folder, open_checkpoint(folder).config)


@pytest.mark.slow
def test_a_padded_batch_and_its_gradients_match_transformers(theirs, folder):
    model, params = jgdn.load(folder)
    chats = [vision.inputs([user("a", picture(40, 24), "b", picture(8, 48))]), vision.inputs([user(picture(24, 24))])]
    length = len(chats[0][0])
    ids = np.array([[0] * (length - len(prompt)) + prompt for prompt, _ in chats])
    pixels, grids = (np.concatenate([each[name] for _, each in chats]) for name in ("pixel_values", "image_grid_thw"))

    def total(params, ids, pixels):
        logprobs = jax.nn.log_softmax(model.apply({"params": params}, ids, ids > 0, pixels, grids))
        return logprobs[:, -1, 0].sum(), logprobs

    gradients, got = jax.jit(jax.grad(total, has_aux=True))(params, ids, pixels)
    weight = theirs.get_parameter(QKV).requires_grad_(True)
    for row, (prompt, each) in enumerate(chats):
        want = theirs(**vision.arguments(prompt, each), use_cache=False).logits[0].log_softmax(-1)
        want[-1, 0].backward()
        np.testing.assert_allclose(got[row, -len(prompt) :], want.detach(), atol=1e-3, rtol=0)
    difference = gradients["visual"]["blocks"]["attn_qkv_weight"][1] - weight.requires_grad_(False).grad.numpy()
    assert np.linalg.norm(difference) < 1e-3 * torch.linalg.norm(weight.grad)


def test_init_gives_the_same_tree_and_images_that_do_not_match_are_refused(folder):
    model, params = jgdn.load(folder)
    prompt, pixels = vision.inputs([user(picture(16, 16))])
    ids, values, grid = np.array([prompt]), pixels["pixel_values"], pixels["image_grid_thw"]
    fresh = jax.eval_shape(model.init, jax.random.key(0), ids)["params"]
    assert jax.tree.map(jnp.shape, fresh) == jax.tree.map(jnp.shape, params)
    for module, arguments, why in [
        (model, (ids[:, :8], None, values, grid), "1 image placeholders, but the images have 4"),
        (model, (ids, None, values[1:], grid), "where image_grid_thw implies"),
        (model, (ids, None, values), "together"),
        (Transformer(replace(model.config, vision=None)), (ids, None, values, grid), "no vision tower"),
    ]:
        with pytest.raises(ValueError, match=why):
            module.apply({"params": params}, *arguments)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda tensors: tensors.update({QKV: tensors[QKV].astype(np.int32)}), "has the type int32, and no scale"),
        (lambda tensors: tensors.pop(QKV), "missing tensors: visual.blocks.1.attn.qkv.weight"),
        (lambda tensors: tensors.update({QKV: tensors[QKV].T.copy()}), "where the config implies [120, 40]"),
        (lambda tensors: tensors.update({f"{QKV}_extra": tensors[QKV]}), "left-over"),
    ],
)
def test_a_tower_that_cannot_be_used_says_why_and_the_text_model_opens(folder, tmp_path, change, why):
    file = shutil.copytree(folder, tmp_path / "copy") / "model.safetensors"
    change(tensors := load_file(file))
    save_file(tensors, file)
    assert why in tower_of(file.parent)


def test_new_weights_whose_tower_is_damaged_are_refused_and_those_without_one_keep_the_old(folder, tmp_path):
    checkpoint, file = open_checkpoint(folder), shutil.copytree(folder, tmp_path / "copy") / "model.safetensors"
    loaded = checkpoint.config, checkpoint.dtypes("float32", None, 1, True), tower_of(folder).abstract("float32"), None
    tensors = load_file(file)
    save_file({name: tensor for name, tensor in tensors.items() if name != QKV}, file)
    with pytest.raises(CheckpointError, match=r"tower cannot be used.*missing tensors"):
        replacement(file.parent, *loaded)
    save_file({name: tensor for name, tensor in tensors.items() if "visual" not in name}, file)
    assert replacement(file.parent, *loaded).tower is None
    params = jgdn.load(folder)[1]
    params["visual"]["merger_norm_bias"] *= np.nan
    with pytest.raises(CheckpointError, match=r"visual\.merger_norm_bias has values that are not finite"):
        replacement(params, *loaded)


def test_a_tower_that_is_not_finite_is_refused(folder, tmp_path):
    spoil(copy := shutil.copytree(folder, tmp_path / "copy"), QKV.removeprefix("model."))
    for call in (lambda: jgdn.load(copy), lambda: convert(copy, tmp_path / "converted")):
        with pytest.raises(CheckpointError, match=f"{QKV} in .* not finite"):
            call()


def test_the_processors_settings_are_read_from_either_file(folder, tmp_path):
    copy, want = shutil.copytree(folder, tmp_path / "copy"), tower_of(folder).vision
    assert (want.min_pixels, want.max_pixels, want.image_std) == (256, 16_384, (0.5, 0.3, 0.4))
    (copy / "preprocessor_config.json").unlink()
    assert tower_of(copy).vision.max_pixels == 16_777_216
    (copy / "processor_config.json").write_text(json.dumps({"image_processor": SETTINGS | {"max_pixels": None}}))
    assert tower_of(copy).vision == want
    (copy / "processor_config.json").write_text(json.dumps({"image_processor": {"image_std": [0, 0, 0]}}))
    assert "image_std" in tower_of(copy) and str(copy) not in tower_of(copy)


def test_a_converted_folder_takes_images_only_with_its_tower(folder, tmp_path):
    source, converted = tower_of(folder), convert(folder, tmp_path / "converted")
    tower = tower_of(converted)
    assert isinstance(tower, Tower) and tower.vision == source.vision
    jax.tree.map(np.testing.assert_array_equal, tower.load("float32"), source.load("float32"))
    (converted / "vision.safetensors").unlink()  # as earlier releases left it
    assert "convert the source again" in tower_of(converted)


def test_conversion_keeps_the_video_settings(folder, tmp_path):
    convert(folder, tmp_path / "converted")
    before, after = (jgdn.load(each)[0].config.vision.video for each in (folder, tmp_path / "converted"))
    assert after == before and after.max_pixels == 20_000
