"""The path that users get: the whole engine on the Pallas kernels. These tests need a GPU and PyTorch."""

import shutil

import pytest

from jgdn.device.platform import start_jax
from jgdn.engine.drafts import StepCost, decode_bucket
from jgdn.engine.options import Options


@pytest.fixture
def gpu():
    if not shutil.which("nvidia-smi"):
        pytest.skip("there is no GPU")
    start_jax(Options().gpu_memory_utilization)  # or the first test's small share would limit all the later ones


@pytest.fixture
def deep_drafts(monkeypatch):
    """A model of four layers would get few drafts. This gives it the whole 27B's: a tree for one or two requests."""
    monkeypatch.setattr(StepCost, "best", lambda _, rows, trees: decode_bucket(rows, *((20, 7) if rows <= 2 else (9,))))


@pytest.fixture
def make_reference(gpu, tmp_path):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    from tests.gpu.reference import Reference

    yield lambda shape, fp8: Reference(shape, fp8, tmp_path / "model")
    shutil.rmtree(tmp_path)  # gigabytes
