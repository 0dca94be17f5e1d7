"""The fused recurrent gated delta rule for decode rows, with the convolution before it and the gated norm after.

Grid: (rows, value heads). One warpgroup; outside the matmuls, a thread has one of the head's 128 channels for all of
the row's tokens. Shared memory: the new and pending tokens' k, q and w, the gates, the matmuls' results and the
outputs. A warpgroup barrier parts the four phases of `Head.run`: convolve, recall, recur and write.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import FP8_MAX, MAX_ACCEPTED, MAX_WIDTH, round_up
from jgdn.pallas.activation import Activation
from jgdn.pallas.cards import H100
from jgdn.pallas.common import launching
from jgdn.pallas.common.groups import activation_needs, activation_type, group_layout, times_gate
from jgdn.pallas.common.launching import explicit_params
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import column_layout, f32, iota, lane_layout, load, spread, swizzled, take
from jgdn.pallas.delta_state import HISTORY, L2_EPSILON, DeltaState, DeltaWeights
from jgdn.pallas.rows import DecodeRows
from jgdn.pallas.tree import predecessors

HEAD = 128  # K and V; also the threads of a block
HALF = 64  # the rows of M that are on the chip at a time: with so few, three blocks share an SM
AHEAD = H100.processors // 2  # a block asks the L2 cache for the state of the block this much later


def delta_decode_needs(
    qkvz: Any, ba: Any, weights: Any, state: DeltaState, rows: DecodeRows, **_: Any
) -> dict[str, bool]:
    return activation_needs(qkvz) | {
        f"heads of {HEAD} × {HEAD}": state.recurrent.shape[3:] == (HEAD, HEAD),
        f"at most {MAX_WIDTH} tokens a row": rows.width <= MAX_WIDTH,
    }


def _pending_layout() -> Any:
    """For [8 n, HEAD]: a thread has eight neighbouring channels of every eighth token."""
    return plgpu.Layout.TILED(plgpu.Tiling(((8, HEAD), (8, 32), (8,))), (-4,), (-2, -3), -1)


def read_by_heads(pool: DeltaState) -> tuple[Any, Any]:
    """The arrays [L, S, H, ...] that are worth prefetching."""
    return pool.update.at[:, :, :, :MAX_ACCEPTED], pool.recurrent


def _runs(width: int) -> list[Any]:
    """The tokens in runs whose lengths are powers of two, which the warps can share evenly."""
    return [pl.ds(width & -2 * size, size) for size in (16, 8, 4, 2, 1) if width & size]


@dataclass
class Head:
    """One block's work. The methods from `scratch` on depend on the card's instructions."""

    qkvz: Any  # [W, C + Hv * V]  the row's own tokens
    ba: Any  # [T, 2 Hv]  the step's
    start: jax.Array  # the row's first token among those
    weights: DeltaWeights
    state: DeltaState  # the row's own slot
    smem: Any
    head: jax.Array
    prefetched: jax.Array
    position: jax.Array
    pending: jax.Array
    folds: jax.Array
    gate: str  # the output gate's function
    tree: Any  # i32[(2 + HISTORY) * W] or None: each node's path as bits, twice, and its convolution's inputs

    @property
    def width(self) -> int:
        return self.qkvz.shape[0]

    @property
    def operands(self) -> tuple[Any, Any, Any]:
        """In shared memory: the new tokens' k and q, the pending ones' k, and their w."""
        lines = self.smem.operands
        old_k, old_w = (lines.at[pl.ds(lines.shape[0] - i * MAX_ACCEPTED, MAX_ACCEPTED)] for i in (2, 1))
        return lines.at[: self.smem.pair_dots.shape[1]], old_k, old_w

    @property
    def first_gate(self) -> jax.Array:
        """The gates are computed for a run of the step's tokens that holds the row's."""
        return lax.min(self.start, self.ba.shape[0] - self.smem.gates.shape[1])

    def convolved(self) -> list[jax.Array]:
        """q, k and v. The window has room for the new inputs beside the history, so no block overwrites what another
        reads."""
        (ring, channels), heads, width = self.state.window.shape, self.state.recurrent.shape[0], self.width
        key_heads, layout = (channels // HEAD - heads) // 2, column_layout()
        key_head, member = lax.div(self.head, heads // key_heads), lax.rem(self.head, heads // key_heads)
        oldest = lax.rem(self.position + ring - HISTORY, ring)
        unwrapped = [oldest + i for i in range(HISTORY + width)]
        places = [pl.ds(lax.select(place < ring, place, place - ring), 1) for place in unwrapped]
        spans = [pl.ds(block * HEAD, HEAD) for block in (key_head, key_heads + key_head, 2 * key_heads + self.head)]
        new = [load(self.qkvz.at[:, span], layout) for span in spans]
        old = [[load(self.state.window.at[place, span], layout) for place in places[:HISTORY]] for span in spans]
        weights = [load(self.weights.conv.at[:, span], layout) for span in spans]
        if self.tree is not None:
            earlier = [[self.tree[(2 + tap) * width + i] for i in range(width)] for tap in range(HISTORY)]

        def inputs(x: jax.Array) -> list[jax.Array]:
            """Of each tap. A tree's are gathered through shared memory, where a thread reads only what it wrote."""
            if self.tree is None:
                return [take(x, i, width) for i in range(HISTORY + 1)]
            self.smem.outputs[...] = x
            lines = [[load(self.smem.outputs.at[pl.ds(line, 1)], layout) for line in tap] for tap in earlier]
            return [*(lax.concatenate(tap, 0) for tap in lines), take(x, HISTORY, width)]

        def convolve(history: list[jax.Array], new: jax.Array, weight: jax.Array) -> jax.Array:
            taps, each = 0.5 * weight, inputs(f32(lax.concatenate([*history, new], 0)))
            first, *rest = (lax.concatenate([take(taps, i)] * width, 0) * x for i, x in enumerate(each))
            half = sum(rest, first)
            return (half + half * lax.tanh(half)).astype(new.dtype)  # silu, as in `conv_prefill`

        def remember(*parts: int) -> None:
            for part in parts:
                for i, place in enumerate(places[HISTORY:]):
                    self.state.window[place, spans[part]] = take(new[part], i)

        pl.when(member == 0)(lambda: remember(0, 1))  # a branch, which keeps all the loads above ahead of any use
        remember(2)
        return [convolve(*part) for part in zip(old, new, weights, strict=True)]

    def stage_pending(self, k: jax.Array, w: jax.Array, decay: list[jax.Array]) -> jax.Array:
        """Puts the accepted tokens in shared memory, each w decayed to the present. Returns the state's decay."""
        (_, old_k, old_w), layout = self.operands, _pending_layout()
        token, kept = iota((len(k),), 0, layout.reduce(1)), jnp.float32(1)
        since = 0 * f32(token)
        for i in reversed(range(len(decay))):
            since = jnp.where(token == i, kept, since)
            kept = lax.select(i < self.pending, kept * decay[i], kept)
        accepted = iota(k.shape, 0, layout) < self.pending  # the others may hold NaN
        old_k[...] = jnp.where(accepted, k, 0)
        old_w[...] = jnp.where(accepted, spread(since, w.shape, 0, layout) * f32(w), 0).astype(w.dtype)
        return kept

    def alpha(self, token: int) -> jax.Array:
        return self.smem.gates[0, self.start - self.first_gate + token]

    def follow_tree(self) -> None:
        """Decays each token's dot products along its path to the nodes below it, and makes the others 0.

        A lane has one node, so `recur` is left with one operation for each pair of tokens.
        """
        smem, width, lanes = self.smem, self.width, lane_layout(self.smem.pair_dots.shape[1])
        paths = load(self.tree.at[: smem.pair_dots.shape[1]], lanes)
        dots, since = [load(smem.pair_dots.at[i], lanes) for i in range(width)], 1 + 0 * f32(paths)
        self.synchronise()
        for i in reversed(range(width)):
            is_below = paths & (1 << i) != 0
            smem.pair_dots[i] = jnp.where(is_below, since * dots[i], 0)
            since = jnp.where(is_below, since * self.alpha(i), since)
        smem.path_decay[...] = since
        self.synchronise()

    def recur(self, v: jax.Array, at: jax.Array) -> None:
        """Leaves the new tokens' α and w pending from `at` on, and their outputs in shared memory."""
        smem, width, head, layout = self.smem, self.width, self.head, column_layout()

        def by_token(line: Any) -> jax.Array:
            return spread(load(line.at[: 2 * width], layout.reduce(1)), (2 * width, HEAD), 0, layout)

        if self.tree is not None:
            self.follow_tree()
        recalled = load(smem.recalled.at[:, : 2 * width].T, layout)  # [2 W, V]  M k, then M q
        recalled, outputs, updates = recalled if self.tree is None else recalled * by_token(smem.path_decay), [], []
        for i in range(width):
            alpha, beta = self.alpha(i), smem.gates[1, self.start - self.first_gate + i]
            k_norm, q_norm = (lax.rsqrt(smem.pair_dots[j, j] + L2_EPSILON) for j in (i, width + i))
            recalled = recalled * alpha if self.tree is None else recalled
            updates.append((k_norm * beta * (f32(take(v, i)) - k_norm * take(recalled, i))).astype(v.dtype))
            recalled += by_token(smem.pair_dots.at[i]) * lax.concatenate([f32(updates[-1])] * (2 * width), 0)
            outputs.append(q_norm * HEAD**-0.5 * take(recalled, width + i))
            self.state.decay[head, at + i] = alpha
        smem.outputs[:width] = lax.concatenate(outputs, 0)
        self.state.update[head, pl.ds(at, width), HEAD:] = lax.concatenate(updates, 0)

    def gates(self) -> tuple[jax.Array, jax.Array]:
        """α and β, with a token in each lane."""
        head, heads, count = self.head, self.state.recurrent.shape[0], self.smem.gates.shape[1]
        b, a = (f32(load(self.ba.at[pl.ds(self.first_gate, count), i + head], lane_layout(count))) for i in (0, heads))
        a += self.weights.dt_bias[head]
        softplus = lax.max(a, 0.0) + lax.log(1 + lax.exp(-lax.abs(a)))
        return lax.exp(-lax.exp(self.weights.A_log[head]) * softplus), 1 / (1 + lax.exp(-b))

    def output_gates(self, tokens: Any) -> tuple[jax.Array, jax.Array]:
        """z, and the norm's weight."""
        layout, channels = group_layout(tokens.size), pl.ds(self.state.window.shape[1] + self.head * HEAD, HEAD)
        return load(self.qkvz.at[tokens, channels], layout), load(self.weights.norm, layout.reduce(0))

    def write(self, own: Any, z: jax.Array, gain: jax.Array, out: Activation, eps: float) -> None:
        """The gated norm of some tokens. Each lies within a warp, so that summing its channels takes only shuffles."""
        layout, span = group_layout(own.size), pl.ds(self.head * HEAD, HEAD)
        tokens, x, z = pl.ds(self.start + own.start, own.size), load(self.smem.outputs.at[own], layout), f32(z)
        size = spread(lax.rsqrt((x * x).sum(axis=1) * (1 / HEAD) + eps), x.shape, 0, layout)
        x *= times_gate(size * spread(gain, x.shape, 1, layout), z, self.gate)
        if out.values is not None:
            out.values[tokens, span] = x.astype(out.values.dtype)
        if out.fp8 is None:
            return
        peak = jnp.maximum(jnp.abs(x).max(axis=1), 1e-30)
        out.fp8[tokens, span] = (x * spread(FP8_MAX / peak, x.shape, 0, layout)).astype(out.fp8.dtype)
        if own.size > 1:
            out.scale[self.head, tokens] = peak * (1 / FP8_MAX)
        else:  # a vector of one cannot be stored
            out.scale[self.head, tokens.start] = peak.max() * (1 / FP8_MAX)

    def run(self, out: Activation, eps: float, prefetch: Callable[[], None]) -> None:
        """Little is kept in registers during `recall`: with more than 168, only two blocks fit an SM."""
        smem, state, head, width = self.smem, self.state, self.head, self.width
        kq, at, listed = self.operands[0], lax.select(self.folds, 0, self.pending), state.update.at[head, :MAX_ACCEPTED]
        self.begin()
        # Every load is asked for before the first store, which the compiler would not let it pass.
        old_k, old_w = (load(listed.at[:, pl.ds(i, HEAD)], _pending_layout()) for i in (0, HEAD))
        old_decay, gates = [state.decay[head, i] for i in range(MAX_ACCEPTED)], self.gates()
        q, k, v = self.convolved()

        smem.gates[0], smem.gates[1] = gates
        kept = self.stage_pending(old_k, old_w, old_decay)
        kq[...] = lax.concatenate([k, q] + [take(q, 0)] * (kq.shape[0] - 2 * width), 0)
        self.synchronise()
        state.update[head, pl.ds(at, width), :HEAD] = k
        self.recall(kept, prefetch)
        runs = [(own, *self.output_gates(own)) for own in _runs(width)]
        self.synchronise()
        self.recur(v, at)
        self.synchronise()
        for run in runs:
            self.write(*run, out, eps)

    @staticmethod
    def scratch() -> dict[str, Any]:
        return {}

    @staticmethod
    def start_early(pool: DeltaState, layer: Any, slots: Any, row: jax.Array, head: jax.Array) -> None:
        """Runs first. On Hopper it must await the kernel's inputs."""

    def begin(self) -> None:
        """May start to load the recurrent state."""

    def synchronise(self) -> None:
        """A barrier, after which all threads and the tensor cores see what was stored in shared memory."""
        raise NotImplementedError

    def recall(self, kept: jax.Array, prefetch: Callable[[], None]) -> None:
        """Folds the pending tokens into the recurrent state M, and leaves M k and M q in shared memory."""
        raise NotImplementedError


