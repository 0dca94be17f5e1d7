"""What the built-in model promises: it is small, its drafts are accepted, and its chat replies end."""

from pathlib import Path

import pytest

from scripts import reinforce_demo
from scripts.bench import demo
from scripts.bench.__main__ import main as bench
from scripts.demo.conversations import TEMPLATE
from tests.engine.conftest import PLAIN, start_optimised


@pytest.fixture(scope="module")
def engine():
    with start_optimised("demo", max_num_seqs=1, max_model_len=8704) as engine:  # as in the engine's tests
        yield engine


def test_it_fits_in_the_package():
    assert sum(file.stat().st_size for file in TEMPLATE.parent.iterdir()) <= 14 * 2**20


def test_held_out_prompts_give_two_tokens_a_step_even_without_repetition(engine):
    figures = demo.acceptance(engine, demo.held_out_prompts(12), max_tokens=48, temperature=0)
    assert figures["tokens_per_step"] >= 2
    assert figures["tokens_per_step_without_repetition"] >= 2


@pytest.mark.parametrize("thinking", [True, False])
def test_a_chat_reply_closes_its_thinking_and_ends(engine, thinking):
    messages = [{"role": "user", "content": "Return the length of a list."}]
    reply = engine.generate(messages, max_tokens=200, chat_template_kwargs={"enable_thinking": thinking})
    assert reply.finish_reason == "stop"
    assert reply.text.count("</think>") == thinking
    assert "```python\ndef " in reply.text


def test_repetition_is_counted_from_the_eighth_token_of_a_copy():
    run = list(range(10))
    assert demo.repeats(run, [*run, 99]).tolist() == [False] * 7 + [True] * 3 + [False]
    assert not demo.repeats([], run).any()


@pytest.fixture(scope="module")
def exact(engine):
    return demo.perplexity(engine)["perplexity"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "cost"), [({"quantization": "fp8"}, 0.02), ({"quantization": "int4", "kv_cache_dtype": "fp8"}, 0.1)]
)
def test_fewer_bits_cost_little_perplexity(exact, options, cost):
    with start_optimised("demo", **options, **PLAIN, max_num_batched_tokens=512) as quantised:
        rounded = demo.perplexity(quantised)["perplexity"]
    assert exact < 20
    assert rounded != exact
    assert rounded < (1 + cost) * exact


@pytest.mark.slow
def test_the_benchmark_reports_the_same_perplexity(exact):
    accepted, *_, scored = bench(["demo", "--only", "acceptance", "float32", "--prompts", "1", "--max-tokens", "16"])
    assert accepted["tokens"] == 15 and scored["perplexity"] == pytest.approx(exact, rel=1e-4)


@pytest.mark.slow
def test_rewards_teach_it_to_write_numbers(engine):
    try:
        rewards = list(reinforce_demo.train(engine, 8))
    finally:
        engine.update_weights("demo")
    assert rewards[-1] > rewards[0] + 0.3
    assert len(Path(reinforce_demo.__file__).read_text().splitlines()) < 80
