"""A state comes back from the pages as it was, whatever was written to other pages meanwhile."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgdn.device import paging
from jgdn.device.cache import CacheLayout
from jgdn.model.config import DELTA, ModelConfig, interleave_layers
from jgdn.model.mixer import CacheSizes
from jgdn.pallas.kv_write import kv_write_reference
from jgdn.pallas.noise import Noise

CONFIG = ModelConfig(
    hidden_size=64, layer_types=interleave_layers(8), num_attention_heads=2, num_key_value_heads=1, head_dim=64,
    linear_num_key_heads=1, linear_num_value_heads=2,
)  # fmt: skip


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_state_survives_in_the_pages(dtype):
    layout, noise = CacheLayout(CONFIG, CacheSizes(3, 40, 4, dtype)), Noise()
    cache = layout.empty()
    state = jax.tree.map(noise.like, cache.layers[DELTA])
    ids = np.random.default_rng(0).permutation(np.arange(1, 40))[: paging.pages_for_state(layout)]
    assert len(ids) > 5
    running = cache.replace(layers=cache.layers | {DELTA: state})
    pages = jax.jit(partial(paging.save_state, layout))(running, np.int32([1, 71, *ids])).pages

    token = noise((8, 6 * 64), dtype), *[jnp.zeros(64)] * 2, *[jnp.ones((8, 8))] * 2, jnp.arange(8)
    _, pages = jax.jit(lambda pages: kv_write_reference(*token, pages.replace(layer=jnp.array([1])), eps=1e-6))(pages)
    loaded = jax.jit(partial(paging.load_state, layout))(cache.with_pages(pages), np.int32([2, 71, *ids])).layers[DELTA]

    history = np.arange(68, 71) % 7
    assert jnp.isnan(state.recurrent[:, 1].view(jnp.bfloat16)).any()
    np.testing.assert_array_equal(loaded.recurrent[:, 2], state.recurrent[:, 1])
    np.testing.assert_array_equal(loaded.window[:, 2, history], state.window[:, 1, history])
    assert not loaded.recurrent[:, :2].any() and not loaded.window[:, :2].any()
