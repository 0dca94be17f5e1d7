"""Owns the device's arrays, and launches a step's programs without waiting for them.

XLA replays a program's CUDA graph only while its buffers stay where they were. If one moves, it records again every
kernel that touches it, which takes about as long as a step. So a steady step allocates nothing large.
"""

import contextlib
from collections.abc import Callable, Iterable
from concurrent.futures import Future, as_completed
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from tqdm.auto import tqdm

from jgdn.device.cache import Cache
from jgdn.device.compiler import Compiler
from jgdn.device.draft_head import DraftHead
from jgdn.device.programs import Program, shared_params
from jgdn.device.sampling import is_short
from jgdn.device.step import Params, Step, Verified
from jgdn.device.table import Bucket, Table


@dataclass
class Flight:
    """A step that has been launched."""

    table: Table
    words: jax.Array  # the table on the device
    verified: Verified  # until the next `forward` takes its memory
    result: Any = None  # as `Step.finish` gives it
    logprobs: Any = None  # as `sampling.logprobs` gives them, for the tokens drawn
    prompt_logprobs: Any = None  # and for the buffer's prompt tokens


class Runner:
    params: Params
    head: DraftHead | None
    cache: Cache

    def __init__(self, step: Step, compiler: Compiler, programs: Iterable[Program], max_pages: int) -> None:
        self.step, self.compiler, self._max_pages = step, compiler, max_pages
        self.vocab_size, self.on_cpu = step.config.vocab_size, step.mesh.devices.flat[0].platform == "cpu"
        self._programs = {program.key: program for program in programs}
        self._compiled: dict[tuple[Any, ...], Future[Any]] = {}
        self._whole = NamedSharding(step.mesh, P())
        self._constants: dict[str, dict[int, jax.Array]] = {"floor": {}, "masks": {}}
        self._pages_of: Any = None
        self._table: Any = None, None  # on the host and on the device
        self._spent: dict[Bucket, Verified] = {}
        self._fences: list[jax.Array] = []

    @property
    def backend(self) -> str:
        return self.step.kernels.backend

    def compile(self, *key: Any) -> Future[Any]:
        if key not in self._compiled:
            _, function, arguments, outputs, donated = self._programs[key]
            step = self.step
            identity = repr((key, type(step), step.config, step.width, step.kernels.fallen_back))
            self._compiled[key] = self.compiler.start(
                identity,
                function,
                *arguments,
                out_shardings=outputs,
                donate_argnums=donated,
                keep_unused=key[0] == "forward",
            )
        return self._compiled[key]

    def compile_all(self) -> list[Future[Any]]:
        return [self.compile(*key) for key in self._programs]

    def program(self, *key: Any) -> Callable[..., Any]:
        return self.compile(*key).result()

    def leave_gaps(self) -> None:
        """The allocator then puts each step's small arrays there, and not where they would shift its working space."""
        sizes = [size for size in (4 << 10, 32 << 10, 512 << 10) for _ in range(16)]
        self._fences = jax.block_until_ready([jax.device_put(np.zeros(n, np.uint8), self._whole) for n in sizes])[1::2]

    def warm_up(self, buckets: list[Bucket]) -> None:
        """Compile every program and run it on dead rows: twice, since XLA records its graph the second time."""
        compiling = self.compile_all()
        for done in tqdm(as_completed(compiling), "Compiling", len(compiling), unit="program", delay=2, leave=False):
            done.result()
        for bucket in buckets * 2:
            flight = self.forward(Table.empty(bucket))
            self.finish(flight, None, everything=True)
            jax.block_until_ready((flight.result, flight.logprobs, flight.prompt_logprobs))
        self.copy_page(0, 0)
        self.load_penalties(0, np.zeros(self.vocab_size, np.int32), np.zeros(self.vocab_size, np.float32))

    def copy_page(self, source: int, target: int) -> None:
        self.cache = self.program("copy_page")(self.cache, np.int32(source), np.int32(target))

    def forward(self, table: Table) -> Flight:
        self._upload_pages(table)
        if not np.array_equal(table.words, self._table[0]):  # it is the same for as long as all rows decode
            self._table = table.words, jax.device_put(table.words, self._whole)
        bucket, words = table.bucket, self._table[1]
        if bucket not in self._spent:
            shapes = self._programs["forward", bucket].arguments[-1]
            self._spent[bucket] = jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype), x.sharding), shapes)
        layers, self._spent[bucket] = self.program("forward", bucket)(
            self.params, self.cache.layers, self.cache.carry.progress, words, self._pages, self._spent[bucket]
        )
        self.cache = Cache(layers, self.cache.carry)
        return Flight(table, words, self._spent[bucket])

    def finish(self, flight: Flight, masks: np.ndarray | None, *, everything: bool = False) -> None:
        """Of the optional programs, only those that some row needs are run."""
        table, (hidden, logits, words), carry = flight.table, flight.verified, self.cache.carry
        bucket, size = table.bucket, table.bucket.rows
        rows = table.rows[table.rows["samples"] > 0]
        params = shared_params(self.params)

        if everything or masks is not None or rows["min_length"].any() or rows["penalised"].any():
            allowed = self._constant("masks", size, self.all_allowed) if masks is None else masks
            logits = self.program("penalise", size)(logits, words, carry, allowed)
        floor = self._constant("floor", size, lambda size: np.full((size, self.step.width), -np.inf, np.float32))
        short = is_short(rows["top_k"])
        if everything or short.any() or rows["min_p"].any():
            floor = self.program("short_floor", size)(logits, words)
        for by_mass, wanted in enumerate((rows["top_k"] > 0, rows["top_p"] < 1)):
            if everything or (wanted & ~short).any():
                floor = self.program("wide_floor", size)(logits, words, floor, np.bool_(by_mass))

        carry, flight.result = self.program("finish", bucket)(
            params, self.head, carry, flight.words, self._pages, hidden, logits, floor
        )
        self.cache = Cache(self.cache.layers, carry)
        if everything or rows["logprobs"].any():
            flight.logprobs = self.program("logprobs", size)(flight.verified.logits, flight.result)
        if bucket.prefill and (everything or table.rows["prompt_logprobs"].any()):
            flight.prompt_logprobs = self.program("score", bucket)(params, hidden, flight.words)
        for array in jax.tree.leaves((flight.result, flight.logprobs, flight.prompt_logprobs)):
            array.copy_to_host_async()

    def all_allowed(self, rows: int) -> np.ndarray:
        return np.full((rows, self.step.width, -(-self.step.config.vocab_size // 32)), -1, np.int32)

    def close(self) -> None:
        self.compiler.close()
        with contextlib.suppress(Exception):  # the device may be what failed
            jax.block_until_ready(self.cache)  # a step that outlives the interpreter aborts the process
        del self.params, self.head, self.cache, self._spent, self._fences

    def _constant(self, name: str, rows: int, make: Callable[[int], np.ndarray]) -> jax.Array:
        if rows not in self._constants[name]:
            self._constants[name][rows] = jax.device_put(make(rows), self._whole)
        return self._constants[name][rows]

    def load_penalties(self, slot: int, seen: np.ndarray, bias: np.ndarray) -> None:
        penalties = self.program("load_penalties")(self.cache.carry.penalties, np.int32(slot), seen, bias)
        self.cache = Cache(self.cache.layers, self.cache.carry.replace(penalties=penalties))

    def _upload_pages(self, table: Table) -> None:
        """Most steps find the page table as the last one left it. A request's pages are replaced, never changed."""
        pages = table.pages
        identity = table.bucket.rows, [id(row) for row in pages]
        if self._pages_of is None or identity != self._pages_of[0]:
            padded = np.zeros((table.bucket.rows, self._max_pages), np.int32)
            for row, own in enumerate(pages):
                padded[row, : len(own)] = own
            self._pages, self._pages_of = jax.device_put(padded, self._whole), (identity, pages)
