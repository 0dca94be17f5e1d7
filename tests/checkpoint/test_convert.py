"""The Orbax conversion."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest

from jgdn import Engine
from jgdn.checkpoint import CheckpointError, open_checkpoint, stream
from jgdn.checkpoint.convert import convert
from jgdn.checkpoint.vision import open_tower
from jgdn.pallas.weights import BlockFP8
from jgdn.text.tokenizer import Tokenizer
from tests.checkpoint.conftest import assert_same, edit_config, load, store
from tests.checkpoint.test_loading import WIDE
from tests.checkpoints import IM_END, TEMPLATE, write_checkpoint
from tests.text.demo import encode_chat

ROOT = Path(__file__).parents[2]

# Written by the first release. Never write it again: it stands for the folders that users have.
KEPT = ROOT / "tests" / "data" / "converted_v1"
KEPT_DIGEST = "ae16c2a4653ec409d4bad1f4ceb780f5b0326f53366a23c6add8df8f7832b9d7"  # of what its source loaded as
# Likewise, by a release of format 2: GPTQ with activation order, NVFP4, rounded weights and a vision tower.
KEPT_V2 = KEPT.with_name("converted_v2")
KEPT_V2_DIGEST = "5f5c9bbb0846a22a299cf82128a05c435dab2778d506d2d6d5012a36b028192c"


@pytest.fixture(scope="module")
def converted(original, tmp_path_factory):
    return convert(original, tmp_path_factory.mktemp("converted") / "new" / "model")


@pytest.fixture
def copy(converted, tmp_path):
    return shutil.copytree(converted, tmp_path / "copy")


def test_it_opens_as_its_source_does(converted, original):
    got, want = open_checkpoint(converted), open_checkpoint(original)
    assert (got.config, got.end_tokens, got.quantized) == (want.config, want.end_tokens, None)
    for devices in (1, 4):
        assert_same(load(converted, devices=devices), load(original, devices=devices))


@pytest.mark.slow
def test_it_gives_the_same_tokens(converted, original):
    def tokens(model):
        with Engine(model, max_num_seqs=1, max_model_len=128, warmup=False) as engine:
            assert engine.num_speculative_tokens > 0
            return engine.generate(
                [{"role": "user", "content": "Hi"}], max_tokens=24, seed=0, ignore_eos=True
            ).token_ids

    assert tokens(converted) == tokens(original)


@pytest.mark.parametrize(("fp8", "quantization"), [(True, None), (False, "fp8")])
def test_fp8_experts_in_many_chunks(tmp_path, monkeypatch, fp8, quantization):
    source = write_checkpoint(tmp_path / "source", moe=True, fp8=fp8, **WIDE, vocab_size=640)
    want = [load(source, devices=n, quantization=quantization) for n in (1, 2)]
    with monkeypatch.context() as patch:
        patch.setattr(stream, "SLAB_VALUES", 4 * 128 * 256)
        folder = convert(source, tmp_path / "converted", quantization=quantization)
    assert (folder / "params" / "layers_0.moe.down.w" / "2.0.0").exists()
    assert (folder / "params" / "embed" / "1.0").exists()  # 384 rows, then 256 and padding
    assert open_checkpoint(folder).quantized
    assert_same([load(folder, devices=n) for n in (1, 2)], want)

    restored = ocp.PyTreeCheckpointer().restore(folder / "params")  # Orbax reads it with no help from jgdn
    down = restored["layers_0"]["moe"]["down"]
    assert_same(BlockFP8(down["w"], down["scale"]), want[0]["layers_0"]["moe"]["down"])
    assert sorted(x.tobytes() for x in jax.tree.leaves(restored)) == sorted(
        np.asarray(x).tobytes() for x in jax.tree.leaves(want[0])
    )


def test_types_zeros_and_a_template_in_the_tokenizers_config_are_kept(folder, tensors, tmp_path):
    tensors["mtp.norm.weight"][:] = 0  # Zarr may leave out a chunk that holds only its fill value
    store(folder, {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in tensors.items()})
    (folder / "chat_template.jinja").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>", "chat_template": TEMPLATE}))
    result = convert(folder, tmp_path / "converted")
    assert open_checkpoint(result).matrices["embed",].exact_dtype == ml_dtypes.bfloat16
    assert_same(load(result), load(folder))
    assert bytes(encode_chat(Tokenizer(result), [{"role": "user", "content": "Hi"}])[1:8]) == b"user\nHi"


def test_it_can_borrow_a_head_and_lend_one(converted, expected, tmp_path):
    tuned = write_checkpoint(tmp_path / "tuned", seed=1, mtp=False)
    assert_same(load(convert(tuned, tmp_path / "whole", mtp_model=converted)), load(tuned) | {"mtp": expected["mtp"]})


def digest(params):
    return hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(params))).hexdigest()


def test_format_version_1_still_opens():
    assert digest(load(KEPT)) == KEPT_DIGEST


def test_format_version_2_still_opens_whole():
    params, checkpoint = load(KEPT_V2), open_checkpoint(KEPT_V2)
    assert digest((params, open_tower(KEPT_V2, checkpoint.config).load("float32"))) == KEPT_V2_DIGEST
    mlp = params["layers_0"]["mlp"]
    assert mlp["down"].order is not None and mlp["gate_up"].factor is not None and params["embed"].code.name == "int8"
    assert checkpoint.config.mtp and IM_END in checkpoint.end_tokens


@pytest.mark.parametrize(
    ("file", "damage", "words"),
    [
        ("jgdn.json", lambda file: file.write_text('{"format_version": 4}'), "format version 4.*Upgrade jgdn"),
        ("jgdn.json", lambda file: file.write_text("{}"), "jgdn.json is damaged"),
        ("jgdn.json", Path.unlink, "did not finish"),
        ("params/embed/0.0", lambda file: os.truncate(file, 1000), "embed/0.0 is cut off"),
        ("params/embed/0.0", lambda file: file.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        ("params/embed/0.0", Path.unlink, "embed/0.0 cannot be read"),
        ("params/norm/.zarray", Path.unlink, "hidden files"),
        (".", lambda folder: edit_config(folder, vocab_size=256), r"\[512, 48\] where the config implies \[256, 48\]"),
        (".", lambda folder: edit_config(folder, num_hidden_layers=3), "layers_3.* is left over"),
    ],
)
def test_damage_is_refused(copy, file, damage, words):
    damage(copy / file)
    with pytest.raises(CheckpointError, match=words):
        open_checkpoint(copy)


def test_a_newer_format_is_refused_whatever_else_has_changed(tmp_path):
    (tmp_path / "jgdn.json").write_text('{"format_version": 4}')
    with pytest.raises(CheckpointError, match="format version 4"):
        open_checkpoint(tmp_path)


def test_an_existing_destination_is_left_alone(original, tmp_path):
    (tmp_path / "mine").write_text("kept")
    with pytest.raises(CheckpointError, match="exists already"):
        convert(original, tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["kept"]


def test_a_disk_without_room_is_refused_at_once(original, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(CheckpointError, match="GB free"):
        convert(original, tmp_path / "out")


def test_an_interrupted_conversion_leaves_nothing(original, tmp_path, monkeypatch):
    whole = stream.stream

    def interrupted(*arguments):
        slabs = whole(*arguments)
        yield from (next(slabs) for _ in range(10))
        assert not (tmp_path / "out").exists()
        raise KeyboardInterrupt

    monkeypatch.setattr(stream, "stream", interrupted)
    with pytest.raises(KeyboardInterrupt):
        convert(original, tmp_path / "out")
    assert not list(tmp_path.iterdir())


# Sends itself a signal at its tenth slab, and again while it removes the folder.
SIGNALLED = """
import os, shutil, signal, sys
from jgdn.checkpoint import convert, stream

