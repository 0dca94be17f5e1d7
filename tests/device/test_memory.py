"""Dividing memory, the buckets, and that no program copies a pool."""

from dataclasses import replace

import jax.numpy as jnp
import pytest

from jgdn.checkpoint import open_checkpoint
from jgdn.common.sizes import BLOCK
from jgdn.common.table import Bucket, make_buckets
from jgdn.device import memory
from jgdn.model.config import DELTA, SHAPES, Indexer, NGrams
from jgdn.model.ngrams import NGRAMS
from jgdn.model.parameter import bytes_on_device
from jgdn.pallas.kernels import Kernels
from scripts.bench.floors import state_bytes
from tests.checkpoints import TWO_LAYERS, write_checkpoint
from tests.device.shapes import abstract_programs


def divide(total, **options):
    return memory.divide(
        SHAPES["27B"], make_buckets([(9,)] * 32, 2048, 2), jnp.bfloat16, 29 << 30, total << 30, **options
    )


def test_a_request_holds_one_state_and_sixteen_pending_tokens_and_a_cached_prefix_only_the_state():
    sizes, one = divide(71), state_bytes(SHAPES["27B"])
    assert sizes.slot_size <= 1.2 * one
    assert one <= sizes.state_pages * sizes.page_size <= 1.02 * one


def test_memory_is_divided_within_its_budget_and_gives_the_longest_context_that_fits():
    for total in (42, 50, 71):
        sizes = divide(total)
        used = sizes.weights + sizes.workspace + sizes.slots * sizes.slot_size + sizes.pages * sizes.page_size
        assert 0 <= (total << 30) - used < sizes.page_size
        assert sizes.max_model_len == min(sizes.pages * BLOCK, 262_144)
    assert divide(71).max_model_len == 262_144 > divide(50).max_model_len
    assert divide(71, prefix_caching=False).slots == 32 < divide(71).slots


@pytest.mark.parametrize("width", [1, 2, 9, 16])
@pytest.mark.parametrize(("rows", "tokens"), [(1, 1), (3, 100), (32, 2048), (256, 512)])
def test_the_last_bucket_holds_every_row_and_a_chunk(width, rows, tokens):
    buckets = make_buckets([(width,)] * rows, tokens, 2)
    assert all(b.rows * width <= b.tokens and b.tokens % (BLOCK if b.prefill else 8) == 0 for b in buckets)
    assert buckets[-1].rows == rows and buckets[-1].tokens >= max(tokens, rows * width + BLOCK)


@pytest.mark.parametrize("width", [1, 2, 9])
@pytest.mark.parametrize("tokens", [128, 2048])
def test_a_short_or_a_long_prompt_alone_does_not_pay_for_many_rows(width, tokens):
    buckets = make_buckets([(width,)] * 128, 2048, 2)
    assert next(bucket for bucket in buckets if bucket.prefill and bucket.tokens >= tokens)[:2] == (tokens, 8)


def test_the_first_bucket_for_any_number_of_rows_has_their_width():
    widths = [9] * 3 + [4] * 9 + [1] * 20
    buckets = [bucket for bucket in make_buckets([(width,) for width in widths], 2048, 2) if not bucket.prefill]
    assert [next(b.width for b in buckets if b.rows >= rows) for rows in range(1, 33)] == widths


@pytest.mark.parametrize("model", ["one KV head", "two"])
def test_the_cache_is_updated_in_place_and_no_program_copies_a_pool(tmp_path, model):
    config, bucket = (
        open_checkpoint(write_checkpoint(tmp_path) if model == "two" else "demo").config,
        Bucket(128, 1, True, 9),
    )
    sizes = {"slots": 4096 if model == "two" else 2048, "pages": 2048, "prefix_caching": True, "offloading": True}
    programs = abstract_programs(config, [bucket], dtype=jnp.float32, **sizes)
    cache = programs["forward", bucket].arguments[2]
    state = cache.layers[DELTA]
    least = min(map(bytes_on_device, (cache.pages, state.recurrent, state.update, state.window)))
    for program in programs.values():
        if program.donated or program.key == ("read_pages",):
            used = program.trace(Kernels()).lower().compile().memory_analysis()
            assert used.alias_size_in_bytes >= bytes_on_device([program.arguments[i] for i in program.donated])
            assert used.temp_size_in_bytes < least / 4, program.key


@pytest.mark.slow
def test_qwen4s_index_and_rings_are_updated_in_place_too(tmp_path):
    ngrams, bucket = NGrams.of([1], rows=100, heads=4, embed_dim=32, end_token=0), Bucket(128, 1, True, 4)
    config = open_checkpoint(write_checkpoint(tmp_path, **TWO_LAYERS)).config
    config = replace(config, architecture="qwen4", hc_count=4, hc_lowrank=8, indexer=Indexer(2, 16, 24), ngrams=ngrams)
    programs = abstract_programs(config, [bucket], dtype=jnp.float32, slots=2**17, pages=2**16)
    cache = programs["forward", bucket].arguments[2]
    least = min(map(bytes_on_device, (cache.pages.index, cache.pages.recent, cache.layers[NGRAMS].tokens)))
    used = programs["forward", bucket].trace(Kernels()).lower().compile().memory_analysis()
    assert used.temp_size_in_bytes < least / 2
