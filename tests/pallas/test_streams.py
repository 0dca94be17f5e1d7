"""The kernels that mix Qwen4's residual streams."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgdn.pallas.common import streams as kernels
from jgdn.pallas.noise import Noise
from jgdn.pallas.stream_state import MixWeights, Streams
from jgdn.pallas.streams import mix_streams
from tests.pallas.conftest import needs_mosaic, portable, relative_error, run_kernel, unmet

pytestmark = needs_mosaic


def abstract(tokens, width=128, rank=64, splits=2, is_last=False, count=4):
    narrow, wide = (partial(jax.ShapeDtypeStruct, dtype=dtype) for dtype in (jnp.bfloat16, jnp.float32))
    inject = None if is_last else narrow((count, count * width))
    weights = MixWeights(wide((count * width,)), narrow((rank, count * width)), narrow((count * width, rank)), inject)
    return narrow((splits, tokens, width)), Streams(narrow((tokens, count * width)), wide((tokens, count))), weights


def example(*shape, **more):
    return mix_streams.example(Noise(), *abstract(*shape, **more)).arguments


@pytest.mark.parametrize(
    ("tokens", "width", "is_last", "few", "fp8"),
    [(8, 256, False, 8, True), (8, 128, True, 8, False), (16, 128, False, 8, True)],
    ids=["one tile", "the last mixer", "many tokens"],
)
def test_it_matches_the_reference(monkeypatch, tokens, width, is_last, few, fp8):
    monkeypatch.setattr(kernels, "FEW", few)
    arguments, constants = example(tokens, width, is_last=is_last), {"eps": 1e-6, "fp8": fp8}
    x, streams = run_kernel(partial(kernels.mix_streams, **constants), *arguments)
    want, wanted_streams = mix_streams.reference(*arguments, **constants)
    assert relative_error(x.values, want.values) < 1e-2
    assert relative_error(streams.values, wanted_streams.values) < 1e-3
    assert relative_error(streams.inject, wanted_streams.inject) < 2e-3
    assert (x.fp8 is not None) == fp8 and relative_error(x.rounded(), want.values) < 3e-2


def test_in_tiles_a_tokens_bits_depend_on_no_other():
    """With more tokens the partial sums are added by a kernel of their own, and a block takes several tiles."""
    (y, streams, weights), mix = example(24), portable(kernels.mix_streams_in_tiles, eps=1e-6, fp8=True)
    together = run_kernel(mix, y.at[:, 3].set(jnp.nan), streams, weights)
    alone = run_kernel(mix, y[:, 16:], Streams(*(part[16:] for part in streams)), weights)
    assert alone[0].fp8 is None and np.isfinite(alone[0].values.astype("f")).all()
    jax.tree.map(lambda all_, own: np.testing.assert_array_equal(all_[16:], own), together, alone)


def test_it_says_what_it_needs():
    assert not unmet(mix_streams, *abstract(8, 2560, 320))
    assert "rank" in unmet(mix_streams, *abstract(8, rank=10))
    assert "4 streams" in unmet(mix_streams, *abstract(8, count=2))
