"""The path that users get: the whole engine on the Pallas kernels. These tests need a GPU and PyTorch."""

import shutil

import pytest


@pytest.fixture
def gpu():
    if not shutil.which("nvidia-smi"):
        pytest.skip("there is no GPU")


@pytest.fixture
def make_reference(gpu, tmp_path):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    from tests.gpu.reference import Reference

    yield lambda shape, fp8: Reference(shape, fp8, tmp_path / "model")
    shutil.rmtree(tmp_path)  # gigabytes
