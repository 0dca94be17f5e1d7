"""Training the demo model: its text, its unrolled drafts against transformers, and the checkpoint that it writes."""

import itertools
import json
import random
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jgdn
from scripts import train_demo
from scripts.demo import learning, sources
from scripts.demo.conversations import TEMPLATE, conversations
from scripts.demo.corpus import VOCAB, Corpus
from scripts.train_demo import Trainer

DEMO = TEMPLATE.parent
DRAFTS = 3


def test_held_out_files_are_never_trained_on():
    held_out = sources.held_out_texts()
    assert len(held_out) >= 10
    standard_library = sources.sysconfig.get_path("stdlib")
    trained = {path.as_posix().removeprefix(f"{standard_library}/") for path in sources.training_files()}
    assert len(trained) > 300
    assert not trained & set(held_out)


def test_conversations_close_their_thinking_and_end():
    source = 'def double(x):\n    """Return twice the number."""\n    return 2 * x\n'
    chats = [chat for seed in range(60) for chat in conversations(source, random.Random(seed))]
    assert all(chat.endswith("<|im_end|>\n") and chat.count("<think>") == chat.count("</think>") > 0 for chat in chats)
    for expected in ("def double(x):\n    return 2 * x\n```", "<function=double>\n<parameter=x>\n", "<think>\n\n</"):
        assert any(expected in chat for chat in chats)


@pytest.mark.slow
def test_the_model_and_its_drafts_match_transformers():
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file
    from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

    tensors = {name: tensor.float() for name, tensor in load_file(DEMO / "model.safetensors").items()}
    tokens = np.random.default_rng(0).integers(VOCAB, size=(1, 256))
    model, params = jgdn.load("demo", dtype="float32")
    got = jax.jit(lambda params: learning.predict(params, tokens, DRAFTS, model))(params)

    target = AutoModelForCausalLM.from_pretrained(DEMO, dtype=torch.float32)
    one_layer = json.loads((DEMO / "config.json").read_text()) | {"num_hidden_layers": 1, "dtype": "float32"}
    head = AutoModel.from_config(AutoConfig.for_model(**one_layer | {"layer_types": ["full_attention"]}))
    head.load_state_dict(
        {name: tensors.get(f"mtp.{name}", tensors["model.embed_tokens.weight"]) for name in head.state_dict()},
        strict=True,
    )

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], 1 + tensors[f"mtp.pre_fc_norm_{name}.weight"], 1e-6)

    def join(embedded, hidden):
        return torch.cat([norm(embedded, "embedding"), norm(hidden, "hidden")], -1) @ tensors["mtp.fc.weight"].T

    def check(logits, hidden):
        want = target.lm_head(hidden).numpy()
        assert np.linalg.norm(logits - want) < 1e-4 * np.linalg.norm(want)

    with torch.no_grad():
        embedded = target.model.embed_tokens(torch.from_numpy(tokens))
        hidden = target.model(inputs_embeds=embedded).last_hidden_state
        check(got[0], hidden)
        for start in (0, 200):
            inputs = join(embedded[:, 1 : start + 2], hidden[:, : start + 1])
            for draft in range(1, DRAFTS + 1):
                drafted = head(inputs_embeds=inputs).last_hidden_state[:, -1:]
                check(got[draft][:, start], drafted[:, 0])
                inputs = torch.cat([inputs, join(embedded[:, start + draft + 1, None], drafted)], 1)


@pytest.mark.slow
def test_training_lowers_the_loss_and_writes_a_checkpoint_of_the_demos_shape(tmp_path, monkeypatch):
    monkeypatch.setattr(train_demo, "time", SimpleNamespace(monotonic=itertools.count().__next__))  # a step a second
    monkeypatch.setattr(train_demo, "WARMUP_STEPS", 10)
    monkeypatch.setattr(train_demo, "REPORTS", 2)
    stream = np.resize(np.arange(100, 137, dtype=np.uint16), 4000)
    trainer = Trainer(Corpus((DEMO / "tokenizer.json").read_text(), stream, stream, np.arange(5), stream), 2, 64)
    before, _ = trainer.evaluate()
    trainer.train(10, tmp_path)
    assert trainer.evaluate()[0] < before - 0.5
    model, params = jgdn.load(tmp_path, dtype="float32")
    assert model.config == jgdn.load("demo")[0].config
    for saved, trained in zip(*map(jax.tree.leaves, (params, trainer.weights)), strict=True):
        np.testing.assert_array_equal(saved, trained.astype(jnp.bfloat16))
