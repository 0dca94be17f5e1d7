"""Blocks that wait for each other, in whatever order they are started."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgdn.pallas.activation import Activation
from jgdn.pallas.common.launching import launch
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.hopper.experts import experts
from jgdn.pallas.hopper.signals import signal, take_ticket, wait_for
from jgdn.pallas.noise import Noise
from tests.pallas.conftest import kernel_runner, needs_mosaic, run_kernel
from tests.pallas.test_experts import compare, random_experts

pytestmark = needs_mosaic
ON_GPU = jax.default_backend() == "gpu"


def test_each_block_gets_its_own_ticket_and_sees_what_the_one_before_it_wrote():
    blocks = 10_000 if ON_GPU else 5  # several times as many as a card holds at once

    def body(counters, out, shared):
        ticket = take_ticket(counters, blocks, shared)
        pl.when(ticket > 0)(lambda: wait_for(counters, ticket - 1, 1))
        out[ticket] = jax.lax.cond(ticket > 0, lambda: out[ticket - 1], lambda: 0) + ticket
        signal(counters, ticket)

    def chain(zeros):
        out_type = jax.ShapeDtypeStruct((blocks,), jnp.int32)
        return launch("chain", body, {"block": blocks}, out_type, [plgpu.SMEM((1,), jnp.int32)])(jax.new_ref(zeros))

    np.testing.assert_array_equal(run_kernel(chain, np.zeros(blocks + 1, np.int32)), np.arange(blocks).cumsum())


def test_the_experts_end_when_blocks_start_last_first(monkeypatch):
    def reversed_index(name):
        return jax.lax.axis_size(name) - 1 - usual(name)

    usual = jax.lax.axis_index
    monkeypatch.setattr(jax.lax, "axis_index", reversed_index)
    compare(run_kernel, experts, (64, 256, 128), True, 8, [5], 2, jnp.bfloat16, 7e-2)


@pytest.mark.skipif(not ON_GPU, reason="only a card hands out tickets in another order each time")
@pytest.mark.parametrize("tokens", [8, 32])
def test_no_bit_of_the_experts_depends_on_the_tickets(tokens):
    moe = jax.jit(partial(random_experts, 256, 2048, 512, fp8=True))()
    run, x = kernel_runner(partial(experts, top_k=8)), Activation(Noise()((tokens, 2048)))
    first, *others = (run(x, moe, np.ones(tokens, bool)).astype(np.float32) for _ in range(20))
    assert np.isfinite(first).all() and first.any() and all((other == first).all() for other in others)
