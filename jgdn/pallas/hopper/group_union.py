"""The union of the groups that a run of neighbouring tokens has chosen, laid end to end as a sequence of its own.

The groups keep their order, so the run's own tokens end that sequence, and a causal mask holds in it too.

Its kernel's grid: (runs). One warpgroup sets a bit for each group in shared memory. The count of the bits before a
group's is its place in the union. Barriers part the four phases: clear, set, count and place.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import round_up
from jgdn.pallas.common import launching
from jgdn.pallas.common.flash import PAGE
from jgdn.pallas.common.groups import Ref
from jgdn.pallas.common.indexed import count_bits, gather, or_into, scatter, sums_before, thread_runs
from jgdn.pallas.common.mma import synchronise
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import THREADS, WARPS, column_layout, iota, load
from jgdn.pallas.hopper.group_mask import GroupMask

RUN = 8  # tokens
GROUP = 4  # tokens
IN_PAGE = PAGE // GROUP
COUNTED = 8 * THREADS  # pages in a step of the count


class Union(NamedTuple):
    groups: Any  # i32[runs, N]  each as page * IN_PAGE + its place in the page. Later entries hold anything
    mask: GroupMask  # over the union's pages
    span: Any  # i32[runs, 2]  the position of the run's first token in the union, and its length: 0 if the run is dead

    @classmethod
    def of(cls, tables: jax.Array, row: jax.Array, position: jax.Array, chosen: jax.Array) -> "Union":
        """The tokens of a run that have a position come first, and follow each other in one row."""
        runs, layout, by_thread = len(position) // RUN, column_layout().reduce(0), thread_runs(COUNTED // THREADS)
        length = round_up(RUN * (chosen.shape[1] + 1) + 3 * IN_PAGE, THREADS)
        pages = round_up(length // IN_PAGE, THREADS)

        def clear(ref: Ref) -> None:
            ref[...] = 0 * iota(ref.shape, 0, layout)

        def bit(group: jax.Array) -> jax.Array:
            return (0 * group + 1) << (group & (IN_PAGE - 1))

        def page_of(group: jax.Array) -> jax.Array:
            return group >> (IN_PAGE.bit_length() - 1)

        def body(tables: Ref, rows: Ref, positions: Ref, chosen: Ref, out: Any, scratch: Any) -> None:
            run, (by_page, groups, words, totals) = lax.axis_index("run"), scratch
            own = [positions[run * RUN + i] for i in range(RUN)]
            first, tokens = own[0], sum(jnp.int32(x >= 0) for x in own)
            last_group = lax.div(first + tokens, GROUP)

            def groups_of(i: jax.Array) -> jax.Array:
                unfinished = 0 * iota((THREADS,), 0, layout) + lax.div(first + i + 1, GROUP)
                return lax.concatenate([load(chosen.at[run * RUN + i], layout), unfinished], 0)

            def count(step: jax.Array, seen: jax.Array) -> jax.Array:
                """A page's word gains, above its bits, the count of all earlier pages' bits."""
                bits = load(part := by_page.at[pl.ds(step * COUNTED, COUNTED)], by_thread)
                before, total = sums_before(count_bits(bits, by_thread), by_thread, totals)
                part[...] = bits | ((seen + before) << IN_PAGE)
                return seen + total

            def place(i: jax.Array) -> None:
                group = groups_of(i)
                word, page = gather(by_page, page_of(group), layout), jnp.minimum(page_of(group), tables.shape[1] - 1)
                at = (word >> IN_PAGE) + count_bits(word & (bit(group) - 1), layout)
                page = gather(tables.at[rows[run * RUN]], page, layout)
                scatter(groups, at, page * IN_PAGE + (group & (IN_PAGE - 1)), layout)
                or_into(words, i * pages + page_of(at), bit(at), layout)

            def unite() -> jax.Array:
                steps = lax.div(page_of(last_group), COUNTED) + 1
                pl.loop(0, steps)(lambda step: clear(by_page.at[pl.ds(step * COUNTED, COUNTED)]))
                clear(words)
                synchronise()

                @pl.loop(0, tokens)
                def _(i: jax.Array) -> None:
                    group = groups_of(i)
                    or_into(by_page, page_of(group), bit(group), layout)

                synchronise()
                total = lax.fori_loop(0, steps, count, jnp.int32(0))
                synchronise()
                pl.loop(0, tokens)(place)
                synchronise()
                out[0][run], out[1][run] = load(groups, layout), load(words, layout)
                return first - (last_group + 1 - total) * GROUP

            start = lax.cond(first >= 0, unite, lambda: jnp.int32(0))
            out[2][run, 0], out[2][run, 1] = start, start + tokens

        sizes = round_up(tables.shape[1] + 1, COUNTED), length, RUN * pages, WARPS
        groups, words, span = launching.launch(
            "group_union",
            body,
            {"run": runs},
            tuple(jax.ShapeDtypeStruct((runs, size), jnp.int32) for size in (length, RUN * pages, 2)),
            [tuple(plgpu.SMEM((size,), jnp.int32) for size in sizes)],
        )(tables, row, position, chosen)
        return cls(groups, GroupMask(words.ravel(), pages, GROUP), span)
