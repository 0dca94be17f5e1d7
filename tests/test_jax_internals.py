"""Each use of JAX's private parts still does what it is there for, and they are all in one file."""

import pickle
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jgdn import jax_internals
from jgdn.pallas.common.launching import explicit_params, launch
from jgdn.pallas.common.mosaic import inline, plgpu
from jgdn.pallas.common.registers import lane_layout, load, swizzled
from jgdn.pallas.hopper.cache_hint import EVICT_FIRST, read_once
from jgdn.pallas.hopper.wgmma import start_matmul
from tests.pallas.conftest import lower_for_cuda, needs_mosaic
from tests.pallas.test_other_cards import no_plugin

ROOT = Path(__file__).parents[1]
VECTOR = jax.ShapeDtypeStruct((128,), jnp.float32)


def test_this_jax_is_one_that_they_were_read_against():
    """After an upgrade, read each function beside JAX's source, and delete those that JAX has made needless."""
    assert (0, 10, 2) <= jax.__version_info__ <= (0, 12, 1)


def test_no_other_file_has_one():
    private = re.compile(r"jax\w*\._[a-z]|\b_(registers|layout|get_vjp)=|_mosaic_gpu_ext|asm_string")
    files = [file for name in ("jgdn", "serve", "scripts") for file in (ROOT / name).rglob("*.py")]
    assert [file.name for file in files if private.search(file.read_text())] == ["jax_internals.py"]


def test_asking_whether_jax_has_started_does_not_start_it():
    code = "import jax; from jgdn.jax_internals import backends_are_initialized as started; "
    code += "print(started(), started(), jax.devices() and started())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False", "False", "True"]


def test_a_replicated_array_is_what_device_put_gives():
    devices, x = jax.devices()[:2], np.arange(6, dtype=np.int32)
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices, ("x",)), jax.P())
    got = jax_internals.put_replicated(x, sharding, devices)
    assert got.sharding == sharding and jax.typeof(got).shape == (6,) and got.committed
    assert [shard.data.tolist() for shard in got.addressable_shards] == [x.tolist()] * len(devices)


def test_an_export_can_be_pickled():
    platform = "cuda" if jax.default_backend() == "gpu" else "cpu"
    exported = jax_internals.export_for_this_installation(jax.jit(jnp.negative), [VECTOR], platform)
    assert pickle.loads(pickle.dumps(exported)).call(jnp.ones(128)).sum() == -128


@needs_mosaic
@no_plugin
def test_a_cast_to_8_bits_does_not_start_ptxas_again():
    from jax.experimental.mosaic.gpu.fragmented_array import mgpu_lib

    def body(x, out):
        out[...] = x[...].astype(out.dtype)

    jax_internals.ask_ptxas_once()
    asked, x = mgpu_lib._mosaic_gpu_ext._get_ptxas_isa_version.cache_info, VECTOR.update(shape=(512,))
    before = asked()
    lower_for_cuda(launch("cast", body, {"block": 1}, x.update(dtype=jnp.float8_e4m3fn)), x)
    assert asked().misses == 1 and asked() != before


@needs_mosaic
def test_inline_code_returns_an_array_of_its_registers():
    def body(x, out):
        def same(_, x):
            return jax_internals.from_registers(x.registers, x.layout)

        result = plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout := lane_layout(128))
        out[...] = inline(same, lambda x: x, layout, result=result)(load(x, layout))

    lower_for_cuda(launch("same", body, {"block": 1}, VECTOR), VECTOR)


@needs_mosaic
def test_only_the_last_tma_load_gets_the_cache_hint(capsys):
    def body(x, out, shared, barrier):
        for i in range(2):
            plgpu.copy_gmem_to_smem(x, shared.at[i], barrier)
        read_once()
        plgpu.barrier_wait(barrier)

    x = VECTOR.update(shape=(8, 128))
    scratch = plgpu.SMEM((2, 8, 128), jnp.float32), plgpu.Barrier(num_arrivals=2)
    kernel = plgpu.kernel(body, out_type=x, scratch_types=scratch, compiler_params=explicit_params(), debug=True)
    lower_for_cuda(lambda x: kernel(x[:, :128]), x)
    loads = re.findall(r"cp.async.bulk.tensor.*", capsys.readouterr().out)
    assert [("L2::cache_hint" in load, str(EVICT_FIRST) in load) for load in loads] == [(False, False), (True, True)]


@needs_mosaic
def test_only_the_last_arrival_waits_for_the_threads_copies(capsys):
    def body(x, out, barrier):
        plgpu.barrier_arrive(barrier)
        plgpu.barrier_arrive(barrier)
        inline(lambda _: jax_internals.defer_last_arrival(), lambda: None)()
        plgpu.barrier_wait(barrier)

    scratch = [plgpu.Barrier(num_arrivals=2)]
    kernel = plgpu.kernel(body, out_type=VECTOR, scratch_types=scratch, compiler_params=explicit_params(), debug=True)
    lower_for_cuda(kernel, VECTOR)
    arrivals = re.findall(r"[\w.]*mbarrier\.arrive\.\w+", capsys.readouterr().out)
    assert arrivals == ["mbarrier.arrive.release", "cp.async.mbarrier.arrive.noinc"]


@needs_mosaic
def test_only_the_first_instruction_of_the_last_matmul_overwrites(capsys):
    def body(x, out, shared, *accumulators):
        plgpu.wgmma(accumulators[0], shared, shared)
        start_matmul(accumulators[1], shared, shared)

    scratch = swizzled((64, 64)), plgpu.ACC((64, 64)), plgpu.ACC((64, 64))
    kernel = plgpu.kernel(body, out_type=VECTOR, scratch_types=scratch, compiler_params=explicit_params(), debug=True)
    lower_for_cuda(kernel, VECTOR)
    adds = re.findall(r"setp.ne.b32 p, (.)\d*, 0; wgmma", capsys.readouterr().out)
    assert "".join(adds) == "$$$$0$$$"


@needs_mosaic
def test_a_narrow_store_lowers_in_our_kernels_and_is_still_refused_in_anyone_elses():
    def body(x, out):
        out[:, 0] = load(x, lane_layout(128))

    out_type = VECTOR.update(shape=(128, 16))
    lower_for_cuda(launch("narrow", body, {"block": 1}, out_type), VECTOR)
    foreign = plgpu.kernel(body, out_type=out_type, compiler_params=explicit_params(), kernel_name="narrow")
    with pytest.raises(Exception, match="32 byte sectors"):
        lower_for_cuda(foreign, VECTOR)
