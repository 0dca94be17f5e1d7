"""Acts on a real engine between two of its steps, so that a seed fixes the whole schedule."""

import contextlib
import threading
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jgdn.device.cache import Cache
from jgdn.engine.prompts import build
from jgdn.model.config import ATTENTION


def on_its_thread(engine, action):
    done, result = threading.Event(), []

    def run():
        try:
            result.append(action())
        finally:
            done.set()

    engine._loop.call(run)
    assert done.wait(120)
    return result[0]


@contextlib.contextmanager
def before_each_plan(engine, action):
    scheduler = engine._loop.scheduler
    plan, chunk = scheduler.plan, scheduler.max_prompt_tokens

    def restore():
        del scheduler.plan
        scheduler.max_prompt_tokens = chunk

    scheduler.plan = lambda: (action(scheduler), plan())[1]
    try:
        yield
    finally:
        on_its_thread(engine, restore)  # so that no action is still running when the test goes on


def _poison(cache, slots, pages):
    def each(tree, free, axis):
        def spoil(x):
            bad = jnp.nan if jnp.issubdtype(x.dtype, jnp.floating) else 2**30
            return jnp.where(free.reshape(-1, *[1] * (x.ndim - 1 - axis)), bad, x).astype(x.dtype)

        return jax.tree.map(spoil, tree)

    by_slot = cache.layers | {ATTENTION: cache.pages.with_pools(*[None] * len(cache.pages.pools))}
    layers = each(by_slot, slots, 1)
    layers[ATTENTION] = layers[ATTENTION].with_pools(*each(cache.pages.pools, pages, 1))
    progress, penalties, history = each((cache.progress, cache.penalties, cache.history), slots, 0)
    return Cache(layers, progress, penalties, history=history)


def poisoner(engine):
    """What fills every free slot and page with NaN and wild integers. Compiled here; call it on the engine's thread."""
    runner, pool, sizes = engine._loop.runner, engine._loop.scheduler.pool, engine._memory

    def free():
        return np.isin(np.arange(sizes.slots), pool.free_slots), np.isin(np.arange(sizes.pages), pool.free_pages)

    def shapes():
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), runner.cache)

    cache = on_its_thread(engine, shapes)
    shardings = jax.tree.map(lambda x: x.sharding, cache)
    compiled = jax.jit(_poison, out_shardings=shardings).lower(cache, *free()).compile()

    def poison():
        for transfer in pool.take_transfers():  # they may read what has been freed since
            runner.transfer(transfer)
        runner.cache = compiled(runner.cache, *free())

    return poison


def forget_prefixes(engine):
    on_its_thread(engine, engine._loop.scheduler.cache.clear)


def assert_all_memory_is_back(engine):
    forget_prefixes(engine)
    pool = engine._loop.scheduler.pool
    assert sorted(pool.free_slots) == list(range(engine._memory.slots))
    assert sorted(pool.free_pages) == list(range(engine._memory.pages))
    assert pool.pages_in_use == 0


class Reply:
    """A sink that keeps what it is sent."""

    def __init__(self):
        self.updates, self.ended = [], threading.Event()

    def __call__(self, update):
        assert not self.ended.is_set()
        self.updates.append(update)
        if update.finish_reason or update.error:
            self.ended.set()

    @property
    def tokens(self):
        return [token for update in self.updates for token in update.tokens]

    @property
    def ids(self):
        return [token.id for token in self.tokens]

    @property
    def runs(self):
        """How many tokens each step after the prompt gave."""
        return [len(update.tokens) for update in self.updates[1:]]

    def wait(self):
        assert self.ended.wait(300)
        return self


def enqueue(engine, prompt, sink, constraint=None, **sampling):
    return engine.client.enqueue(build(engine.builder, prompt, sampling), sink, constraint)


def submit(engine, prompt, constraint=None, **sampling):
    reply = Reply()
    reply.cancel = partial(engine._loop.cancel, enqueue(engine, prompt, reply, constraint, **sampling))
    return reply


def prompt_of(length, seed=0):
    return np.random.default_rng([seed, length]).integers(256, size=length).tolist()
