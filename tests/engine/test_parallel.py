"""Tensor parallelism, on virtual CPU devices."""

import math
import re

import jax
import pytest

from jgdn.model.parameter import bytes_on_device
from tests.checkpoints import TWO_LAYERS, write_checkpoint
from tests.engine.conftest import HOT, PLAIN, start
from tests.engine.driver import on_its_thread, prompt_of, submit

pytestmark = pytest.mark.slow
VOCAB = 32_768  # so that a row of logits is plainly larger than anything that may be gathered
REQUESTS = [
    (prompt_of(3), HOT | {"seed": 1, "logprob_token_ids": [3, VOCAB - 1]}),
    (prompt_of(150), {"temperature": 0, "logprobs": 2}),
    (prompt_of(70), HOT | {"seed": 2, "top_k": 20, "top_p": 0.9}),
    (prompt_of(9), HOT | {"seed": 3, "top_p": 0.99, "presence_penalty": 1}),
]


@pytest.fixture(scope="module", params=[False, True], ids=["dense", "moe"])
def alone(request, tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), moe=request.param, vocab_size=VOCAB, **TWO_LAYERS)
    with start(folder, **PLAIN) as one:
        yield folder, one, [one.generate(prompt, **sampling, max_tokens=25).token_ids for prompt, sampling in REQUESTS]


def collectives(program, kind):
    """The number of values that each such instruction of a compiled program gives."""
    results = re.findall(rf"= (.*?) {kind}(?:-start)?\(", program.as_text())
    sizes = [re.findall(r"\w+\[([\d,]*)\]", result) for result in results]
    return [max(math.prod(int(n) for n in size.split(",") if n) for size in each) for each in sizes]


@pytest.mark.parametrize("devices", [2, 4])
def test_shares(alone, devices):
    folder, one, answers = alone
    with start(folder, tensor_parallel_size=devices, max_num_seqs=4) as many:
        replies = on_its_thread(many, lambda: [submit(many, p, **sampling, max_tokens=25) for p, sampling in REQUESTS])
        for want, reply in zip(answers, replies, strict=True):
            assert reply.wait().ids == want
        assert max(replies[0].runs) > 3 and (many._loop.scheduler.buckets[0].is_tree or many.config.num_experts)

        runner, whole = many._loop.runner, one._loop.runner

        def share(pick):
            return on_its_thread(many, lambda: bytes_on_device(pick(runner))) / bytes_on_device(pick(whole))

        assert share(lambda r: {name: r.params[name] for name in whole.params}) < 1.02 / devices
        assert share(lambda r: r.params["layers_0"]) < 1.1 / devices
        assert share(lambda r: r.cache.layers["linear_attention"].recurrent) / many._memory.slots == 1 / devices
        assert share(lambda r: r.cache.pages.data[:1, :1]) == 1 / 2  # two KV heads
        assert all(len(leaf.addressable_shards) == devices for leaf in jax.tree.leaves(runner.params))

        names = {key[0] for key in runner._compiled}
        assert names >= {"forward", "finish", "draw", "draw_with_options", "logprobs"}
        for key, future in runner._compiled.items():
            program, rows = future.result(), getattr(key[1], "rows", key[1]) if key[1:] else 1
            reduced, gathered = collectives(program, "all-reduce"), collectives(program, "all-gather")
            assert not collectives(program, "all-to-all")
            if key[0] == "forward":  # two a layer, one for the embedding, and one for whether the logits are finite
                assert len(reduced) == 2 * many.config.num_hidden_layers + 2 and not gathered
                assert min(reduced) == rows * key[1].width
                assert max(reduced) == key[1].tokens * many.config.hidden_size
            elif key[0] != "draft_weights":  # at most the sampler's candidates: 64 groups of 64 a position
                assert max(reduced + gathered, default=0) <= rows * many._loop.scheduler.width * 64 * 64, key
                assert max(gathered, default=0) <= rows * many._loop.scheduler.width * VOCAB // 64, key
