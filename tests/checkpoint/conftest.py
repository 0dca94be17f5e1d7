"""Ways to edit a checkpoint on disk and to compare what loads from it."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from jgdn.checkpoint import open_checkpoint
from jgdn.model.sharding import make_mesh
from tests.checkpoints import random_tensors, text_config, write_checkpoint


@pytest.fixture(scope="session")
def original(tmp_path_factory) -> Path:
    return write_checkpoint(tmp_path_factory.mktemp("original"))


@pytest.fixture(scope="session")
def expected(original):
    return load(original)


@pytest.fixture
def folder(original, tmp_path) -> Path:
    """A copy of `original` to edit."""
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture
def tensors():
    """Those of `original`."""
    return random_tensors(text_config())


def load(model, *, devices=1, dtype="float32", quantization=None, **opening):
    return open_checkpoint(model, **opening).load(dtype, quantization, make_mesh(devices))


def assert_same(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape) == (b.dtype, b.shape), path
        assert a.tobytes() == b.tobytes(), path


def edit_config(folder: Path, *, top=None, **text) -> None:
    """Sets fields of text_config, and of the top. `...` removes one."""
    config = json.loads((folder / "config.json").read_text())
    for scope, fields in ((config["text_config"], text), (config, top or {})):
        for name, value in fields.items():
            scope[name] = value
            if value is ...:
                del scope[name]
    (folder / "config.json").write_text(json.dumps(config))


def store(folder: Path, tensors, file_of=lambda name: "model.safetensors", *, index=False) -> None:
    """Replaces the weights."""
    (folder / "model.safetensors").unlink()
    files = {name: file_of(name) for name in tensors}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    if index:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def by_part(name: str) -> str:
    return "mtp.safetensors" if "mtp." in name else "layers.safetensors" if "layers" in name else "outside.safetensors"


def numbered(name: str) -> str:
    return f"model-0000{len(name) % 3 + 1}-of-00003.safetensors"
