"""Qwen4-35B-A3B's widths and sparse budget on the kernels, against transformers. It has fewer layers and experts."""

from dataclasses import asdict, replace

import numpy as np
import pytest

import jgdn
from jgdn.model.config import SHAPES, NGrams, interleave_layers
from tests.checkpoints import END_OF_TEXT, FP8_CONFIG
from tests.engine.driver import on_its_thread, prompt_of, submit
from tests.gpu.test_server import drafted_in_a_stream, serving

SHAPE = replace(
    SHAPES["Qwen4-35B-A3B"],
    layer_types=interleave_layers(4),
    vocab_size=16_384,
    num_experts=64,
    ngrams=NGrams.of([1], rows=10_000, heads=16, embed_dim=2048, end_token=END_OF_TEXT),
)
BUDGET, GAMMA = SHAPE.indexer.budget, 3
# So hot that the noise, which the drafter shares, decides most draws: random weights then accept runs of any length.
HOT = {"temperature": 6.0, "ignore_eos": True, "max_tokens": 200, "logprobs": 0}
OPTIONS = {"max_model_len": 8192, "num_gpu_blocks_override": 256, "max_num_batched_tokens": 512, "warmup": False}


@pytest.fixture
def make_qwen4(make_reference, tmp_path):
    import torch
    import transformers

    from tests import qwen4, torch_reference
    from tests.gpu.reference import DEVICE, Reference, to_fp8

    if not hasattr(transformers, "Qwen4MoeTextConfig"):
        pytest.skip("this transformers has no Qwen4")

    class Qwen4Reference(Reference):
        def __init__(self, fp8):
            """As in Qwen's FP8 release, only the routed experts are quantised."""
            known = transformers.Qwen4MoeTextConfig().to_dict().keys() - {"layer_types"}
            fields = {name: value for name, value in asdict(SHAPE).items() if name in known}
            fields |= {"num_hidden_layers": 4, "full_attention_interval": 4, "eos_token_id": END_OF_TEXT}
            fields |= {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128, "indexer_budget": BUDGET}
            fields |= {"indexer_compress_ratio": 4, "ple_layer_ids": [2], "ple_embed_dim": SHAPE.ngrams.embed_dim}
            fields |= {"heads_per_ngram": 8, "ngram_vocab_size_base": 10_000}
            rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
            config = transformers.Qwen4MoeTextConfig(**fields, rope_parameters=rope)
            with torch.device(DEVICE):
                model = transformers.AutoModelForCausalLM.from_config(
                    config, dtype=torch.bfloat16, experts_implementation="eager"
                )
                torch_reference.randomise(model, seed=0)
                head = qwen4.MTPHead(model).to(torch.bfloat16)
            self.model, self.fp8, self.attention = model, fp8, model.model.layers[3].self_attn
            self.attention.q_norm.weight.data += 2  # or it would average so many values that no choice mattered
            self.quantised = {name: w for name, w in model.named_parameters() if fp8 and ".experts." in name}
            tensors = model.state_dict()
            for name, weight in self.quantised.items():
                values, scale = to_fp8(weight, 128)
                tensors |= {name: values.reshape(weight.shape), f"{name}_scale_inv": scale.squeeze((-3, -1))}
            if fp8:
                model.config.quantization_config = FP8_CONFIG
            how = {"state_dict": tensors, "save_original_format": False}
            self.folder = torch_reference.save(model, tmp_path / "model", head, **how)

    return Qwen4Reference


def together(engine, prompts):
    replies = on_its_thread(engine, lambda: [submit(engine, p, **HOT, seed=len(p)) for p in prompts])
    return [(prompt, reply.wait()) for prompt, reply in zip(prompts, replies, strict=True)]


@pytest.mark.parametrize(
    ("fp8", "kernels"), [(True, "pallas"), (False, "portable")], ids=["fp8-pallas", "bf16-portable"]
)
def test_it_is_as_close_to_float32_as_transformers_at_its_precision(make_qwen4, fp8, kernels):
    """One reply crosses the sparse budget, beside one far beyond it. A third resumes that from the prefix cache."""
    reference, rng = make_qwen4(fp8), np.random.default_rng(0)
    options = OPTIONS | {"kernels": kernels, "max_num_seqs": 2, "num_speculative_tokens": GAMMA}
    with jgdn.Engine(reference.folder, **options) as engine:
        sent = together(engine, [rng.integers(SHAPE.vocab_size, size=n).tolist() for n in (BUDGET - 30, 2 * BUDGET)])
        sent += together(engine, [sent[1][0] + sent[1][1].ids + prompt_of(70)])
        moe = engine._loop.runner.params["layers_0"]["moe"]
        assert engine.backend == "pallas" and not engine._loop.runner.compiler._failed
        assert (hasattr(moe["down"], "scale"), hasattr(moe["shared"]["down"], "scale")) == (fp8, False)
    assert sent[2][1].updates[-1].usage.cached_tokens > 2 * BUDGET
    assert {run for _, reply in sent for run in reply.runs} == set(range(1, GAMMA + 2))

    def drawn(scored):
        return np.array(
            [own[len(p) - 1 :][np.arange(len(r.ids)), r.ids] for own, (p, r) in zip(scored, sent, strict=True)]
        )

    sequences = [prompt + reply.ids[:-1] for prompt, reply in sent]
    want, peer = map(drawn, reference.logprobs(sequences))
    reference.attention.indexer.token_budget = 4 * BUDGET
    got = np.array([[token.logprobs.logprob for token in reply.tokens] for _, reply in sent])
    ours, theirs, dense = (np.abs(x - want) for x in (got, peer, drawn(reference.logprobs(sequences)[0])))
    print(f"\nQwen4 {'FP8' if fp8 else 'bf16'}: {ours.mean():.4f} nats from float32, transformers {theirs.mean():.4f}")
    print(f"worst reply {ours.mean(axis=1).max():.4f}, dense attention {dense[1:].mean():.4f}")
    assert ours.mean() < 1.15 * theirs.mean() and ours.mean(axis=1).max() < 2 * theirs.mean()
    assert dense[1:].mean() > 2 * theirs.mean(), "this test would not notice a wrong choice of groups"


def test_the_server_streams_speculated_tokens_on_the_kernels(make_qwen4):
    with serving(make_qwen4(fp8=True).folder) as (log, post):
        drafted = drafted_in_a_stream(post)
    print(f"\nQwen4: {drafted} of 100 tokens drafted")
    assert drafted > 50 and "kernels: pallas, drafts a step: 8" in log


def test_deterministic_has_the_same_bits_alone_and_with_drafts_among_others(gpu, monkeypatch):
    monkeypatch.setitem(SHAPES, "Qwen4-35B-A3B", SHAPE)
    options = OPTIONS | {"kernels": "pallas", "load_format": "dummy", "quantization": "fp8", "deterministic": True}
    prompts = [np.random.default_rng(n).integers(SHAPE.vocab_size, size=n).tolist() for n in (BUDGET - 30, 3000, 9)]

    def bits(sent):
        return [(reply.ids, [token.logprobs.logprob for token in reply.tokens]) for _, reply in sent]

    with jgdn.Engine("Qwen4-35B-A3B", **options, max_num_seqs=1, num_speculative_tokens=0) as engine:
        alone = bits(together(engine, prompts))
    crowded = {"max_num_seqs": 4, "num_speculative_tokens": GAMMA, "max_num_batched_tokens": 1024}
    with jgdn.Engine("Qwen4-35B-A3B", **options | crowded) as engine:
        assert bits(together(engine, prompts)) == alone and engine.backend == "pallas"
