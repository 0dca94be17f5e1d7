"""`jgdn.load`'s Qwen4 against transformers, on checkpoints that transformers saved."""

from functools import partial

import jax
import numpy as np
import pytest

import jgdn

pytest.importorskip("torch")

import torch

from jgdn.checkpoint.huggingface import named_tensors
from tests import qwen4, torch_reference, vision
from tests.pictures import picture, user

TOLERANCE = 1e-3
slow = pytest.mark.slow


def wanted(model, ids):
    return torch.tensor(torch_reference.logits(model, ids)).log_softmax(-1).numpy()


def loaded(model, folder, head=None):
    module, params = jgdn.load(vision.save(model, folder, head))
    return module, {"params": params}


@pytest.mark.parametrize(
    ("model_type", "shape"),
    [
        ("qwen4_moe_text", {}),
        pytest.param("qwen4_exp", {"ple_layer_ids": [1, 2], "ngram_size": 4, "ple_embed_dim": 60}, marks=slow),
        pytest.param("qwen4_exp_text", {"indexer_compress_ratio": 8, "output_gate_type": None}, marks=slow),
        pytest.param("qwen4", {"hc_count": 3}, marks=slow),
        pytest.param("qwen4_text", {}, marks=slow),
    ],
)
def test_packed_documents_match_transformers(tmp_path, model_type, shape):
    """The second document starts inside a group of the first's. Both go past the sparse budget."""
    model, documents = qwen4.build(model_type, **shape), [qwen4.tokens(70), qwen4.tokens(45)[2:]]
    module, variables = loaded(model, tmp_path)
    ids, segments = np.concatenate(documents)[None], np.repeat([0, 1], [70, 43])[None]
    got = jax.nn.log_softmax(jax.jit(module.apply)(variables, ids, segment_ids=segments))[0]
    want = np.concatenate([wanted(model, document) for document in documents])
    np.testing.assert_allclose(got, want, atol=TOLERANCE, rtol=0)

    dense = qwen4.build(model_type, **shape | {"indexer_budget": 2048})
    assert np.abs(wanted(dense, documents[0]) - want[:70]).max() > 100 * TOLERANCE, "the choice of groups must matter"


@slow
def test_images_and_the_first_draft_match_transformers(tmp_path):
    model = qwen4.build("qwen4_moe")
    module, variables = loaded(model, tmp_path, head := qwen4.MTPHead(model))
    prompt, pixels = vision.inputs([user("What is ", picture(50, 70), " of?")])
    apply = jax.jit(partial(module.apply, image_grid_thw=pixels["image_grid_thw"]))
    got = jax.nn.log_softmax(apply(variables, np.array([prompt]), pixel_values=pixels["pixel_values"]))[0]
    np.testing.assert_allclose(got, vision.logprobs(model, prompt, pixels), atol=TOLERANCE, rtol=0)

    def first_draft(module, ids):
        return module.logits(module.predict(ids, drafts=2)[1][0, -2])

    ids = qwen4.tokens(60)
    got = jax.jit(partial(module.apply, method=first_draft))(variables, np.array([ids]))
    np.testing.assert_allclose(got, head.draft_logits(model, ids, [0])[0], atol=TOLERANCE, rtol=0)


@slow
def test_gradients_match_transformers(tmp_path):
    model, ids = qwen4.build("qwen4_moe_text"), np.array([qwen4.tokens(50)])
    module, variables = loaded(model, tmp_path)
    grads = jax.jit(jax.grad(lambda v: -module.apply(v, ids, method="logprobs").mean()))(variables)["params"]
    model.requires_grad_(True)(input_ids=torch.tensor(ids), labels=torch.tensor(ids), use_cache=False).loss.backward()
    got, compared = named_tensors(module.config, grads), set()
    for name, weight in model.named_parameters():
        if "indexer" in name:
            assert weight.grad is None and not got[name].any()
        elif ".experts." not in name:
            want = weight.grad.numpy()[: len(got[name])]  # a table's last rows are padding
            assert np.linalg.norm(got[name] - want) < TOLERANCE * np.linalg.norm(want), name
            compared.add(name)
    assert "model.layers.1.ple.ple_embedding.ngram_embedding.weight" in compared
