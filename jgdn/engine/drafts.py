"""How many drafts each bucket gets: as many as the options say, or else those that give the most tokens a second.

A step's time is estimated from the model's weights and the card's two rates. With few requests memory bounds it, so
further tokens are nearly free and a tree pays. With many, the matmuls bound it, and only a short chain does.
"""

import heapq
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jgdn.common.sizes import MAX_ACCEPTED, MAX_WIDTH
from jgdn.common.table import Bucket, geometric_sizes
from jgdn.device.memory import bytes_on_device
from jgdn.engine.options import Options
from jgdn.errors import EngineError
from jgdn.model.config import ATTENTION, DELTA, ModelConfig
from jgdn.pallas.common.registers import TILE
from jgdn.pallas.weights import Weight, typed

MAX_DRAFTS = MAX_ACCEPTED - 1  # in a chain
MOST_PASSES = 8  # of the MTP head, by default
MOST_TREE_TOKENS = 96  # in a step
RIGHT = (0.8, 0.1, 0.04, 0.02)  # how often the drafter's first, second... choice is taken to be the model's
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
BEAM_SECONDS, NODE_SECONDS = 30e-6, 0.1e-6  # a tree's extra cost: for each pass, and for each node in each layer
HOST_SECONDS = 3e-3  # for each step, where there is no multi-step decoding


class Shape(NamedTuple):
    width: int  # tokens in a decode row
    tree_passes: int = 0  # of the drafter, if the row is a tree


def expected_tokens(drafts: int, passes: int, right: tuple[float, ...] = RIGHT) -> float:
    """In a step with the likeliest tree of so many drafts, no deeper than `passes`."""
    frontier, total = [(-1.0, 0)], 0.0
    for _ in range(min(drafts + 1, sum(len(right) ** depth for depth in range(passes + 1)))):
        minus_chance, depth = heapq.heappop(frontier)
        total -= minus_chance
        for chance in right if depth < passes else ():
            heapq.heappush(frontier, (minus_chance * chance, depth + 1))
    return total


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

    def best(self, rows: int, trees: bool) -> Shape:
        """Trees fill whole tiles of attention's queries. With experts they seldom win: each node brings its own."""
        tile = max(1, TILE * self.config.num_key_value_heads // self.config.num_attention_heads)
        most = min(MAX_WIDTH, MOST_TREE_TOKENS // rows)
        widths = [*range(tile, most, tile), most]
        shapes = [Shape(passes + 1) for passes in range(1, MOST_PASSES + 1)]
        if trees:
            shapes += [Shape(width, passes) for width in widths for passes in range(2, min(MOST_PASSES + 1, width - 1))]
        return max(shapes, key=lambda s: expected_tokens(s.width - 1, _passes(s)) / self.seconds(rows, s))

    def seconds(self, rows: int, shape: Shape) -> float:
        c, tokens, layers = self.config, rows * shape.width, self.config.num_hidden_layers
        model = [weights for name, weights in self.params.items() if name.startswith("layers_")]
        state = 4 * c.linear_num_value_heads * c.linear_key_head_dim * c.linear_value_head_dim
        keys = 4 * CONTEXT * c.num_key_value_heads * c.head_dim
        caches = rows * (1.3 * state * c.layer_types.count(DELTA) + keys * c.layer_types.count(ATTENTION))
        verify = self._matmuls([model, self.params.get("head", self.params["embed"])], tokens) + layers * LAYER_SECONDS
        verify += (caches + 16 * tokens * c.vocab_size) / self.rates.bytes
        one_pass = self._matmuls([self.params.get("mtp"), self.draft_weights], rows) + PASS_SECONDS
        one_pass += rows * (keys + 8 * c.vocab_size) / self.rates.bytes
        tree = shape.tree_passes and shape.tree_passes * BEAM_SECONDS + shape.width * layers * NODE_SECONDS
        return max(verify + _passes(shape) * one_pass + tree, 0 if self.multi_step else HOST_SECONDS)

    def _matmuls(self, weights: Any, tokens: int) -> float:
        """Reading and multiplying overlap, but not fully."""
        reading = multiplying = 0.0
        for weight in jax.tree.leaves(weights, is_leaf=lambda x: isinstance(x, Weight)):
            used = self.config.num_experts_per_tok / weight.shape[0] if len(weight.shape) == 3 else 1
            whole, own = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(weight)), bytes_on_device(weight)
            rate = self.rates.fp8_operations if typed(weight).takes_fp8 else self.rates.operations
            reading += own * (1 - (1 - min(used, 1)) ** tokens) / self.rates.bytes
            multiplying += 2 * tokens * used * math.prod(weight.shape) * own / whole / rate
        return math.hypot(reading, multiplying)


def _passes(shape: Shape) -> int:
    return shape.tree_passes or shape.width - 1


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


def row_shapes(asked: list[int | None], cost: StepCost, growth: int, trees: bool) -> list[Shape]:
    """Among 1, 2, ... requests. Those that share a bucket get the shape that suits it when it is full."""
    shapes: list[Shape] = []
    for rows in geometric_sizes(1, len(asked), growth):
        wanted = asked[len(shapes) : rows]
        best = cost.best(rows, trees) if None in wanted else Shape(1)
        shapes += [best if drafts is None else Shape(1 + drafts) for drafts in wanted]
    return shapes


def describe_drafts(buckets: list[Bucket]) -> str:
    """For the log: "8", or "a tree of 29 up to 1 running, 7 up to 8, 3 up to 32"."""
    most = {f"{'a tree of ' * b.is_tree}{b.width - 1}": b.rows for b in buckets if not b.prefill}
    if len(most) == 1:
        return next(iter(most))
    first, *rest = (f"{drafts} up to {rows}" for drafts, rows in most.items())
    return ", ".join([f"{first} running", *rest])
