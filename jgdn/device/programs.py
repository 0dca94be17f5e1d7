"""Every program that an engine runs, with the shapes that it is compiled for."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jgdn.device import sampling
from jgdn.device.cache import Cache, Carry, copy_page, load_penalties
from jgdn.device.draft_head import DraftHead
from jgdn.device.step import Params, Step, Verified, read_rows
from jgdn.device.table import ROW, Bucket
from jgdn.model.sharding import AXIS


class Program(NamedTuple):
    key: tuple[Any, ...]  # its name, then the bucket or the number of rows
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    outputs: Any  # their shardings
    donated: tuple[int, ...] = ()


def shardings(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def abstract(mesh: Mesh, dtype: Any, *shape: int, spec: P | None = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec or P()))


def programs(
    step: Step, buckets: list[Bucket], max_pages: int, params: Params, head: DraftHead | None, cache: Cache
) -> Iterator[Program]:
    """The arguments are abstract. The slowest to compile come first."""
    array, whole = partial(abstract, step.mesh), NamedSharding(step.mesh, P())
    vocab, carry = step.config.vocab_size, cache.carry

    def logits_of(rows: int) -> jax.ShapeDtypeStruct:
        return array(jnp.float32, rows, step.width, vocab, spec=P(None, None, AXIS))

    def words_of(rows: int) -> jax.ShapeDtypeStruct:
        return array(jnp.int32, rows, ROW.itemsize // 4)

    def forward(bucket: Bucket, *arguments: Any) -> Any:
        return step.forward(bucket, *arguments[:-1])  # the last only lends its memory to the result

    def penalise(logits: jax.Array, words: jax.Array, carry: Carry, masks: jax.Array) -> jax.Array:
        rows = read_rows(words)
        drafts = carry.progress.tokens[rows.slot, 1:]
        return sampling.penalise(logits, rows, step.positions(rows, carry.progress), drafts, carry.penalties, masks)

    def short_floor(logits: jax.Array, words: jax.Array) -> jax.Array:
        return sampling.short_floor(logits, read_rows(words))

    def wide_floor(logits: jax.Array, words: jax.Array, floor: jax.Array, by_mass: jax.Array) -> jax.Array:
        return sampling.wide_floor(logits, read_rows(words), floor, by_mass)

    def logprobs(logits: jax.Array, result: jax.Array) -> tuple[jax.Array, jax.Array]:
        return sampling.logprobs(logits, result[:, 1 : 1 + step.width])

    for bucket in reversed(buckets):
        table, pages = array(jnp.int32, bucket.words), array(jnp.int32, bucket.rows, max_pages)
        hidden = array(params["embed"].dtype, bucket.tokens, step.config.hidden_size)
        logits, floor = logits_of(bucket.rows), array(jnp.float32, bucket.rows, step.width)
        verified = Verified(hidden, logits, words_of(bucket.rows))
        arguments: tuple[Any, ...] = params, cache.layers, carry.progress, table, pages, verified
        yield Program(
            ("forward", bucket), partial(forward, bucket), arguments, shardings((cache.layers, verified)), (1, 5)
        )
        arguments = shared_params(params), head, carry, table, pages, hidden, logits, floor
        yield Program(("finish", bucket), partial(step.finish, bucket), arguments, (shardings(carry), whole), (2,))
        if bucket.prefill:
            yield Program(("score", bucket), partial(step.score, bucket), (arguments[0], hidden, table), whole)

    for rows in sorted({bucket.rows for bucket in buckets}):
        logits, floor = logits_of(rows), array(jnp.float32, rows, step.width)
        words, masks = words_of(rows), array(jnp.int32, rows, step.width, -(-vocab // 32))
        yield Program(("penalise", rows), penalise, (logits, words, carry, masks), logits.sharding)
        yield Program(("short_floor", rows), short_floor, (logits, words), whole)
        yield Program(("wide_floor", rows), wide_floor, (logits, words, floor, array(jnp.bool_)), whole)
        yield Program(("logprobs", rows), logprobs, (logits, array(jnp.int32, rows, 2 * step.width)), whole)

    index = array(jnp.int32)
    yield Program(("copy_page",), copy_page, (cache, index, index), shardings(cache), (0,))
    tables = carry.penalties, index, array(jnp.int32, vocab), array(jnp.float32, vocab)
    yield Program(("load_penalties",), load_penalties, tables, whole, (0,))


def shared_params(params: Params) -> Params:
    """All that `finish` and `score` read. Each array passed costs the host about a microsecond."""
    return {name: params[name] for name in ("embed", "head", "mtp") if name in params}
