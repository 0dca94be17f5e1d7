"""The Flax model as a JAX user meets it, against transformers."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jgdn
from jgdn.checkpoint.huggingface import named_tensors
from tests.checkpoints import TWO_LAYERS, write_checkpoint

IDS = np.random.default_rng(0).integers(0, 512, (2, 70))  # more than one block of the delta rule


def relative_error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def described(tree):
    return jax.tree.map(lambda x: (x.shape, x.dtype), tree)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_logits_and_gradients_match_transformers(tmp_path, model_type):
    torch = pytest.importorskip("torch")
    from tests import torch_reference

    theirs = torch_reference.build(model_type).requires_grad_(True)
    model, params = jgdn.load(torch_reference.save(theirs, tmp_path / "weights"), dtype="float32")

    def loss(params):
        logits = model.apply({"params": params}, IDS)
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], IDS[:, 1:]).mean(), logits

    gradients, logits = jax.jit(jax.grad(loss, has_aux=True))(params)
    want = theirs(input_ids=torch.tensor(IDS), labels=torch.tensor(IDS), use_cache=False)
    want.loss.backward()
    assert relative_error(logits, want.logits.detach().numpy()) < 1e-4

    # Saved as a checkpoint, their gradients come back under the names that transformers gives them on disk.
    from safetensors.numpy import load_file

    for parameter in theirs.parameters():
        parameter.data = parameter.grad
    wanted = load_file(torch_reference.save(theirs, tmp_path / "gradients") / "model.safetensors")
    wanted = {name.replace(".language_model", ""): value for name, value in wanted.items()}
    got = named_tensors(model.config, gradients)
    assert got.keys() == wanted.keys()
    assert max(relative_error(got[name], wanted[name]) for name in got) < 1e-3


@pytest.mark.parametrize("moe", [False, True])
def test_padding_anywhere_changes_no_logit(tmp_path, moe):
    model, params = jgdn.load(write_checkpoint(tmp_path, moe=moe))
    apply, alone = jax.jit(model.apply), np.tile(IDS[0], (3, 1))
    mask = np.stack([np.arange(70) < 40, np.arange(70) >= 30, np.arange(70) % 7 < 4])
    padded = np.full((3, 70), -100)
    padded[mask] = alone[:, :40].ravel()
    logits, want = apply({"params": params}, padded, mask), apply({"params": params}, alone, np.ones_like(mask))
    np.testing.assert_allclose(logits[mask].reshape(3, 40, -1), want[:, :40], atol=1e-4)
    assert not logits[~mask].any()


@pytest.mark.parametrize("kind", [{}, {"moe": True, "tied": True}, {"mtp": False}, {"fp8": True}], ids=str)
def test_init_makes_the_tree_that_load_gives(tmp_path, kind):
    model, params = jgdn.load(write_checkpoint(tmp_path, **kind), dtype="bfloat16")
    assert described(jax.eval_shape(model.init, jax.random.key(0), IDS)["params"]) == described(params)


def test_a_fresh_model_starts_near_the_uniform_loss(tmp_path):
    model, _ = jgdn.load(write_checkpoint(tmp_path))
    logits, _ = jax.jit(model.init_with_output)(jax.random.key(0), IDS)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, IDS).mean()
    assert logits.dtype == jnp.float32 and np.log(512) < loss < np.log(512) + 0.5


def test_the_documented_loop_lowers_the_loss(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "training.md").read_text()
    (loop,) = [block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "optax" in block]
    losses = []
    names = {"folder": write_checkpoint(tmp_path, **TWO_LAYERS), "destination": tmp_path / "new", "batches": [IDS] * 20}
    exec(loop, names := names | {"print": losses.append})
    assert len(losses) == 20 and losses[-1] < losses[0] - 0.5
    assert {x.dtype for x in jax.tree.leaves(names["params"])} == {np.dtype("float32")}
    np.testing.assert_array_equal(jgdn.load(tmp_path / "new")[1]["embed"], names["params"]["embed"])


def test_bad_input_is_named(tmp_path):
    model, params = jgdn.load(write_checkpoint(tmp_path))
    for arguments, message in [((IDS[0],), "batch, tokens"), ((IDS * 1.0,), "integers"), ((IDS, IDS[:1]), "mask")]:
        with pytest.raises(ValueError, match=message):
            model.apply({"params": params}, *arguments)
    with pytest.raises(ValueError, match="dtype must be one of"):
        jgdn.load(tmp_path, dtype="int8")
