"""Owns the device's arrays, and launches a step's programs without waiting for them.

XLA replays a program's CUDA graph only while its buffers stay where they were. If one moves, it records again every
kernel that touches it, which takes about as long as a step. So a steady step allocates nothing large.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, as_completed
from dataclasses import dataclass
from functools import partial, reduce
from operator import getitem
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jgdn.common.progress import progress_bar
from jgdn.common.table import MAX_NAMED_TOKENS, Bucket, Table
from jgdn.common.transfers import (
    PAGES_PER_COPY,
    CopyPage,
    EncodeImage,
    FromHost,
    LoadState,
    PlaceImage,
    SaveState,
    ToHost,
    Transfer,
    UseAdapter,
    WriteAdapter,
)
from jgdn.device.cache import Cache
from jgdn.device.compiler import Compiler
from jgdn.device.packing import Verified
from jgdn.device.programs import Shapes, only_layers, programs, shardings
from jgdn.device.sampler import Needs, Scores
from jgdn.device.sampling import SHORTLIST
from jgdn.device.sharded import Params
from jgdn.jax_internals import put_replicated

Named = Mapping[int, Sequence[int]]  # by row, the tokens whose log-probabilities it asks for by their ids


@dataclass
class Flight:
    """A call to the device that has been launched: one step, or several."""

    table: Table
    steps: int = 1
    verified: Any = None  # until the next `forward` takes its memory
    result: Any = None  # as `speculate` or `Step.multi_step` gives it
    logprobs: Any = None  # the words of `Scores`, if any row wants them
    prompt_logprobs: Any = None  # as `sampling.logprobs` gives them, for the buffer's prompt tokens

    def results(self) -> list[list[list[int]]]:
        """By step and row. It waits for the device."""
        result = np.asarray(self.result)
        return result.reshape(-1, *result.shape[-2:])[: self.steps, : len(self.table.pages)].tolist()

    def scores(self) -> Scores:
        """By step, row and node."""
        words = np.asarray(self.logprobs)
        return Scores.of(words.reshape(-1, *words.shape[-3:]))


class Runner:
    params: Params
    draft_weights: Any
    cache: Cache
    tower: Params | None = None
    encoded: jax.Array | None = None  # the tower's latest output
    _tower_stream: jax.Array | None = None  # of an image that is part way through the tower
    unavailable_reason: str | None = None  # why no step can be taken for now

    def __init__(self, shapes: Shapes, compiler: Compiler) -> None:
        self.shapes, self.compiler, self.vocab_size = shapes, compiler, shapes.config.vocab_size
        self._programs = programs(shapes)
        self._compiled: dict[tuple[Any, ...], Future[Any]] = {}
        self._whole = NamedSharding(shapes.mesh, P())
        self._constants: dict[tuple[Any, ...], Any] = {}
        self._table: Any = None, None  # on the host and on the device
        self._tables: Any = None, None, None  # what identifies the rows' pages, those arrays, and them on the device
        self._spent: dict[Bucket, Verified] = {}
        self._scores: dict[Bucket, jax.Array] = {}  # lent to each multi-step call, until one fills it
        self._named: Any = None, None  # what the rows last named, and that on the device
        self._fences: list[jax.Array] = []
        self._on_host: dict[int, list[tuple[jax.Array, ...]]] = {}
        self._leaving: deque[jax.Array] = deque()  # copies to the host that may not have arrived

    @property
    def backend(self) -> str:
        return self.compiler.backend

    def compile(self, *key: Any) -> Future[Any]:
        if key not in self._compiled:
            self._compiled[key] = self.compiler.start(self._programs[key])
        return self._compiled[key]

    def compile_all(self) -> list[Future[Any]]:
        return [self.compile(*key) for key in self._programs]

    def program(self, *key: Any) -> Callable[..., Any]:
        return self.compile(*key).result()

    def fill(self, load: Callable[[], Params]) -> None:
        """Allocates everything. The cache comes first, since its few large arrays need memory in one piece."""
        self.cache = self.program("empty_cache")()
        self.params = load()
        self.derive_draft_weights()
        # The allocator puts each step's small arrays in these gaps, and not where they would shift its working space.
        sizes = [size for size in (4 << 10, 32 << 10, 512 << 10) for _ in range(16)]
        self._fences = jax.block_until_ready([jax.device_put(np.zeros(n, np.uint8), self._whole) for n in sizes])[1::2]

    def derive_draft_weights(self) -> None:
        self.draft_weights = None  # so that the old and the new are never held together
        if self.shapes.draft_weights is not None:
            self.draft_weights = self.program("draft_weights")(only_layers(self.params))

    def empty(self) -> None:
        """Lets go of all that it holds on the device."""
        with contextlib.suppress(Exception):  # the device may be what failed
            jax.block_until_ready((self.cache, self.encoded, self._tower_stream))  # or the process may abort at exit
        self.params = self.draft_weights = self.cache = self.tower = self.encoded = None  # type: ignore[assignment]
        self._table, self._tables, self._fences, self._tower_stream = (None, None), (None, None, None), [], None
        self._named = None, None
        for held in (self._spent, self._scores, self._constants, self._on_host, self._leaving):
            held.clear()

    def fill_tower(self, load: Callable[[NamedSharding], Params]) -> None:
        encoded = self.shapes.encoded
        self.tower, self.encoded = (
            load(self._whole),
            jax.device_put(np.zeros(encoded.shape, encoded.dtype), self._whole),
        )

    def warm_up(self) -> None:
        """Compile every program and run the steps on dead rows: twice, since XLA records its graph the second time."""
        compiling = self.compile_all()
        for done in progress_bar("Compiling", len(compiling), "program", iterable=as_completed(compiling), leave=False):
            done.result()
        if vision := self.shapes.config.vision:
            cpu = self.shapes.mesh.devices.flat[0].platform == "cpu"  # where the larger sizes take minutes
            for tokens in self.shapes.image_sizes[: 1 if cpu else None]:
                blank = np.zeros((tokens * vision.token_patches, vision.patch_size, vision.patch_size, 3), np.uint8)
                self.transfer(EncodeImage(blank, (vision.spatial_merge_size,) * 2))
            self.transfer(PlaceImage(0, 0, 0))
        for bucket in self.shapes.buckets * 2:
            table = Table.empty(bucket)
            self.finish(flight := self.forward(table), None, {}, everything=True)
            jax.block_until_ready((flight.result, flight.logprobs, flight.prompt_logprobs))
            if self.can_multi_step(bucket):
                self.multi_step(table, 1, {}).results()
        self.load_penalties(0, np.zeros(self.vocab_size, np.int32), np.zeros(self.vocab_size, np.float32))

    def forward(self, table: Table) -> Flight:
        bucket = table.bucket
        if bucket not in self._spent:
            self._spent[bucket] = jax.tree.map(_zeros, self.shapes.verified(bucket))
        (*segments, rest), uploaded, spent = self.shapes.segments(bucket), self._upload(table), self._spent.pop(bucket)
        for layers in segments:
            self.cache, stream = self.program("segment", bucket, layers)(
                only_layers(self.params, layers), None, self.cache, *uploaded, spent.hidden
            )
            spent = spent._replace(hidden=stream)
        self.cache, self._spent[bucket] = self.program("forward", bucket)(
            only_layers(self.params, rest), None, self.cache, *uploaded, spent
        )
        return Flight(table, verified=self._spent[bucket])

    def finish(self, flight: Flight, masks: np.ndarray | None, named: Named, *, everything: bool = False) -> None:
        """Of the sampler's programs, only those that some row needs are run."""
        table, (hidden, logits, _, words), params = flight.table, flight.verified, only_layers(self.params)
        bucket, needs = table.bucket, Needs.of(table.rows.view(np.recarray))
        size, inputs = (bucket.rows, bucket.width), (logits, words, self.cache.progress)

        has_options = masks is not None or needs.penalties or needs.wide_filter
        is_scored, processed = everything or needs.logprobs, self.shapes.processed_logprobs
        if everything or has_options or (is_scored and processed):
            allowed = self._constant(("masks", size), lambda: self.all_allowed(bucket)) if masks is None else masks
        if everything or has_options:
            drawn = self.program("draw_with_options", *size)(self.cache.penalties, allowed, *inputs)
        if not has_options:
            drawn = self.program("draw", *size)(*inputs)
        if is_scored and processed:  # before the penalties count this step's tokens
            scored = drawn.tokens, self._upload_named(bucket, named), self.cache.penalties, allowed
            flight.logprobs = self.program("processed_logprobs", *size)(*scored, *inputs)
        self.cache, flight.result = self.program("finish", bucket)(
            params, self.draft_weights, self.cache, *self._upload(table), flight.verified, drawn
        )
        if is_scored and not processed:
            flight.logprobs = self.program("logprobs", *size)(logits, drawn.tokens, self._upload_named(bucket, named))
        if bucket.prefill and (everything or table.rows["prompt_logprobs"].any()):
            following = np.where(table.following < 0, table.placeholders, table.following)
            flight.prompt_logprobs = self.program("score", bucket)(params, None, hidden, following)
        for array in jax.tree.leaves((flight.result, flight.logprobs, flight.prompt_logprobs)):
            array.copy_to_host_async()

    def can_multi_step(self, bucket: Bucket, alternatives: int = 0) -> bool:
        """`alternatives` is the most log-probabilities that a row wants beside each token's."""
        return ("multi_step", bucket) in self._programs and alternatives <= SHORTLIST

    def multi_step(self, table: Table, steps: int, named: Named) -> Flight:
        bucket, count = table.bucket, self._constant(("steps", steps), lambda: np.int32(steps))
        scores = self._scores.pop(bucket) if bucket in self._scores else _zeros(self.shapes.scores(bucket))
        inputs = *self._upload(table), count, self._upload_named(bucket, named), scores
        self.cache, result, self._scores[bucket] = self.program("multi_step", bucket)(
            self.params, self.draft_weights, self.cache, *inputs
        )
        result.copy_to_host_async()
        flight = Flight(table, steps, result=result)
        if table.rows["logprobs"].any():
            # Not a copy: JAX makes that on a second CUDA stream, after which every kernel takes longer to start.
            flight.logprobs = self._scores.pop(bucket)
            flight.logprobs.copy_to_host_async()
        return flight

    def transfer(self, transfer: Transfer) -> None:
        match transfer:
            case CopyPage():
                self._update("copy_page", np.array(transfer, np.int32))
            case SaveState(slot, position, ids):
                self._update("save_state", np.array([slot, position, *ids], np.int32))
            case LoadState(slot, position, ids):
                self._update("load_state", np.array([slot, position, *ids], np.int32))
            case ToHost(key, ids):
                read, pages = self.program("read_pages"), self.cache.pages
                self._on_host[key] = [tuple(map(self._to_host, read(pages, group))) for group in _in_groups(ids)]
            case FromHost(key, ids):
                for group, data in zip(_in_groups(ids), self._on_host.pop(key), strict=False):
                    placed = [pool.sharding for pool in self.cache.pages.pools]
                    self._update("write_pages", group, tuple(map(self._moved, data, placed)))
            case EncodeImage():
                self._encode(transfer)
            case PlaceImage():
                rows = self.program("place_image")(self.cache.image_rows, self.encoded, np.array(transfer, np.int32))
                self.cache = self.cache.replace(image_rows=rows)
            case WriteAdapter():
                self._write_adapter(transfer)
            case UseAdapter(slot, columns):
                self._update("use_adapter", np.array([slot, columns.start, columns.stop], np.int32))

    def load_penalties(self, slot: int, seen: np.ndarray, bias: np.ndarray) -> None:
        self._update("load_penalties", np.int32(slot), seen, bias)

    def load_history(self, slot: int, history: np.ndarray) -> None:
        self._update("load_history", np.int32(slot), history)

    def all_allowed(self, bucket: Bucket) -> np.ndarray:
        return np.full((bucket.rows, bucket.width, -(-self.vocab_size // 32)), -1, np.int32)

    def close(self) -> None:
        self.compiler.close()
        self.empty()

    def _update(self, name: str, *arguments: Any) -> None:
        self.cache = self.program(name)(self.cache, *arguments)

    def _write_adapter(self, adapter: WriteAdapter) -> None:
        first = self._constant(("index", adapter.columns.start), partial(np.int32, adapter.columns.start))
        for path, factors in adapter.factors.items():
            node = reduce(getitem, path[:-1], self.params)
            held = node[path[-1]].updates
            new = jax.tree.map(self._moved, factors, shardings(held))
            written = self.program("write_adapter", path[1:])(held, new, first)
            node[path[-1]] = node[path[-1]].replace(updates=written)

    def _encode(self, image: EncodeImage) -> None:
        vision = self.shapes.config.vision
        assert vision
        each, patches = vision.token_patches, image.patches.reshape(len(image.patches), -1, 3 * vision.patch_size**2)
        tokens = next(size for size in self.shapes.image_sizes if size * each >= len(patches))
        grid, stream, self._tower_stream = self._put(np.array(image.grid, np.int32)), self._tower_stream, None
        if not image.first:
            padding, stream = ((0, tokens * each - len(patches)), (0, 0)), None
            frames = [jax.device_put(np.pad(frame, padding), self._whole) for frame in patches.swapaxes(0, 1)]
            pixels = frames * (vision.temporal_patch_size // len(frames))  # a still image is sent once, and fills all
            stream = self.program("embed_image", tokens)(self.tower, pixels, grid)
        for block in range(image.first, image.last or vision.depth):
            index = self._constant(("index", block), partial(np.int32, block))
            stream = self.program("encode_image", tokens)(self.tower, stream, grid, index)
        if image.last:
            self._tower_stream = stream
        else:
            self.encoded = self.program("merge_image", tokens)(self.tower, self.encoded, stream)

    def _to_host(self, data: jax.Array) -> jax.Array:
        return self._moved(data, data.sharding.with_memory_kind("pinned_host"))

    def _moved(self, data: jax.Array, sharding: Any) -> jax.Array:
        """Few copies are let run at once, since each holds device memory."""
        if len(self._leaving) == _COPIES_IN_FLIGHT:
            self._leaving.popleft().block_until_ready()
        self._leaving.append(jax.device_put(data, sharding))
        return self._leaving[-1]

    def _constant(self, key: tuple[Any, ...], make: Callable[[], Any]) -> Any:
        if key not in self._constants:
            self._constants[key] = jax.device_put(make(), self._whole)
        return self._constants[key]

    def _put(self, array: np.ndarray) -> jax.Array:
        return put_replicated(array, self._whole, list(self.shapes.mesh.devices.flat))

    def _upload(self, table: Table) -> tuple[jax.Array, jax.Array]:
        """The table and the page tables. While all rows decode, most steps find both as the last one left them."""
        if not np.array_equal(table.words, self._table[0]):
            self._table = table.words, self._put(table.words)
        identity = table.bucket.rows, [id(own) for own in table.pages]  # a request's are replaced, never changed
        if identity != self._tables[0]:
            padded = np.zeros((table.bucket.rows, self.shapes.max_pages), np.int32)
            for row, own in enumerate(table.pages):
                padded[row, : len(own)] = own
            self._tables = identity, table.pages, self._put(padded)
        return self._table[1], self._tables[2]

    def _upload_named(self, bucket: Bucket, named: Named) -> jax.Array:
        if (bucket.rows, named) != self._named[0]:
            ids = np.zeros((bucket.rows, MAX_NAMED_TOKENS), np.int32)
            for row, tokens in named.items():
                ids[row, : len(tokens)] = tokens
            self._named = (bucket.rows, named), self._put(ids)
        return self._named[1]


_COPIES_IN_FLIGHT = 8


def _zeros(like: jax.ShapeDtypeStruct) -> jax.Array:
    return jax.device_put(np.zeros(like.shape, like.dtype), like.sharding)


def _in_groups(ids: np.ndarray) -> np.ndarray:
    """Of PAGES_PER_COPY. The last is filled up by repeating its last page."""
    return np.pad(ids, (0, -len(ids) % PAGES_PER_COPY), "edge").reshape(-1, PAGES_PER_COPY) if len(ids) else ids
