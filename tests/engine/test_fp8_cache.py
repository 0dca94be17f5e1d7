"""An engine whose keys and values are in FP8."""

import numpy as np

from tests.engine.conftest import HOT, start
from tests.engine.driver import forget_prefixes, prompt_of


def test_it_holds_more_stays_close_and_keeps_states_in_its_pages_exactly(tiny, solo, crowded):
    sampling = HOT | {"seed": 1, "max_tokens": 30, "logprobs": 0}
    with start(tiny, max_num_seqs=1, kv_cache_dtype="fp8") as engine:
        assert 4 * engine._memory.page_size == crowded._memory.page_size  # which is float32
        history = prompt_of(100) + engine.generate(prompt_of(100), **sampling).token_ids + prompt_of(9)
        hit = engine.generate(history, **sampling)
        forget_prefixes(engine)
        miss = engine.generate(history, **sampling)
    assert (hit.usage.cached_tokens, miss.usage.cached_tokens) == (129, 0)
    assert hit.token_ids == miss.token_ids and hit.tokens_per_step > 2
    scored = solo.generate(history + hit.token_ids, max_tokens=0, prompt_logprobs=0).prompt_logprobs[-30:]
    got, again, exact = ([entry.logprob for entry in entries] for entries in (hit.logprobs, miss.logprobs, scored))
    np.testing.assert_allclose(got, again, atol=1e-3)
    assert 1e-4 < np.abs(np.subtract(got, exact)).mean() < 0.03
