"""The Gated DeltaNet mixer for decode rows, in one launch. A block takes one value head of one row.

Outside the products with the memory, a thread has one of the head's 128 channels for all of the row's tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.pallas.activation import Activation
from jgdn.pallas.delta_state import HISTORY, L2_EPSILON, DeltaState, DeltaWeights
from jgdn.pallas.hopper import PROCESSORS
from jgdn.pallas.hopper.groups import activation_needs, activation_type, group_layout, sigmoid
from jgdn.pallas.hopper.mosaic import pl, plgpu
from jgdn.pallas.hopper.registers import (
    column_layout,
    explicit_params,
    f32,
    load,
    plus_product,
    spread,
    swizzled,
    take,
    times_transposed,
)
from jgdn.pallas.rows import DecodeRows
from jgdn.pallas.sizes import FP8_MAX, round_up

HEAD = 128  # K and V; also the threads of a block
HALF = 64  # the rows of M that are on the chip at a time: with so few, three blocks share a multiprocessor
AHEAD = PROCESSORS // 2  # a block asks the L2 cache for the state of the block this much later


def delta_decode_needs(
    qkvz: Any, ba: Any, weights: Any, state: DeltaState, rows: DecodeRows, **_: Any
) -> dict[str, bool]:
    return activation_needs(qkvz) | {
        f"heads of {HEAD} × {HEAD}": state.memory.shape[3:] == (HEAD, HEAD),
        f"at most {HALF // 2} tokens a row": 2 * rows.width <= HALF,
    }


@dataclass
class Head:
    """One block's work. The methods from `scratch` on are those that use Hopper's own instructions."""

    qkvz: Any  # [W, C + Hv * V]  the row's own tokens
    ba: Any
    weights: DeltaWeights
    state: DeltaState  # the row's own slot
    smem: Any
    head: jax.Array
    prefetched: jax.Array
    position: jax.Array
    pending: jax.Array
    folds: jax.Array

    @property
    def width(self) -> int:
        return self.qkvz.shape[0]

    def convolved(self) -> list[jax.Array]:
        """q, k and v. The window has room for the new inputs beside the history, so no block overwrites what another
        reads."""
        (ring, channels), heads, width = self.state.window.shape, self.state.memory.shape[0], self.width
        key_heads, layout = (channels // HEAD - heads) // 2, column_layout()
        key_head, member = lax.div(self.head, heads // key_heads), lax.rem(self.head, heads // key_heads)
        places = [pl.ds(lax.rem(self.position + ring + i, ring), 1) for i in range(-HISTORY, width)]
        spans = [pl.ds(block * HEAD, HEAD) for block in (key_head, key_heads + key_head, 2 * key_heads + self.head)]
        new = [load(self.qkvz.at[:, span], layout) for span in spans]

        def convolve(span: Any, new: jax.Array) -> jax.Array:
            history = [load(self.state.window.at[place, span], layout) for place in places[:HISTORY]]
            x, taps = f32(lax.concatenate([*history, new], 0)), load(self.weights.conv.at[:, span], layout)
            first, *rest = (lax.concatenate([take(taps, i)] * width, 0) * take(x, i, width) for i in range(len(taps)))
            mixed = sum(rest, first)
            return (mixed / (1 + lax.exp(-mixed))).astype(new.dtype)

        def remember(*parts: int) -> None:
            for part in parts:
                for i, place in enumerate(places[HISTORY:]):
                    self.state.window[place, spans[part]] = take(new[part], i)

        outputs = [convolve(*pair) for pair in zip(spans, new, strict=True)]
        remember(2)
        pl.when(member == 0)(lambda: remember(0, 1))
        return outputs

    def stage_pending(self, k: jax.Array, w: jax.Array, decay: list[jax.Array]) -> jax.Array:
        """Puts the tokens that stand in shared memory, each w decayed to the present. Returns the memory's decay."""
        kept, keys, scaled = jnp.float32(1), [], []
        for i in reversed(range(len(decay))):
            stands = i < self.pending  # the others may hold NaN
            keys.append(jnp.where(stands, take(k, i), 0))
            scaled.append(jnp.where(stands, kept * f32(take(w, i)), 0))
            kept = lax.select(stands, kept * decay[i], kept)
        self.smem.old_k[...] = lax.concatenate(keys[::-1], 0)
        self.smem.old_w[...] = lax.concatenate(scaled[::-1], 0).astype(w.dtype)
        return kept

    def recur(self, k: jax.Array, v: jax.Array, gates: list[Any]) -> None:
        """Leaves the new tokens pending, and their outputs in shared memory."""
        smem, width, head, layout = self.smem, self.width, self.head, column_layout()
        at = lax.select(self.folds, 0, self.pending)
        products = load(smem.products.at[:, : 2 * width].T, layout)  # [2 W, V]  M k, then M q
        outputs, updates = [], []
        for i, (alpha, beta) in enumerate(gates):
            k_norm, q_norm = (lax.rsqrt(smem.overlaps[j, j] + L2_EPSILON) for j in (i, width + i))
            products *= alpha
            updates.append((k_norm * beta * (f32(take(v, i)) - k_norm * take(products, i))).astype(k.dtype))
            overlap = spread(load(smem.overlaps.at[i, : 2 * width], layout.reduce(1)), products.shape, 0, layout)
            products += overlap * lax.concatenate([f32(updates[-1])] * (2 * width), 0)
            outputs.append(q_norm * HEAD**-0.5 * take(products, width + i))
            self.state.decay[head, at + i] = alpha
        smem.outputs[...] = lax.concatenate(outputs, 0)
        self.state.update[head, pl.ds(at, width), :HEAD] = k
        self.state.update[head, pl.ds(at, width), HEAD:] = lax.concatenate(updates, 0)

    def gates(self) -> list[tuple[jax.Array, jax.Array]]:
        """α and β of each token."""
        head, heads = self.head, self.state.memory.shape[0]
        rate, bias = -lax.exp(self.weights.A_log[head]), self.weights.dt_bias[head]
        pairs = [(f32(self.ba[i, head]), f32(self.ba[i, heads + head]) + bias) for i in range(self.width)]
        softplus = [lax.max(a, 0.0) + lax.log(1 + lax.exp(-lax.abs(a))) for _, a in pairs]
        return [(lax.exp(rate * s), 1 / (1 + lax.exp(-b))) for s, (b, _) in zip(softplus, pairs, strict=True)]

    def write(self, z: jax.Array, gain: jax.Array, out: Activation, start: jax.Array, eps: float) -> None:
        """The gated norm. Here a warp has all of a token's channels, so that summing them takes only shuffles."""
        layout, tokens, span = group_layout(self.width), pl.ds(start, self.width), pl.ds(self.head * HEAD, HEAD)
        x, z = load(self.smem.outputs, layout), f32(z)
        size = spread(lax.rsqrt((x * x).sum(axis=1) * (1 / HEAD) + eps), x.shape, 0, layout)
        x *= size * spread(gain, x.shape, 1, layout) * z * sigmoid(z)
        if out.fp8 is None:
            out.values[tokens, span] = x.astype(out.values.dtype)
            return
        peak = jnp.maximum(jnp.abs(x).max(axis=1), 1e-30)
        out.fp8[tokens, span] = (x * spread(FP8_MAX / peak, x.shape, 0, layout)).astype(out.fp8.dtype)
        if self.width > 1:
            out.scale[self.head, tokens] = peak * (1 / FP8_MAX)
        else:  # a vector of one cannot be stored
            out.scale[self.head, start] = peak.max() * (1 / FP8_MAX)

    def run(self, out: Activation, start: jax.Array, eps: float, prefetch: Callable[[], None]) -> None:
        smem, state, head, width = self.smem, self.state, self.head, self.width
        self.begin()
        # Every load is asked for before the first store, which the compiler would not let it pass.
        old_k, old_w = (load(state.update.at[head, :, pl.ds(i * HEAD, HEAD)], column_layout()) for i in range(2))
        old_decay = [state.decay[head, i] for i in range(len(old_k))]
        z = load(self.qkvz.at[:, pl.ds(state.window.shape[1] + head * HEAD, HEAD)], group_layout(width))
        gain, gates = load(self.weights.norm, group_layout(width).reduce(0)), self.gates()
        q, k, v = self.convolved()

        kept, padded = self.stage_pending(old_k, old_w, old_decay), smem.overlaps.shape[1]
        smem.kq[:padded] = lax.concatenate([k, q] + [take(q, 0)] * (padded - 2 * width), 0)
        self.synchronise()
        self.recall(kept, prefetch)
        self.synchronise()
        self.recur(k, v, gates)
        self.synchronise()
        self.write(z, gain, out, start, eps)

    @staticmethod
    def scratch() -> dict[str, Any]:
        return {"memory": swizzled((HALF, HEAD), jnp.float32), "loaded": plgpu.Barrier(num_barriers=2)}

    def synchronise(self) -> None:
        plgpu.commit_smem()

    def begin(self) -> None:
        plgpu.copy_gmem_to_smem(self.state.memory.at[self.head, :HALF], self.smem.memory, self.smem.loaded.at[0])
        plgpu.async_prefetch(self.state.memory.at[self.head], predicate=~self.prefetched)

    def recall(self, kept: jax.Array, prefetch: Callable[[], None]) -> None:
        """Folds the pending tokens into the memory, and leaves its products with k and q in shared memory."""
        smem, padded = self.smem, self.smem.overlaps.shape[1]
        kq = smem.kq.at[:padded]
        smem.overlaps[...] = times_transposed(smem.kq, kq)

        @pl.loop(0, 2)
        def _(half: jax.Array) -> None:
            span = pl.ds(pl.multiple_of(half * HALF, HALF), HALF)
            plgpu.barrier_wait(smem.loaded.at[half])
            m = kept * smem.memory[...]

            @pl.when(half == 0)
            def _() -> None:
                plgpu.commit_smem()
                plgpu.copy_gmem_to_smem(self.state.memory.at[self.head, HALF:], smem.memory, smem.loaded.at[1])

            m = plus_product(m, smem.old_w.at[:, span].T, smem.old_k)

            @pl.when(self.folds)
            def _() -> None:
                self.state.memory[self.head, span] = m

            smem.products[span, :padded] = times_transposed(m.astype(kq.dtype), kq)

        prefetch()


