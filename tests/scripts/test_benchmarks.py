"""The benchmarks run to the end on a tiny shape, and the forced acceptance is what it says."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from jgdn.checkpoint.settings import read_config
from jgdn.common.table import make_buckets
from jgdn.model.config import SHAPES, interleave_layers
from scripts import bench_decode, bench_engine, bench_table, bench_weights
from scripts.bench import forced
from scripts.bench.peer import published_config
from scripts.bench.steps import timed_buckets
from tests.checkpoints import TWO_LAYERS, write_checkpoint
from tests.compiling import optimised

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shape(tmp_path_factory):
    return str(write_checkpoint(tmp_path_factory.mktemp("shape"), max_position_embeddings=8192, **TWO_LAYERS))


def figures(row):
    cells = [cell.strip().split(", ") for cell in row.split("|")[2:-1]]
    return [[text if text == "no room" else float(text.replace(",", "")) for text in cell] for cell in cells]


def test_bench_decode_fills_the_table(shape):
    steps, prompts = bench_table.rows(bench_table.Case(shape, "bf16", 2, (2,), (64,), context=64, kernels="xla"))
    assert "γ=2: 2 requests" in steps and "first token: 64 tokens in" in prompts
    for row in (steps, prompts):
        [milliseconds], [floor] = figures(row)
        assert milliseconds > floor > 0


def test_timed_work_keeps_the_steps_that_a_whole_engine_would_take():
    kept = timed_buckets(make_buckets([9] * 32, 2048, 2), [5], [512, 2048 + 129])
    assert [bucket.rows for bucket in kept if not bucket.prefill] == [1, 8, 32]
    assert [bucket.tokens for bucket in kept if bucket.prefill] == [128, 256, 512, 2048]


@pytest.mark.skipif("JGDN_TEST_VLLM" not in os.environ, reason="JGDN_TEST_VLLM must name a Python that has vLLM")
def test_vllm_fills_its_columns_and_says_where_it_has_no_room(tmp_path):
    small = {"layer_types": interleave_layers(2, 2), "vocab_size": 4096, "hidden_size": 256, "intermediate_size": 256}
    (tmp_path / "config.json").write_text(json.dumps(published_config(replace(SHAPES["0.8B"], **small))))
    options = {"enforce_eager": True, "max_num_batched_tokens": 512, "num_gpu_blocks_override": 14}
    case = bench_table.Case(str(tmp_path), "bf16", 3, (1, 4), (64,), context=64, kernels="xla")
    steps, prompts = bench_table.rows(case, bench_table.Vllm(os.environ["JGDN_TEST_VLLM"], options))
    assert [cell[1] for cell in figures(steps)[2:]] == ["no room"] * 2
    for row in (steps, prompts):
        ours, _, theirs, ratio = (cell[0] for cell in figures(row))
        assert ratio == pytest.approx(theirs / ours, rel=0.02)


@pytest.mark.parametrize("name", SHAPES)
def test_vllm_is_given_the_shape_that_jgdn_runs(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(published_config(SHAPES[name], fp8=True)))
    assert read_config(tmp_path) == SHAPES[name]


@pytest.mark.parametrize("python", ["nowhere/python", "true"])
def test_a_python_without_vllm_is_refused_before_anything_is_timed(capsys, python):
    with pytest.raises(SystemExit):
        bench_table.main(["--vllm", python])
    assert f"{python} is not a Python that has vLLM" in capsys.readouterr().err


def test_starts_are_timed_apart_from_the_users_stored_programs(shape, tmp_path, monkeypatch):
    for name in ("XDG_CACHE_HOME", "JAX_COMPILATION_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    flags = "--weights bf16 --kernels xla --max-num-seqs 1 --max-num-batched-tokens 64 --num-speculative-tokens 0"
    cold, warm = bench_table.ready_seconds(["--shape", shape, *flags.split()])
    assert min(cold, warm) > 0 and not list(tmp_path.iterdir())


def test_bench_engine(shape, tmp_path):
    flags = "--only http prefix scaling sweep chats --users 2 --rate 8 --seconds 1"
    flags += " --prompt-tokens 32 --max-tokens 16 --kernels xla"
    flags += f" --max-num-seqs 4 --max-num-batched-tokens 128 --no-warmup --json {tmp_path}/out.json"
    bench_engine.main(["--shape", shape, "--weights", "bf16", "--plot", f"{tmp_path}/plot.png", *flags.split()])
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["http"]["tokens a step"] > 2
    assert [run["completed"] for run in report["sweep"]["runs"]] == [8]
    assert report["chats"]["share of earlier prompts reused"] > 0.7
    assert (tmp_path / "plot.png").stat().st_size


def test_forced_acceptance_has_its_stated_rate(shape):
    with optimised(), forced.ForcedEngine(shape, max_num_seqs=1, max_num_batched_tokens=128, warmup=False) as engine:
        completion = engine.generate(
            [1], max_tokens=4000, temperature=0, seed=0, ignore_eos=True, skip_special_tokens=False
        )
    assert completion.tokens_per_step == pytest.approx(forced.tokens_per_step(8), rel=0.07)
    assert completion.text.split() == [str(token) for token in completion.token_ids]


@pytest.mark.parametrize("script", sorted(Path(bench_decode.__file__).parent.glob("[a-z]*.py")), ids=lambda p: p.name)
def test_each_script_runs_as_a_file(script, tmp_path):
    done = subprocess.run([sys.executable, script, "--help"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "usage:" in done.stdout, done.stderr


def test_bench_weights(shape, capsys):
    bench_weights.main(["--shape", shape])
    assert capsys.readouterr().out.count("wake_up: ") == bench_weights.ROUNDS
