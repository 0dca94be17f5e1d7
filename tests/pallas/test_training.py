"""Which kernels a training step gets. It is lowered for a GPU, with a stand-in for the check that would run there."""

import pickle
import re
from collections import Counter
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType

from jgdn.model.config import SHAPES, interleave_layers
from jgdn.model.transformer import Transformer
from jgdn.pallas.cards import H100
from jgdn.pallas.conv_sequences import conv_sequences, conv_sequences_reference
from jgdn.pallas.gradients import differentiable
from jgdn.pallas.training import TrainingKernels
from tests.pallas.conftest import needs_mosaic

pytestmark = needs_mosaic
array = jax.ShapeDtypeStruct
CONV = array((2, 64, 128), jnp.bfloat16), array((4, 128), jnp.float32), array((2, 64), jnp.int32)


def checked_by(measure):
    kernels = TrainingKernels(H100)
    kernels.measure = measure
    return kernels


def launches(function, *arguments):
    """How many places in the program launch each kernel."""
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    calls = (line for line in text.splitlines() if "@mosaic_gpu" in line)
    return Counter(re.search(r"\\00(?!stable)([a-z_]+)_mosaic_gpu\\00", line)[1] for line in calls)


@pytest.mark.parametrize("remat", [True, False])
def test_a_step_on_a_mesh_has_every_backward_kernel_and_no_other(remat):
    config = replace(SHAPES["0.8B"], layer_types=interleave_layers(2, 2), vocab_size=512, mtp=True)
    mesh, kernels = jax.make_mesh((2,), ("fsdp",)), checked_by(lambda _: 0)
    model, ids = Transformer(config, jnp.bfloat16, remat=remat), array((2, 100), jnp.int32)
    params = jax.eval_shape(model.init, jax.random.key(0), ids)
    params = jax.tree.map(lambda x: x.update(sharding=jax.NamedSharding(mesh, jax.P())), params)

    def loss(params, ids):
        out = model.clone(kernels=kernels).apply(params, ids, segment_ids=ids // 100, drafts=2, method="outputs")
        return (out.mtp_loss - out.logprobs).sum()

    found = launches(jax.value_and_grad(loss), params, ids)
    assert not kernels.fallbacks and not kernels.failed and len(kernels.choices) == 3
    assert found.keys() == {
        *("conv_sequences", "conv_gradients", "delta_factors", "delta_scan", "delta_scan_backward"),
        *("delta_token_gradients", "attention_sequences", *(f"attention_gradient_{x}" for x in "qkv")),
    }
    assert found["delta_scan"] == 1 + remat


@pytest.mark.parametrize(("errors", "used"), [([0], "hopper"), ([1, 0], "portable"), ([1, jnp.nan], None)])
def test_a_kernel_that_fails_its_check_gives_way_with_one_warning(errors, used, caplog):
    checked = []
    kernels = checked_by(lambda choice: checked.append(choice.candidate.name) or errors[len(checked) - 1])
    for _ in range(2):
        assert bool(launches(partial(kernels, conv_sequences), *CONV)) == bool(used)
    assert checked == ["hopper.conv_forward", "portable.conv_forward"][: len(errors)]
    assert caplog.text.count("hopper.conv_forward failed its check") == len(caplog.records) == (used != "hopper")
    assert pickle.loads(pickle.dumps(kernels)).card == H100


def test_a_mesh_that_xla_partitions_gets_no_kernel(caplog):
    rows = jax.NamedSharding(jax.make_mesh((2,), ("data",), (AxisType.Auto,)), jax.P("data"))
    assert not launches(partial(checked_by(None), conv_sequences), *(x.update(sharding=rows) for x in CONV))
    assert "axes are explicit" in caplog.text


def test_the_check_sees_a_wrong_gradient():
    def error(factor):
        def backward(_, gradient, qkvz, weight, position):
            d_x, d_weight = jax.vjp(partial(conv_sequences_reference, position=position), qkvz, weight)[1](gradient)
            return d_x, d_weight * factor, None

        kernel = differentiable(conv_sequences_reference, lambda *x: (conv_sequences_reference(*x), None), backward)
        return jax.jit(partial(conv_sequences.error, kernel, *CONV))()

    assert error(1) < conv_sequences.tolerance < error(1.05)


def test_gradients_for_each_example_take_the_kernels_in_turn():
    def loss(qkvz, weight, position):
        return checked_by(lambda _: 0)(conv_sequences, qkvz, weight, position).sum(dtype=jnp.float32)

    each = jax.vmap(jax.grad(jax.checkpoint(loss), argnums=1), (0, None, None))
    assert "conv_gradients" in launches(each, CONV[0].update(shape=(3, 2, 64, 128)), *CONV[1:])
