"""How many drafts each bucket gets: as many as the options say, or else those that give the most tokens a second.

A step's time is estimated from the model's weights and the card's two rates. With few requests memory bounds it, so
further tokens are nearly free and a tree pays. With many, the matmuls bound it, and only a short chain does.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import jax
import numpy as np

from jgdn.common.sizes import MAX_ACCEPTED, MAX_WIDTH
from jgdn.common.table import Bucket, geometric_sizes
from jgdn.device.mtp_drafter import beam_shape
from jgdn.engine.options import Options
from jgdn.errors import EngineError
from jgdn.model.config import ATTENTION, DELTA, ModelConfig
from jgdn.model.parameter import bytes_on_device
from jgdn.pallas.common.registers import TILE
from jgdn.pallas.weights import Weight, typed

MAX_DRAFTS = MAX_ACCEPTED - 1  # in a chain
MOST_PASSES = 8  # of the MTP head, by default
MOST_TREE_TOKENS = 96  # in a step
# How often the drafter's first, second... choice is taken to be the model's. The others share its misses as on `demo`.
RIGHT = (0.8, 0.088, 0.035, 0.015)
TIE = 0.999  # of the best estimate of tokens a second
CONTEXT = 2048  # tokens that a request is taken to have


class Rates(NamedTuple):
    """What jgdn's kernels reach on a card, each second."""

    bytes: float
    operations: float  # in bfloat16
    fp8_operations: float


# By a part of the device's name. The H200's are fitted to measured steps, and the others scaled by the makers' figures.
RATES = {
    "H200": Rates(4.15e12, 4.5e14, 8.2e14),
    "H100": Rates(2.9e12, 4.5e14, 8.2e14),
    "cpu": Rates(2.9e12, 4.5e14, 8.2e14),  # so that a CPU runs what a GPU would
}
OTHER_RATES = Rates(1e12, 9e13, 9e13)  # only their ratio matters much, and most cards are near it
LAYER_SECONDS, PASS_SECONDS = 15e-6, 100e-6  # that kernels spend starting and ending
BEAM_SECONDS, NODE_SECONDS = 50e-6, 0.3e-6  # a tree's extra cost: for each pass, and for each node in each layer
HOST_SECONDS = 3e-3  # for each step, where there is no multi-step decoding


def decode_bucket(rows: int, width: int, tree_passes: int = 0) -> Bucket:
    return Bucket(rows * width, rows, False, width, tree_passes)


def expected_tokens(bucket: Bucket) -> float:
    """That a row gets from a step, if the drafter's choices are right as often as `RIGHT` says."""
    (size, children), beam, chances = beam_shape(bucket), [1.0], list[float]()
    for _ in range(bucket.passes):
        level = sorted((parent * right for parent in beam for right in RIGHT[:children]), reverse=True)
        beam, chances = level[:size], chances + level
    return 1 + sum(sorted(chances, reverse=True)[: bucket.width - 1])


