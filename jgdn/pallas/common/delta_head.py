"""One block of `delta_decode`: a value head of one row.

Outside the matmuls, a thread has one of the head's 128 channels for all of the row's tokens. Shared memory: the new and
pending tokens' k, q and w, the gates, the matmuls' results and the outputs. A barrier parts the four phases of
`Head.run`: convolve, recall, recur and write.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import MAX_ACCEPTED, round_up
from jgdn.pallas.activation import Activation
from jgdn.pallas.common import mma
from jgdn.pallas.common.groups import group_layout, round_rows, times_gate
from jgdn.pallas.common.indexed import gather
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import (
    TILE,
    WARPS,
    column_layout,
    f32,
    iota,
    load,
    per_row,
    scalar_result_layout,
    spread,
    store_transposed,
    take,
)
from jgdn.pallas.common.team import Task, Team
from jgdn.pallas.delta_state import HISTORY, L2_EPSILON, DeltaState, DeltaWeights

HEAD = 128  # K and V; also the threads of a block
HALF = 64  # the rows of M that a warpgroup has at a time: with so few, three blocks share an SM


def _pending_layout() -> Any:
    """For [8 n, HEAD]: a thread has eight neighbouring channels of every eighth token."""
    return plgpu.Layout.TILED(plgpu.Tiling(((8, HEAD), (8, 32), (8,))), (-4,), (-2, -3), -1)


def _pending_pairs_layout() -> Any:
    """For [8 n, MAX_ACCEPTED], with each row in the threads that have that token in `_pending_layout`."""
    tiling = plgpu.Tiling(((8, MAX_ACCEPTED), (MAX_ACCEPTED // 4,)))
    return plgpu.Layout.TILED(tiling, (plgpu.Replicated(WARPS),), (-2, -3), -1)


def _runs(width: int) -> list[Any]:
    """The tokens in runs of at most 8 whose lengths are powers of two, which the warps can share evenly."""
    whole = [pl.ds(start, 8) for start in range(0, width - 7, 8)]
    return whole + [pl.ds(width & -2 * size, size) for size in (4, 2, 1) if width & size]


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
    position: jax.Array
    pending: jax.Array
    folds: jax.Array
    gate: str  # the output gate's function
    tree: Any  # i32[TILE + HISTORY * W] or None: the path of each line of k and q as bits, and the convolution's inputs
    team: Team

    @property
    def width(self) -> int:
        return self.qkvz.shape[0]

    @property
    def padded(self) -> int:
        return round_up(self.width, 8)

    @property
    def operands(self) -> tuple[Any, Any, Any]:
        """In shared memory: the new tokens' k and q, each padded, the pending ones' k, and their w."""
        lines = self.smem.operands
        old_k, old_w = (lines.at[pl.ds(lines.shape[0] - i * MAX_ACCEPTED, MAX_ACCEPTED)] for i in (2, 1))
        return lines.at[: 2 * self.padded], old_k, old_w

    @property
    def first_gate(self) -> jax.Array:
        """The gates are computed for a run of the step's tokens that holds the row's."""
        return lax.min(self.start, self.ba.shape[0] - self.padded)

    @property
    def first_line(self) -> jax.Array:
        """Where the new tokens go in the pending list."""
        return lax.select(self.folds, 0, self.pending)

    def convolve(self, part: str) -> Task:
        """k, q or v. The window has room for the new inputs beside the history, so no block overwrites what another
        reads."""
        (ring, channels), heads, width = self.state.window.shape, self.state.recurrent.shape[0], self.width
        key_heads, layout = (channels // HEAD - heads) // 2, column_layout()
        key_head, member = lax.div(self.head, heads // key_heads), lax.rem(self.head, heads // key_heads)
        span = pl.ds({"q": key_head, "k": key_heads + key_head, "v": 2 * key_heads + self.head}[part] * HEAD, HEAD)
        oldest = lax.rem(self.position + ring - HISTORY, ring)
        unwrapped = [oldest + i for i in range(HISTORY + width)]
        places = [pl.ds(lax.select(place < ring, place, place - ring), 1) for place in unwrapped]
        new, taps = load(self.qkvz.at[:, span], layout), load(self.weights.conv.at[:, span], layout)
        old = [load(self.state.window.at[place, span], layout) for place in places[:HISTORY]]
        if self.tree is not None:
            earlier = [[self.tree[TILE + tap * width + i] for i in range(width)] for tap in range(HISTORY)]
        yield

        @pl.when(part == "v" or member == 0)
        def _() -> None:
            for i, place in enumerate(places[HISTORY:]):
                self.state.window[place, span] = take(new, i)

        x = f32(lax.concatenate([*old, new], 0))
        inputs = [take(x, i, width) for i in range(HISTORY + 1)]
        if self.tree is not None:  # gathered through shared memory, where a thread reads only what it wrote
            staged = self.smem.inputs.at["kqv".index(part) % self.smem.inputs.shape[0]]
            staged[...] = x
            lines = [[load(staged.at[pl.ds(line, 1)], layout) for line in tap] for tap in earlier]
            inputs[:HISTORY] = (lax.concatenate(tap, 0) for tap in lines)
        first, *rest = (lax.concatenate([0.5 * take(taps, i)] * width, 0) * x for i, x in enumerate(inputs))
        half = sum(rest, first)
        y = (half + half * lax.tanh(half)).astype(new.dtype)  # silu, as in `conv_prefill`
        if part == "v":
            self.smem.values[...] = y
        else:
            own = pl.ds("kq".index(part) * self.padded, self.padded)
            self.smem.operands[own] = lax.concatenate([y] + [take(y, 0)] * (self.padded - width), 0)
        yield

        if part == "k":
            self.state.update[self.head, pl.ds(self.first_line, width), :HEAD] = y

    def stage_pending(self) -> Task:
        """Puts the accepted tokens in shared memory, each w decayed to the present, and the state's decay."""
        (_, old_k, old_w), layout, pairs = self.operands, _pending_layout(), _pending_pairs_layout()
        token = iota((MAX_ACCEPTED,), 0, layout.reduce(1))
        # Past the accepted tokens it reads the first line again, which spares the memory.
        lines = gather(self.state.update.at[self.head], jnp.where(token < self.pending, token, 0), layout)
        decay = load(self.state.decay.at[self.head, :MAX_ACCEPTED], pairs.reduce(0))
        yield

        (k, w), square = (mma.columns(lines, start, HEAD) for start in (0, HEAD)), (MAX_ACCEPTED, MAX_ACCEPTED)
        decay = jnp.where(iota(decay.shape, 0, pairs.reduce(0)) < self.pending, decay, 1)
        is_later = iota(square, 1, pairs) > iota(square, 0, pairs)
        since = jnp.where(is_later, spread(decay, square, 1, pairs), 1).prod(axis=1)
        accepted = iota(k.shape, 0, layout) < self.pending  # an empty list may hold NaN
        old_k[...] = jnp.where(accepted, k, 0)
        old_w[...] = jnp.where(accepted, (spread(since, w.shape, 0, layout) * f32(w)).astype(w.dtype), 0)
        self.smem.kept[0] = decay.prod()

    def paths(self, layout: Any) -> jax.Array:
        """i32[TILE]: for each line of k and q, its node and that one's ancestors, as bits."""
        if self.tree is None:
            return (2 << lax.rem(iota((TILE,), 0, layout), self.padded)) - 1
        return load(self.tree.at[:TILE], layout)

    def stage_gates(self) -> Task:
        """α and β of each token, and the decay along each node's path."""
        smem, head, heads, layout = self.smem, self.head, self.state.recurrent.shape[0], scalar_result_layout()
        tokens, shape = pl.ds(self.first_gate, self.padded), (TILE, self.padded)
        b, a = (load(self.ba.at[tokens, i + head], layout.reduce(0)) for i in (0, heads))
        A_log, dt_bias = self.weights.A_log[head], self.weights.dt_bias[head]
        paths = self.paths(layout.reduce(1))
        yield

        a, root = f32(a) + dt_bias, self.start - self.first_gate
        softplus = lax.max(a, 0.0) + lax.log(1 + lax.exp(-lax.abs(a)))
        log_alpha = -lax.exp(A_log) * softplus
        is_on_path = spread(paths << root, shape, 0, layout) & (1 << iota(shape, 1, layout)) != 0
        total = jnp.where(is_on_path, spread(log_alpha, shape, 1, layout), 0).sum(axis=1)
        smem.alpha[: self.padded], smem.beta[: self.padded] = lax.exp(log_alpha), 1 / (1 + lax.exp(-f32(b)))
        smem.log_decay[...], smem.decay[...] = total, lax.exp(total)
        yield

        for i, alpha in enumerate([smem.alpha[root + i] for i in range(self.width)]):
            self.state.decay[head, self.first_line + i] = alpha

    def relate(self) -> None:
        """The norms of k and q, and each k's dot products with those of the nodes below it, decayed along the path."""
        smem, layout, padded = self.smem, plgpu.Layout.WGMMA, self.padded
        paths = per_row(self.paths(layout.reduce(1)), padded)
        dots, shape = self.times_kq(smem.operands.at[:TILE]), (TILE, padded)
        squares = jnp.where(iota(dots.shape, 0, layout) == iota(dots.shape, 1, layout), dots, 0).sum(axis=1)
        below = per_row(load(smem.log_decay, layout.reduce(1)), padded)
        since = lax.exp(below - spread(load(smem.log_decay.at[:padded], layout.reduce(0)), shape, 1, layout))
        since = jnp.where(paths & (1 << iota(shape, 1, layout)) != 0, since, 0)
        smem.norms[...] = lax.rsqrt(squares + L2_EPSILON)
        store_transposed(smem.pair_dots.at[:padded, :TILE], since * mma.columns(dots, 0, padded))

    def recur(self) -> Task:
        """Leaves the new tokens' outputs in shared memory, and their w pending."""
        smem, width, padded, layout = self.smem, self.width, self.padded, column_layout()

        def by_token(line: Any) -> jax.Array:
            return spread(load(line.at[: 2 * padded], layout.reduce(1)), (2 * padded, HEAD), 0, layout)

        yield  # nothing to load
        v = load(smem.values, layout)
        recalled = load(smem.recalled.at[:, : 2 * padded].T, layout) * by_token(smem.decay)  # M k, then M q
        outputs, updates = [], []
        for i in range(width):
            beta = smem.beta[self.start - self.first_gate + i]
            k_norm, q_norm = smem.norms[i], smem.norms[padded + i]
            updates.append((k_norm * beta * (f32(take(v, i)) - k_norm * take(recalled, i))).astype(v.dtype))
            recalled += by_token(smem.pair_dots.at[i]) * lax.concatenate([f32(updates[-1])] * (2 * padded), 0)
            outputs.append(q_norm * HEAD**-0.5 * take(recalled, padded + i))
        smem.values[...] = lax.concatenate(outputs, 0).astype(v.dtype)
        yield
        self.state.update[self.head, pl.ds(self.first_line, width), HEAD:] = lax.concatenate(updates, 0)

    def write(self, own: Any, out: Activation, eps: float) -> Task:
        """The gated norm of some tokens. Each lies within a warp, so that summing its channels takes only shuffles."""
        layout, span = group_layout(own.size), pl.ds(self.head * HEAD, HEAD)
        z = load(self.qkvz.at[own, pl.ds(self.state.window.shape[1] + span.start, HEAD)], layout)
        gain = load(self.weights.norm, layout.reduce(0))
        yield
        yield  # nothing to do before the barrier
        tokens, x, z = pl.ds(self.start + own.start, own.size), f32(load(self.smem.values.at[own], layout)), f32(z)
        size = spread(lax.rsqrt((x * x).sum(axis=1) * (1 / HEAD) + eps), x.shape, 0, layout)
        x *= times_gate(size * spread(gain, x.shape, 1, layout), z, self.gate)
        if out.fp8 is not None:
            rounded, scale = round_rows(x, layout)
        yield

        if out.values is not None:
            out.values[tokens, span] = x.astype(out.values.dtype)
        if out.fp8 is None:
            return
        out.fp8[tokens, span] = rounded
        if own.size > 1:
            out.scale[self.head, tokens] = scale
        else:  # a vector of one cannot be stored
            out.scale[self.head, tokens.start] = scale.max()

    def run(self, out: Activation, eps: float) -> None:
        """Little is kept in registers during `recall`: with more than 168, only two blocks fit an SM."""
        team, staging = self.team, [self.stage_gates(), self.stage_pending()]
        team.phase([staging, *([self.convolve(part)] for part in "kqv"), [self.fetch_state()]], self.publish)
        team.on(0, self.relate)
        if team.size == 1:
            pl.loop(0, 2)(self.recall)
        else:
            half = lax.axis_index("warpgroup") - (team.size - 2)
            pl.when(half >= 0)(lambda: self.recall(half))
        team.synchronise()
        team.phase([[self.recur()], *([self.write(own, out, eps)] for own in _runs(self.width))])

    @staticmethod
    def warpgroups(rows: int) -> int:
        return 1

    @staticmethod
    def scratch(warpgroups: int) -> dict[str, Any]:
        return {}

    @staticmethod
    def start_early(pool: DeltaState, layer: Any, slots: Any, row: jax.Array, head: jax.Array) -> None:
        """Runs first. On Hopper it must await the kernel's inputs."""

    def fetch_state(self) -> Task:
        """May start to load the recurrent state. That comes last, since small loads would queue behind it."""
        yield

    def publish(self) -> None:
        """A barrier for the warpgroup, after which the tensor cores too see what it stored in shared memory."""
        raise NotImplementedError

    def times_kq(self, a: Any) -> jax.Array:
        """The dot products of 64 lines with the new tokens' k and q."""
        raise NotImplementedError

    def recall(self, half: jax.Array) -> None:
        """Folds the pending tokens into half of the recurrent state M, and leaves M k and M q in shared memory."""
        raise NotImplementedError
