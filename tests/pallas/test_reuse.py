import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from jgdn.model.sharding import AXIS, make_mesh
from jgdn.pallas import reuse
from tests.pallas.conftest import needs_mosaic


@needs_mosaic
def test_programs_share_a_lowering_for_each_shape_and_constant(monkeypatch):
    monkeypatch.setattr(reuse, "PLATFORM", "cuda" if jax.default_backend() == "gpu" else "cpu")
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
