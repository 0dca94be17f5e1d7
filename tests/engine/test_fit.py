"""The defaults that the published shapes get on cards of each size. No weights are made."""

import ast
import re
from dataclasses import replace

import jax.numpy as jnp
import pytest

from jgdn import EngineError
from jgdn.checkpoint import Checkpoint
from jgdn.checkpoint.vision import Tower
from jgdn.common import machine
from jgdn.device.mtp_drafter import MTPDrafter
from jgdn.device.platform import Platform
from jgdn.engine import plan
from jgdn.engine.drafts import decode_bucket, describe_drafts
from jgdn.engine.fit import MemoryPlanner
from jgdn.engine.options import Options
from jgdn.engine.vision import plan_with_tower
from jgdn.model.config import SHAPES
from jgdn.model.parameter import is_on_host
from jgdn.model.sharding import make_mesh
from jgdn.model.vision_config import VisionConfig


def fit(shape, gib, stored=None, card="H100", **options):
    chosen = Options(**options)
    total, mesh = int(gib * chosen.gpu_memory_utilization * 2**30), make_mesh(chosen.tensor_parallel_size)
    checkpoint = Checkpoint(SHAPES[shape], quantized=stored)
    return MemoryPlanner(checkpoint, chosen, mesh, jnp.bfloat16, total, device_kind=card, on_kernels=True).fit()


def plan_int4_with_images(monkeypatch, shape, gib, **options):
    monkeypatch.setattr(Platform, "available", lambda *_: (int(0.9 * gib * 2**30), True))
    card = {"cpu": False, "device_kind": "RTX 4090", "on_kernels": True}
    monkeypatch.setattr(plan, "MemoryPlanner", lambda *arguments: replace(MemoryPlanner(*arguments), **card))
    checkpoint, tower = Checkpoint(SHAPES[shape]), Tower(replace(SHAPES[shape], vision=VisionConfig()))
    chosen = Options(load_format="dummy", quantization="int4", dtype="bfloat16", **options)
    return plan_with_tower(checkpoint, tower, chosen, MTPDrafter())


@pytest.mark.parametrize("shape", ["27B", "35B-A3B"])
@pytest.mark.parametrize("gib", [23.5, 23.93, 23.96])  # the driver keeps some of the card
def test_24_gib_hold_a_long_prompt_and_its_reply_with_images_too(monkeypatch, shape, gib):
    planned = plan_int4_with_images(monkeypatch, shape, gib)
    assert planned.sizes.max_model_len >= 32_768 + 50 and planned.shapes.width > 2 and planned.shapes.image_sizes


@pytest.mark.parametrize(("shape", "quantization"), [("9B", None), ("27B", "int4"), ("35B-A3B", "int4")])
def test_24_gib_hold_a_long_context_with_speculation(shape, quantization):
    layout = fit(shape, 24, quantization=quantization)
    assert layout.sizes.max_model_len >= 32_768 and layout.buckets[0].width > 2 and layout.sizes.rows < 32


def decode_buckets(*arguments, **options):
    return {bucket.rows: bucket for bucket in fit(*arguments, **options).buckets if not bucket.prefill}


def test_few_requests_get_a_tree_and_many_a_short_chain():
    dense = decode_buckets("27B", 140, "fp8", "NVIDIA H200")
    assert (dense[1].width, dense[1].is_tree, dense[8].is_tree, max(dense)) == (20, True, False, 128)
    widths = [bucket.width for bucket in dense.values()]
    assert widths == sorted(widths, reverse=True) and (dense[32].width, dense[128].width) == (4, 3)
    assert decode_buckets("35B-A3B", 79, "fp8")[1][3:] == (4, 0)  # each draft brings its own experts


def test_a_number_of_drafts_is_a_chain_at_every_load_and_a_table_leaves_other_loads_to_the_engine():
    assert {bucket[3:] for bucket in fit("27B", 79, "fp8", num_speculative_tokens=5).buckets} == {(6, 0)}
    by_load = decode_buckets("27B", 79, "fp8", num_speculative_tokens_per_batch_size=[[2, 2, 7], [33, 64, 0]])
    assert by_load[1].is_tree and by_load[2][3:] == (8, 0) and by_load[64].width == 1


def test_the_log_names_the_drafts_in_the_order_of_their_loads():
    buckets = [decode_bucket(*each) for each in [(1, 20, 7), (2, 7), (4, 7), (8, 9), (16, 7)]]
    assert describe_drafts(buckets) == "a tree of 19 up to 1 running, 6 up to 4, 8 up to 8, 6 up to 16"
    assert describe_drafts(buckets[1:3]) == "6"


