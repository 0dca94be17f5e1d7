"""ptxas builds every portable kernel for every card, within the shared memory of the smallest."""

import importlib.util
import os
import pkgutil
import re
import subprocess
import sys

import pytest

from jgdn import pallas
from jgdn.pallas.op import Op
from tests.pallas.conftest import needs_mosaic

no_plugin = pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs jax's CUDA plugin")
pytestmark = [needs_mosaic, no_plugin, pytest.mark.slow]


def run(*arguments):
    command = [sys.executable, "-m", "tests.pallas.other_cards", *map(str, arguments)]
    settings = {"JAX_PLATFORMS": "cpu", "MOSAIC_GPU_DUMP_PTXAS": "1"}
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def every_op():
    modules = (importlib.import_module(found.name) for found in pkgutil.iter_modules(pallas.__path__, "jgdn.pallas."))
    ops = [value for module in modules for value in vars(module).values() if isinstance(value, Op)]
    portable = [(op, each) for op in ops for each in op.candidates if each.is_portable and each.run is not op.reference]
    passes = {function.__name__ for _, each in portable for function in each.gradient or ()}
    return {each.run.__name__ for _, each in portable if not each.gradient} | passes


@pytest.fixture(scope="module")
def lowered(tmp_path_factory):
    run("lower", file := tmp_path_factory.mktemp("kernels") / "lowered")
    return file


@pytest.mark.parametrize("card", [80, 86, 89, 100, 120])
def test_every_kernel_compiles_and_hardly_spills(lowered, card):
    ops = run(card, lowered).split("op ")[1:]
    assert {text.split()[0] for text in ops} == every_op()
    for text in ops:
        assert set(re.findall(r"entry function \S+ for 'sm_(\d+)", text)) == {str(card)}, text
        assert max(map(int, re.findall(r"(\d+) bytes spill stores", text))) <= 256, text