number, whole, remove = signal.Signals[sys.argv[1]], stream.stream, shutil.rmtree
signal.signal(number, signal.SIG_IGN if sys.argv[2] == "ignored" else signal.SIG_DFL)

def slabs(*arguments):
    for index, slab in enumerate(whole(*arguments)):
        if index == 10:
            os.kill(os.getpid(), number)
            shutil.rmtree = lambda *given, **options: (os.kill(os.getpid(), number), remove(*given, **options))
        yield slab

stream.stream = slabs
convert.main(sys.argv[3:])
"""


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("SIGHUP", "fatal"),
        pytest.param("SIGTERM", "fatal", marks=pytest.mark.slow),
        pytest.param("SIGHUP", "ignored", marks=pytest.mark.slow),  # as under nohup
    ],
)
def test_a_conversion_ended_by_a_signal_leaves_nothing(original, tmp_path, name, how):
    command = [sys.executable, "-c", SIGNALLED, name, how, original, tmp_path / "out"]
    status = subprocess.run(command, cwd=ROOT, timeout=120).returncode
    left = [path.name for path in tmp_path.iterdir()]
    assert (status, left) == ((0, ["out"]) if how == "ignored" else (-signal.Signals[name], []))


@pytest.mark.slow
def test_the_command_killed_then_run_again_then_refused(original, expected, tmp_path):
    arguments = [original, tmp_path / "out"]
    killed_at_the_end = (
        "import os, shutil; from jgdn.checkpoint.convert import main;"
        "shutil.copyfile = lambda *_: os.kill(os.getpid(), 9); main()"
    )
    assert subprocess.run([sys.executable, "-c", killed_at_the_end, *arguments], cwd=ROOT).returncode == -signal.SIGKILL
    (left,) = tmp_path.iterdir()
    assert left.name.startswith(".out.partial")
    with pytest.raises(CheckpointError, match="did not finish"):
        open_checkpoint(left)

    command = [sys.executable, ROOT / "scripts" / "convert_checkpoint.py", *arguments]
    first, second = (subprocess.run(command, capture_output=True, text=True) for _ in range(2))
    assert first.returncode == 0 and first.stdout.startswith("Wrote") and "WARNING" not in first.stderr
    assert_same(load(tmp_path / "out"), expected)
    assert second.returncode == 1 and "exists already" in second.stderr and "Traceback" not in second.stderr