def delta_decode(
    kind: type[Head],
    qkvz: jax.Array,
    ba: jax.Array,
    weights: DeltaWeights,
    state: DeltaState,
    rows: DecodeRows,
    *,
    eps: float,
    fp8: bool,
    gate: str = "silu",
) -> tuple[Activation, DeltaState]:
    heads, width, row_count, trees = state.decay.shape[2], rows.width, len(rows.slot), None
    if rows.tree:
        lines = [HISTORY + node for node in predecessors(rows.tree.ancestors, HISTORY)]
        trees = jnp.concatenate([rows.tree.ancestors | 1 << jnp.arange(width)] * 2 + lines, axis=1)

    def body(
        qkvz: Any, ba: Any, weights: Any, rows: Any, trees: Any, layer: Any, pool: Any, out: Activation, **smem: Any
    ) -> None:
        row, head = lax.axis_index("row"), lax.axis_index("head")
        kind.start_early(pool, layer, rows.slot, row, head)
        layer = layer[0]
        slot, scalars = rows.slot[row], (rows.position[row], rows.pending[row], rows.fold[row] > 0)
        later = row * heads + head + AHEAD
        later_slot = rows.slot[lax.min(lax.div(later, heads), row_count - 1)]

        def prefetch() -> None:
            real = (later < row_count * heads) & (later_slot >= 0)
            for array in read_by_heads(pool):
                plgpu.async_prefetch(array.at[layer, later_slot, lax.rem(later, heads)], predicate=real)

        @pl.when(slot >= 0)
        def _() -> None:
            tokens = qkvz.at[pl.ds(row * width, width)], ba, row * width
            own = DeltaState(*(x.at[layer, slot] for x in (pool.window, pool.recurrent, pool.update, pool.decay)))
            tree = None if trees is None else trees.at[row]
            block = kind(*tokens, weights, own, SimpleNamespace(**smem), head, later >= 2 * AHEAD, *scalars, gate, tree)
            block.run(out, eps, prefetch)

    padded, pool = round_up(2 * width, 8), jax.tree.map(jax.new_ref, state.replace(layer=None))
    out = launching.kernel(
        body,
        starts_early=True,
        out_type=activation_type(len(qkvz), heads * HEAD, values=fp8 is not True, fp8=fp8),
        scratch_types={
            **kind.scratch(),
            "operands": swizzled((round_up(2 * width, 32) + 2 * MAX_ACCEPTED, HEAD), qkvz.dtype, 32),
            "gates": plgpu.SMEM((2, round_up(width, 8)), jnp.float32),
            "pair_dots": plgpu.SMEM((HALF, padded), jnp.float32),
            **({} if trees is None else {"path_decay": plgpu.SMEM((padded,), jnp.float32)}),
            "recalled": plgpu.SMEM((HEAD, padded + 2), jnp.float32),
            "outputs": plgpu.SMEM((width + HISTORY * (trees is not None), HEAD), jnp.float32),
        },
        grid=(row_count, heads),
        grid_names=("row", "head"),
        kernel_name="delta_decode",
        compiler_params=explicit_params(),
    )(qkvz, ba, weights, rows.replace(tree=None), trees, state.layer, pool)
    return out, jax.tree.map(jax.freeze, pool).replace(layer=state.layer)
