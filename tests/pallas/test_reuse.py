import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jgdn.common.workers import Workers
from jgdn.model.sharding import AXIS, make_mesh
from jgdn.pallas import reuse
from jgdn.pallas.common.launching import launch
from jgdn.pallas.common.mosaic import plgpu
from jgdn.pallas.common.norm import add_norm
from jgdn.pallas.hopper.cache_hint import read_once
from tests.pallas.conftest import lower_for_cuda, needs_mosaic


@needs_mosaic
def test_programs_share_a_lowering_for_each_shape_and_constant(monkeypatch):
    monkeypatch.setattr(reuse, "PLATFORM", "cuda" if jax.default_backend() == "gpu" else "cpu")
    monkeypatch.setattr(reuse.WORKERS, "most", 0)
    traced, mesh = [], make_mesh(min(2, jax.device_count()))

    @reuse.lowered_once
    def scale(tree, *, by):
        traced.append(by)
        return tree["x"] * by

    for size, by, shift in [(4, 2, 0), (4, 2, 1), (4, 3, 0), (8, 2, 0)]:
        share = lambda x, by=by, shift=shift: scale({"x": x}, by=by) + shift  # noqa: E731
        program = jax.jit(jax.shard_map(share, mesh=mesh, in_specs=P(AXIS), out_specs=P(AXIS), check_vma=False))
        np.testing.assert_array_equal(program(jnp.arange(size)), np.arange(size) * by + shift)
    assert traced == [2, 3, 2]


@needs_mosaic
def test_another_process_lowers_a_kernel_to_the_same_call(monkeypatch):
    def lowered(workers):
        monkeypatch.setattr(reuse, "WORKERS", workers)
        kernel, x = reuse.lowered_once.__wrapped__(add_norm), jnp.zeros((1, 8, 256), jnp.bfloat16)
        text = lower_for_cuda(lambda x: kernel(x, x[0], jnp.ones(256), eps=1e-6, fp8=True), x)
        return re.findall(r"custom_call @mosaic_gpu.*} (: .*)", text)

    workers = Workers(1)
    there, here = lowered(workers), lowered(Workers(0))
    assert workers._idle and there and there == here
    workers.dismiss()


@needs_mosaic
def test_what_mosaic_refuses_is_a_refusal_and_a_bug_in_inline_code_is_raised():
    def exported(body, scratch=()):
        def kernel(x):
            return launch("probe", body, {"block": 1}, x, scratch)(x)

        return reuse.export(kernel, (jax.ShapeDtypeStruct((128,), jnp.float32),), {}, "cuda", None)

    def too_large(x, out, scratch):
        scratch[0] = x[0]
        out[0] = scratch[0]

    assert "exceeds available shared memory" in exported(too_large, [plgpu.SMEM((1 << 20,), jnp.float32)])
    with pytest.raises(IndexError):
        exported(lambda *_: read_once())  # it marks a TMA load, and there is none
