"""The causal convolution and its SiLU for decode rows, with rollback.

    y[t] = silu(sum_i weight[i] * x[t - 3 + i])

A slot's window holds the three inputs before its last step and then that step's own. Rolling back is reading the
history from `accepted` on.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jgdn.model.config import ModelConfig
from jgdn.pallas.mosaic import pl, plgpu
from jgdn.pallas.registers import THREADS, column_layout, explicit_params, f32, load, take
from jgdn.pallas.rows import DecodeRows


def conv_decode_reference(
    qkvz: jax.Array,  # [T, C + Hv * V]
    weight: jax.Array,  # f32[4, C]
    window: jax.Array,  # [S, 3 + W, C]
    rows: DecodeRows,
) -> tuple[jax.Array, jax.Array]:
    """Returns the convolved tokens [T, C] and the windows."""
    (taps, channels), width, live = weight.shape, rows.width, rows.slot >= 0
    owned = len(rows.slot) * width
    history = window[jnp.maximum(rows.slot, 0)[:, None], rows.accepted[:, None] + jnp.arange(taps - 1)]
    inputs = qkvz[:owned, :channels].reshape(-1, width, channels).astype(window.dtype)
    inputs = jnp.concatenate([history, inputs], axis=1)  # [R, 3 + W, C]
    mixed = sum(weight[i] * inputs[:, i : i + width].astype(jnp.float32) for i in range(taps))
    out = jax.nn.silu(mixed).astype(qkvz.dtype).reshape(owned, channels)
    window = window.at[jnp.where(live, rows.slot, len(window))].set(inputs, mode="drop")
    return jnp.pad(out, ((0, len(qkvz) - owned), (0, 0))), window


def conv_decode_kernel(
    qkvz: jax.Array, weight: jax.Array, window: jax.Array, rows: DecodeRows
) -> tuple[jax.Array, jax.Array]:
    """A thread reads its own channels of a window before it writes them, so no barrier is needed."""
    (taps, channels), width = weight.shape, rows.width
    if channels % THREADS or window.dtype != qkvz.dtype:
        raise ValueError(
            f"conv_decode needs a multiple of {THREADS} channels and a window of the tokens' type, "
            f"not {channels} channels, {window.dtype} and {qkvz.dtype}"
        )
    each = 2 if channels % (2 * THREADS) == 0 else 1
    block, layout = each * THREADS, column_layout(each)

    def body(slots: Any, accepted: Any, qkvz: Any, weight: Any, window: Any, out: Any) -> None:
        row, columns = lax.axis_index("row"), pl.ds(lax.axis_index("block") * block, block)
        tokens = pl.ds(row * width, width)
        slot, offset = slots[row], accepted[row]

        @pl.when(slot >= 0)
        def _() -> None:
            history = load(window.at[slot, pl.ds(offset, taps - 1), columns], layout)
            inputs = lax.concatenate([history, load(qkvz.at[tokens, columns], layout)], 0)
            w, x = load(weight.at[:, columns], layout), f32(inputs)
            first, *rest = (lax.concatenate([take(w, i)] * width, 0) * take(x, i, width) for i in range(taps))
            mixed = sum(rest, first)
            window[slot, :, columns] = inputs
            out[tokens, columns] = (mixed / (1 + lax.exp(-mixed))).astype(out.dtype)

    window_ref = jax.new_ref(window)
    out = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((len(qkvz), channels), qkvz.dtype),
        grid=(len(rows.slot), channels // block),
        grid_names=("row", "block"),
        kernel_name="conv_decode",
        compiler_params=explicit_params(),
    )(rows.slot, rows.accepted, qkvz, weight, window_ref)
    return out, jax.freeze(window_ref)


def conv_decode_check(config: ModelConfig, op: Callable[..., Any]) -> tuple[Any, Any]:
    """Two full rows that roll back by different amounts."""
    channels, taps, width = config.conv_channels, config.linear_conv_kernel_dim, 4
    normal = np.random.default_rng(0).standard_normal
    z = config.linear_num_value_heads * config.linear_value_head_dim
    args = (
        jnp.asarray(normal((2 * width, channels + z)), jnp.bfloat16),
        jnp.asarray(normal((taps, channels)), jnp.float32),
        jnp.asarray(normal((2, taps - 1 + width, channels)), jnp.bfloat16),
        DecodeRows(jnp.array([1, 0]), jnp.array([9, 9]), jnp.array([width, width]), jnp.array([1, 3]), width),
    )
    return op(*args), conv_decode_reference(*args)
