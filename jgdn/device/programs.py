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

from jgdn.common.table import ROW, Bucket
from jgdn.common.transfers import HOST_RUN
from jgdn.device import draft_head, paging, sampling, tower
from jgdn.device.cache import SPECS, Cache, Penalties, Progress, empty_cache, load_penalties, state_specs
from jgdn.device.compiler import Program
from jgdn.device.draft_head import DraftHead, build_draft_head
from jgdn.device.packing import draw_positions, progress_of, read_rows
from jgdn.device.step import Params, Step, Verified
from jgdn.model.config import ModelConfig
from jgdn.model.sharding import AXIS
from jgdn.model.transformer import Transformer
from jgdn.model.vision import VisionTower
from jgdn.pallas.deterministic import Deterministic
from jgdn.pallas.kernels import Kernels


def shardings(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def placed(mesh: Mesh, shapes: Any, specs: Any) -> Any:
    return jax.tree.map(lambda leaf, spec: leaf.update(sharding=NamedSharding(mesh, spec)), shapes, specs)


def only_layers(params: Params, layers: range = range(0)) -> Params:
    """With all that lies outside the layers. Each array that a program is passed costs the host a few microseconds."""
    kept = {f"layers_{index}" for index in layers}
    return {name: value for name, value in params.items() if name in kept or not name.startswith("layers_")}


def output_head(params: Params) -> Any:
    return params["head" if "head" in params else "embed"]


def abstract_head(mesh: Mesh, params: Params, rows: int) -> DraftHead:
    ids = jax.ShapeDtypeStruct((rows,), jnp.int32)
    return placed(mesh, jax.eval_shape(build_draft_head, output_head(params), ids), draft_head.SPECS)


@dataclass(frozen=True)
class Shapes:
    """All that start-up has settled on. The arrays are abstract."""

    config: ModelConfig
    mesh: Mesh
    dtype: Any  # of the activations
    params: Params
    head: DraftHead | None
    buckets: list[Bucket]
    slots: int
    pages: int
    max_pages: int  # of one request
    bursts: bool = False
    leads: bool = False
    prefix_caching: bool = False
    offloading: bool = False
    fp8_pages: bool = False
    deterministic: bool = False
    step_type: type[Step] = Step
    tower: Params | None = None
    image_sizes: tuple[int, ...] = ()  # the ladder of the tower's programs, in tokens

    @property
    def width(self) -> int:
        return max(bucket.width for bucket in self.buckets)

    def parts(self, bucket: Bucket) -> list[range]:
        """The layers of each lead, and then those of `forward`. The host launches a layer somewhat sooner than the
        device runs one, so each part can be a little longer than the last."""
        count = self.config.num_hidden_layers
        cuts = {count * share // 16 for share in (1, 3, 6, 10)} if self.leads and bucket.prefill else set()
        return [range(*ends) for ends in itertools.pairwise(sorted({0, *cuts, count}))]

    def on_shares(self, function: Callable[..., Any], inputs: tuple[Any, ...], outputs: Any) -> Callable[..., Any]:
        return jax.shard_map(function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False)

    def array(self, dtype: Any, *shape: int, spec: P | None = None) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self.mesh, spec or P()))

    @property
    def encoded(self) -> jax.ShapeDtypeStruct:
        """Holds the tower's latest output."""
        return self.array(self.dtype, self.image_sizes[-1], self.config.hidden_size)

    def verified(self, bucket: Bucket) -> Verified:
        return Verified(
            self.array(self.dtype, bucket.tokens, self.config.hidden_size),
            self.array(jnp.float32, bucket.rows, bucket.width, self.config.vocab_size, spec=P(None, None, AXIS)),
            self.array(jnp.int32, bucket.rows, ROW.itemsize // 4),
        )


def programs(shapes: Shapes) -> dict[tuple[Any, ...], Program]:
    """By name, and then the bucket or the rows and their width. They are compiled in this order."""
    config, mesh = shapes.config, shapes.mesh
    sizes = config.vocab_size, shapes.slots, shapes.pages, shapes.width, shapes.dtype
    kinds = {"drafts": shapes.head is not None, "fp8": shapes.fp8_pages, "deterministic": shapes.deterministic}
    share = partial(empty_cache, config.shard(mesh.size), *sizes, **kinds)
    specs = SPECS.replace(state=state_specs(shapes.deterministic), image_rows=P() if shapes.tower else None)

    def with_images() -> Cache:
        return share().replace(image_rows=jnp.zeros((shapes.buckets[-1].image_rows, config.hidden_size), shapes.dtype))

    make = shapes.on_shares(with_images if shapes.tower else share, (), specs)
    cache = placed(mesh, jax.eval_shape(make), specs)

    key = "empty_cache", *sizes, *kinds.values(), shapes.tower and cache.image_rows.shape
    found = [Program(key, lambda _: make(), (), shardings(cache))]
    if head := shapes.head:
        inputs = output_head(shapes.params), head.ids
        found.append(Program(("draft_head",), _without_kernels(build_draft_head), inputs, shardings(head)))
    for bucket in reversed(shapes.buckets):
        found += _steps(shapes, bucket, cache)
    for bucket in {(bucket.rows, bucket.width): bucket for bucket in shapes.buckets}.values():
        found += _samplers(shapes, bucket, cache)
    found += _transfers(shapes, cache, paging.pages_for_state(*_kept(jax.eval_shape(share))))
    if shapes.tower:
        found += _images(shapes, cache)
    # A lead has the kernels of its bucket's `forward`. Compiled after it, it finds them ready; beside it, it does not.
    found.sort(key=lambda program: program.key[0] == "lead")
    return {program.key[:1] if not program.arguments else program.key: program for program in found}


def _kept(cache: Cache) -> tuple[Any, Any]:
    return cache.state, cache.pages


def _without_kernels(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *arguments: function(*arguments)


def _steps(shapes: Shapes, bucket: Bucket, cache: Cache) -> Iterator[Program]:
    whole, verified = NamedSharding(shapes.mesh, P()), shapes.verified(bucket)
    table, tables = shapes.array(jnp.int32, bucket.words), shapes.array(jnp.int32, bucket.rows, shapes.max_pages)
    outside, head, outputs = only_layers(shapes.params), shapes.head, (shardings(cache), whole)

    def method(name: str, *constants: Any) -> Callable[..., Any]:
        def run(kernels: Kernels, params: Params, head: DraftHead | None, *arguments: Any) -> Any:
            chosen = Deterministic(kernels) if shapes.deterministic else kernels
            model = Transformer(shapes.config.shard(shapes.mesh.size), shapes.dtype, chosen, AXIS)
            return getattr(shapes.step_type(model, shapes.mesh, params, head), name)(bucket, *arguments, *constants)

        return run

    *leads, rest = shapes.parts(bucket)
    for layers in leads:
        inputs: tuple[Any, ...] = only_layers(shapes.params, layers), None, cache, table, tables, verified.hidden
        yield Program(("lead", bucket, layers), method("lead", layers), inputs, outputs, (2, 5), keep_unused=True)

    def forward(*arguments: Any) -> Any:
        *others, spent = arguments  # it brings the leads' result, and lends its memory to this one
        return method("forward", rest.start)(*others, spent.hidden)

    inputs = only_layers(shapes.params, rest), None, cache, table, tables, verified
    yield Program(("forward", bucket), forward, inputs, shardings((cache, verified)), (2, 5), keep_unused=True)
    none = sampling.Filters.none(bucket.rows, bucket.width, shapes.config.vocab_size)
    filters = jax.tree.map(lambda x: shapes.array(x.dtype, *x.shape), none)
    inputs = outside, head, cache, table, tables, verified.hidden, verified.logits, filters
    yield Program(("finish", bucket), method("finish"), inputs, outputs, (2,))
    if bucket.prefill:
        yield Program(("score", bucket), method("score"), (outside, None, verified.hidden, table), whole)
    elif shapes.bursts:
        inputs = shapes.params, head, cache, table, tables, shapes.array(jnp.int32)
        yield Program(("burst", bucket), method("burst"), inputs, outputs, (2,), is_loop=True)


def _samplers(shapes: Shapes, bucket: Bucket, cache: Cache) -> Iterator[Program]:
    def penalise(logits: Any, words: Any, progress: Progress, penalties: Penalties, masks: Any) -> jax.Array:
        rows = read_rows(words)
        before = progress_of(rows, progress, bucket.width)
        return sampling.penalise(logits, rows, draw_positions(before), before.tokens[:, 1:], penalties, masks)

    def short_floor(logits: Any, words: Any) -> sampling.Filters:
        return sampling.short_floor(logits, read_rows(words))

    def wide_floor(logits: Any, words: Any, floor: Any, by_mass: Any) -> jax.Array:
        return sampling.wide_floor(logits, read_rows(words), floor, by_mass, shapes.deterministic)

    def logprobs(logits: Any, result: Any) -> tuple[jax.Array, jax.Array]:
        return sampling.logprobs(logits, result[:, 1 : 1 + bucket.width])

    size, (_, logits, words), whole = (
        (bucket.rows, bucket.width),
        shapes.verified(bucket),
        NamedSharding(shapes.mesh, P()),
    )
    masks = shapes.array(jnp.int32, *size, -(-shapes.config.vocab_size // 32))
    for function, inputs, outputs in [
        (penalise, (words, cache.progress, cache.penalties, masks), logits.sharding),
        (short_floor, (words,), whole),
        (wide_floor, (words, shapes.array(jnp.float32, *size), shapes.array(jnp.bool_)), whole),
        (logprobs, (shapes.array(jnp.int32, bucket.rows, 2 * bucket.width),), whole),
    ]:
        yield Program((function.__name__, *size), _without_kernels(function), (logits, *inputs), outputs)  # type: ignore[arg-type, misc]


def _images(shapes: Shapes, cache: Cache) -> Iterator[Program]:
    config, whole = shapes.config, NamedSharding(shapes.mesh, P())
    assert config.vision
    encoded, side = shapes.encoded, config.vision.patch_size

    def encode(kernels: Kernels, *arguments: Any) -> jax.Array:
        run = partial(tower.encode, VisionTower(config, shapes.dtype, kernels))
        return shapes.on_shares(run, (P(),) * len(arguments), P())(*arguments)

    for tokens in reversed(shapes.image_sizes):
        pixels = shapes.array(jnp.uint8, tokens * config.vision.token_patches, side * side * 3)
        inputs: tuple[Any, ...] = shapes.tower, encoded, pixels, shapes.array(jnp.int32, 2)
        yield Program(("encode_image", tokens), encode, inputs, whole, (1,), keep_unused=True)
    inputs = cache.image_rows, encoded, shapes.array(jnp.int32, 3)
    yield Program(("place_image",), _without_kernels(tower.place), inputs, whole, (0,))


def _transfers(shapes: Shapes, cache: Cache, state_pages: int) -> Iterator[Program]:
    def in_place(function: Callable[..., Any], *inputs: Any) -> Program:
        specs = jax.tree.map(lambda leaf: leaf.sharding.spec, inputs)
        shared = _without_kernels(shapes.on_shares(function, specs, specs[0]))
        return Program((function.__name__,), shared, inputs, shardings(inputs[0]), (0,))

    integers, vocab, (state, pages) = partial(shapes.array, jnp.int32), shapes.config.vocab_size, _kept(cache)
    yield in_place(load_penalties, cache.penalties, integers(), integers(vocab), shapes.array(jnp.float32, vocab))
    if shapes.prefix_caching:
        yield in_place(paging.copy_page, pages, integers(2))
        yield in_place(paging.save_state, pages, state, integers(2 + state_pages))
        yield in_place(paging.load_state, state, pages, integers(2 + state_pages))
    if shapes.offloading:
        run = pages.data.update(shape=(pages.data.shape[0], HOST_RUN, *pages.data.shape[2:]))
        read = _without_kernels(shapes.on_shares(paging.read_pages, (SPECS.pages, P()), SPECS.pages.data))
        yield Program(("read_pages",), read, (pages, integers(HOST_RUN)), run.sharding)
        yield in_place(paging.write_pages, pages, integers(HOST_RUN), run)
