"""Faults that show only once XLA and ptxas have compiled a kernel, which takes no GPU."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import pytest

from jgdn.pallas.activation import Activation
from jgdn.pallas.hopper import tilings
from jgdn.pallas.hopper.delta_decode import delta_decode
from jgdn.pallas.hopper.norm import gated_norm
from jgdn.pallas.hopper.products import gated_product, product
from jgdn.pallas.rows import DecodeRows
from tests.pallas.conftest import delta_shapes, needs_mosaic
from tests.pallas.other_cards import absent_device, compiled_for
from tests.pallas.test_linear import abstract
from tests.pallas.test_other_cards import no_plugin

pytestmark = [needs_mosaic, no_plugin, pytest.mark.slow]


def test_a_kernel_gets_a_slice_of_the_table_as_a_copy():
    """Where it lies, this one would not be aligned."""

    def run(x, weight, table):
        return gated_norm(x, x, weight, table[66:130], Activation(x), eps=1e-6)

    shapes = ((4096, 128), (128,), (200,)), (jnp.bfloat16, jnp.float32, jnp.int32)
    text = compiled_for(absent_device(90), run, *map(jax.ShapeDtypeStruct, *shapes)).as_text()
    assert "mosaic_gpu" in text and "kind=kCustom" not in text


@pytest.mark.parametrize("tokens", [128, 288])
def test_the_mlps_products_keep_to_their_registers(tokens, monkeypatch, tmp_path):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")

    def run(up, down):
        gated = gated_product(up, tilings.for_gated_product(up, True, may_split=True), True)
        return gated, product(down, tilings.for_product(down, may_split=True))

    compiled_for(absent_device(90), run, abstract(tokens, 34816, 5120), abstract(tokens, 5120, 17408))
    reports = "".join(file.read_text() for file in tmp_path.glob("*.ptxas"))
    assert re.findall(r"(\d+) bytes spill stores", reports) == ["0"] * 3  # with the launch that ends the split tiles


def test_three_blocks_of_the_decode_delta_rule_fit_a_multiprocessor(monkeypatch, tmp_path):
    from jax.experimental.mosaic.gpu import core

    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    rows = DecodeRows(*[jax.ShapeDtypeStruct((32,), jnp.int32)] * 5, 9)
    with core.artificial_shared_memory_limit(228 * 1024 // 3 - 1024):  # the driver keeps 1 KiB of each block's
        compiled_for(absent_device(90), partial(delta_decode, eps=1e-6, fp8=True), *delta_shapes(16, 48, 9, 288), rows)
    (report,) = tmp_path.glob("*.ptxas")
    assert int(re.search(r"Used (\d+) registers", report.read_text())[1]) <= 168
