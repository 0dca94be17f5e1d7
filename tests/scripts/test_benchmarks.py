"""The benchmarks run to the end on a tiny shape, and the forced acceptance is what it says."""

import json
import os
import sys
from dataclasses import replace

import pytest

from jgdn.checkpoint.settings import read_config
from jgdn.common.table import make_buckets
from jgdn.common.transfers import UseAdapter
from jgdn.device.runner import Runner
from jgdn.engine.drafts import expected_tokens
from jgdn.model.config import SHAPES, interleave_layers
from scripts.bench import decode, floors, forced, table, training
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
    flags = "--kernels xla --num-speculative-tokens 2 --batch 2x64 --prefill 64"
    rows = bench(["decode", "--shape", shape, *flags.split(), "--sampling", '{"logprobs": 1}'])
    assert all(row["ms"] > row["Floor"] > 0 for row in rows)
    assert rows[0]["Tokens/s"] == pytest.approx(2 * (1 + 0.8 + 0.64) / rows[0]["ms"] * 1e3)
    header, _, steps, sampled, *_, prefill = capsys.readouterr().out.strip().splitlines()
    assert header == "| Work | Drafts | ms | Floor | Tokens/s |" and "2 × 64 | 2 |" in steps
    assert 'with {"logprobs": 1}' in sampled and "the first token after 64" in prefill


def test_a_floor_counts_only_the_keys_that_sparse_attention_reads():
    sparse = SHAPES["Qwen4-35B-A3B"]
    dense, key_and_value = replace(sparse, indexer=None), 2 * 2 * 256 * 2
    assert floors.attention_work(sparse, 10, 2048, 2048) == floors.attention_work(dense, 10, 2048, 2048)
    assert floors.attention_work(dense, 1, 1, 131_072) == floors.Work(131_072 * key_and_value, 131_072 * 16 * 256 * 4)
    chosen, scored = floors.attention_work(dense, 1, 1, 2048), floors.Work(32_768 * 128 * 2, 32_768 * 4 * 128 * 2)
    assert floors.attention_work(sparse, 1, 1, 131_072) == chosen + scored


def test_decode_gives_its_requests_the_adapters_in_turn(shape, monkeypatch):
    used, transfer = set(), Runner.transfer
    monkeypatch.setattr(
        Runner, "transfer", lambda self, t: (used.add(type(t) is UseAdapter and t.columns), transfer(self, t))
    )
    flags = "--kernels xla --num-speculative-tokens 0 --batch 3x64 --adapters 2"
    (row,) = bench(["decode", "--shape", shape, *flags.split()])
    assert "2 adapters" in row["Work"] and used >= {range(16), range(16, 32)}


@pytest.mark.parametrize("flags", ["", "--lora --quantization fp8"])
def test_training_times_a_step(monkeypatch, flags):
    monkeypatch.setitem(SHAPES, "0.8B", replace(SHAPES["0.8B"], vocab_size=256, hidden_size=128, intermediate_size=128))
    monkeypatch.setattr(training, "obstacle", lambda *_: None)
    (row,) = bench(f"training --kernels xla --only model --layers 1 --batch 1 --tokens 64 {flags}".split())
    assert 5 < row["Loss"] < 7 and row["Tokens/s"] == pytest.approx(64e3 / row["Forward and backward, ms"])


@pytest.mark.parametrize(("flags", "count"), [([], 6), (["--small-cards"], 6)])
def test_each_case_of_the_table_is_a_valid_command(monkeypatch, flags, count):
    monkeypatch.setattr(table, "in_subprocess", lambda *arguments: bench(arguments))
    monkeypatch.setattr(table, "startup_times", lambda *_: [])
    monkeypatch.setattr(decode, "run", lambda args: [{"case": [args.shape, args.quantization, *args.batch[0]]}])
    rows = bench(["table", *flags])
    assert len(rows) == count and rows[0]["case"] == ["27B", "int4" if flags else "fp8", 1, 2048]


