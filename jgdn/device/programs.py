"""Every program that an engine runs, with the shapes that it is compiled for."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jgdn.common.sizes import BLOCK
from jgdn.common.table import DEFAULT_MAX_LOGPROBS, MAX_NAMED_TOKENS, ROW, Bucket
from jgdn.common.transfers import PAGES_PER_COPY
from jgdn.device import adapters, paging, tower
from jgdn.device.cache import Cache, CacheLayout, Penalties, Progress, load_history, load_penalties
from jgdn.device.compiler import Program
from jgdn.device.drafter import Drafter
from jgdn.device.packing import Verified, progress_of, read_rows
from jgdn.device.sampler import Drawn, Needs, Sampler, Scores, score
from jgdn.device.sampling import SHORTLIST
from jgdn.device.sharded import Params, ShardedModel, on_shards
from jgdn.device.step import MAX_MULTI_STEP, Step
from jgdn.model.architectures import model_class
from jgdn.model.config import ModelConfig
from jgdn.model.mixer import CacheSizes
from jgdn.model.numerics import FAST, Numerics
from jgdn.model.parameter import is_on_host
from jgdn.model.sharding import AXIS
from jgdn.model.vision import VisionTower
from jgdn.pallas.kernels import Kernels


def shardings(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def placed(mesh: Mesh, shapes: Any, specs: Any) -> Any:
    return jax.tree.map(lambda leaf, spec: leaf.update(sharding=NamedSharding(mesh, spec)), shapes, specs)


def only_layers(params: Params, layers: range = range(0)) -> Params:
    """These layers, and all that lies outside the layers. Each argument of a program costs the host microseconds."""
    kept = {f"layers_{index}" for index in layers}
    return {name: value for name, value in params.items() if name in kept or not name.startswith("layers_")}


def abstract_draft_weights(drafter: Drafter, mesh: Mesh, params: Params) -> Any:
    weights = jax.eval_shape(partial(drafter.derive_weights, devices=mesh.size), only_layers(params))
    return placed(mesh, weights, drafter.weight_specs(weights))


@dataclass(frozen=True)
class Shapes:
    """All that start-up has settled on. The arrays are abstract."""

    config: ModelConfig
    mesh: Mesh
    dtype: Any  # of the activations
    params: Params
    drafter: Drafter
    draft_weights: Any
    buckets: list[Bucket]
    slots: int
    pages: int
    max_pages: int  # of one request
    multi_step: bool = False
    segmented: bool = False  # whether a prefill is launched in segments
    prefix_caching: bool = False
    offloading: bool = False
    fp8_pages: bool = False
    numerics: Numerics = FAST
    max_logprobs: int = DEFAULT_MAX_LOGPROBS
    tower: Params | None = None
    image_sizes: tuple[int, ...] = ()  # the buckets of the tower's programs, in tokens
    processed_logprobs: bool = False  # a drawn token's are those that it was drawn with, and not the model's own
    adapter_rank: int = 0  # the columns that one adapter has in the parameters' `Updates`

    @property
    def width(self) -> int:
        return max(bucket.width for bucket in self.buckets)

    @property
    def tables_on_host(self) -> bool:
        return any(map(is_on_host, jax.tree.leaves(self.params)))

    @property
    def cache_layout(self) -> CacheLayout:
        sizes = CacheSizes(self.slots, self.pages, self.width, self.dtype, self.fp8_pages)
        image_rows = self.buckets[-1].image_rows if self.tower else 0
        history = self.max_pages * BLOCK * any(bucket.is_tree for bucket in self.buckets)
        layers = self.drafter.ATTENTION_LAYERS
        columns = max((each.b.shape[-1] for each in adapters.updates_in(self.params).values()), default=0)
        return CacheLayout(self.config, sizes, self.mesh.size, layers, self.numerics, image_rows, history, columns)

    def segments(self, bucket: Bucket) -> list[range]:
        """The layers of each segment, and then those of `forward`. The host launches a layer sooner than the device
        runs one, so each can be longer than the last: a little with few tokens, and several times with many."""
        count = self.config.num_hidden_layers
        sixteenths = (1, 3, 6, 10) if bucket.tokens < 512 else (1, 4)
        cuts = {count * each // 16 for each in sixteenths if self.segmented and bucket.prefill}
        return [range(*ends) for ends in itertools.pairwise(sorted({0, *cuts, count}))]

    def array(self, dtype: Any, *shape: int, spec: P | None = None) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self.mesh, spec or P()))

    @property
    def encoded(self) -> jax.ShapeDtypeStruct:
        """Holds the tower's latest output."""
        return self.array(self.dtype, self.image_sizes[-1], self.config.hidden_size)

    def verified(self, bucket: Bucket) -> Verified:
        return Verified(
            self.array(self.dtype, bucket.tokens, self.config.hidden_state_size),
            self.array(jnp.float32, bucket.rows, bucket.width, self.config.vocab_size, spec=P(None, None, AXIS)),
            self.array(jnp.bool_, bucket.rows, bucket.width),
            self.array(jnp.int32, bucket.rows, ROW.itemsize // 4),
        )

    def drawn(self, bucket: Bucket) -> Drawn:
        return Drawn(self.array(jnp.int32, bucket.rows, bucket.width), self.array(jnp.bool_, bucket.rows))

    def named(self, bucket: Bucket) -> jax.ShapeDtypeStruct:
        """The tokens whose log-probabilities each row asks for by their ids."""
        return self.array(jnp.int32, bucket.rows, MAX_NAMED_TOKENS)

    def scores(self, bucket: Bucket) -> jax.ShapeDtypeStruct:
        """Holds the log-probabilities of a multi-step call."""
        words = Scores.words(min(self.max_logprobs, SHORTLIST))
        return self.array(jnp.int32, MAX_MULTI_STEP, bucket.rows, bucket.width, words)


def programs(shapes: Shapes) -> dict[tuple[Any, ...], Program]:
    """By name, and then the bucket or the rows and their width. They are compiled in this order."""
    layout, mesh = shapes.cache_layout, shapes.mesh
    make = on_shards(mesh, layout.empty, (), layout.specs)
    cache = placed(mesh, jax.eval_shape(make), layout.specs)

    found = [Program(("empty_cache", layout), lambda _: make(), (), shardings(cache))]
    if shapes.draft_weights is not None:
        derive = _without_kernels(partial(shapes.drafter.derive_weights, devices=mesh.size))
        found.append(
            Program(("draft_weights",), derive, (only_layers(shapes.params),), shardings(shapes.draft_weights))
        )
    # What takes longest comes first, or the other cores would wait for it at the end.
    for bucket in sorted(reversed(shapes.buckets), key=lambda bucket: not bucket.is_tree):
        found += _steps(shapes, bucket, cache)
    if shapes.tower:
        found += _images(shapes, cache)
    for bucket in {(b.rows, b.width): b for b in sorted(shapes.buckets, key=lambda b: b.is_tree)}.values():
        found += _samplers(shapes, bucket, cache)
    found += _transfers(shapes, cache)
    # A segment has the kernels of its bucket's `forward`. Compiled after it, it finds them already lowered.
    found.sort(key=lambda program: program.key[0] == "segment")
    return {program.key[:1] if not program.arguments else program.key: program for program in found}


def _without_kernels(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *arguments: function(*arguments)


def _steps(shapes: Shapes, bucket: Bucket, cache: Cache) -> Iterator[Program]:
    whole, verified = NamedSharding(shapes.mesh, P()), shapes.verified(bucket)
    table, tables = shapes.array(jnp.int32, bucket.words), shapes.array(jnp.int32, bucket.rows, shapes.max_pages)
    outside, outputs = only_layers(shapes.params), (shardings(cache), whole)

    def body(method: Callable[..., Any], *constants: Any) -> Callable[..., Any]:
        def run(kernels: Kernels, params: Params, draft_weights: Any, *arguments: Any) -> Any:
            shard = shapes.config.shard(shapes.mesh.size)
            module = model_class(shard)(shard, shapes.dtype, kernels, AXIS, shapes.numerics)
            model = ShardedModel(module, shapes.mesh, params)
            step = Step(bucket, shapes.cache_layout, model, shapes.drafter, draft_weights, shapes.processed_logprobs)
            return method(step, *arguments, *constants)

        return run

    *segments, rest = shapes.segments(bucket)
    for layers in segments:
        inputs: tuple[Any, ...] = only_layers(shapes.params, layers), None, cache, table, tables, verified.hidden
        yield Program(
            ("segment", bucket, layers), body(Step.segment, layers), inputs, outputs, (2, 5), keep_unused=True
        )
    inputs, forward = (
        (only_layers(shapes.params, rest), None, cache, table, tables, verified),
        body(Step.forward, rest.start),
    )
    yield Program(("forward", bucket), forward, inputs, shardings((cache, verified)), (2, 5), keep_unused=True)
    inputs = outside, shapes.draft_weights, cache, table, tables, verified, shapes.drawn(bucket)
    yield Program(("finish", bucket), body(Step.finish), inputs, outputs, (2,))
    if bucket.prefill:
        inputs = outside, None, verified.hidden, shapes.array(jnp.int32, bucket.tokens)
        yield Program(("score", bucket), body(Step.score, shapes.max_logprobs), inputs, whole)
    elif shapes.multi_step:
        sampled = shapes.array(jnp.int32), shapes.named(bucket), shapes.scores(bucket)
        inputs = shapes.params, shapes.draft_weights, cache, table, tables, *sampled
        yield Program(("multi_step", bucket), body(Step.multi_step), inputs, (*outputs, whole), (2, 7), is_loop=True)


def _samplers(shapes: Shapes, bucket: Bucket, cache: Cache) -> Iterator[Program]:
    def sampler(logits: Any, words: Any, progress: Progress) -> Sampler:
        rows = read_rows(words)
        return Sampler(logits, rows, progress_of(rows, progress, bucket), shapes.numerics)

    def draw(_: Kernels, *inputs: Any) -> Drawn:
        return sampler(*inputs).draw()

    def draw_with_options(_: Kernels, penalties: Penalties, masks: Any, *inputs: Any) -> Drawn:
        own = sampler(*inputs)
        return own.draw_with_options(Needs.of(own.rows), penalties, masks)[0]

    def processed_logprobs(_: Kernels, tokens: Any, named: Any, penalties: Penalties, masks: Any, *inputs: Any) -> Any:
        return score(sampler(*inputs).processed(tokens, penalties, masks), tokens, named, shapes.max_logprobs)

    size, whole = (bucket.rows, bucket.width), NamedSharding(shapes.mesh, P())
    _, logits, _, words = shapes.verified(bucket)
    masks = shapes.array(jnp.int32, *size, -(-shapes.config.vocab_size // 32))
    inputs: tuple[Any, ...] = logits, words, cache.progress
    yield Program(("draw", *size), draw, inputs, whole)
    inputs = cache.penalties, masks, *inputs
    yield Program(("draw_with_options", *size), draw_with_options, inputs, whole, is_loop=True)
    scored = shapes.drawn(bucket).tokens, shapes.named(bucket)
    if shapes.processed_logprobs:
        yield Program(("processed_logprobs", *size), processed_logprobs, (*scored, *inputs), whole, is_loop=True)
    else:
        raw = _without_kernels(partial(score, count=shapes.max_logprobs))
        yield Program(("logprobs", *size), raw, (logits, *scored), whole)


def _images(shapes: Shapes, cache: Cache) -> Iterator[Program]:
    config, whole = shapes.config, NamedSharding(shapes.mesh, P())
    assert config.vision
    encoded, side = shapes.encoded, config.vision.patch_size

    def body(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        def run(kernels: Kernels, *arguments: Any) -> jax.Array:
            return on_shards(shapes.mesh, partial(function, VisionTower(config, shapes.dtype, kernels)), P(), P())(
                *arguments
            )

        return run

    for tokens in reversed(shapes.image_sizes):
        patches, grid = tokens * config.vision.token_patches, shapes.array(jnp.int32, 2)
        pixels = [shapes.array(jnp.uint8, patches, side * side * 3)] * config.vision.temporal_patch_size
        stream = shapes.array(jnp.float32, patches, config.vision.hidden_size)
        yield Program(("embed_image", tokens), body(tower.embed), (shapes.tower, pixels, grid), whole)
        inputs: tuple[Any, ...] = shapes.tower, stream, grid, shapes.array(jnp.int32)
        yield Program(("encode_image", tokens), body(tower.block), inputs, whole, (1,))
        inputs = shapes.tower, encoded, stream
        yield Program(("merge_image", tokens), body(tower.merge), inputs, whole, (1,), keep_unused=True)
    inputs = cache.image_rows, encoded, shapes.array(jnp.int32, 3)
    yield Program(("place_image",), _without_kernels(tower.place), inputs, whole, (0,))


def _transfers(shapes: Shapes, cache: Cache) -> Iterator[Program]:
    def in_place(name: str, function: Callable[..., Cache], *inputs: Any) -> Program:
        specs = jax.tree.map(lambda leaf: leaf.sharding.spec, (cache, *inputs))
        sharded = _without_kernels(on_shards(shapes.mesh, function, specs, specs[0]))
        return Program((name,), sharded, (cache, *inputs), shardings(cache), (0,))

    integers, vocab, layout = partial(shapes.array, jnp.int32), shapes.config.vocab_size, shapes.cache_layout
    yield in_place("load_penalties", load_penalties, integers(), integers(vocab), shapes.array(jnp.float32, vocab))
    if layout.history:
        yield in_place("load_history", load_history, integers(), integers(layout.history))
    if layout.adapter_columns:
        yield in_place("use_adapter", adapters.use, integers(3))
    for kind, held in {path[1:]: each for path, each in adapters.updates_in(shapes.params).items()}.items():
        inputs = held, adapters.one_of(held, shapes.adapter_rank), integers()
        specs = jax.tree.map(lambda leaf: leaf.sharding.spec, inputs)
        write = _without_kernels(on_shards(shapes.mesh, adapters.write, specs, specs[0]))
        yield Program(("write_adapter", kind), write, inputs, shardings(held), (0,))
    if shapes.prefix_caching:
        transfer = integers(2 + paging.pages_for_state(layout))
        yield in_place("copy_page", paging.copy_page, integers(2))
        yield in_place("save_state", partial(paging.save_state, layout), transfer)
        yield in_place("load_state", partial(paging.load_state, layout), transfer)
    if shapes.offloading:
        specs, ids = layout.specs.pages, integers(PAGES_PER_COPY)
        copied = tuple(x.update(shape=(x.shape[0], PAGES_PER_COPY, *x.shape[2:])) for x in cache.pages.pools)
        read = _without_kernels(on_shards(shapes.mesh, paging.read_pages, (specs, P()), specs.pools))
        yield Program(("read_pages",), read, (cache.pages, ids), shardings(copied))
        yield in_place("write_pages", paging.write_pages, ids, copied)
