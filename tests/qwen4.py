"""Small Qwen4 checkpoints that transformers saves, and their MTP head, from its layers put together as vLLM does."""

import copy

import numpy as np
import torch
import transformers

from tests import torch_reference, vision
from tests.checkpoints import END_OF_TEXT, text_config

BUDGET = 24
# With so many index heads no two groups tie at a score of 0, which transformers would settle in no fixed way.
FIELDS = {
    "num_hidden_layers": 3,
    "full_attention_interval": 3,
    "output_gate_type": "sigmoid",
    "hc_count": 4,
    "hc_lowrank": 10,
    **{"indexer_n_heads": 14, "indexer_kv_heads": 1, "indexer_head_dim": 20},
    **{"indexer_budget": BUDGET, "indexer_compress_ratio": 4},
}
NGRAMS = {
    **{"ple_layer_ids": [2], "ple_embed_dim": 64, "heads_per_ngram": 2},
    **{"ngram_vocab_size_base": 1000, "split_ngram_parts": 12},
}


def build(model_type="qwen4_moe", **shape):
    has_experts = model_type.removesuffix("_text") != "qwen4"
    shape = FIELDS | (NGRAMS if has_experts else {}) | shape
    if not model_type.endswith("_text"):
        return vision.build(has_experts, model_type=model_type, **shape)
    text = text_config(moe=has_experts, model_type=model_type, **shape)
    text["rope_parameters"] = {**text["rope_parameters"], "mrope_section": [2, 1, 1]}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**text))
    torch_reference.randomise(model, seed=0)
    return model


def tokens(length, seed=0):
    """With end tokens, at which the n-grams stop: alone, in a pair, and on both sides of a block's edge."""
    ids = np.random.default_rng([seed, length]).integers(256, size=length)
    ids[[place for place in (1, 30, 31, 40, 42, 63, 128) if place < length]] = END_OF_TEXT
    return ids.tolist()


class MTPHead(torch.nn.Module):
    """Keeps no cache, like `torch_reference.MTPHead`. It is a model of one layer, whose input a hook replaces."""

    def __init__(self, model):
        super().__init__()
        target = torch_reference.text_model(model)
        config, width = copy.deepcopy(target.config), target.config.hidden_size
        config.num_hidden_layers, config.layer_types, config.ple_layer_ids = 1, ["indexed_attention"], []
        self.hidden = [type(target)(config).eval()]  # in a list, so that its embedding is not saved
        self.layers, self.hyper_connection_mixer = self.hidden[0].layers, self.hidden[0].hyper_connection_mixer
        self.fc_embedding, self.fc_hidden = (torch.nn.Linear(width, width, bias=False) for _ in range(2))
        norm = type(target.hyper_connection_mixer.hc_norm)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = norm(width), norm(config.hc_count * width)
        torch_reference.randomise(self, seed=1)

    def draft_logits(self, model, known, drafts):
        """[drafts, vocab]: the logits that each of `drafts` was to be chosen from, given those before it."""
        target = torch_reference.text_model(model)
        streams, following, rows = _run(target, known[:-1])[1], known[1:], []
        for draft in drafts:
            embedded = self.fc_embedding(self.pre_fc_norm_embedding(target.embed_tokens(torch.tensor([following]))))
            x = self.fc_hidden(self.pre_fc_norm_hidden(streams).unflatten(-1, (-1, embedded.shape[-1])))
            x = (x + embedded[:, :, None]).flatten(-2)
            with self.layers[0].register_forward_pre_hook(lambda *_, x=x: (x,)):
                mixed, new = _run(self.hidden[0], following)
            rows.append(model.lm_head(mixed[0, -1]).numpy())
            streams, following = torch.cat([streams, new[:, -1:]], dim=1), [*following, draft]
        return np.stack(rows)


def _run(text_model, ids):
    """What its last mixer gives, and the streams that went into that."""
    seen = []
    with text_model.hyper_connection_mixer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        return text_model(input_ids=torch.tensor([ids]), use_cache=False).last_hidden_state, seen[0]