def test_timed_work_keeps_the_steps_that_a_whole_engine_would_take():
    kept = decode.timed_buckets(make_buckets([(9,)] * 32, 2048, 2), [5], [512, 2048 + 129])
    assert [bucket.rows for bucket in kept if not bucket.prefill] == [1, 8, 32]
    assert [bucket.tokens for bucket in kept if bucket.prefill] == [128, 256, 512, 2048]


@pytest.mark.skipif("JGDN_TEST_VLLM" not in os.environ, reason="JGDN_TEST_VLLM must name a Python that has vLLM")
def test_vllm_fills_its_columns_and_says_where_it_has_no_room(tmp_path):
    small = {"layer_types": interleave_layers(2, 2), "vocab_size": 4096, "hidden_size": 256, "intermediate_size": 256}
    (tmp_path / "config.json").write_text(json.dumps(published_config(replace(SHAPES["0.8B"], **small))))
    options = {"enforce_eager": True, "max_num_batched_tokens": 512, "num_gpu_blocks_override": 14}
    flags = f"--shape {tmp_path} --kernels xla --num-speculative-tokens 3 --batch 1x64 4x64 --prefill 64"
    rows = bench(
        ["decode", *flags.split(), "--vllm", os.environ["JGDN_TEST_VLLM"], "--vllm-options", json.dumps(options)]
    )
    assert rows[0]["Ratio"] == pytest.approx(rows[0]["Tokens/s"] / rows[0]["vLLM's tokens/s"])
    assert rows[1]["vLLM's drafts"] == "no room"
    assert rows[2]["Ratio"] == pytest.approx(rows[2]["vLLM, ms"] / rows[2]["ms"])


@pytest.mark.parametrize("quantization", ["fp8", "int4"])
@pytest.mark.parametrize("name", SHAPES)
def test_vllm_is_given_the_shape_that_jgdn_runs(tmp_path, name, quantization):
    (tmp_path / "config.json").write_text(json.dumps(published_config(SHAPES[name], quantization)))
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
    flags = "--only batch http turn prefix scaling sweep chats --users 2 --rate 8 --seconds 1"
    flags += " --prompt-tokens 32 --max-tokens 16 --kernels xla"
    flags += f" --max-num-seqs 4 --max-num-batched-tokens 128 --no-warmup --plot {tmp_path}/plot.png"
    _, batch, http, turn, prefix, *scaling, sweep, chats, _ = bench(["engine", "--shape", shape, *flags.split()])
    assert http["Tokens a step"] > 2 and prefix["Ratio"] > 0 and len(scaling) == 6
    assert batch["A batch, tokens/s"] > 0 and sweep["done"] == 8 and chats["prompts reused"] > 0.7
    assert turn["Cached tokens"] > 20 * turn["New"] > 0
    assert (tmp_path / "plot.png").stat().st_size


def test_forced_acceptance_has_its_stated_rate(shape):
    with optimised(), forced.ForcedEngine(shape, max_num_seqs=1, max_num_batched_tokens=128, warmup=False) as engine:
        bucket = engine._loop.scheduler.buckets[0]
        completion = engine.generate([1], max_tokens=6000, seed=0, ignore_eos=True, skip_special_tokens=False)
    assert bucket.is_tree and completion.tokens_per_step == pytest.approx(expected_tokens(bucket), rel=0.04)
    assert completion.text.split() == [str(token) for token in completion.token_ids]


@pytest.mark.parametrize("name", SUBCOMMANDS)
def test_each_subcommand_has_its_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        bench([name, "--help"])
    assert f"usage: python -m scripts.bench {name}" in capsys.readouterr().out


def test_weights_times_each_call(shape):
    rows = bench(["weights", "--shape", shape, "--kernels", "xla"])
    assert [list(row) for row in rows] == [["update_weights, s", "sleep, s", "wake_up, s"]] * 3
