"""Several steps with rollback, against the convolution of the accepted tokens alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgdn.model.config import SHAPES
from jgdn.pallas.conv_decode import conv_decode_check, conv_decode_kernel, conv_decode_reference
from jgdn.pallas.rows import DecodeRows
from tests.pallas.conftest import kernel_runner, lower_for_cuda, needs_mosaic, relative_error, run_kernel
from tests.pallas.test_delta_recurrent import every_accepted_length


def play(op, channels, dtype, width, tolerance):
    """All that is not live holds NaN."""
    normal = np.random.default_rng(0).standard_normal
    weight, window = normal((4, channels), np.float32), np.full((5, 3 + width, channels), np.nan, dtype)
    window[[0, 2, 3], :3] = normal((3, 3, channels))
    inputs = {slot: window[slot, :3] for slot in (0, 2, 3)}

    for step in every_accepted_length(width):
        qkvz = np.full((-(-len(step) * width // 8) * 8, channels + 128), np.nan, dtype)
        live = [(slice(r * width, r * width + row[1]), row[0], row[2]) for r, row in enumerate(step) if row]
        for span, _, _ in live:
            qkvz[span, :channels] = normal(qkvz[span, :channels].shape)
        slot, count, accepted = np.array([row or (-1, width, width) for row in step], np.int32).T
        before, idle = window, np.setdiff1d(np.arange(len(window)), slot)
        out, window = map(np.asarray, op(qkvz, weight, window, DecodeRows(slot, 0 * slot, count, accepted, width)))

        assert before[idle].tobytes() == window[idle].tobytes()
        for span, s, stand in live:
            x = inputs[s] = np.concatenate([inputs[s][stand : stand + 3], qkvz[span, :channels]])
            assert window[s, : len(x)].tobytes() == x.tobytes()
            for t, got in enumerate(out[span]):
                mixed = (weight * x[t : t + 4].astype(np.float64)).sum(0)
                assert relative_error(got, mixed / (1 + np.exp(-mixed))) < tolerance


@pytest.mark.parametrize("width", [1, 9])
def test_reference_follows_the_convolution(width):
    play(jax.jit(conv_decode_reference), 24, np.float32, width, 1e-6)


@needs_mosaic
@pytest.mark.parametrize(("width", "channels"), [(1, 384), (9, 512)])
def test_kernel_follows_the_convolution(width, channels):
    play(kernel_runner(conv_decode_kernel), channels, jnp.bfloat16, width, 4e-3)


@needs_mosaic
def test_start_up_check():
    got, want = run_kernel(lambda: conv_decode_check(SHAPES["27B"].shard(8), conv_decode_kernel))
    assert all(error < 4e-3 for error in map(relative_error, got, want))


def abstract_arguments(channels, width):
    array = jax.ShapeDtypeStruct
    return (
        array((8 * width, channels + 256), jnp.bfloat16),
        array((4, channels), jnp.float32),
        array((9, 3 + width, channels), jnp.bfloat16),
        DecodeRows(*[array((8,), jnp.int32)] * 4, width),
    )


@needs_mosaic
@pytest.mark.parametrize(("channels", "width"), [(SHAPES["27B"].conv_channels, 9), (640, 1)])
def test_kernel_lowers_in_place(channels, width):
    assert "output_operand_alias<" in lower_for_cuda(conv_decode_kernel, *abstract_arguments(channels, width))


def test_kernel_refuses_what_it_cannot_serve():
    with pytest.raises(ValueError, match="conv_decode needs"):
        conv_decode_kernel(*abstract_arguments(96, 9))
