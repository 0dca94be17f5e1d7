"""What the host tells the device about one step, and the buckets: the shapes that a step may take. No jax here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jgdn.common.sizes import BLOCK, round_up

DEFAULT_MAX_LOGPROBS = 20  # alternatives beside a token
MAX_NAMED_TOKENS = 256  # in a request's logprob_token_ids
MAX_STOP_TOKENS, MAX_END_TOKENS = 32, 8  # a request's own, and the checkpoint's
STOP_TOKENS = MAX_STOP_TOKENS + MAX_END_TOKENS
DEAD, DECODE, PREFILL = 0, 1, 2
NOT_FINITE = -1  # in a step's result, in place of the accepted length of a row whose logits were not finite
FEW_ROWS = 8
VIDEO_MARK = 2**30  # taken from the id that names a video's row, for a model that must tell it from an image's

# One row of a step. Every field is four bytes wide, so that the table travels as one int32 array.
ROW = np.dtype(
    [
        ("kind", "i4"),
        ("slot", "i4"),
        # Prefill rows only, as in `PrefillRows`. The device keeps a decode row's position: the host is a step behind.
        ("source", "i4"),
        ("start", "i4"),
        ("length", "i4"),
        ("position", "i4"),
        ("samples", "i4"),  # this chunk ends the prompt
        # The same in every step of a request.
        ("shift", "i4"),  # of its rotary positions once all of its images are behind it
        ("limit", "i4"),  # prompt plus output at which it ends
        ("min_length", "i4"),  # prompt plus output before which no stop token is drawn; 0 once that is past
        ("seed", "u4", (2,)),
        ("temperature", "f4"),
        ("top_k", "i4"),  # 0 is off
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("penalised", "i4"),  # its slot's penalty tables are loaded
        ("presence_penalty", "f4"),
        ("frequency_penalty", "f4"),
        ("repetition_penalty", "f4"),
        ("think_limit", "i4"),  # prompt plus output from which open thinking is closed; 0 is no budget
        ("think_tags", "i4", (2,)),  # the tokens that open and close the thinking
        ("starts_thinking", "i4"),  # the prompt leaves it open
        ("logprobs", "i4"),  # it wants those of the tokens drawn
        ("prompt_logprobs", "i4"),  # and of this chunk's
        ("stop", "i4", (STOP_TOKENS,)),  # padded with -1
    ]
)


class Bucket(NamedTuple):
    """The shape of a step, and the key of its programs."""

    tokens: int
    rows: int
    prefill: bool
    width: int  # tokens in a decode row: one, and its drafts
    tree_passes: int = 0  # if the drafts are a tree: the drafter's passes, one for each level

    @property
    def is_tree(self) -> bool:
        return self.tree_passes > 0

    @property
    def passes(self) -> int:
        return self.tree_passes or self.width - 1

    @property
    def words(self) -> int:
        """The size of its packed table."""
        return self.rows * ROW.itemsize // 4 + (5 * self.tokens + 2 * (self.tokens // BLOCK) if self.prefill else 0)

    @property
    def scored_at_once(self) -> int:
        """Prompt tokens whose logits are held together. An engine of few rows is likely to be short of memory."""
        return math.gcd(self.tokens, 256 if self.rows >= 16 else BLOCK)

    @property
    def image_rows(self) -> int:
        """The most that its chunks read. The MTP head reads one token past the end of each."""
        return self.tokens + self.tokens // BLOCK


class StepResult(NamedTuple):
    """What the device tells the host of a row: these fields one after another, as int32s."""

    accepted: Any  # how many of `tokens` are output, or NOT_FINITE
    offered: Any  # the drafts that were verified
    path: Any  # [W]  the node after which each of `tokens` was drawn
    tokens: Any  # [W]
    drafts: Any  # [W - 1]  for the next step, and then -1s
    parents: Any  # [W - 1]  the node that each follows: 0 is the last token output, and i is the i-th draft

    @staticmethod
    def words(width: int) -> int:
        return 4 * width

    @classmethod
    def of(cls, words: Any) -> "StepResult":
        """From a list, or from an array's first axis."""
        width = len(words) // 4
        path, tokens, drafts, parents = 2, 2 + width, 2 + 2 * width, 1 + 3 * width
        return cls(words[0], words[1], words[path:tokens], words[tokens:drafts], words[drafts:parents], words[parents:])


def geometric_sizes(first: int, last: int, growth: int) -> list[int]:
    return [first * growth**i for i in range(last.bit_length()) if first * growth**i < last] + [last]


def make_buckets(shapes: Sequence[tuple[int, ...]], max_tokens: int, growth: int) -> list[Bucket]:
    """Decode buckets, then buckets with prompt chunks, each `growth` times the last. The last holds any step.

    `shapes[n - 1]` is the width of a decode row among n, with a tree's passes. Its length is the most rows in a step.
    """
    changes = [count for count in range(1, len(shapes)) if shapes[count - 1] != shapes[count]]
    rows = sorted({*geometric_sizes(1, len(shapes), growth), *changes})
    decode = [Bucket(round_up(count * shapes[count - 1][0], 8), count, False, *shapes[count - 1]) for count in rows]
    width = shapes[-1][0]
    largest = max(round_up(max_tokens, BLOCK), round_up(len(shapes) * width, BLOCK) + BLOCK)
    mixed = [
        Bucket(n, max(r for r in rows if r * width <= n), True, *shapes[-1])
        for n in geometric_sizes(2 * BLOCK, largest, growth)
    ]
    # Every row is scored and drafted for, live or not. A short or a long prompt that comes nearly alone is spared that.
    few, last = max(r for r in rows if r <= FEW_ROWS), mixed[-1]
    if mixed[0].rows > 2 * FEW_ROWS:
        mixed[0] = mixed[0]._replace(rows=few)
    if last.rows > 4 * FEW_ROWS:
        mixed[-1] = last._replace(rows=few)
    return decode + list(dict.fromkeys([*mixed, last]))


@dataclass
class Table:
    """Views into one int32 array, `words`. Those for prompt tokens are empty in a bucket that has none."""

    bucket: Bucket
    words: np.ndarray
    rows: np.ndarray  # ROW[R]
    tokens: np.ndarray  # i32[T]  prompt tokens, at their places in the buffer. -1 - n is row n of the images'
    following: np.ndarray  # i32[T]  the token after each, where the prompt has one
    owner: np.ndarray  # i32[T / BLOCK]
    snapshot: np.ndarray  # i32[T / BLOCK]
    shift: np.ndarray  # i32[T, 3]  of each prompt token's rotary position
    pages: list[np.ndarray]  # each live row's, uploaded apart since they change at other times
    placeholders: np.ndarray  # i32[T]  the token's id where `following` names an image's row. Not among `words`

    @classmethod
    def empty(cls, bucket: Bucket) -> "Table":
        words = np.zeros(bucket.words, np.int32)
        rows, tokens, following, owner, snapshot, shift = np.split(words, cls.cuts(bucket))
        owner[:] = snapshot[:] = -1
        views = rows.view(ROW), tokens, following, owner, snapshot, shift.reshape(-1, 3)
        return cls(bucket, words, *views, [], np.zeros_like(following))

    @staticmethod
    def cuts(bucket: Bucket) -> list[int]:
        tokens = bucket.tokens if bucket.prefill else 0
        return np.cumsum([bucket.rows * ROW.itemsize // 4, tokens, tokens, *[tokens // BLOCK] * 2]).tolist()
