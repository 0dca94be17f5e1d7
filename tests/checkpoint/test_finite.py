"""NaN and infinity are refused by the tensor's name, wherever weights are read."""

import jax.numpy as jnp
import numpy as np
import pytest

from jgdn.checkpoint import CheckpointError, safetensors
from jgdn.checkpoint.convert import convert
from jgdn.checkpoint.tensor import is_finite
from tests.checkpoint.conftest import load, store
from tests.checkpoints import BLOCK_SHAPE, PREFIX, TWO_LAYERS, write_checkpoint
from tests.gptq import write_gptq

DOWN = f"{PREFIX}layers.1.mlp.down_proj"
SHAPE = BLOCK_SHAPE | TWO_LAYERS


def spoil(folder, name, value=np.nan):
    """Overwrites a tensor's last value."""
    tensor = (safetensors.read_folder(folder) | safetensors.read_tower(folder))[name]
    with tensor.file.open("r+b") as file:
        file.seek(tensor.offset + (int(np.prod(tensor.shape)) - 1) * tensor.dtype.itemsize)
        file.write(np.array(value, tensor.dtype).tobytes())


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e8m0fnu, jnp.bfloat16, np.float16, np.float32])
def test_the_check_agrees_with_numpy_on_every_sign_and_exponent(dtype):
    size = np.dtype(dtype).itemsize
    bits = np.arange(256) if size == 1 else np.add.outer(np.arange(0, 1 << 16, 64), [0, 63]).ravel() << 8 * (size - 2)
    values = bits.astype(f"u{size}").view(dtype)
    with np.errstate(invalid="ignore"):
        want = np.isfinite(values.astype(np.float32))
    assert [is_finite(np.array([1, value, 1], dtype)) for value in values] == want.tolist()
    assert is_finite(values[want]) and not want.all()


@pytest.mark.parametrize(
    ("kind", "name", "value", "quantization"),
    [
        ("plain", f"{DOWN}.weight", np.nan, None),
        ("plain", f"{DOWN}.weight", -np.inf, "int4"),
        ("plain", f"{DOWN}.weight", np.inf, "fp8"),
        ("plain", f"{PREFIX}layers.0.linear_attn.A_log", np.inf, None),
        ("plain", "mtp.fc.weight", np.nan, None),
        ("fp8", f"{DOWN}.weight", np.nan, None),
        ("fp8", f"{DOWN}.weight_scale_inv", np.inf, None),
        ("gptq", f"{DOWN}.scales", np.inf, None),
    ],
)
def test_loading_and_converting_name_the_tensor(tmp_path, kind, name, value, quantization):
    folder = write_checkpoint(tmp_path / "source", fp8=kind == "fp8", **SHAPE)
    if kind == "gptq":
        write_gptq(folder, folder := tmp_path / "gptq")
    spoil(folder, name, value)
    with pytest.raises(CheckpointError, match=f"{name} in .* not finite"):
        load(folder, quantization=quantization)
    with pytest.raises(CheckpointError, match=f"{name} in .* not finite"):
        convert(folder, tmp_path / "out" / "model", quantization=quantization)
    assert not list((tmp_path / "out").iterdir())


def test_a_value_that_bfloat16_cannot_hold(folder, tensors):
    tensors[f"{DOWN}.weight"][0, 0] = np.finfo(np.float32).max
    store(folder, tensors)
    with pytest.raises(CheckpointError, match=r"down_proj\.weight in .* not finite"):
        load(folder, dtype="bfloat16")


@pytest.mark.parametrize("array", ["embed.scales", "mtp.fc"])
def test_a_converted_folder(tmp_path, array):
    folder = convert(write_checkpoint(tmp_path / "source", **SHAPE), tmp_path / "converted", quantization="int4")
    file = folder / "params" / array / "0.0"
    file.write_bytes(b"\xff" * 4 + file.read_bytes()[4:])
    with pytest.raises(CheckpointError, match=f"{array} in .* not finite"):
        load(folder)