def test_a_large_card_keeps_the_full_defaults_and_what_was_asked_for_stands():
    assert fit("27B", 79).buckets[-1][:2] == (2048, 32)
    sizes = fit("27B", 79, "fp8").sizes  # more requests only while the whole context fits
    assert (sizes.rows, sizes.max_model_len) == (64, 262_144)
    asked = fit("27B", 24, quantization="int4", max_num_seqs=16, max_num_batched_tokens=1024)
    assert asked.buckets[-1][:2] == (1024, 16) and asked.sizes.max_model_len < 32_768
    assert fit("27B", 24, quantization="int4", max_model_len=4096).sizes.rows > 4


def test_experts_get_larger_steps_only_where_that_costs_no_context():
    assert fit("35B-A3B", 79, "fp8").buckets[-1][:2] == (4096, 128)
    assert fit("35B-A3B", 31.4, quantization="int4").buckets[-1][:2] == (2048, 32)
    assert fit("35B-A3B", 79, "fp8", max_num_seqs=32, max_num_batched_tokens=512).buckets[-1].tokens == 512


def test_an_fp8_cache_holds_twice_the_tokens():
    wide, narrow = (fit("27B", 79, "fp8", kv_cache_dtype=kind, max_num_seqs=32).sizes.pages for kind in ("auto", "fp8"))
    assert narrow // 2 == wide


@pytest.mark.parametrize(
    ("gib", "stored", "options", "among"),
    [
        (24, "fp8", {}, {"quantization": "int4"}),
        (48, None, {}, {"quantization": "fp8"}),
        (24, "int4", {"max_num_seqs": 32}, {"max_num_seqs": None}),
        (24, "int4", {"max_model_len": 60_000}, {"kv_cache_dtype": "fp8"}),
        (20, None, {"max_num_seqs": 32}, {"tensor_parallel_size": 8}),
    ],
)
def test_every_change_that_an_error_offers_works(gib, stored, options, among):
    with pytest.raises(EngineError, match=r"GiB|tokens") as caught:
        fit("27B", gib, stored, **options)
    offers = str(caught.value).partition("It fits with: ")[2].removesuffix(".").split("; or ")
    changes = [
        {name: ast.literal_eval(value) for name, value in re.findall(r"(\w+)=([^,]+)", offer)} for offer in offers
    ]
    gains_context = stored == "int4" and "max_model_len" in options  # from rounding its embedding and head
    assert among in changes and ({"quantization": stored} in changes) == gains_context
    for change in changes:
        assert fit("27B", gib, stored, **options | change).sizes.max_model_len >= 4096


@pytest.mark.parametrize(
    ("gib", "asked", "tokens"),
    [(79, None, 16_384), (23, None, 4096), (21.9, None, 2048), (23, {"max_pixels": 2**24}, 16_384)],
)
def test_images_get_smaller_only_where_memory_is_short_and_no_size_was_asked_for(
    monkeypatch, caplog, gib, asked, tokens
):
    planned = plan_int4_with_images(monkeypatch, "27B", gib, mm_processor_kwargs=asked)
    assert planned.shapes.config.vision.max_pixels == tokens * 32**2
    assert ("scaled down" in caplog.text) == (tokens < 16_384)


def test_the_kv_cache_takes_the_bytes_that_are_asked_for():
    sizes = fit("27B", 80, quantization="fp8", kv_cache_memory_bytes=4 << 30).sizes
    assert 0 <= (4 << 30) - sizes.pages * sizes.page_size < sizes.page_size
    assert (sizes.rows, sizes.max_model_len) == (32, sizes.pages * 64)
    with pytest.raises(EngineError, match=r"does not fit.*kv_cache_memory_bytes=None"):
        fit("27B", 80, quantization="fp8", kv_cache_memory_bytes=70 << 30)
    with pytest.raises(EngineError, match="kv_cache_memory_bytes is 20, but one KV page takes"):
        fit("27B", 80, quantization="fp8", kv_cache_memory_bytes=20)


@pytest.mark.slow
@pytest.mark.parametrize(("gib", "host_gib", "on_host"), [(79, 100, False), (31.4, 100, True), (31.4, 20, None)])
def test_the_ngram_table_goes_to_the_host_only_if_it_must_and_can(monkeypatch, gib, host_gib, on_host):
    monkeypatch.setattr(machine, "available_host_memory", lambda: host_gib * 2**30)
    if on_host is None:
        monkeypatch.setattr(MemoryPlanner, "_remedies", lambda _: [])  # which are slow to try
        with pytest.raises(EngineError, match="does not fit"):
            fit("Qwen4-35B-A3B", gib, quantization="int4")
        return
    layout = fit("Qwen4-35B-A3B", gib, quantization="int4")
    assert is_on_host(layout.params["layers_1"]["ngrams"]["table_0"].w) == on_host
    assert (layout.sizes.weights < 21e9) == on_host and layout.sizes.max_model_len > 32_768
    assert not any(bucket.is_tree for bucket in layout.buckets)
