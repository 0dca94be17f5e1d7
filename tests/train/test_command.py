"""`jgdn train`, as a process."""

import json
import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import jgdn
from jgdn.train.command import _work_folder
from tests.checkpoints import write_checkpoint
from tests.compiling import as_for_users
from tests.serve.conftest import FLAGS
from tests.serve.process import ROOT, eventually, running_server

UNSEEN = [
    *(
        "Return the median of the ages.",
        "Sort these names.",
        "Write a function that adds two numbers.",
        "Open a socket.",
    ),
    *("Return the length of the message.", "Check whether the user is an admin.", "Parse a date.", "Stop the server."),
    *("Delete a key from the table.", "Return the type of this field.", "Load the model from a folder."),
    "Compute the distance between two points.",
]


def start(*arguments, env):
    command = [sys.executable, "-m", "jgdn", "train", *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(process):
    output = process.communicate()[0]
    assert process.returncode == 0, output
    return output


def losses(output):
    return dict(re.findall(r"step (\d+)/\d+: (loss \S+  MTP loss \S+)", output))


def replies_and_acceptance(model):
    with running_server(str(model), *FLAGS) as server:
        fields = {"temperature": 0, "max_tokens": 64}
        asked = ({"messages": [{"role": "user", "content": text}], **fields} for text in UNSEEN)
        replies = [server.call("/v1/chat/completions", body).json["choices"][0]["message"]["content"] for body in asked]
        accepted, drafted = (server.metric(f"vllm:spec_decode_num_{x}_tokens_total") for x in ("accepted", "draft"))
    return [reply or "" for reply in replies], accepted / drafted


@pytest.mark.slow
def test_the_documented_command_survives_a_kill_and_teaches_demo_a_habit_that_is_served(tmp_path):
    page = (ROOT / "docs" / "training.md").read_text()
    model, data, _, *flags = shlex.split(re.search(r"^jgdn train (demo .*)", page, re.MULTILINE)[1])
    arguments, out = (model, data, tmp_path / "out", *flags, "--save-steps", 4), tmp_path / "out"
    env = as_for_users() | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}  # for the second start

    with start(*arguments, env=env) as process:
        try:
            first = ""
            while "step 7/" not in first:
                first += process.stdout.readline() or pytest.fail(first)
            eventually((tmp_path / "out.checkpoints" / "steps" / "4").exists)
        finally:
            process.kill()
        first += process.stdout.read()
    assert not out.exists()
    second = finish(start(*arguments, env=env))
    done = int(re.search(r"Resuming after step (\d+)", second)[1])
    repeated = {step: loss for step, loss in losses(first).items() if int(step) > done}
    assert repeated and repeated.items() <= losses(second).items() and min(map(int, losses(second))) == done + 1
    before, *_, after = map(float, re.findall(r"held out: loss (\S+)", first + second))
    assert after < before / 5 and sorted(os.listdir(tmp_path)) == ["cache", "out"]
    assert len(jgdn.Adapter.load(out / "adapter", base="demo").factors) == 31

    (old, acceptance_before), (new, acceptance) = map(replies_and_acceptance, ("demo", out))
    print(f"Acceptance went from {acceptance_before:.1%} to {acceptance:.1%}")
    assert not any("captain" in reply for reply in old) and all(reply.startswith("Aye, captain!") for reply in new)
    assert acceptance >= acceptance_before


@pytest.mark.slow
@pytest.mark.parametrize("full", [True, False], ids=["all weights", "LoRA over FP8"])
def test_training_on_two_devices(tmp_path, full):
    base = write_checkpoint(tmp_path / "base", fp8=not full, num_hidden_layers=1, full_attention_interval=1)
    chat = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ahoy"}]}
    (tmp_path / "data.jsonl").write_text(f"{json.dumps(chat)}\n" * 6)
    flags = *["--full"] * full, "--max-length", 64, "--learning-rate", 1e-2, "--held-out", 0
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    output = finish(start(base, tmp_path / "data.jsonl", tmp_path / "out", *flags, env=env))
    first, *_, last = (float(line.split()[1]) for line in losses(output).values())
    assert len(losses(output)) == 6 and last < first / 2
    old, new = (flatten_dict(jgdn.load(folder)[1]) for folder in (base, tmp_path / "out"))
    adapted = {path for path in old if path[0] == "mtp" or path[-1] in ("qkv", "out", "gate_up", "down")}
    assert {path for path in old if np.any(old[path] != new[path])} == (old.keys() if full else adapted)


def test_checkpoints_belong_to_one_run(tmp_path):
    out = tmp_path / "out"
    for seed in (0, 1):  # a run that saved nothing may be started again with other settings
        with pytest.raises(KeyError), _work_folder(out, {"seed": seed}) as work:
            with pytest.raises(ValueError, match="Another run"), _work_folder(out, {"seed": seed}):
                pass
            raise KeyError
    (work / "steps" / "4").mkdir(parents=True)
    with pytest.raises(ValueError, match="a run with other seed"), _work_folder(out, {"seed": 0}):
        pass
    (work / "run.json").unlink()
    with pytest.raises(ValueError, match="holds something else"), _work_folder(out, {"seed": 1}):
        pass
    assert (work / "steps" / "4").exists()
