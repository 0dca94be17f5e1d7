"""Faults that show only once XLA and ptxas have compiled a kernel, which takes no GPU."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import pytest

from jgdn.pallas.activation import LONG_BUFFER, Activation
from jgdn.pallas.common.norm import add_norm, gated_norm
from jgdn.pallas.hopper import tilings
from jgdn.pallas.hopper.delta_decode import delta_decode
from jgdn.pallas.hopper.experts import experts
from jgdn.pallas.hopper.matmul import gated_matmul, matmul
from jgdn.pallas.rows import DecodeRows
from tests.pallas.conftest import delta_shapes, needs_mosaic
from tests.pallas.other_cards import absent_device, compiled_for
from tests.pallas.test_experts import abstract_arguments
from tests.pallas.test_linear import abstract
from tests.pallas.test_other_cards import no_plugin

pytestmark = [needs_mosaic, no_plugin, pytest.mark.slow]


@pytest.fixture
def build(monkeypatch, tmp_path):
    """Compiles a function, and gives its kernels' `ptx` or the reports of `ptxas`. A process builds a kernel once."""

    def run(kind, function, *arguments):
        monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
        monkeypatch.setenv(f"MOSAIC_GPU_DUMP_{kind.upper()}", "1")
        compiled_for(absent_device(90), function, *arguments)
        return [file.read_text() for file in tmp_path.glob(f"*.{kind}")]

    return run


def delta_call(width):
    rows = DecodeRows(*[jax.ShapeDtypeStruct((32,), jnp.int32)] * 5, width)
    return partial(delta_decode, eps=1e-6, fp8=True), *delta_shapes(16, 48, width, 32 * width), rows


def registers(ptx):
    return set(re.findall(r"%\w+", ptx))


def loaded_addresses(ptx):
    """The registers that loads from the card's memory start from."""
    return set(re.findall(r"\bld(?:\.global)?(?:\.v\d)?\.[bsuf]\d+\s[^[]*\[(%rd\d+)", ptx))


def test_a_kernel_gets_a_slice_of_the_table_as_a_copy():
    """Where it lies, this one would not be aligned."""

    def run(x, weight, table):
        return gated_norm(x, x, weight, table[66:130], Activation(x), eps=1e-6)

    shapes = ((4096, 128), (128,), (200,)), (jnp.bfloat16, jnp.float32, jnp.int32)
    text = compiled_for(absent_device(90), run, *map(jax.ShapeDtypeStruct, *shapes)).as_text()
    assert "mosaic_gpu" in text and "kind=kCustom" not in text


@pytest.mark.parametrize("tokens", [128, 288, 2048])
def test_the_mlps_matmuls_keep_to_their_registers(tokens, build):
    def run(length, *sources):
        up, down = (each._replace(length=length if tokens >= LONG_BUFFER else None) for each in sources)
        gated = gated_matmul(up, tilings.for_gated_matmul(up, True, may_split=True), True)
        return gated, matmul(down, tilings.for_matmul(down, may_split=True))

    length = jax.ShapeDtypeStruct((1,), jnp.int32)
    reports = "".join(build("ptxas", run, length, abstract(tokens, 34816, 5120), abstract(tokens, 5120, 17408)))
    assert re.findall(r"(\d+) bytes spill stores", reports) == ["0"] * 3  # with the launch that ends the split tiles


@pytest.mark.parametrize("tokens", [1024, 2048, 4096])
def test_the_experts_matmuls_keep_to_their_registers(tokens, build):
    reports = build("ptxas", partial(experts, top_k=8), *abstract_arguments(tokens, 256, 2048, 512, fp8=True))
    matmuls = "".join(report for report in reports if re.search("expert_(swiglu|linear)", report))
    assert re.findall(r"(\d+) bytes spill stores", matmuls) == ["0"] * 2


@pytest.mark.parametrize("width", [9, 12])
def test_three_blocks_of_the_decode_delta_rule_fit_a_SM(width, build):
    from jax.experimental.mosaic.gpu import core

    with core.artificial_shared_memory_limit(228 * 1024 // 3 - 1024):  # the driver keeps 1 KiB of each block's
        (report,) = build("ptxas", *delta_call(width))
    assert int(re.search(r"Used (\d+) registers", report)[1]) <= 168


def test_a_slot_that_was_read_early_is_read_again(build):
    """Pallas's wait does not declare that memory changes, so a compiler might keep the early value."""
    (ptx,) = build("ptx", *delta_call(1))
    early, late = ptx.split("griddepcontrol.wait")
    stale = set()  # the registers that were loaded early, or computed from those
    for instruction, result, operands in re.findall(r"(\S+)\s+(%\w+), (.*);", early):
        if instruction.startswith("ld.global") or stale & registers(operands):
            stale.add(result)
    assert len(loaded_addresses(early)) == 2  # with the layer
    assert stale and not stale & registers(late)
    assert "ld.global.nc" not in ptx  # ptxas moves such loads as it likes


def test_a_norm_loads_only_its_weight_early(build):
    shapes = ((1, 16, 5120), (16, 5120), (5120,)), (jnp.float32, jnp.bfloat16, jnp.float32)
    (ptx,) = build("ptx", partial(add_norm, eps=1e-6, fp8=True), *map(jax.ShapeDtypeStruct, *shapes))
    early, late = map(loaded_addresses, ptx.split("griddepcontrol.wait"))
    assert (len(early), len(late)) == (1, 2) and "ld.global.nc" not in ptx


def test_a_matmul_copies_only_weights_early_and_marks_only_them_to_leave_the_cache(build):
    def run(down):
        return matmul(down, tilings.for_matmul(down, may_split=True))

    def copied(text, hint):
        return set(re.findall(rf"complete_tx::bytes{hint} \[%r\d+\], \[(%rd\d+)", text))

    (ptx,) = build("ptx", run, abstract(16, 5120, 17408))
    early, late = ptx.split("griddepcontrol.wait")
    (weights,) = copied(early, ".L2::cache_hint")
    assert not copied(early, "") and copied(late, ".L2::cache_hint") == {weights}
    assert len(copied(late, "") - {weights}) == 2  # the tokens and their scales
