"""The same tokens as a prompt, as a chain of drafts and as a path through a tree, for `deterministic`'s mixers."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jgdn.common.sizes import BLOCK, MAX_ACCEPTED, round_up
from jgdn.model.batch import ForwardBatch
from jgdn.model.config import SHAPES
from jgdn.model.deterministic import RecurrentDeltaNet
from jgdn.model.mixer import CacheSizes
from jgdn.pallas.delta_state import DeltaWeights
from jgdn.pallas.kernels import REFERENCES
from jgdn.pallas.pages import Pages
from jgdn.pallas.rows import DecodeRows, Row, prefill_rows
from jgdn.pallas.tree import TreeRows, ancestors_from
from jgdn.pallas.weights import FP8
from tests.pallas.conftest import SECOND, TREE, as_second, paths_of


def normal(*shape, dtype=jnp.bfloat16):
    return np.random.default_rng(shape).standard_normal(shape, np.float32).astype(dtype)


def drafts(position, width, is_tree, pending=0):
    """A dead row and a live one; and the tokens of the buffer that are on the live one's longest path."""
    table = np.array([[-1, 0], [7, position], [width, width], [0, pending], [0, 0]], np.int32)
    tree = TreeRows(table[1], ancestors_from(jnp.array([TREE[: width - 1]] * 2))) if is_tree else None
    path = max(paths_of(TREE[: width - 1]), key=len) if is_tree else range(width)
    return DecodeRows(*table, width, tree), width + np.array(path)


def laid_out(x, places, width):
    """A buffer of two rows that has `x` at these places, and other numbers elsewhere."""
    buffer = normal(round_up(2 * width, 8), x.shape[1])
    buffer[places] = x[: len(places)]
    return buffer


class AttentionCase:
    """A prompt's chunk of `length` tokens from `first` on."""

    def __init__(self, first, length, heads=2, kv_heads=1, fp8=False):
        self.first, self.length, self.fp8 = first, length, fp8
        self.q = 2 * normal(round_up(length, BLOCK), heads * 256)
        self.kv = normal(round_up(first + length, BLOCK), 2, kv_heads, 256)
        self.tables = np.tile(np.arange(len(self.kv) // BLOCK, dtype=np.int32)[::-1], (2, 1))

    def pages(self, kv):
        kv = np.concatenate([kv, np.full_like(self.kv[len(kv) :], np.nan)])
        data = as_second(kv.reshape(-1, BLOCK, *kv.shape[1:]).transpose(0, 2, 3, 1, 4)[::-1])
        return Pages(data.astype(FP8).view(np.uint8) if self.fp8 else data, SECOND)

    def as_prompt(self, prefill):
        rows = prefill_rows(len(self.q) // BLOCK, [Row(0, 0, -1, -1), Row(0, self.length, 0, 0, self.first)])[0]
        o = prefill(self.q, self.pages(self.kv[: self.first + self.length]), self.tables, rows, 0 * self.q)
        return np.asarray(o[: self.length], np.float32)

    def as_drafts(self, decode, offset, width, is_tree):
        """The outputs of the tokens from `offset` on, as many as are on the path."""
        root = self.first + offset
        rows, places = drafts(root, width, is_tree)
        kv = np.concatenate([self.kv[:root], normal(width, *self.kv.shape[1:])])
        kv[root + places - width] = self.kv[root:][: len(places)]
        o = decode(laid_out(self.q[offset:], places, width), self.pages(kv), self.tables, rows)
        return np.asarray(o, np.float32)[places]


class DeltaCase:
    """`layer` is `deterministic.delta_rule` without its first argument."""

    def __init__(self, layer, width, key_heads=1, heads=1, tokens=128, log_rate=-4):
        self.config = c = replace(SHAPES["0.8B"], linear_num_key_heads=key_heads, linear_num_value_heads=heads)
        self.layer, self.width = layer, width
        self.inputs = normal(tokens, c.conv_channels + heads * 128), normal(tokens, 2 * heads)
        small = normal(4, c.conv_channels, dtype=np.float32), np.linspace(log_rate, 0, heads, dtype=np.float32)
        self.weights = DeltaWeights(*small, normal(heads, dtype=np.float32), np.ones(128, np.float32))
        empty = RecurrentDeltaNet.empty_cache(c, 2, CacheSizes(1, 1, width, jnp.bfloat16))
        self.empty = jax.tree.map(lambda x: jnp.full_like(x, jnp.nan), empty).replace(layer=SECOND)

    def _batch(self, tokens, rows, chunk=None):
        return ForwardBatch.of(self.config, tokens, rows, chunk, jnp.zeros((2, 2), int))

    def as_prompt(self, first, end, state=None):
        tokens, dead = len(self.inputs[0]), drafts(0, self.width, False)[0].replace(slot=np.full(2, -1, np.int32))
        chunk = prefill_rows(tokens // BLOCK, [Row(0, 0, -1, -1), Row(0, end - first, -(first == 0), 0, first)])[0]
        own = (np.roll(x, -first, axis=0) for x in self.inputs)
        o, state = self.layer(*own, self.weights, state or self.empty, self._batch(tokens, dead, chunk))
        return np.asarray(o[: end - first], np.float32), state

    def as_drafts(self, position, state, is_tree, pending, folds, count=None):
        """One step, in which the longest path is kept."""
        rows, places = drafts(position, self.width, is_tree, pending)
        counts = np.full(2, self.width if count is None else count, np.int32)
        rows = rows.replace(fold=np.full(2, folds, np.int32), count=counts)
        own = [laid_out(x[position:], places, self.width) for x in self.inputs]
        o, state = self.layer(*own, self.weights, state, batch := self._batch(len(own[0]), rows))
        if is_tree:
            path = jnp.array([[-1] * len(places), places - self.width])
            state = RecurrentDeltaNet.keep_path(REFERENCES, jax.tree.map(jnp.asarray, state), batch, path)
        return np.asarray(o, np.float32)[places], state

    def in_steps(self, is_tree):
        """The first 70 tokens as two chunks and three steps that each accept three: (outputs, the folded state)."""
        outputs, state, pending = [], None, 0
        for first, end in (0, 2), (2, 61):
            o, state = self.as_prompt(first, end, state)
            outputs.append(o)
        for position in 61, 64, 67:
            folds = pending > 3 or pending + self.width > MAX_ACCEPTED
            o, state = self.as_drafts(position, state, is_tree, pending, folds)
            outputs, pending = [*outputs, o[:3]], 3 + pending * (not folds)
        return np.concatenate(outputs), self.as_drafts(70, state, is_tree, pending, True, count=0)[1]
