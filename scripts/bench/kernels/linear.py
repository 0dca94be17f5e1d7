"""The FP8 products of a 27B layer, one by one and as a chain of layers with their norms, beside cuBLAS.

The floor takes the FP8 tensor cores to be twice as fast as the measured bf16 product.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jgdn.model.config import SHAPES
from jgdn.pallas.activation import FP8, Activation, widened, with_fp8
from jgdn.pallas.backend import Kernels
from jgdn.pallas.linear import Linear, dequantize
from jgdn.pallas.sizes import GROUP
from scripts.bench.timing import Row, Timer, ceilings, checked, torch_seconds

CONFIG = SHAPES["27B"]
WIDTH, MLP = CONFIG.hidden_size, CONFIG.intermediate_size
VALUES = CONFIG.linear_num_value_heads * CONFIG.linear_value_head_dim
MATRICES = {
    "qkvz": (CONFIG.conv_channels + VALUES, WIDTH),
    "out": (WIDTH, VALUES),
    "gate_up": (2 * MLP, WIDTH),
    "down": (WIDTH, MLP),
}
COPIES = 4  # of each matrix, so that none is still in the L2 cache when its turn comes again
TOLERANCE = 6e-2  # rounding an activation to FP8 costs 2.7%; SwiGLU squares it and rounds again


@functools.partial(jax.jit, static_argnums=(1, 2))
def _weight(seed: int, rows: int, width: int) -> Linear:
    first, second = jax.random.split(jax.random.key(seed))
    scale = jax.random.uniform(second, (rows // GROUP, width // GROUP), minval=0.5, maxval=1.5) / (64 * width**0.5)
    return {"w": (64 * jax.random.normal(first, (rows, width))).astype(FP8), "scale": scale}


def _noise(*shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(0), shape, jnp.bfloat16)


def _floor(tokens: int, weights: int) -> float:
    return ceilings().floor(bytes_moved=weights, operations=tokens * weights)


def _cublas(tokens: int, rows: int, width: int) -> dict[str, float | None]:
    """The bare products, through PyTorch: the FP8 one has a single scale a tensor, which is less work than ours."""
    names = "cuBLAS bf16", "cuBLAS FP8"
    try:
        import torch
    except ImportError:
        return dict.fromkeys(names)
    if not torch.cuda.is_available():
        return dict.fromkeys(names)
    x = torch.randn(tokens, width, dtype=torch.bfloat16, device="cuda")
    ws = [torch.randn(rows, width, dtype=torch.bfloat16, device="cuda") for _ in range(COPIES)]
    x8, *ws8 = (array.to(torch.float8_e4m3fn) for array in (x, *ws))
    one = torch.ones((), device="cuda")
    calls = (
        lambda: [x @ w.T for w in ws],
        lambda: [torch._scaled_mm(x8, w.T, one, one, out_dtype=torch.bfloat16) for w in ws8],
    )
    return {name: torch_seconds(call, repeats=3) / COPIES for name, call in zip(names, calls, strict=True)}


def _op(kernels: Kernels, name: str) -> Callable[[Activation, Linear], Any]:
    if name == "gate_up":
        return functools.partial(kernels.swiglu, quantize=True)
    return kernels.linear if name == "qkvz" else kernels.output_projection


def _plain(result: Any) -> jax.Array:
    if isinstance(result, Activation):
        return widened(result)
    return result.reshape(-1, *result.shape[-2:]).sum(0, dtype=jnp.float32)


def _product(name: str, tokens: int, weights: list[Linear]) -> Row:
    rows, width = MATRICES[name]
    kernel, reference = (_op(Kernels.of(kind), name) for kind in ("kernel", "reference"))
    a = with_fp8(Activation(_noise(tokens, width)))

    @jax.jit
    def both(a: Activation, w: Linear) -> tuple[jax.Array, jax.Array]:
        return _plain(kernel(a, w))[-8:], _plain(reference(Activation(a.values[-8:].astype(jnp.float32)), w))

    def chain(_: Any, a: Activation, weights: list[Linear]) -> list[Any]:
        return [kernel(a, w) for w in weights]

    got, want = both(a, weights[0])
    error = checked(got, want, TOLERANCE)
    # Scales of their own keep XLA from merging the calls that share a matrix.
    weights = [{"w": w["w"], "scale": w["scale"].copy()} for w in weights * (8 if tokens < 512 else 1)]
    seconds = Timer(chain, chain(None, a, weights), a, weights, calls=len(weights)).seconds()
    case = f"{name} {rows} × {width}, {tokens} tokens"
    return Row("fp8 product", case, seconds, _floor(tokens, rows * width), error, _cublas(tokens, rows, width))


def _layers(kernels: Kernels, residual: jax.Array, o: jax.Array, layers: list[dict[str, Any]]) -> jax.Array:
    """Delta layers without their mixer, whose output `o` stands in for."""
    x, options = residual, {"eps": CONFIG.rms_norm_eps, "quantize": True}
    for layer in layers:
        a, residual = kernels.add_norm(x, residual, layer["norm"], **options)
        a = kernels.gated_norm(o, kernels.linear(a, layer["qkvz"]), 1 + layer["norm"][:GROUP], **options)
        a, residual = kernels.add_norm(kernels.output_projection(a, layer["out"]), residual, layer["norm"], **options)
        x = kernels.output_projection(kernels.swiglu(a, layer["gate_up"], quantize=True), layer["down"])
    return x.sum(0) + residual


def _layer(tokens: int, layers: list[dict[str, Any]]) -> Row:
    kernel, reference = (functools.partial(_layers, Kernels.of(kind)) for kind in ("kernel", "reference"))
    x, o = _noise(tokens, WIDTH), _noise(tokens, VALUES)
    want = jax.jit(reference)(x[-8:].astype(jnp.float32), o[-8:].astype(jnp.float32), layers[:1])
    error = checked(jax.jit(kernel)(x, o, layers[:1])[-8:], want, TOLERANCE)
    widen = jax.jit(lambda w: {"w": dequantize(w, jnp.bfloat16)})
    plain = [layer | {name: widen(layer[name]) for name in MATRICES} for layer in layers[:2]]
    seconds, peer = (
        Timer(lambda _, *inputs, f=f: f(*inputs), x + 0, x, o, chain, calls=len(chain)).seconds()
        for f, chain in ((kernel, layers * 4), (reference, plain * 4))
    )
    floor = _floor(tokens, sum(rows * width for rows, width in MATRICES.values()))
    return Row("fp8 layer", f"4 products, 3 norms, {tokens} tokens", seconds, floor, error, {"XLA bf16": peer})


def run() -> Iterator[Row]:
    layers: list[dict[str, Any]] = [
        {name: _weight(seed, *shape) for name, shape in MATRICES.items()} | {"norm": jnp.zeros(WIDTH)}
        for seed in range(COPIES)
    ]
    for tokens in (16, 288, 2048):
        for name in MATRICES:
            yield _product(name, tokens, [layer[name] for layer in layers])
    for tokens in (8, 16, 72, 288, 2048):
        yield _layer(tokens, layers)
