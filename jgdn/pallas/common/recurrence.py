"""The delta rule token by token in float32, with the same bits for a prompt, a chain of drafts and a tree.

A block keeps some rows of one head's recurrent state in registers. Four lanes share a row, whatever the block's size,
and that fixes the order of each sum. One warpgroup. Shared memory: a run of tokens in float32, with a barrier after it
is filled.

Grids: (value heads × their shares of rows) for prompts, which it takes one after another, and (decode rows, the same).
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgdn.common.sizes import BLOCK, MAX_ACCEPTED, round_up
from jgdn.pallas.cards import H100, is_portable, processors
from jgdn.pallas.common.delta_decode import HEAD
from jgdn.pallas.common.groups import activation_needs, group_layout
from jgdn.pallas.common.launching import explicit_params, kernel
from jgdn.pallas.common.mma import columns, synchronise
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import column_layout, f32, iota, lane_layout, load, spread
from jgdn.pallas.common.rounding import fma
from jgdn.pallas.delta_state import HALVES, L2_EPSILON, DeltaState, DeltaWeights
from jgdn.pallas.rows import DecodeRows, PrefillRows

HALF = HEAD // HALVES
STRIDE = 16  # columns that the four lanes of a row take at a time
RUN, UNROLL = 32, 2  # a prompt's tokens in shared memory at a time, and in one turn of the loop
LONE_BLOCK_BYTES = 116 * 1024  # with so much shared memory, no second block fits on one of Hopper's SMs


def recurrence_needs(qkv: Any, ba: Any, weights: Any, state: DeltaState, *_: Any) -> dict[str, bool]:
    return activation_needs(qkv) | {f"heads of {HEAD} × {HEAD}": state.recurrent.shape[3:] == (HEAD, HEAD)}


def _state_layout() -> Any:
    """Neighbouring lanes have the same columns, which halves the time that they take to read a key."""
    return plgpu.Layout.TILED(plgpu.Tiling(((32, STRIDE), (8, STRIDE), (4,))), (-5,), (-2, -3), -1)


def _values_layout() -> Any:
    return plgpu.Layout.TILED(plgpu.Tiling(((8, 32), (2, 32), (2,))), (-5,), (-3, -2), -1)


def _across(line: Any, rows: int) -> Array:
    """A key or a query, in every row of the state."""
    return spread(load(line, _state_layout().reduce(0)), (rows, HEAD), 1, _state_layout())


def _times(state: Array, x: Array) -> Array:
    total = columns(state, 0, STRIDE) * columns(x, 0, STRIDE)
    for start in range(STRIDE, HEAD, STRIDE):
        total = fma(columns(state, start, STRIDE), columns(x, start, STRIDE), total, _state_layout())
    return total.sum(axis=1)


def _updated(state: Array, decay: Array, w: Array, k: Array) -> Array:
    return fma(spread(w, state.shape, 0, _state_layout()), k, decay * state, _state_layout())


class _Tokens(NamedTuple):
    """In shared memory, in float32. Pending tokens have no `q`, and only α among the gains."""

    k: Any  # [n, HEAD]
    v: Any  # [n, rows]  or w, once that is known
    gains: Any  # [5, n]  α; and the factors of M k and of the error in w, and of M q and of w in o
    q: Any = None

    @classmethod
    def scratch(cls, count: int, rows: int) -> "_Tokens":
        return cls(*(plgpu.SMEM(x, jnp.float32) for x in ((count, HEAD), (count, rows), (5, count), (count, HEAD))))

    def fetch(self, qkv: Any, ba: Any, first: Any, share: Any) -> tuple[Array, ...]:
        """q, k, v, b and a of the tokens from `first` on, for one share of a head's rows."""
        (count, rows), heads = self.v.shape, ba.shape[1] // 2
        key_heads, head = (qkv.shape[1] // HEAD - heads) // 2, lax.div(share, HEAD // rows)
        tokens, key_head, layout = pl.ds(first, count), lax.div(head, heads // key_heads), group_layout(count)
        return (
            *(load(qkv.at[tokens, pl.ds((i + key_head) * HEAD, HEAD)], layout) for i in (0, key_heads)),
            load(qkv.at[tokens, pl.ds(2 * key_heads * HEAD + share * rows, rows)], _values_layout()),
            *(load(ba.at[tokens, i + head], layout.reduce(1)) for i in (0, heads)),
        )

    def fill(self, fetched: tuple[Array, ...], A_log: Array, dt_bias: Array, live: Any) -> None:
        """The tokens from `live` on will leave the state as it is."""
        layout = group_layout(len(fetched[0]))
        layouts = layout, layout, _values_layout(), layout.reduce(1), layout.reduce(1)
        q, k, v, b, a = (
            jnp.where(iota(x.shape, 0, at) < live, f32(x), 0) for x, at in zip(fetched, layouts, strict=True)
        )
        self.q[...], self.k[...], self.v[...] = q, k, v
        a += dt_bias
        softplus = fma(lax.log(1 + lax.exp(-lax.abs(a))), 1, lax.max(a, 0.0), layout.reduce(1))
        decay = jnp.where(iota(a.shape, 0, layout.reduce(1)) < live, lax.exp(-lax.exp(A_log) * softplus), 1)
        q_norm, k_norm = (lax.rsqrt((x * x).sum(axis=1) + L2_EPSILON) for x in (q, k))
        q_norm, beta = q_norm * HEAD**-0.5, 1 / (1 + lax.exp(-b))
        for i, gain in enumerate((decay, -k_norm * decay, k_norm * beta, q_norm * decay, q_norm * (q * k).sum(axis=1))):
            self.gains[i] = gain

    def read(self, state: Array, line: Any) -> tuple[Array, Array, Array]:
        """A token's output and w in bfloat16, from the state before it; and its k, as `_updated` takes it."""
        layout, gains = _state_layout().reduce(1), [self.gains[i, line] for i in range(1, 5)]
        k, q, v = (
            _across(self.k.at[line], len(state)),
            _across(self.q.at[line], len(state)),
            load(self.v.at[line], layout),
        )
        w = (gains[1] * fma(gains[0], _times(state, k), v, layout)).astype(jnp.bfloat16)
        return fma(gains[2], _times(state, q), gains[3] * f32(w), layout).astype(jnp.bfloat16), w, k

    def replay(self, state: Array, line: Any) -> Array:
        w = load(self.v.at[line], _state_layout().reduce(1))
        return _updated(state, self.gains[0, line], w, _across(self.k.at[line], len(state)))


def _share_of(recurrent: Any, layer: Any, slot: Any, share: Any, rows: int) -> Any:
    return recurrent.at[layer, slot, lax.div(share, HEAD // rows), pl.ds(lax.rem(share, HEAD // rows) * rows, rows)]


def recurrence_prefill(
    qkv: Array, ba: Array, weights: DeltaWeights, state: DeltaState, rows: PrefillRows, out: Array
) -> tuple[Array, DeltaState]:
    """A block is bound by its own arithmetic, so each should have an SM to itself, and as few rows as that allows."""
    heads, room = state.recurrent.shape[2], processors() if is_portable() else H100.processors
    own_rows = 32 if heads * HEAD // 32 <= room else 64

    def body(
        qkv: Any, ba: Any, weights: Any, rows: PrefillRows, layer: Any, recurrent: Any, out: Any, run: _Tokens, *_: Any
    ) -> None:
        share, layer = lax.axis_index("share"), layer[0]
        A_log, dt_bias = (x[lax.div(share, HEAD // own_rows)] for x in (weights.A_log, weights.dt_bias))

        def stored(slot: Any) -> Any:
            return _share_of(recurrent, layer, slot, share, own_rows)

        def read_row(row: Array) -> None:
            start, length, source = rows.start[row], rows.length[row], rows.source[row]

            def next_run(index: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
                (state, fetched), first, left = carry, start + index * RUN, length - index * RUN
                synchronise()
                run.fill(fetched, A_log, dt_bias, left)
                synchronise()
                fetched = run.fetch(qkv, ba, jnp.minimum(first + RUN, qkv.shape[0] - RUN), share)
                snapshot = rows.snapshot[lax.div(first, BLOCK)]

                def next_tokens(turn: Array, state: Array) -> Array:
                    outputs = []
                    for line in (turn * UNROLL + i for i in range(UNROLL)):
                        o, w, k = run.read(state, line)
                        state = _updated(state, run.gains[0, line], f32(w), k)
                        outputs.append((line, o))
                    for line, o in outputs:  # last, since the compiler lets no load pass a store
                        out[first + line, pl.ds(share * own_rows, own_rows)] = o
                    return state

                state = lax.fori_loop(0, lax.div(jnp.minimum(left, RUN) + UNROLL - 1, UNROLL), next_tokens, state)
                ends_block = (lax.rem(first + RUN, BLOCK) == 0) | (left <= RUN)
                pl.when(ends_block & (snapshot >= 0))(lambda: jax.ref.set(stored(snapshot), ..., state))
                return state, fetched

            initial = jnp.where(source >= 0, load(stored(jnp.maximum(source, 0)), _state_layout()), 0)
            carry = initial, run.fetch(qkv, ba, start, share)
            stored(rows.slot[row])[...] = lax.fori_loop(0, lax.div(length + RUN - 1, RUN), next_run, carry)[0]

        pl.loop(0, rows.length.shape[0])(lambda row: pl.when(rows.length[row] > 0)(lambda: read_row(row)))

    run, recurrent, result = _Tokens.scratch(RUN, own_rows), jax.new_ref(state.recurrent), jax.new_ref(out)
    padding = LONE_BLOCK_BYTES // 4 - sum(math.prod(x.shape) for x in run)
    kernel(
        body,
        scratch_types=(run,) if is_portable() else (run, plgpu.SMEM((padding,), jnp.float32)),
        grid=(heads * HEAD // own_rows,),
        grid_names=("share",),
        kernel_name="recurrence_prefill",
        compiler_params=explicit_params(),
    )(qkv, ba, weights, rows, state.layer, recurrent, result)
    return jax.freeze(result), state.replace(recurrent=jax.freeze(recurrent))


def _walk(rows: DecodeRows) -> Array | None:
    """i32[R, 64]: each row's live nodes, depth first by their parents, and from 32 on their ancestors.

    Siblings then share a state, and most others need only one more token in it. Node j is bit 30 - j of the key.
    """
    if rows.tree is None:
        return None
    node, ancestors = jnp.arange(rows.width), rows.tree.ancestors
    key = (((ancestors[..., None] >> node) & 1) << (30 - node)).sum(axis=2)
    key = jnp.where(node < rows.count[:, None], key, jnp.iinfo(jnp.int32).max)
    is_before = (key[:, None] < key[..., None]) | ((key[:, None] == key[..., None]) & (node < node[:, None]))
    is_turn = is_before.sum(axis=2)[:, None] == jnp.arange(32)[:, None]  # [R, turn, node]
    return jnp.concatenate([jnp.where(is_turn, x, 0).sum(axis=2) for x in (node, ancestors[:, None])], axis=1)


def recurrence_decode(
    qkv: Array, ba: Array, weights: DeltaWeights, state: DeltaState, rows: DecodeRows
) -> tuple[Array, DeltaState]:
    heads, width, staged = state.recurrent.shape[2], rows.width, round_up(rows.width, 8)

    def body(*refs: Any) -> None:
        qkv, ba, weights, rows, walks, layer, pool, out, old, new, walk = refs
        row, share, layer = lax.axis_index("row"), lax.axis_index("share"), layer[0]
        slot, count, pending, folds = rows.slot[row], rows.count[row], rows.pending[row], rows.fold[row] > 0
        head, at, first = (
            lax.div(share, HALVES),
            lax.select(folds, 0, pending),
            lax.min(row * width, qkv.shape[0] - staged),
        )
        root = row * width - first  # among the staged tokens

        @pl.when(slot >= 0)
        def _() -> None:
            listed = pool.update.at[layer, slot, head, :, pl.ds(lax.rem(share, HALVES) * (HEAD + HALF), HEAD + HALF)]
            decay, stored = pool.decay.at[layer, slot, share], _share_of(pool.recurrent, layer, slot, share, HALF)
            # Every load is asked for before the first store, which the compiler would not let it pass.
            fetched, gates = new.fetch(qkv, ba, first, share), (weights.A_log[head], weights.dt_bias[head])
            old_k = load(listed.at[:MAX_ACCEPTED, :HEAD], group_layout(MAX_ACCEPTED))
            old_w = load(listed.at[:MAX_ACCEPTED, HEAD:], _values_layout())
            old_decay, state = load(decay.at[:MAX_ACCEPTED], lane_layout(MAX_ACCEPTED)), load(stored, _state_layout())
            if walks is not None:
                walk[...] = load(walks.at[row], lane_layout(64))
            old.k[...], old.v[...], old.gains[0] = f32(old_k), f32(old_w), old_decay
            new.fill(fetched, *gates, staged)
            synchronise()

            listed[pl.ds(at, width), :HEAD] = load(new.k.at[pl.ds(root, width)], column_layout()).astype(listed.dtype)
            base = lax.fori_loop(0, pending, lambda line, state: old.replay(state, line), state)
            pl.when(folds)(lambda: jax.ref.set(stored, ..., base))

            def verify(state: Array, node: Array) -> tuple[Array, Array, Array]:
                out[row * width + node, pl.ds(share * HALF, HALF)], w, k = new.read(state, root + node)
                listed[at + node, HEAD:], decay[at + node] = w, (alpha := new.gains[0, root + node])
                return alpha, f32(w), k

            def next_node(turn: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
                """`state` has the nodes in `added`."""
                (state, added), node, ancestors = carry, walk[turn], walk[32 + turn]
                state, added = lax.cond(added & ~ancestors != 0, lambda: (base, 0), lambda: (state, added))

                def add_next(carry: tuple[Array, Array]) -> tuple[Array, Array]:
                    missing = ancestors & ~carry[1]
                    lowest = missing & -missing
                    return new.replay(carry[0], root + 31 - lax.clz(lowest)), carry[1] | lowest

                state, added = lax.while_loop(lambda carry: carry[1] != ancestors, add_next, (state, added))
                new.v[root + node] = verify(state, node)[1]
                synchronise()
                return state, added

            if walks is None:
                lax.fori_loop(0, count, lambda node, state: _updated(state, *verify(state, node)), base)
            else:
                lax.fori_loop(0, count, next_node, (base, 0))

    pool, old = jax.tree.map(jax.new_ref, state.replace(window=None, layer=None)), _Tokens.scratch(MAX_ACCEPTED, HALF)
    out = kernel(
        body,
        out_type=jax.ShapeDtypeStruct((len(qkv), heads * HEAD), qkv.dtype),
        scratch_types=(old._replace(q=None), _Tokens.scratch(staged, HALF), plgpu.SMEM((64,), jnp.int32)),
        grid=(len(rows.slot), heads * HALVES),
        grid_names=("row", "share"),
        kernel_name="recurrence_decode",
        compiler_params=explicit_params(),
    )(qkv, ba, weights, rows.replace(tree=None), _walk(rows), state.layer, pool)
    return out, jax.tree.map(jax.freeze, pool).replace(window=state.window, layer=state.layer)