def delta_decode(
    qkvz: jax.Array,
    ba: jax.Array,
    weights: DeltaWeights,
    state: DeltaState,
    rows: DecodeRows,
    *,
    eps: float,
    fp8: bool,
    kind: type[Head] = Head,
) -> tuple[Activation, DeltaState]:
    (heads, capacity), width, row_count = state.decay.shape[2:], rows.width, len(rows.slot)

    def body(qkvz: Any, ba: Any, weights: Any, rows: Any, layer: Any, pool: Any, out: Activation, **smem: Any) -> None:
        row, head, layer = lax.axis_index("row"), lax.axis_index("head"), layer[0]
        slot, scalars = rows.slot[row], (rows.position[row], rows.pending[row], rows.fold[row] > 0)
        later = row * heads + head + AHEAD
        later_slot = rows.slot[lax.min(lax.div(later, heads), row_count - 1)]

        def prefetch() -> None:
            real = (later < row_count * heads) & (later_slot >= 0)
            for array in (pool.update, pool.memory):
                plgpu.async_prefetch(array.at[layer, later_slot, lax.rem(later, heads)], predicate=real)

        @pl.when(slot >= 0)
        def _() -> None:
            tokens = pl.ds(row * width, width)
            own = DeltaState(*(x.at[layer, slot] for x in (pool.window, pool.memory, pool.update, pool.decay)))
            block = kind(
                qkvz.at[tokens],
                ba.at[tokens],
                weights,
                own,
                SimpleNamespace(**smem),
                head,
                later >= 2 * AHEAD,
                *scalars,
            )
            block.run(out, row * width, eps, prefetch)

    padded, pool = round_up(2 * width, 8), jax.tree.map(jax.new_ref, state.replace(layer=None))
    out = plgpu.kernel(
        body,
        out_type=activation_type(len(qkvz), heads * HEAD, values=not fp8, fp8=fp8),
        scratch_types={
            **kind.scratch(),
            "kq": swizzled((HALF, HEAD), qkvz.dtype),
            "old_k": swizzled((capacity, HEAD), qkvz.dtype, 32),
            "old_w": swizzled((capacity, HEAD), qkvz.dtype, 32),
            "overlaps": plgpu.SMEM((HALF, padded), jnp.float32),
            "products": plgpu.SMEM((HEAD, padded + 2), jnp.float32),
            "outputs": plgpu.SMEM((width, HEAD), jnp.float32),
        },
        grid=(row_count, heads),
        grid_names=("row", "head"),
        kernel_name="delta_decode",
        compiler_params=explicit_params(),
    )(qkvz, ba, weights, rows, state.layer, pool)
    return out, jax.tree.map(jax.freeze, pool).replace(layer=state.layer)
