"""The blocks that ask the L2 cache for later weights: what they ask for, and that they change no result."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgdn.pallas.cards import H100
from jgdn.pallas.hopper import norm, read_ahead
from jgdn.pallas.hopper.mosaic import plgpu
from jgdn.pallas.hopper.registers import launch
from jgdn.pallas.kernels import Kernels
from jgdn.pallas.noise import Noise
from jgdn.pallas.norm import add_norm
from tests.pallas.conftest import needs_mosaic, run_kernel

pytestmark = needs_mosaic


@pytest.fixture
def small(monkeypatch):
    for name, value in {"LEAST_BYTES": 0, "PIECES": 9, "READERS": 4}.items():
        monkeypatch.setattr(read_ahead, name, value)


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="only the interpreter can report a request")
@pytest.mark.parametrize("grid", [{"a": 3}, {"a": 1, "b": 2}, {"a": 1, "b": 2, "c": 3}])
@pytest.mark.parametrize(
    ("choose", "want"),
    [
        (read_ahead.throughout, range(0, 20, 3)),
        (partial(read_ahead.from_the_start, turn=1), range(9, 18)),
        (partial(read_ahead.from_the_start, turn=2), range(18, 20)),
    ],
)
def test_each_wanted_piece_is_asked_for_once(small, monkeypatch, grid, choose, want):
    asked = []

    def reported(piece):
        def report(_, piece):
            """Lowered for a GPU, it is nothing."""

        report.meaning = lambda piece: jax.debug.callback(lambda number: asked.append(int(number)), piece[0, 0])
        plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))(report)(piece)

    def kernel(weight):
        ahead, out_type = choose(weight, 8), jax.ShapeDtypeStruct((1,), jnp.int32)
        return launch("idle", *read_ahead.with_readers(lambda _: None, grid, ahead), out_type)(ahead)

    monkeypatch.setattr("jax.experimental.pallas.mosaic_gpu.async_prefetch", reported)
    run_kernel(kernel, np.arange(20, dtype=np.int32).repeat(64 * 64).reshape(-1, 512))
    assert sorted(asked) == list(want)


@pytest.mark.parametrize("width", [512, 2048])
def test_a_norm_gives_the_same_bits(small, width):
    noise, kernel = Noise(), partial(norm.add_norm, eps=1e-6, fp8=False)
    arguments = noise((2, 8, width)), noise((8, width)), noise((width,), jnp.float32)
    with_later, without = (run_kernel(kernel, *arguments, later) for later in (noise((640, 256)), None))
    jax.tree.map(np.testing.assert_array_equal, with_later, without)


@pytest.mark.parametrize(("tokens", "rows", "reads"), [(8, 16_384, True), (8, 1024, False), (1024, 16_384, False)])
def test_only_a_large_weight_is_asked_for_and_only_with_few_tokens(tokens, rows, reads):
    x, later = (jax.ShapeDtypeStruct((n, 1024), jnp.bfloat16) for n in (tokens, rows))
    kernels = Kernels(H100)

    def run(x, later):
        return kernels(add_norm, x[None], x, jnp.zeros(1024), later=later, eps=1e-6, fp8=False)

    text = jax.jit(run).trace(x, later).lower(lowering_platforms=("cuda",)).as_text()
    assert (f"{rows // 8}x64x128xbf16" in text) == reads and not kernels.failed
    assert [jax.eval_shape(choice.error).shape for choice in kernels.choices.values()] == [()]
