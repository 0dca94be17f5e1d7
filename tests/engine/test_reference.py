"""The engine's real steps against transformers, on checkpoints that transformers itself saved."""

from itertools import pairwise

import numpy as np
import pytest

pytest.importorskip("torch")

from jgdn.checkpoint import open_checkpoint
from jgdn.checkpoint.safetensors import read_folder
from tests import torch_reference as reference
from tests.engine.probe import Probe

TOLERANCE = 1e-4
GAMMA = 3
OPTIONS = {"dtype": "float32", "max_model_len": 256, "max_num_batched_tokens": 64}
PROMPT = np.random.default_rng(0).integers(0, 512, 125).tolist()  # two chunks; the reply crosses into a third page
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def worst_error(got: np.ndarray, want: np.ndarray) -> float:
    """The largest relative error of any one position's logits."""
    assert got.shape == want.shape
    return float(np.max(np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)))


def check_target(model, completion, logits):
    want = reference.logits(model, PROMPT + completion.token_ids[:-1])
    assert worst_error(logits, want) < TOLERANCE
    assert completion.token_ids == want[len(PROMPT) - 1 :].argmax(-1).tolist()


def check_drafts(model, head, completion, drafts):
    """Returns how many drafts each step accepted."""
    tokens = PROMPT + completion.token_ids
    assert min(drafts) == len(PROMPT) and len(drafts[len(PROMPT)][0]) == GAMMA
    for last, (drafted, logits) in drafts.items():
        assert worst_error(logits, head.draft_logits(model, tokens[: last + 1], drafted.tolist())) < TOLERANCE
    return {after - before - 1 for before, after in pairwise(sorted(drafts))}


def case(model_type, tensor, *, tied=False, rope=None, marks=(), id, **saving):
    return pytest.param(model_type, tied, rope, saving, tensor, id=id, marks=marks)


slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("model_type", "tied", "rope", "saving", "tensor"),
    [
        case(
            "qwen3_5", "model.language_model.norm.weight", max_shard_size="200KB", id="multimodal-sharded", marks=slow
        ),
        case("qwen3_5_text", "lm_head.weight", id="text", marks=slow),
        case("qwen3_5", "model.language_model.norm.weight", tied=True, id="multimodal-tied", marks=slow),
        case("qwen3_5_text", "norm.weight", tied=True, id="text-tied", marks=slow),
        case("qwen3_5_text", "norm.weight", rope=YARN, id="yarn", marks=slow),
        case("qwen3_5_moe", "layers.0.mlp.experts.gate_up_proj", save_original_format=False, id="moe-fused"),
        case("qwen3_5_moe_text", "layers.0.mlp.experts.5.up_proj.weight", id="moe-one-by-one", marks=slow),
        case("qwen3_next", "layers.0.linear_attn.in_proj_qkvz.weight", id="next", marks=slow),
    ],
)
def test_target_and_drafts_match_transformers(tmp_path, model_type, tied, rope, saving, tensor):
    model = reference.build(model_type, tied=tied, rope=rope)
    head = reference.MTPHead(model)
    folder = reference.save(model, tmp_path, head, **saving)
    assert any(name.endswith(tensor) for name in read_folder(folder)), "transformers saved another layout"
    assert open_checkpoint(folder).config.tie_word_embeddings == tied

    with Probe(folder, num_speculative_tokens=GAMMA, **OPTIONS) as probe:
        completion, logits, drafts = probe.run(PROMPT, **GREEDY)
    check_target(model, completion, logits)
    assert 0 in check_drafts(model, head, completion, drafts)


def test_drafts_match_after_every_accepted_length(tmp_path):
    """A random head is never right when greedy. When sampling it often is, since it shares the target's noise."""
    model = reference.build("qwen3_5_text")
    head = reference.MTPHead(model)
    sampling = {**GREEDY, "max_tokens": 64, "temperature": 1.5, "seed": 0}
    with Probe(reference.save(model, tmp_path, head), num_speculative_tokens=GAMMA, **OPTIONS) as probe:
        check_target(model, *probe.run(PROMPT, **GREEDY)[:2])
        completion, logits, drafts = probe.run(PROMPT, **sampling)
    assert worst_error(logits, reference.logits(model, PROMPT + completion.token_ids[:-1])) < TOLERANCE
    assert check_drafts(model, head, completion, drafts) == set(range(GAMMA + 1))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_moe", "qwen3_next"])
def test_plain_decoding_matches_transformers(tmp_path, model_type):
    """The same models as above, as transformers leaves them: without a head. So speculation changes no token."""
    model = reference.build(model_type)
    with Probe(reference.save(model, tmp_path), **OPTIONS, num_speculative_tokens=None) as probe:
        assert probe.num_speculative_tokens == 0
        check_target(model, *probe.run(PROMPT, **GREEDY)[:2])


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"attention_factor": 1.3},
        {"beta_fast": 8, "beta_slow": 2, "truncate": False},
        {"mscale": 1.0, "mscale_all_dim": 0.5},
    ],
)
def test_yarn_frequencies_match_transformers(tmp_path, fields):
    model = reference.build("qwen3_5_text", rope={**YARN, **fields})
    frequencies, factor = open_checkpoint(reference.save(model, tmp_path)).config.rope_frequencies()
    rotary = reference.text_model(model).rotary_emb
    np.testing.assert_allclose(frequencies, rotary.inv_freq.numpy(), rtol=1e-6)
    assert factor == pytest.approx(rotary.attention_scaling) and factor != 1
