"""The benchmarks run to the end on a tiny shape, and the forced acceptance is what it says."""

import json
import os
import sys
from dataclasses import replace

import pytest

from jgdn.checkpoint.settings import read_config
from jgdn.common.table import make_buckets
from jgdn.model.config import SHAPES, interleave_layers
from scripts.bench import decode, forced, table
from scripts.bench.__main__ import SUBCOMMANDS
from scripts.bench.__main__ import main as bench
from scripts.bench.configs import published_config
from tests.checkpoints import TWO_LAYERS, write_checkpoint
from tests.compiling import optimised

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shape(tmp_path_factory):
    return str(write_checkpoint(tmp_path_factory.mktemp("shape"), max_position_embeddings=8192, **TWO_LAYERS))


def test_decode_times_steps_and_prefill_above_their_floors(shape, capsys):
    flags = "--kernels xla --num-speculative-tokens 2 --batch 2 --context 64 --prefill 64"
    rows = bench(["decode", "--shape", shape, *flags.split(), "--sampling", '{"logprobs": 1}'])
    assert all(row["jgdn, ms"][0] > row["Floor"][0] > 0 for row in rows)
    header, _, steps, sampled, prefill = capsys.readouterr().out.strip().splitlines()
    assert 'with {"logprobs": 1}' in sampled
    assert header == "| Work | jgdn, ms | Floor |" and "γ=2: 2 requests" in steps and "prefill: 64 tokens" in prefill


@pytest.mark.parametrize(("flags", "count"), [([], 10), (["--small-cards"], 10)])
def test_each_case_of_the_table_is_a_valid_command(monkeypatch, flags, count):
    monkeypatch.setattr(table, "in_subprocess", lambda *arguments: bench(arguments))
    monkeypatch.setattr(table, "startup_times", lambda *_: [])
    monkeypatch.setattr(decode, "run", lambda args: [{"case": [args.shape, args.quantization, *args.batch]}])
    rows = bench(["table", *flags])
    assert len(rows) == count and rows[0]["case"] == (["27B", "int4", 1, 8] if flags else ["27B", "fp8", 1, 32, 128])


def test_timed_work_keeps_the_steps_that_a_whole_engine_would_take():
    kept = decode.timed_buckets(make_buckets([(9,)] * 32, 2048, 2), [5], [512, 2048 + 129])
    assert [bucket.rows for bucket in kept if not bucket.prefill] == [1, 8, 32]
    assert [bucket.tokens for bucket in kept if bucket.prefill] == [128, 256, 512, 2048]


@pytest.mark.skipif("JGDN_TEST_VLLM" not in os.environ, reason="JGDN_TEST_VLLM must name a Python that has vLLM")
def test_vllm_fills_its_columns_and_says_where_it_has_no_room(tmp_path):
    small = {"layer_types": interleave_layers(2, 2), "vocab_size": 4096, "hidden_size": 256, "intermediate_size": 256}
    (tmp_path / "config.json").write_text(json.dumps(published_config(replace(SHAPES["0.8B"], **small))))
    options = {"enforce_eager": True, "max_num_batched_tokens": 512, "num_gpu_blocks_override": 14}
    flags = f"--shape {tmp_path} --kernels xla --num-speculative-tokens 3 --batch 1 4 --context 64 --prefill 64"
    rows = bench(
        ["decode", *flags.split(), "--vllm", os.environ["JGDN_TEST_VLLM"], "--vllm-options", json.dumps(options)]
    )
    assert rows[0]["vLLM, ms"][1] == "no room"
    assert all(row["vLLM / jgdn"][0] == pytest.approx(row["vLLM, ms"][0] / row["jgdn, ms"][0]) for row in rows)


@pytest.mark.parametrize("name", SHAPES)
def test_vllm_is_given_the_shape_that_jgdn_runs(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(published_config(SHAPES[name], fp8=True)))
    assert read_config(tmp_path) == SHAPES[name]


@pytest.mark.parametrize("python", ["nowhere/python", "true", sys.executable])
def test_a_python_without_vllm_is_refused_before_anything_is_timed(python):
    with pytest.raises(SystemExit, match="is not a Python that has vLLM"):
        bench(["decode", "--vllm", python])


def test_starts_are_timed_apart_from_the_users_stored_programs(shape, tmp_path, monkeypatch):
    for name in ("XDG_CACHE_HOME", "JAX_COMPILATION_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    flags = "--kernels xla --max-num-seqs 1 --max-num-batched-tokens 64 --num-speculative-tokens 0"
    cold, warm = (row["Ready after, s"] for row in table.startup_times("--shape", shape, *flags.split()))
    assert min(cold, warm) > 0 and not list(tmp_path.iterdir())


def test_engine_measures_each_part(shape, tmp_path):
    flags = "--only http prefix scaling sweep chats --users 2 --rate 8 --seconds 1"
    flags += " --prompt-tokens 32 --max-tokens 16 --kernels xla"
    flags += f" --max-num-seqs 4 --max-num-batched-tokens 128 --no-warmup --plot {tmp_path}/plot.png"
    _, http, prefix, *scaling, sweep, chats, _ = bench(["engine", "--shape", shape, *flags.split()])
    assert http["Tokens a step"] > 2 and prefix["Ratio"] > 0 and len(scaling) == 6
    assert sweep["done"] == 8 and chats["prompts reused"] > 0.7
    assert (tmp_path / "plot.png").stat().st_size


def test_forced_acceptance_has_its_stated_rate(shape):
    with optimised(), forced.ForcedEngine(shape, max_num_seqs=1, max_num_batched_tokens=128, warmup=False) as engine:
        completion = engine.generate(
            [1], max_tokens=4000, temperature=0, seed=0, ignore_eos=True, skip_special_tokens=False
        )
    assert completion.tokens_per_step == pytest.approx(forced.tokens_per_step(8), rel=0.07)
    assert completion.text.split() == [str(token) for token in completion.token_ids]


@pytest.mark.parametrize("name", SUBCOMMANDS)
def test_each_subcommand_has_its_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        bench([name, "--help"])
    assert f"usage: python -m scripts.bench {name}" in capsys.readouterr().out


def test_weights_times_each_call(shape):
    rows = bench(["weights", "--shape", shape, "--kernels", "xla"])
    assert [list(row) for row in rows] == [["update_weights, s", "sleep, s", "wake_up, s"]] * 3
