"""A prompt's images: how the prefix cache knows them, and how their rows reach each step. No jax here."""

import hashlib
import math
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jgdn.common.sizes import BLOCK
from jgdn.common.table import VIDEO_MARK, Table
from jgdn.common.transfers import EncodeImage, PlaceImage, Transfer
from jgdn.model.image_positions import shift_after, shifts_within
from jgdn.schedule.stats import Stats

# A prefix may end after an image's first few keys. With this, nobody can search for another image that shares them.
_SECRET = secrets.token_bytes(16)


@dataclass(frozen=True, eq=False)
class Image:
    """A still image, or the frames of a video that the tower reads together: decoded and resized."""

    patches: np.ndarray = field(repr=False)  # u8[N, frames × y, x, 3], in the tower's order
    rows: int  # of tokens
    columns: int
    merge: int  # patches along a token's side
    digest: bytes  # of its pixels and its shape

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    def transfer(self, first: int = 0, last: int | None = None) -> EncodeImage:
        return EncodeImage(self.patches, (self.rows * self.merge, self.columns * self.merge), first, last)

    @cached_property
    def keys(self) -> np.ndarray:
        """i32[tokens], all negative and so unlike any token's id."""
        return np.frombuffer(hashlib.shake_256(_SECRET + self.digest).digest(4 * self.tokens), np.int32) | -(2**31)


class PromptImages:
    """Each image with the index of its first token, in order."""

    def __init__(self, placed: Sequence[tuple[int, Image]] = ()) -> None:
        self.placed = tuple(placed)
        self.final_shift = sum(shift_after(image.rows, image.columns) for _, image in placed)

    def __len__(self) -> int:
        return len(self.placed)

    def keyed(self, tokens: np.ndarray) -> np.ndarray:
        """All placeholders have one id, so they are replaced by what depends on the pixels."""
        keys = tokens.copy() if self.placed else tokens
        for first, image in self.placed:
            keys[first : first + image.tokens] = image.keys
        return keys

    def ends_in(self, low: int, high: int) -> bool:
        """Whether `high` tokens hold the whole of an image that `low` tokens do not."""
        return any(low < first + image.tokens <= high for first, image in self.placed)

    def overlapping(self, begin: int, end: int) -> Iterator[tuple[int, Image, int, int]]:
        """The images with tokens from `begin` to `end`, and the range of those tokens."""
        for first, image in self.placed:
            if (low := max(first, begin)) < (high := min(first + image.tokens, end)):
                yield first, image, low, high

    def shifts(self, begin: int, end: int) -> np.ndarray:
        """i32[end - begin, 3]"""
        shifts = np.zeros((end - begin, 3), np.int32)
        for first, image in self.placed:
            if first + image.tokens < end:
                shifts[max(first + image.tokens - begin, 0) :] += shift_after(image.rows, image.columns)
        for first, image, low, high in self.overlapping(begin, end):
            shifts[low - begin : high - begin] += shifts_within(image.rows, image.columns)[low - first : high - first]
        return shifts


NO_IMAGES = PromptImages()


class TowerCost(NamedTuple):
    depth: int = 1  # blocks
    block_steps: Callable[[int], float] = lambda tokens: 0  # a block's time for so many tokens, in full prefill steps
    marked_token: int | None = None  # the video placeholder, if the model wants `VIDEO_MARK`


class ImageFeed:
    """Has the tower encode each image just before a step reads it.

    The device keeps the tower's last output. Prefill goes in order, so the image that a step leaves half done is the
    last that it encoded. If another has come between, as after a preemption, it is encoded again.
    """

    def __init__(self, stats: Stats, cost: TowerCost) -> None:
        self._stats, self.cost = stats, cost
        self._encoded: tuple[bytes, str | None] | None = None
        self._begun: dict[tuple[bytes, str | None], int] = {}  # the blocks done, of at most one image
        self.begin_step(hurry=False)

    def begin_step(self, *, hurry: bool) -> None:
        """With `hurry`, streams wait for this step, so the tower gets only about a full step's time before it."""
        self._time, self._planned, self._is_idle = 1 if hurry else math.inf, self._encoded, True

    def reach(
        self, images: PromptImages, cache_salt: str | None, position: int, length: int
    ) -> tuple[int, list[Transfer]]:
        """How much of a chunk the tower has time for. If none, also the transfer that runs part of its image."""
        is_first = True
        for first, image, _, _ in images.overlapping(position, position + length + 1):
            if (identity := (image.digest, cache_salt)) == self._planned:
                continue
            done, each = self._begun.get(identity, 0) if self._is_idle else 0, self.cost.block_steps(image.tokens)
            blocks, before = self.cost.depth - done, max(first - 1 - position, 0)
            # An idle tower always runs a block. Images that the chunk's first token and the next hold cannot be parted.
            if blocks * each > self._time and not (self._is_idle and blocks == 1) and (before or is_first):
                parts: list[Transfer] = []
                if self._is_idle and not before:
                    self._begun = {identity: done + max(1, int(self._time / each))}
                    parts.append(image.transfer(done, self._begun[identity]))
                self._time, self._is_idle = 0, False
                return before, parts
            self._time, self._planned, self._is_idle, is_first = self._time - blocks * each, identity, False, False
        return length, []

    def write(
        self, table: Table, images: PromptImages, cache_salt: str | None, start: int, position: int, length: int
    ) -> list[Transfer]:
        """Points a chunk's placeholders at their rows, and gives the transfers that fill those."""
        table.shift[start : start + length] = images.shifts(position, position + length)
        # The chunk and the token after it, which the MTP head reads. Each earlier chunk has taken one such row more.
        first_row, transfers = start + start // BLOCK, list[Transfer]()
        ids = np.append(table.tokens[start : start + length], table.following[start + length - 1])
        table.placeholders[start : start + length] = ids[1:]
        for first, image, low, high in images.overlapping(position, position + length + 1):
            if self._encoded != (image.digest, cache_salt):
                self._encoded = image.digest, cache_salt
                self._stats.images_encoded += 1
                transfers.append(image.transfer(self._begun.get(self._encoded, 0)))
                self._begun = {}
            target = first_row + low - position
            transfers.append(PlaceImage(low - first, target, high - low))
            mark = VIDEO_MARK if ids[low - position] == self.cost.marked_token else 0
            ids[low - position : high - position] = -1 - mark - np.arange(target, target + high - low)
        table.tokens[start : start + length], table.following[start : start + length] = ids[:-1], ids[1:]
        return transfers
