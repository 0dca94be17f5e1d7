"""A kernel that starts early may touch only weights until it has awaited its inputs.

No run would show a breach reliably, so these tests read the traced programs.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.extend import core

from jgdn.common.table import Bucket
from jgdn.model.config import SHAPES, interleave_layers
from jgdn.model.deterministic import DETERMINISTIC
from jgdn.pallas import kernels
from jgdn.pallas.cards import H100, lowering
from jgdn.pallas.common.norm import add_norm
from jgdn.pallas.hopper import tilings
from jgdn.pallas.hopper.matmul import matmul
from tests.device.shapes import abstract_programs
from tests.pallas.conftest import needs_mosaic
from tests.pallas.test_linear import abstract

pytestmark = needs_mosaic


def follow(jaxpr, weights, touched, kernel=None):
    """Notes each kernel's accesses before it waits, as (kernel, dtype, whether to a weight). True if it waits."""
    for eqn in jaxpr.eqns:
        name, are_weights = eqn.primitive.name, [isinstance(x, core.Var) and x in weights for x in eqn.invars]
        if name == "griddepcontrol_wait":
            return True
        if name in ("reshape", "new_ref") and are_weights[0]:
            weights |= set(eqn.outvars)
        if not (parts := list(core.jaxprs_in_params(eqn.params))):
            for operand, is_weight in zip(eqn.invars, are_weights, strict=True):
                if kernel and "Ref<gmem>" in str(operand.aval) and name != "async_prefetch":
                    touched.add((kernel, operand.aval.dtype.name, is_weight))
            continue
        inner, waited = eqn.params["name"] if name == "mpmd_map" else kernel, []
        for part in parts:
            own = part.constvars if name == "run_scoped" else part.invars
            passed = zip(own, are_weights[name == "cond" :], strict=False)
            waited.append(follow(part, {var for var, is_weight in passed if is_weight}, touched, inner))
        if kernel and name not in ("scan", "while") and all(waited):
            return True
    return False


def early_accesses(traced, weights):
    """`weights` is the number of the leading arrays that are."""
    jaxpr, touched = traced.jaxpr, set()
    follow(jaxpr, set(jaxpr.invars[:weights]), touched)
    return touched


@pytest.mark.parametrize(
    ("shape", "bucket", "options", "expected"),
    [
        ("27B", Bucket(16, 1, False, 9), {"quantization": "fp8"}, {"fp8_matmul_pair", "add_norm", "stripe_winners"}),
        ("27B", Bucket(288, 32, False, 9), {"quantization": "fp8"}, {"fp8_matmul", "swiglu"}),
        ("27B", Bucket(512, 1, True, 1), {"quantization": "fp8"}, {"add_norm"}),  # its matmuls first read a length
        ("27B", Bucket(72, 8, False, 9), {"quantization": "int4"}, {"grouped_matmul"}),
        ("27B", Bucket(16, 1, False, 9), {"quantization": "fp8", "adapters": 8}, {"lora_expand", "lora_swiglu"}),
        ("35B-A3B", Bucket(128, 1, True, 1), {}, {"expert_logits", "expert_choice"}),
        ("Qwen4-35B-A3B", Bucket(256, 1, True, 1), {}, {"streams_add_down", "streams_up_mean"}),
        ("Qwen4-35B-A3B", Bucket(8, 1, False, 1), {}, {"streams_norm", "streams_down", "streams_up"}),
        (
            "0.8B",
            Bucket(8, 1, False, 1),
            {"numerics": DETERMINISTIC, "devices": 4},
            {"float32_matmul"},
        ),  # pads a weight
        ("27B", Bucket(128, 8, True, 9), {"numerics": DETERMINISTIC, "quantization": "fp8"}, {"fp8_matmul_pair"}),
    ],
)
def test_a_step_reads_only_its_weights_early(shape, bucket, options, expected, monkeypatch):
    def inlined(kernel, processors):
        """Portable kernels never start early, and stay out of sight."""
        return kernel if processors is None else exported(kernel, processors)

    exported, touched, chosen = kernels.lowered_once, set(), kernels.Kernels(H100)
    monkeypatch.setattr(kernels, "lowered_once", inlined)
    programs = abstract_programs(replace(SHAPES[shape], layer_types=interleave_layers(2, 2)), [bucket], **options)
    for program in (programs[name, bucket] for name in ("forward", "finish", *["score"] * bucket.prefill)):
        touched |= early_accesses(program.trace(chosen), len(jax.tree.leaves(program.arguments[:2])))
    assert not chosen.fallbacks and not chosen.failed
    assert expected <= {kernel for kernel, *_ in touched}
    computed = {(kernel, dtype) for kernel, dtype, is_weight in touched if not is_weight}
    assert computed <= {("delta_decode", "int32")}  # the slot, for a hint to the L2 cache


def signals(jaxpr, in_loop=False):
    """Where a program's kernels wait, and where they let the next start."""
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "griddepcontrol_wait":
            yield "wait"
        if eqn.primitive.name == "griddepcontrol_launch_dependents":
            yield "next, in the loop" if in_loop else "next"
        for part in core.jaxprs_in_params(eqn.params):
            yield from signals(part, in_loop or eqn.primitive.name in ("scan", "while"))


def test_a_matmul_lets_the_next_kernel_start_late_and_a_norm_at_once():
    """Results are the same either way, so only this shows a change that costs several per cent of a step."""

    def run(down, residual, weight):
        return add_norm(matmul(down, tilings.for_matmul(down, may_split=True)), residual, weight, eps=1e-6, fp8=True)

    jaxpr = jax.make_jaxpr(run)(abstract(8, 5120, 17408), jnp.zeros((8, 5120), jnp.bfloat16), jnp.zeros(5120))
    assert list(signals(jaxpr)) == ["wait", "next, in the loop", "next", "wait"]


def test_a_weight_that_the_program_computes_is_found():
    def run(weight, x):
        return add_norm(x[None], x, 2 * weight, eps=1e-6, fp8=False)

    traced = jax.jit(run).trace(jnp.zeros(512), jnp.zeros((8, 512), jnp.bfloat16))
    assert early_accesses(traced, 1) == {("add_norm", "float32", False)}


def test_a_portable_kernel_has_no_instruction_that_ampere_lacks():
    x = jnp.zeros((8, 512), jnp.bfloat16)
    with lowering(4):
        jaxpr = jax.make_jaxpr(partial(add_norm, eps=1e-6, fp8=False))(x[None], x, jnp.zeros(512))
    assert "mpmd_map" in str(jaxpr) and "griddepcontrol" not in str(jaxpr)
