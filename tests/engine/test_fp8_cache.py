"""An engine whose keys and values are in FP8."""

import shutil

import numpy as np
import pytest

from jgdn.checkpoint import CheckpointError
from jgdn.checkpoint.convert import convert
from tests.checkpoint.conftest import store
from tests.checkpoints import PREFIX, random_tensors, text_config
from tests.engine.conftest import HOT, start
from tests.engine.driver import forget_prefixes, prompt_of


@pytest.fixture(scope="module")
def unscaled(tiny):
    with start(tiny, max_num_seqs=1, kv_cache_dtype="fp8") as engine:
        yield engine


def test_it_holds_more_stays_close_and_keeps_states_in_its_pages_exactly(unscaled, solo, crowded):
    sampling, engine = HOT | {"seed": 1, "max_tokens": 30, "logprobs": 0}, unscaled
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


def test_a_checkpoints_scales_bring_its_keys_and_values_into_range(tiny, unscaled, tmp_path):
    """The same model, with keys and values far outside FP8's range and the scales that undo that."""
    folder, tensors = shutil.copytree(tiny, tmp_path / "scaled"), random_tensors(text_config())
    for layer, k_scale, v_scale in [(f"{PREFIX}layers.3", 640, 3e-4), ("mtp.layers.0", 3e-3, 5000)]:
        at = f"{layer}.self_attn"
        tensors[f"{at}.k_norm.weight"] = (1 + tensors[f"{at}.k_norm.weight"]) * k_scale - 1
        tensors[f"{at}.q_norm.weight"] = (1 + tensors[f"{at}.q_norm.weight"]) / k_scale - 1
        tensors[f"{at}.v_proj.weight"] *= v_scale
        tensors[f"{at}.o_proj.weight"] /= v_scale
        tensors |= {f"{at}.k_scale": np.float32([k_scale]), f"{at}.v_scale": np.float32([v_scale])}
    store(folder, tensors)

    prompt, sampling = prompt_of(70, 5), HOT | {"seed": 1, "max_tokens": 30, "logprobs": 0}
    with start(convert(folder, tmp_path / "converted"), max_num_seqs=1, kv_cache_dtype="fp8") as engine:
        got, want = engine.generate(prompt, **sampling), unscaled.generate(prompt, **sampling)
        engine.update_weights(folder)
        with pytest.raises(CheckpointError, match="kv_scales"):
            engine.update_weights(tiny)
    assert (got.token_ids, got.usage.steps) == (want.token_ids, want.usage.steps)
    np.testing.assert_allclose(*([entry.logprob for entry in reply.logprobs] for reply in (got, want)), atol=1e-3)
