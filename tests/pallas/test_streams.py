"""The kernels that mix Qwen4's residual streams."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgdn.pallas.common import streams as kernels
from jgdn.pallas.hopper import streams as hopper
from jgdn.pallas.noise import Noise
from jgdn.pallas.stream_state import MixWeights, Streams
from jgdn.pallas.streams import mix_streams
from tests.pallas.conftest import (
    lower_for_cuda,
    needs_mosaic,
    portable,
    relative_error,
    run_kernel,
    start_up_error,
    unmet,
)

pytestmark = needs_mosaic


def abstract(tokens, width=128, rank=64, splits=2, is_last=False, count=4):
    narrow, wide = (partial(jax.ShapeDtypeStruct, dtype=dtype) for dtype in (jnp.bfloat16, jnp.float32))
    inject = None if is_last else narrow((count, count * width))
    weights = MixWeights(wide((count * width,)), narrow((rank, count * width)), narrow((count * width, rank)), inject)
    return narrow((splits, tokens, width)), Streams(narrow((tokens, count * width)), wide((tokens, count))), weights


def example(*shape, **more):
    return mix_streams.example(Noise(), *abstract(*shape, **more)).arguments


def compare(kernel, arguments, fp8):
    constants = {"eps": 1e-6, "fp8": fp8}
    x, streams = run_kernel(partial(kernel, **constants), *arguments)
    want, wanted_streams = mix_streams.reference(*arguments, **constants)
    assert relative_error(x.values, want.values) < 1e-2
    assert relative_error(streams.values, wanted_streams.values) < 1e-3
    assert relative_error(streams.inject, wanted_streams.inject) < 2e-3
    assert (x.fp8 is not None) == fp8 and relative_error(x.rounded(), want.values) < 3e-2


@pytest.mark.parametrize(
    ("tokens", "width", "is_last", "few", "fp8"),
    [(8, 256, False, 8, True), (8, 128, True, 8, False), (16, 128, False, 8, True)],
    ids=["one tile", "the last mixer", "many tokens"],
)
def test_it_matches_the_reference(monkeypatch, tokens, width, is_last, few, fp8):
    monkeypatch.setattr(kernels, "FEW", few)
    monkeypatch.setattr(kernels, "SPAN", 256)
    compare(kernels.mix_streams, example(tokens, width, is_last=is_last), fp8)


@pytest.mark.parametrize(
    ("tokens", "width", "is_last", "processors"),
    [(128, 384, False, 1), (256, 128, True, 16)],
    ids=["more steps than stages", "split streams, in the last mixer"],
)
def test_hoppers_gemms_match_the_reference(monkeypatch, tokens, width, is_last, processors):
    monkeypatch.setattr(kernels, "FEW", 8)
    monkeypatch.setattr(hopper, "PROCESSORS", processors)
    y, streams, weights = example(tokens, width, 128, is_last=is_last)
    sizes = np.random.default_rng(0).uniform(0.2, 5, (tokens, 4)).repeat(width, axis=1)  # so that each has its own RMS
    streams = streams._replace(values=(streams.values * sizes).astype(jnp.bfloat16))
    compare(hopper.mix_streams, (y, streams, weights), not is_last)


@pytest.mark.parametrize(("tokens", "splits"), [(136, 4), (4096, 1)])
def test_hoppers_gemms_fit_shared_memory(tokens, splits):
    text = lower_for_cuda(partial(hopper.mix_streams, eps=1e-6, fp8=True), *abstract(tokens, 2048, 256, splits))
    assert "streams_add_down" in text and "dot_general" not in text


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="too large to interpret")
@pytest.mark.parametrize("tokens", [8, 56, 288, 4096])
def test_start_up_check(tokens):
    assert start_up_error(mix_streams, *abstract(tokens, 2048, 256), eps=1e-6, fp8=False) < 1e-2


def test_in_tiles_a_tokens_bits_depend_on_no_other():
    """With more tokens the partial sums are added by a kernel of their own, and a block takes several tiles."""
    (y, streams, weights), mix = example(40), portable(kernels.mix_streams_in_tiles, eps=1e-6, fp8=True)
    together = run_kernel(mix, y.at[:, 3].set(jnp.nan), streams, weights)
    alone = run_kernel(mix, y[:, 24:], Streams(*(part[24:] for part in streams)), weights)
    assert alone[0].fp8 is None and np.isfinite(alone[0].values.astype("f")).all()
    jax.tree.map(lambda all_, own: np.testing.assert_array_equal(all_[24:], own), together, alone)


def test_it_says_what_it_needs():
    assert not unmet(mix_streams, *abstract(8, 2560, 320))
    assert "rank" in unmet(mix_streams, *abstract(8, rank=10))
    assert "4 streams" in unmet(mix_streams, *abstract(8, count=2))
