"""The MTP head's first pass over a step that has prompts in it."""

import jax
import jax.numpy as jnp
import numpy as np

import jgdn
from jgdn.model.attention import GatedAttention
from jgdn.model.batch import ForwardBatch
from jgdn.model.mixer import CacheSizes
from jgdn.pallas.noise import Noise
from jgdn.pallas.rows import DecodeRows, Row, prefill_rows
from tests.checkpoints import write_checkpoint


def test_each_rows_last_token_alone_gets_what_it_gets_among_all(tmp_path):
    """A decode row, two chunks, and a dead row whose place is inside a chunk."""
    (model, params), noise = jgdn.load(write_checkpoint(tmp_path), dtype="float32"), Noise()
    config, none, dead = model.config, jnp.zeros(4, jnp.int32), Row(0, 0, -1, -1)
    decode = DecodeRows(jnp.array([0, -1, -1, -1]), none + 63, none + 3, none, none, 3)
    prefill, _ = prefill_rows(4, [dead, Row(1, 100, 1, 1, position=70), Row(3, 1, -1, 2), dead])
    batch = ForwardBatch.of(config, 256, decode, prefill, jnp.arange(12).reshape(4, 3))
    pages = GatedAttention.empty_cache(config, config.num_hidden_layers + 1, CacheSizes(4, 12, 3, jnp.float32))
    inputs = jnp.arange(256), noise((256, config.hidden_size), jnp.float32), pages.replace(data=noise.like(pages.data))
    draft = jax.jit(lambda keep: model.apply({"params": params}, *inputs, batch, keep, method="draft"))

    last = jnp.array([1, 163, 192, 70, 0, 0, 0, 0])
    (got, cached), (want, all_cached) = draft(last), draft(None)
    np.testing.assert_allclose(got[:3], want[last[:3]], atol=1e-4)
    np.testing.assert_allclose(cached.data, all_cached.data, atol=1e-5)
    assert batch.alone(last)[1].tolist() == [True] * 3 + [False] * 5
