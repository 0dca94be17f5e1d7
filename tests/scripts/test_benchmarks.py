"""The benchmarks run to the end on a tiny shape, and the forced acceptance is what it says."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from scripts import bench_decode, bench_engine, bench_table, bench_weights
from scripts.bench import forced
from tests.checkpoints import TWO_LAYERS, write_checkpoint
from tests.compiling import optimised

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shape(tmp_path_factory):
    return str(write_checkpoint(tmp_path_factory.mktemp("shape"), max_position_embeddings=8192, **TWO_LAYERS))


def test_bench_decode_fills_the_table(shape):
    steps, prompts = bench_table.rows(bench_table.Case(shape, "bf16", 2, (2,), (64,), context=64, kernels="xla"))
    assert "γ=2: 2 requests" in steps and "first token: 64 tokens in" in prompts
    for row in (steps, prompts):
        milliseconds, floor = map(float, row.split("|")[2:4])
        assert milliseconds > floor > 0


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
