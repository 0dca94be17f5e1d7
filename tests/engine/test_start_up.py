"""Choosing kernels, dividing memory, and keeping compiled programs."""

import logging
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.compilation_cache import compilation_cache

from jgdn.device import memory
from jgdn.device.cache import empty_cache
from jgdn.device.compiler import Compiler
from jgdn.device.table import ladder
from jgdn.engine.options import Options
from jgdn.errors import EngineError
from jgdn.model.config import SHAPES
from jgdn.model.sharding import make_mesh
from jgdn.pallas import backend
from jgdn.pallas.sizes import BLOCK
from scripts.bench.floors import state_bytes
from tests.engine.conftest import start

HOPPER = SimpleNamespace(platform="gpu", compute_capability="9.0", device_kind="H100")


def choose(choice, outcomes, device=HOPPER, dtype=jnp.bfloat16):
    """With the start-up checks' results given: there is no GPU to run them on."""
    return backend.choose(choice, SHAPES["27B"], device, dtype, lambda op, check: outcomes.get(op, lambda: 1e-3))


@pytest.fixture
def new_jax(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))


@pytest.mark.parametrize("outcome", [lambda: 0.1, lambda: float("nan"), lambda: 1 / 0])
def test_a_kernel_that_fails_gives_way_with_one_warning_unless_it_was_asked_for(new_jax, caplog, outcome):
    assert choose("pallas", {}).backend == "pallas"
    with caplog.at_level(logging.WARNING):
        kernels = choose("auto", {"delta_chunk": outcome})
    assert (kernels.backend, kernels.fallen_back) == ("pallas+xla", ["delta_chunk"])
    assert len(caplog.records) == 1 and "delta_chunk" in caplog.text
    assert {"linear", "swiglu", "add_norm"} < set(choose("auto", {"swiglu": outcome}).fallen_back)
    with pytest.raises(EngineError, match="delta_chunk"):
        choose("pallas", {"delta_chunk": outcome})


def test_older_cards_and_float32_run_on_xla_and_say_why(new_jax, caplog):
    ampere = SimpleNamespace(platform="gpu", compute_capability="8.0", device_kind="A100")
    assert choose("auto", {}, ampere).backend == choose("auto", {}, dtype=jnp.float32).backend == "xla"
    assert "this is A100" in caplog.text and "not float32" in caplog.text


def test_a_request_holds_little_more_than_one_state():
    config = SHAPES["27B"]
    cache = jax.eval_shape(lambda: empty_cache(config, 1, 0, 9, jnp.bfloat16))
    assert memory.bytes_on_device(cache) <= 1.15 * state_bytes(config)


def test_memory_is_divided_within_its_budget_and_gives_the_longest_context_that_fits():
    def divide(total, **options):
        buckets = ladder(32, 2048, 9, 2)
        return memory.divide(SHAPES["27B"], Options(**options), buckets, 9, jnp.bfloat16, 29 << 30, total << 30, False)

    for total in (40, 50, 71):
        sizes = divide(total)
        used = sizes.weights + sizes.workspace + sizes.slots * sizes.slot_size + sizes.pages * sizes.page_size
        assert 0 <= (total << 30) - used < sizes.page_size
        assert sizes.max_model_len == min(sizes.pages * BLOCK, 262_144)
    assert divide(71).max_model_len == 262_144 > divide(50).max_model_len
    assert divide(71, enable_prefix_caching=False).slots == 32 < divide(71).slots


@pytest.mark.parametrize("width", [1, 2, 9, 16])
@pytest.mark.parametrize(("rows_", "tokens"), [(1, 1), (3, 100), (32, 2048), (256, 512)])
def test_the_last_bucket_holds_every_row_and_a_chunk(width, rows_, tokens):
    buckets = ladder(rows_, tokens, width, 2)
    assert all(b.rows * width <= b.tokens and b.tokens % (BLOCK if b.prefill else 8) == 0 for b in buckets)
    assert buckets[-1].rows == rows_ and buckets[-1].tokens >= max(tokens, rows_ * width + BLOCK)


def test_the_cache_is_updated_in_place(crowded):
    runner = crowded._loop.runner
    for key, program in runner._programs.items():
        if key[0] in ("forward", "finish"):
            donated = memory.bytes_on_device([program.arguments[index] for index in program.donated])
            assert runner.program(*key).memory_analysis().alias_size_in_bytes >= donated


@pytest.fixture
def no_jax_cache():
    """On a CPU, an executable that came from JAX's own cache cannot be stored again."""
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    yield
    jax.config.update("jax_enable_compilation_cache", True)
    compilation_cache.reset_cache()


def test_a_stored_program_is_not_traced_again_unless_it_changed_or_is_damaged(tmp_path, no_jax_cache):
    traced = []

    def run(identity, size):
        def double(x):
            traced.append(identity)
            return 2 * x

        compiler = Compiler(make_mesh(1), exact=True, store=tmp_path)
        assert compiler.start(identity, double, jnp.ones(size)).result()(jnp.ones(size)).tolist() == [2] * size
        return len(traced)

    assert [run("a", 3), run("a", 3), run("a", 4), run("b", 3)] == [1, 1, 2, 3]
    for file in tmp_path.iterdir():
        file.write_bytes(file.read_bytes()[:50])
    assert [run("a", 3), run("a", 3)] == [4, 4]


@pytest.mark.parametrize("model", ["one KV head", "two"])
def test_no_program_copies_the_pages(tiny, model):
    with start(tiny if model == "two" else "demo", max_num_seqs=1, num_gpu_blocks_override=4096) as engine:
        runner, bucket = engine._loop.runner, engine._loop.scheduler.buckets[-1]
        for program in [runner.compile(name, bucket) for name in ("forward", "finish")]:
            assert program.result().memory_analysis().temp_size_in_bytes < runner.cache.carry.mtp.nbytes / 4