@dataclass(frozen=True)
class StepCost:
    """Estimates a decode step's time on one device."""

    config: ModelConfig  # that device's shard
    params: Any  # abstract
    draft_weights: Any
    device_kind: str
    multi_step: bool

    @property
    def rates(self) -> Rates:
        return next((rates for name, rates in RATES.items() if name in self.device_kind), OTHER_RATES)

    def best(self, rows: int, trees: bool) -> Bucket:
        """Trees fill whole tiles of attention's queries. With experts they seldom win: each node brings its own.

        Of those that tie, the shortest chain wins, since it loses least where fewer drafts are accepted.
        """
        tile = max(1, TILE * self.config.num_key_value_heads // self.config.num_attention_heads)
        most = min(MAX_WIDTH, MOST_TREE_TOKENS // rows)
        buckets = [decode_bucket(rows, passes + 1) for passes in range(1, MOST_PASSES + 1)]
        for width in [*range(tile, most, tile), most] if trees else ():
            buckets += [decode_bucket(rows, width, passes) for passes in range(2, min(MOST_PASSES + 1, width - 1))]
        rates = {bucket: expected_tokens(bucket) / self.seconds(bucket) for bucket in buckets}
        return next(bucket for bucket, rate in rates.items() if rate >= TIE * max(rates.values()))

    def seconds(self, bucket: Bucket) -> float:
        c, (tokens, rows), layers = self.config, bucket[:2], self.config.num_hidden_layers
        state = 4 * c.linear_num_value_heads * c.linear_key_head_dim * c.linear_value_head_dim
        keys = 4 * CONTEXT * c.num_key_value_heads * c.head_dim
        caches = rows * (1.3 * state * c.layer_types.count(DELTA) + keys * c.layer_types.count(ATTENTION))
        verify = _matmul_seconds(self._model, tokens) + layers * LAYER_SECONDS
        verify += (caches + 16 * tokens * c.vocab_size) / self.rates.bytes
        one_pass = _matmul_seconds(self._drafter, rows) + PASS_SECONDS
        one_pass += rows * (keys + 8 * c.vocab_size) / self.rates.bytes
        tree = bucket.is_tree * (bucket.passes * BEAM_SECONDS + bucket.width * layers * NODE_SECONDS)
        return max(verify + bucket.passes * one_pass + tree, 0 if self.multi_step else HOST_SECONDS)

    @cached_property
    def _model(self) -> np.ndarray:
        layers = [weights for name, weights in self.params.items() if name.startswith("layers_")]
        return self._costs([layers, self.params.get("head", self.params["embed"])])

    @cached_property
    def _drafter(self) -> np.ndarray:
        return self._costs([self.params.get("mtp"), self.draft_weights])

    def _costs(self, weights: Any) -> np.ndarray:
        """For each weight: the seconds to read all of it, the share that a token uses, and the seconds for a token."""
        costs = []
        for weight in jax.tree.leaves(weights, is_leaf=lambda x: isinstance(x, Weight)):
            used = min(self.config.num_experts_per_tok / weight.shape[0], 1) if len(weight.shape) == 3 else 1
            whole, own = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(weight)), bytes_on_device(weight)
            rate = self.rates.fp8_operations if typed(weight).takes_fp8 else self.rates.operations
            costs.append((own / self.rates.bytes, used, 2 * used * math.prod(weight.shape) * own / whole / rate))
        return np.reshape(costs, (-1, 3))


def _matmul_seconds(costs: np.ndarray, tokens: int) -> float:
    """Reading and multiplying overlap, but not fully."""
    reading, used, multiplying = costs.T
    return math.hypot(reading @ (1 - (1 - used) ** tokens), tokens * multiplying.sum())


def asked_drafts(options: Options, can_draft: bool, rows: int) -> list[int | None]:
    """The drafts in a row among 1, 2, ... `rows` requests, or None where the options leave that to the engine."""
    table, asked = options.num_speculative_tokens_per_batch_size or (), options.num_speculative_tokens
    most = max([asked or 0, *(drafts for *_, drafts in table)])
    if most and not can_draft:
        raise EngineError(f"num_speculative_tokens is {most}, but the checkpoint has no MTP head: see mtp_model.")
    if most > MAX_DRAFTS:
        raise EngineError(f"num_speculative_tokens must be at most {MAX_DRAFTS}, not {most}.")
    drafts = [asked if can_draft else 0] * rows
    for least, last, count in table:
        for index in range(least - 1, min(last, rows)):
            drafts[index] = count if asked is None else min(count, asked)
    return drafts


def row_shapes(asked: list[int | None], cost: StepCost, growth: int, trees: bool) -> list[tuple[int, ...]]:
    """A row's width and a tree's passes, among 1, 2, ... requests. A bucket gets those that suit it when it is full."""
    shapes: list[tuple[int, ...]] = []
    for rows in geometric_sizes(1, len(asked), growth):
        wanted = asked[len(shapes) : rows]
        best = cost.best(rows, trees)[3:] if None in wanted else ()
        shapes += [best if drafts is None else (1 + drafts, 0) for drafts in wanted]
    return shapes


def describe_drafts(buckets: list[Bucket]) -> str:
    """For the log: "8", or "a tree of 19 up to 2 running, 6 up to 8, 3 up to 32"."""
    runs = groupby((b for b in buckets if not b.prefill), lambda b: f"{'a tree of ' * b.is_tree}{b.width - 1}")
    (drafts, rows), *rest = ((drafts, max(b.rows for b in run)) for drafts, run in runs)
    if not rest:
        return drafts
    return ", ".join([f"{drafts} up to {rows} running", *(f"{drafts} up to {rows}" for drafts, rows in rest)])
