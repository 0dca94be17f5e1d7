"""Fused MoE for a few tokens: both matmuls of every chosen expert in one launch, with no sorting.

Grid: (choices × an expert's tiles in both matmuls). One warpgroup, whose ticket names its tile; it ends at once unless
its choice is the first of that expert. The gate-and-up tiles have the lower tickets, and a down tile waits for its
expert's (`signals`). Shared memory: the ticket, and the ring of `expert_tile`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jgdn.common.sizes import GROUP
from jgdn.pallas.common.expert_routing import CHOICES, Routes, Tokens
from jgdn.pallas.common.launching import launch
from jgdn.pallas.common.mosaic import pl, plgpu
from jgdn.pallas.common.registers import TILE, column_layout, iota, lane_layout, load
from jgdn.pallas.hopper.expert_pipeline import Weights
from jgdn.pallas.hopper.expert_tile import by_token, gated_hidden, hidden_type_of, multiply
from jgdn.pallas.hopper.signals import signal, take_ticket, wait_for

NextUser = Callable[[Any], jax.Array]  # from a place in the routing table on, the first that names the same expert


class Format(NamedTuple):
    """Experts whose weights have one format, and the tokens as those take them."""

    x: Tokens
    gate_up: Weights
    down: Weights


def _in_its_format(formats: list[Format], hidden: list[Tokens], expert: jax.Array, use: Callable[..., None]) -> None:
    """Calls `use(format, hidden)`. A second format is the shared expert's."""
    first, *second = (functools.partial(use, *own) for own in zip(formats, hidden, strict=True))
    if second:
        lax.cond(expert < formats[0].down[0].w.shape[0], first, *second)
    else:
        first()


def _serve_expert(experts: jax.Array, place: jax.Array, serve: Callable[[jax.Array, NextUser], None]) -> None:
    """Calls `serve(expert, next_user)` if this place in the routing table is its expert's first."""
    # Places are negated, because only a maximum over a warp is lowered to one instruction.
    places, end = -iota(experts.shape, 0, lane_layout(CHOICES)), len(experts)
    expert = jnp.where(places == -place, experts, -1).max()

    def next_user(start: Any) -> jax.Array:
        return -jnp.where((experts == expert) & (places <= -start), places, -end).max()

    pl.when((expert >= 0) & (next_user(0) == place))(lambda: serve(expert, next_user))


def _write_weighted(
    out: Any, columns: Any, weight: Any, first: tuple[jax.Array, jax.Array], next_user: NextUser, buffer: Any
) -> None:
    """Writes the rows of `buffer` whose tokens chose the expert, weighted. `first` is a place and its weight."""

    def one(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        user, own = carry
        token, following = pl.ds(lax.div(user, CHOICES), 1), next_user(user + 1)
        y = own * load(buffer.at[token], column_layout())
        out[lax.rem(user, CHOICES), token, columns] = y.astype(out.dtype)
        return following, weight[lax.min(following, weight.shape[0] - 1)]

    lax.while_loop(lambda carry: carry[0] < weight.shape[0], one, first)


def fused_experts(formats: list[Format], routes: Routes, choices: int) -> jax.Array:
    """The weighted output of each token's each choice: [choices, T, D].

    It is one launch, so that the second matmuls' weights are on their way while the last of the first ones end.
    """
    tokens, width = formats[0].x.values.shape
    jobs = tokens * choices
    hidden_type = [hidden_type_of(jobs * tokens, own.down) for own in formats]
    firsts, seconds = hidden_type[0].values.shape[1] // TILE, width // GROUP  # an expert's blocks in each matmul

    def locate(index: jax.Array, blocks: int) -> tuple[jax.Array, Any, jax.Array]:
        """A block's place in the routing table, that place's hidden rows, and which of its blocks this is."""
        job = lax.div(index, blocks)
        place = lax.div(job, choices) * CHOICES + lax.rem(job, choices)
        return place, pl.ds(job * tokens, tokens), lax.rem(index, blocks)

    def body(tables: tuple[Any, Any], formats: list[Format], signals: Any, outputs: Any, ticket: Any) -> None:
        (table, weight), (out, hidden) = tables, outputs
        experts = load(table, lane_layout(CHOICES))  # in flight while the ticket is taken
        index = take_ticket(signals, signals.shape[0] - 1, ticket)  # no choice has a token's last column

        def first() -> None:
            place, rows, block = locate(index, firsts)

            def serve(expert: jax.Array, _: Any) -> None:
                def up(own: Format, hidden: Tokens) -> None:
                    gated_hidden(own.gate_up, expert, block, own.x, hidden, rows)

                _in_its_format(formats, hidden, expert, up)
                signal(signals, place)

            _serve_expert(experts, place, serve)

        def second() -> None:
            place, rows, block = locate(index - jobs * firsts, seconds)
            row, own_weight = block * GROUP, weight[place]

            def serve(expert: jax.Array, next_user: NextUser) -> None:
                wait = functools.partial(wait_for, signals, place, firsts)
                write = functools.partial(
                    _write_weighted, out, pl.ds(row, GROUP), weight, (place, own_weight), next_user
                )

                def down(own: Format, hidden: Tokens) -> None:
                    by_token(multiply(own.down, expert, (row, row + TILE), hidden, rows, wait), write)

                _in_its_format(formats, hidden, expert, down)

            _serve_expert(experts, place, serve)

        lax.cond(index < jobs * firsts, first, second)

    table, weight, signals = (each.reshape(-1) for each in (routes.expert, routes.weight, routes.signals))
    out_type = jax.ShapeDtypeStruct((choices, tokens, width), jnp.bfloat16), hidden_type
    kernel = launch(
        "expert_matmuls", body, {"block": jobs * (firsts + seconds)}, out_type, [plgpu.SMEM((1,), jnp.int32)]
    )
    return kernel((table, weight), formats, jax.new_ref(signals))[0]
