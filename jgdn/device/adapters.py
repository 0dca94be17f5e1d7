"""LoRA adapters on the device: an adapter's factors as its shards hold them, and the programs that put them there."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jax import lax

from jgdn.checkpoint.adapter import Adapter, Factors, Target
from jgdn.device.cache import Cache
from jgdn.model.parameter import COLUMNS, ROWS, KeyPath, Parameter, Params
from jgdn.pallas.weights import Adapted, Updates


def updates_in(params: Params) -> dict[KeyPath, Updates]:
    return {path: w.updates for path, w in flatten_dict(params).items() if isinstance(w, Adapted)}


def with_columns(params: Params, columns: jax.Array) -> Params:
    """The parameters for one step, whose tokens have these `Updates.columns`."""

    def given(w: Any) -> Any:
        return w.replace(updates=w.updates.replace(columns=columns)) if isinstance(w, Adapted) else w

    return jax.tree.map(given, params, is_leaf=lambda w: isinstance(w, Adapted))


def one_of(held: Updates, rank: int) -> Updates:
    """The shapes of one adapter's factors."""
    a, b = held.a.shape, held.b.shape
    return held.replace(
        a=held.a.update(shape=(*a[:-2], len(held.parts) * rank, a[-1])), b=held.b.update(shape=(*b[:-1], rank))
    )


def write(held: Updates, new: Updates, first: jax.Array) -> Updates:
    """Puts one adapter's factors in the columns from `first` on."""
    old_a, new_a = (a.reshape(*a.shape[:-2], len(held.parts), -1, a.shape[-1]) for a in (held.a, new.a))
    a = lax.dynamic_update_slice_in_dim(old_a, new_a, first, old_a.ndim - 2).reshape(held.a.shape)
    return held.replace(a=a, b=lax.dynamic_update_slice_in_dim(held.b, new.b, first, held.b.ndim - 1))


def use(cache: Cache, transfer: jax.Array) -> Cache:
    (slot, first, end), old = transfer, cache.adapter_columns
    column = jnp.arange(old.shape[1])
    return cache.replace(adapter_columns=old.at[slot].set(((first <= column) & (column < end)).astype(old.dtype)))


def arranged(adapter: Adapter, params: Params, rank: int) -> dict[KeyPath, Updates]:
    """What `write` takes for each of the abstract parameters, on the host. It is zeros where the adapter is absent."""
    found = {}
    for path, held in updates_in(params).items():
        found[path] = own = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), one_of(held, rank))
        for target in (target for target in adapter.targets if target.parameter.path == path):
            _fill(own, target, adapter.factors[target.name], held.b.sharding.mesh.size)
    return found


def _fill(own: Updates, target: Target, factors: Factors, devices: int) -> None:
    parameter, rank = target.parameter, factors.a.shape[-2]
    source = np.concatenate([np.full(n, -1) if at is None else np.arange(at, at + n) for at, n in target.runs])
    shards = [source[rows] for rows in _shards(parameter, ROWS, devices)]  # the module's row for each, or -1
    for b, rows in zip(np.split(own.b, len(shards), axis=-2), shards, strict=True):
        b[..., np.flatnonzero(rows >= 0), :rank] = factors.b[..., rows[rows >= 0], :] * target.scale
    columns, starts = np.concatenate(_shards(parameter, COLUMNS, devices)), itertools.accumulate(own.parts, initial=0)
    for a, start in zip(np.split(own.a, len(own.parts), axis=-2), starts, strict=False):
        if shards[0][start] >= 0:
            a[..., :rank, :] = factors.a[..., columns]


def _shards(parameter: Parameter, axis: int, devices: int) -> Sequence[np.ndarray]:
    """The indices along an axis that each device holds, or all of them once if it is not split."""
    if parameter.split != axis:
        return [np.arange(parameter.shape[axis])]
    return [np.concatenate([np.arange(r.start, r.stop) for r in parameter.shard(i, devices)]) for i in range(devices)]
