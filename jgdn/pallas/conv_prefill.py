"""The causal depthwise convolution with SiLU, over prefill rows.

    y[t] = silu(Σ weight[i] · x[t − 3 + i])

The three inputs before a row's first token come from its source slot's window, and its last three go to its own.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgdn.model.config import ModelConfig
from jgdn.pallas.mosaic import pl, plgpu
from jgdn.pallas.prefill_case import check_case
from jgdn.pallas.rows import PrefillRows
from jgdn.pallas.sizes import BLOCK

THREADS = 128


def conv_prefill_reference(
    qkvz: Array,  # [T, C + Hv V]  only the first C columns are read
    weight: Array,  # f32[4, C]  the last tap is on the current token
    window: Array,  # [S, 3 + W, C]
    rows: PrefillRows,
    out: Array,  # [T, C]  blocks that no row owns are kept
) -> tuple[Array, Array]:
    taps, channels = weight.shape
    history, slots = taps - 1, window.shape[0]
    owned = rows.owner >= 0
    done = jnp.arange(owned.size) * BLOCK - rows.start[rows.owner]  # its row's tokens before each block
    left = rows.length[rows.owner] - done
    source = rows.source[rows.owner]

    x = qkvz[:, :channels].reshape(-1, BLOCK, channels)
    stored = jnp.where((source >= 0)[:, None, None], window[source, :history], 0).astype(x.dtype)
    before = jnp.where((done == 0)[:, None, None], stored, jnp.roll(x[:, -history:], 1, axis=0))
    x = jnp.concatenate([before, x], axis=1)  # [T / BLOCK, 3 + BLOCK, C]
    y = jax.nn.silu(sum(weight[tap] * x[:, tap : tap + BLOCK].astype(jnp.float32) for tap in range(taps)))
    out = jnp.where(jnp.repeat(owned, BLOCK)[:, None], y.reshape(out.shape).astype(out.dtype), out)

    last = jnp.clip(left, 0, BLOCK)[:, None] + jnp.arange(history)
    tails = jnp.take_along_axis(x, last[:, :, None], axis=1).astype(window.dtype)
    final = jnp.where(owned & (left <= BLOCK), rows.slot[rows.owner], slots)
    snapshot = jnp.where(owned & (rows.snapshot >= 0), rows.snapshot, slots)
    return out, window.at[jnp.stack([final, snapshot]), :history].set(tails, mode="drop")


def conv_prefill_kernel(
    qkvz: Array,
    weight: Array,
    window: Array,
    rows: PrefillRows,
    out: Array,
    span: int = 32,
    stride: int = 8,
    widest: int = 4,
) -> tuple[Array, Array]:
    """Each thread keeps a few channels and walks down `span` tokens, with the last three in its registers."""
    taps, channels = weight.shape
    history = taps - 1
    if channels % THREADS or qkvz.shape[0] % BLOCK:
        raise ValueError(f"conv_prefill needs multiples of {BLOCK} tokens and {THREADS} channels, not {out.shape}")
    if not qkvz.dtype == window.dtype == out.dtype == jnp.bfloat16:
        raise ValueError(f"conv_prefill needs bfloat16 activations, not {qkvz.dtype}, {window.dtype} and {out.dtype}")
    vector = next(n for n in (8, 4, 2, 1) if n <= widest and channels % (n * THREADS) == qkvz.shape[1] % n == 0)
    width = vector * THREADS

    def body(
        x: Any, weight: Any, window: Any, out: Any,
        start: Any, length: Any, source: Any, slot: Any, owner: Any, snapshot: Any,
    ) -> None:  # fmt: skip
        first, columns = lax.axis_index("span") * span, pl.ds(lax.axis_index("columns") * width, width)
        row = owner[lax.div(first, BLOCK)]

        def load(ref: Any, *where: Any) -> Array:
            return plgpu.load(ref.at[*where, columns], layout=plgpu.Layout.WG_STRIDED((width,), vec_size=vector))

        def stored() -> list[Array]:
            origin = source[row]
            return lax.cond(
                origin >= 0,
                lambda: [load(window, origin, index) for index in range(history)],
                lambda: (
                    [plgpu.layout_cast(jnp.zeros(width, x.dtype), plgpu.Layout.WG_STRIDED((width,), vec_size=vector))]
                    * history
                ),
            )

        def write_windows(before: list[Array]) -> None:
            """Left to the threads that read the row's old window, since a new one may take its place."""
            blocks = lax.div(length[row] + BLOCK - 1, BLOCK)

            @pl.loop(0, blocks + 1)
            def _(step: Array) -> None:
                block = lax.div(first, BLOCK) + jnp.minimum(step, blocks - 1)
                target = lax.select(step < blocks, snapshot[block], slot[row])

                @pl.when(target >= 0)
                def _() -> None:
                    done = jnp.minimum(length[row], (step + 1) * BLOCK)
                    for index in range(history):
                        value = load(x, first + jnp.maximum(done - history + index, 0))
                        for old in range(index + 1, history):  # a row of one or two tokens keeps some of the old ones
                            value = jnp.where(done + index == old, before[old], value)
                        window[target, index, columns] = value

        @pl.when(row >= 0)
        def _() -> None:
            # silu(y) = h + h·tanh(h) with h = y/2, which costs one special-function instruction and no division.
            halves = [load(weight, tap) * 0.5 for tap in range(taps)]

            def advance(step: Array, recent: list[Array]) -> list[Array]:
                token = first + step * stride
                recent = recent + [load(x, token + index).astype(jnp.float32) for index in range(stride)]
                for index in range(stride):
                    h = halves[0] * recent[index]
                    for tap in range(1, taps):
                        h += halves[tap] * recent[index + tap]
                    out[token + index, columns] = (h + h * jnp.tanh(h)).astype(out.dtype)
                return recent[stride:]

            opens_row = first == start[row]
            before = lax.cond(opens_row, stored, lambda: [load(x, first - history + index) for index in range(history)])
            lax.fori_loop(0, span // stride, advance, [value.astype(jnp.float32) for value in before])
            pl.when(opens_row)(lambda: write_windows(before))

    window_ref, out_ref = jax.new_ref(window), jax.new_ref(out)
    plgpu.kernel(
        body,
        grid=(qkvz.shape[0] // span, channels // width),
        grid_names=("span", "columns"),
        kernel_name="conv_prefill",
        # No thread reads what another wrote.
        compiler_params=plgpu.CompilerParams(
            approx_math=True, unsafe_no_auto_barriers=True, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
    )(qkvz, weight, window_ref, out_ref, rows.start, rows.length, rows.source, rows.slot, rows.owner, rows.snapshot)
    return jax.freeze(out_ref), jax.freeze(window_ref)


def conv_prefill_check(config: ModelConfig, op: Callable[..., tuple[Array, Array]]) -> tuple[tuple, tuple]:
    rows, defined, slots = check_case()
    channels, taps = config.conv_channels, config.linear_conv_kernel_dim
    gate_width = config.linear_num_value_heads * config.linear_value_head_dim
    shapes = (defined.size, channels + gate_width), (taps, channels), (slots, taps, channels), (defined.size, channels)
    qkvz, weight, window, out = (
        jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16) for seed, shape in enumerate(shapes)
    )
    case = qkvz, weight.astype(jnp.float32), window, rows, out
    (y, window), (want_y, want_window) = op(*case), conv_prefill_reference(*case)
    return (y[defined], window), (want_y[defined], want_window)
