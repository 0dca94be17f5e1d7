"""The delta rule token by token, with the same bits for a prompt, a chain of drafts and a tree.

One warpgroup keeps a share, which is half of a head's recurrent state, in registers, as `token_mma.py` lays it out.
Shared memory: a run of tokens, with a barrier after it is filled.

Grids: (shares) for prompts, which a block takes one after another, and (decode rows, shares). With many rows on Hopper
the share comes by TMA through shared memory, which leaves the registers for a fourth block on each SM.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgdn.common.sizes import BLOCK, MAX_ACCEPTED, round_up
from jgdn.pallas.cards import is_portable
from jgdn.pallas.common.delta_decode import FEW_ROWS
from jgdn.pallas.common.delta_head import HEAD
from jgdn.pallas.common.groups import activation_needs, group_layout
from jgdn.pallas.common.launching import explicit_params, kernel
from jgdn.pallas.common.mma import synchronise
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import column_layout, f32, fence_code, lane_layout, load, swizzled
from jgdn.pallas.common.rounding import fma
from jgdn.pallas.common.token_mma import STRIDE, recalled, rows_layout, state_layout, updated
from jgdn.pallas.delta_state import HALVES, L2_EPSILON, LEAST_SCALE, DeltaState, DeltaWeights
from jgdn.pallas.rows import DecodeRows, PrefillRows

HALF = HEAD // HALVES
RUN, UNROLL = 32, 4  # a prompt's tokens in shared memory at a time, and in one turn of the loop
LONE_BLOCK_BYTES = 116 * 1024  # with so much shared memory, no second block fits on one of Hopper's SMs


def recurrence_needs(qkv: Any, ba: Any, weights: Any, state: DeltaState, *_: Any) -> dict[str, bool]:
    return activation_needs(qkv) | {f"heads of {HEAD} × {HEAD}": state.recurrent.shape[3:] == (HEAD, HEAD)}


def _lines_layout(columns: int) -> Any:
    """For [8 n, columns]: as in `group_layout`, sixteen lanes share a line."""
    return plgpu.Layout.TILED(plgpu.Tiling(((8, columns), (2, columns), (columns // 16,))), (-5,), (-3, -2), -1)


class _Share(NamedTuple):
    """Half of a head's recurrent state, s N."""

    rows: Array  # f32[HALF, HEAD]
    scale: Array

    def add(self, decay: Array, w: Array, k: Any, *, branches: bool = True) -> "_Share":
        """With one more token. `k` is in shared memory. A branch spares most tokens a multiplication of N by 1, but a
        warp that has its SM's scheduler to itself loses more by waiting for it."""
        decayed = _Share(self.rows, self.scale * decay)
        is_small = decayed.scale < LEAST_SCALE

        def rescaled() -> _Share:
            if branches:
                fence_code()  # or the compiler would do away with the branch
            return _Share(
                self.rows * lax.select(is_small, decayed.scale, 1.0), lax.select(is_small, 1.0, decayed.scale)
            )

        rows, scale = lax.cond(is_small, rescaled, lambda: decayed) if branches else rescaled()
        return _Share(updated(rows, w, k), scale)

    def store(self, pool: DeltaState, layer: Any, slot: Any, share: Any) -> None:
        _rows_of(pool, layer, slot, share)[...], pool.scale[layer, slot, share] = self


def _rows_of(pool: DeltaState, layer: Any, slot: Any, share: Any) -> Any:
    return pool.recurrent.at[layer, slot, lax.div(share, HALVES), pl.ds(lax.rem(share, HALVES) * HALF, HALF)]


