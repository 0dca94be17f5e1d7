"""Replacing an engine's weights, and lending its device to a trainer. All but `replacement` is for its own thread."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from operator import getitem
from typing import Any

import jax

from jgdn.checkpoint import Checkpoint
from jgdn.checkpoint.replacement import Replacement, replacement
from jgdn.checkpoint.vision import Tower
from jgdn.device.runner import Runner
from jgdn.engine.options import Options
from jgdn.errors import EngineError
from jgdn.pallas.weights import Adapted
from jgdn.schedule.scheduler import Scheduler

ASLEEP = "The engine is asleep. Call wake_up() first."
HALF_UPDATED = "An update of the weights failed part way. Call update_weights again."


class Weights:
    def __init__(self, checkpoint: Checkpoint, options: Options, runner: Runner, scheduler: Scheduler) -> None:
        self._runner, self._scheduler, self._overrides = runner, scheduler, options.hf_overrides
        self._shapes = shapes = runner.shapes
        self._dtypes = replace(checkpoint, tables_on_host=shapes.tables_on_host).dtypes(
            shapes.dtype, options.quantization, shapes.mesh.size, mtp=shapes.drafter.USES_MTP
        )
        self._on_host: Any = None  # the parameters and the tower's, while it is asleep
        self._unfinished: set[Any] = set()  # what an update that failed had yet to replace

    def replacement(self, source: Any, is_part: bool) -> Callable[[], None]:
        """Checks the source, and gives what puts it in place."""
        new = replacement(source, self._shapes.config, self._dtypes, self._shapes.tower, self._overrides, is_part)
        return partial(self._replace, new)

    def forget(self) -> None:
        self._scheduler.forget()
        for transfer in self._scheduler.pool.take_transfers():
            self._runner.transfer(transfer)

    def sleep(self) -> None:
        if self._runner.unavailable_reason == HALF_UPDATED:
            raise EngineError(HALF_UPDATED)
        if self._on_host is None:
            self.forget()
            held = self._runner.params, self._runner.tower
            on_host = jax.tree.map(lambda x: jax.device_put(x, x.sharding.with_memory_kind("pinned_host")), held)
            self._on_host, self._runner.unavailable_reason = jax.block_until_ready(on_host), ASLEEP
            self._runner.empty()

    def wake_up(self) -> None:
        if self._on_host is None:
            return
        runner, (params, tower) = self._runner, self._on_host
        try:
            runner.fill(lambda: _placed(params, self._shapes.params))
            if tower:
                runner.fill_tower(lambda _: _placed(tower, self._shapes.tower))
            jax.block_until_ready((runner.params, runner.tower, runner.draft_weights, runner.cache))
        except jax.errors.JaxRuntimeError as error:
            runner.empty()
            raise EngineError(f"The engine could not take the device back, and is still asleep: {error}") from error
        self._on_host = runner.unavailable_reason = None

    def _replace(self, new: Replacement) -> None:
        """Each old array goes before the new one is made, so no memory is needed beyond the engine's own."""
        runner = self._runner
        paths = {parameter.path for parameter in new.dtypes} | ({"visual"} if new.tower else set())
        if self._on_host is not None:
            raise EngineError(ASLEEP)
        if not self._unfinished <= paths:
            raise EngineError(f"{HALF_UPDATED} The source must have all that that one had, such as an MTP head.")
        self.forget()
        self._unfinished, runner.unavailable_reason = paths, HALF_UPDATED
        for parameter in new.dtypes:
            *parents, name = parameter.path
            node = reduce(getitem, parents, runner.params)
            adapted = node[name].replace(base=None) if isinstance(node[name], Adapted) else None
            node[name] = adapted
            made = new.made(parameter, self._shapes.mesh)
            node[name] = adapted.replace(base=made) if adapted else made
        if new.tower:
            runner.tower = None
            tower = new.tower.load(self._shapes.dtype) if isinstance(new.tower, Tower) else new.tower
            runner.tower = _placed(dict(tower), self._shapes.tower)
        runner.derive_draft_weights()
        jax.block_until_ready((runner.params, runner.tower, runner.draft_weights))
        self._unfinished, runner.unavailable_reason = set(), None


def _placed(arrays: Any, like: Any) -> Any:
    def place(x: Any, like: Any) -> jax.Array:
        return jax.device_put(x if x.dtype == like.dtype else x.astype(like.dtype), like.sharding, may_alias=False)

    return jax.tree.map(place, arrays, like)