class _Tokens(NamedTuple):
    """New tokens in shared memory."""

    kq: Any  # [n, 2, HEAD + STRIDE]  padded, so that k and q lie in different banks
    v: Any  # [n, HALF]  or w / s, once that is known
    gains: Any  # f32[5, n]  α; and before s, the factors of N k and of the error in w, and of N q and of w in o

    @classmethod
    def scratch(cls, count: int) -> "_Tokens":
        kq, v = (plgpu.SMEM(shape, jnp.bfloat16) for shape in ((count, 2, HEAD + STRIDE), (count, HALF)))
        return cls(kq, v, plgpu.SMEM((5, count), jnp.float32))

    @property
    def k(self) -> Any:
        return self.kq.at[:, 0, :HEAD]

    def fetch(self, qkv: Any, ba: Any, first: Any, share: Any) -> tuple[Array, ...]:
        """q, k, v, b and a of the tokens from `first` on."""
        count, heads = self.v.shape[0], ba.shape[1] // 2
        key_heads, head = (qkv.shape[1] // HEAD - heads) // 2, lax.div(share, HALVES)
        tokens, key_head, layout = pl.ds(first, count), lax.div(head, heads // key_heads), group_layout(count)
        return (
            *(load(qkv.at[tokens, pl.ds((i + key_head) * HEAD, HEAD)], layout) for i in (0, key_heads)),
            load(qkv.at[tokens, pl.ds(2 * key_heads * HEAD + share * HALF, HALF)], _lines_layout(HALF)),
            *(load(ba.at[tokens, i + head], layout.reduce(1)) for i in (0, heads)),
        )

    def fill(self, fetched: tuple[Array, ...], A_log: Array, dt_bias: Array) -> None:
        self.kq[:, 1, :HEAD], self.k[...], self.v[...] = fetched[:3]
        (q, k, _, b, a), layout = map(f32, fetched), group_layout(self.v.shape[0]).reduce(1)
        a += dt_bias
        softplus = fma(lax.log(1 + lax.exp(-lax.abs(a))), 1, lax.max(a, 0.0), layout)
        decay = lax.exp(-lax.exp(A_log) * softplus)
        q_norm, k_norm = (lax.rsqrt((x * x).sum(axis=1) + L2_EPSILON) for x in (q, k))
        q_norm, beta = q_norm * HEAD**-0.5, 1 / (1 + lax.exp(-b))
        for i, gain in enumerate((decay, -k_norm * decay, k_norm * beta, q_norm * decay, q_norm * (q * k).sum(axis=1))):
            self.gains[i] = gain

    def read(self, state: _Share, line: Any) -> tuple[Array, Array]:
        """A token's output and w / s, from the state before it."""
        layout, (decay, *gains) = rows_layout(), (self.gains[i, line] for i in range(5))
        after = lax.select(state.scale * decay < LEAST_SCALE, 1.0, state.scale * decay)
        (of_k, of_q), v = recalled(state.rows, self.kq.at[line, :, :HEAD]), f32(load(self.v.at[line], layout))
        w = (gains[1] / after * fma(gains[0] * state.scale, of_k, v, layout)).astype(jnp.bfloat16)
        return fma(gains[2] * state.scale, of_q, gains[3] * after * f32(w), layout).astype(jnp.bfloat16), w

    def add(self, state: _Share, line: Any, w: Array, *, branches: bool = True) -> _Share:
        return state.add(self.gains[0, line], w, self.k.at[line], branches=branches)


def recurrence_prefill(
    qkv: Array, ba: Array, weights: DeltaWeights, state: DeltaState, rows: PrefillRows, out: Array
) -> tuple[Array, DeltaState]:
    """A block is bound by its own arithmetic, so each should have an SM to itself."""

    def body(
        qkv: Any, ba: Any, weights: Any, rows: PrefillRows, layer: Any, pool: Any, out: Any, run: _Tokens, *_: Any
    ) -> None:
        share, layer = lax.axis_index("share"), layer[0]
        A_log, dt_bias = (x[lax.div(share, HALVES)] for x in (weights.A_log, weights.dt_bias))

        def read_row(row: Array) -> None:
            start, length, source = rows.start[row], rows.length[row], rows.source[row]

            def next_run(index: Array, carry: tuple[_Share, Any]) -> tuple[_Share, Any]:
                (state, fetched), first, left = carry, start + index * RUN, length - index * RUN
                synchronise()
                run.fill(fetched, A_log, dt_bias)
                synchronise()
                fetched = run.fetch(qkv, ba, jnp.minimum(first + RUN, qkv.shape[0] - RUN), share)
                snapshot = rows.snapshot[lax.div(first, BLOCK)]

                def next_tokens(count: int, start: Any, turn: Array, state: _Share) -> _Share:
                    outputs = []
                    for line in (start + turn * count + i for i in range(count)):
                        o, w = run.read(state, line)
                        state = run.add(state, line, w, branches=False)
                        outputs.append((line, o))
                    for line, o in outputs:  # last, since the compiler lets no load pass a store
                        out[first + line, pl.ds(share * HALF, HALF)] = o
                    return state

                live = jnp.minimum(left, RUN)
                turns, rest = lax.div(live, UNROLL), lax.rem(live, UNROLL)
                state = lax.fori_loop(0, turns, partial(next_tokens, UNROLL, 0), state)
                state = lax.fori_loop(0, rest, partial(next_tokens, 1, live - rest), state)
                ends_block = (lax.rem(first + RUN, BLOCK) == 0) | (left <= RUN)
                pl.when(ends_block & (snapshot >= 0))(lambda: state.store(pool, layer, snapshot, share))
                return state, fetched

            origin = layer, jnp.maximum(source, 0), share
            stored, scale = load(_rows_of(pool, *origin), state_layout()), pool.scale[origin]
            initial = _Share(jnp.where(source >= 0, stored, 0), lax.select(source >= 0, scale, 1.0))
            carry = initial, run.fetch(qkv, ba, start, share)
            state, _ = lax.fori_loop(0, lax.div(length + RUN - 1, RUN), next_run, carry)
            state.store(pool, layer, rows.slot[row], share)

        pl.loop(0, rows.length.shape[0])(lambda row: pl.when(rows.length[row] > 0)(lambda: read_row(row)))

    pool = DeltaState(None, jax.new_ref(state.recurrent), None, None, scale=jax.new_ref(state.scale))
    run, result = _Tokens.scratch(RUN), jax.new_ref(out)
    kernel(
        body,
        scratch_types=(run,) if is_portable() else (run, plgpu.SMEM((LONE_BLOCK_BYTES,), jnp.int8)),
        grid=(state.recurrent.shape[2] * HALVES,),
        grid_names=("share",),
        kernel_name="recurrence_prefill",
        compiler_params=explicit_params(),
    )(qkv, ba, weights, rows, state.layer, pool, result)
    return jax.freeze(result), state.replace(recurrent=jax.freeze(pool.recurrent), scale=jax.freeze(pool.scale))


class _Pending(NamedTuple):
    """A share's pending tokens in shared memory."""

    k: Any  # [MAX_ACCEPTED, HEAD]
    w: Any  # [MAX_ACCEPTED, HALF]
    decay: Any  # f32[MAX_ACCEPTED]

    @classmethod
    def scratch(cls) -> "_Pending":
        k, w = (plgpu.SMEM((MAX_ACCEPTED, columns), jnp.bfloat16) for columns in (HEAD, HALF))
        return cls(k, w, plgpu.SMEM((MAX_ACCEPTED,), jnp.float32))

    @staticmethod
    def fetch(listed: Any, decay: Any, count: Array) -> tuple[Array, ...]:
        """Of a short list it reads the first lines twice, which spares the memory."""
        runs = [pl.ds(lax.select(start < count, start, 0), 8) for start in range(0, MAX_ACCEPTED, 8)]

        def columns(span: Any) -> Array:
            return lax.concatenate([load(listed.at[run, span], _lines_layout(span.size)) for run in runs], 0)

        decays = load(decay.at[:MAX_ACCEPTED], lane_layout(MAX_ACCEPTED))
        return columns(pl.ds(0, HEAD)), columns(pl.ds(HEAD, HALF)), decays

    def replay(self, state: _Share, count: Array) -> _Share:
        def add(line: Array, state: _Share) -> _Share:
            return state.add(self.decay[line], load(self.w.at[line], rows_layout()), self.k.at[line])

        return lax.fori_loop(0, count, add, state)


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


@dataclass
class _Drafts:
    """A decode row's new tokens, for one share."""

    tokens: _Tokens
    root: Array  # the first one's line there
    count: Array
    out: Any  # [W, HALF]
    listed: Any  # [W, HALF]  where each leaves its w / s pending
    decay: Any  # f32[W]  and its α

    def verify(self, state: _Share, node: Array) -> Array:
        self.out[node], w = self.tokens.read(state, self.root + node)
        self.listed[node], self.decay[node] = w, self.tokens.gains[0, self.root + node]
        return w

    def as_chain(self, state: _Share) -> None:
        def next_node(node: Array, state: _Share) -> _Share:
            return self.tokens.add(state, self.root + node, self.verify(state, node))

        lax.fori_loop(0, self.count, next_node, state)

    def as_tree(self, base: _Share, walk: Any) -> None:
        def next_node(turn: Array, carry: tuple[_Share, Array]) -> tuple[_Share, Array]:
            """`state` has the nodes in `added`."""
            (state, added), node, ancestors = carry, walk[turn], walk[32 + turn]
            state, added = lax.cond(added & ~ancestors != 0, lambda: (base, 0), lambda: (state, added))

            def add_next(carry: tuple[_Share, Array]) -> tuple[_Share, Array]:
                missing = ancestors & ~carry[1]
                lowest = missing & -missing
                line = self.root + 31 - lax.clz(lowest)
                return self.tokens.add(carry[0], line, load(self.tokens.v.at[line], rows_layout())), carry[1] | lowest

            state, added = lax.while_loop(lambda carry: carry[1] != ancestors, add_next, (state, added))
            self.tokens.v[self.root + node] = self.verify(state, node)
            synchronise()
            return state, added

        lax.fori_loop(0, self.count, next_node, (base, 0))


def recurrence_decode(
    qkv: Array, ba: Array, weights: DeltaWeights, state: DeltaState, rows: DecodeRows
) -> tuple[Array, DeltaState]:
    heads, width, staged = state.recurrent.shape[2], rows.width, round_up(rows.width, 8)
    by_tma = len(rows.slot) > FEW_ROWS and not is_portable()

    def body(*refs: Any) -> None:
        qkv, ba, weights, rows, walks, layer, pool, out, old, new, walk, *staging = refs
        row, share, layer = lax.axis_index("row"), lax.axis_index("share"), layer[0]
        slot, count, pending, folds = rows.slot[row], rows.count[row], rows.pending[row], rows.fold[row] > 0
        head, first = lax.div(share, HALVES), lax.min(row * width, qkv.shape[0] - staged)
        root, lines = row * width - first, pl.ds(lax.select(folds, 0, pending), width)

        @pl.when(slot >= 0)
        def _() -> None:
            listed = pool.update.at[layer, slot, head, :, pl.ds(lax.rem(share, HALVES) * (HEAD + HALF), HEAD + HALF)]
            decay, stored = pool.decay.at[layer, slot, share], _rows_of(pool, layer, slot, share)
            # Every load is asked for before the first store, which the compiler would not let it pass.
            fetched, gates = new.fetch(qkv, ba, first, share), (weights.A_log[head], weights.dt_bias[head])
            waiting, scale = old.fetch(listed, decay, pending), pool.scale[layer, slot, share]
            if by_tma:
                plgpu.copy_gmem_to_smem(stored, *staging)
            else:
                before = load(stored, state_layout())
            if walks is not None:
                walk[...] = load(walks.at[row], lane_layout(64))
            old.k[...], old.w[...], old.decay[...] = waiting
            new.fill(fetched, *gates)
            synchronise()
            if by_tma:
                buffer, arrived = staging
                plgpu.barrier_wait(arrived)
                before = load(buffer, state_layout())

            listed[lines, :HEAD] = load(new.k.at[pl.ds(root, width)], column_layout())
            base = old.replay(_Share(before, scale), pending)
            pl.when(folds)(lambda: base.store(pool, layer, slot, share))
            own = out.at[pl.ds(row * width, width), pl.ds(share * HALF, HALF)]
            drafts = _Drafts(new, root, count, own, listed.at[lines, HEAD:], decay.at[lines])
            if walks is None:
                drafts.as_chain(base)
            else:
                drafts.as_tree(base, walk)

    pool = jax.tree.map(jax.new_ref, state.replace(window=None, layer=None))
    staging = (swizzled((HALF, HEAD), jnp.float32, 64), plgpu.Barrier()) if by_tma else ()
    out = kernel(
        body,
        out_type=jax.ShapeDtypeStruct((len(qkv), heads * HEAD), qkv.dtype),
        scratch_types=(_Pending.scratch(), _Tokens.scratch(staged), plgpu.SMEM((64,), jnp.int32), *staging),
        grid=(len(rows.slot), heads * HALVES),
        grid_names=("row", "share"),
        kernel_name="recurrence_decode",
        compiler_params=explicit_params(),
    )(qkv, ba, weights, rows.replace(tree=None), _walk(rows), state.layer, pool)
    return out, jax.tree.map(jax.freeze, pool).replace(window=state.window, layer=state.layer)
