"""Training on the kernels: the gradients of `jgdn.load`'s model against transformers', and `jgdn train`."""

import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jgdn
from jgdn.checkpoint.huggingface import named_tensors
from tests.pallas.conftest import relative_error

EXAMPLE = Path(__file__).parents[2] / "examples" / "pirate.jsonl"
LENGTHS = [1, 190, 65, 333]  # of documents, which jgdn takes packed and transformers one by one


def test_gradients_are_as_close_to_float32_as_transformers_in_bfloat16(make_reference):
    torch, reference = pytest.importorskip("torch"), make_reference("0.8B", False)
    ids, segments = np.random.default_rng(0).integers(0, 512, (1, sum(LENGTHS))), np.repeat(range(4), LENGTHS)[None]

    def theirs(dtype):
        model = reference.model.requires_grad_(True)
        for weight in model.parameters():
            weight.data, weight.grad = weight.data.to(dtype), None
        documents = torch.tensor(ids, device=model.device).split(LENGTHS, dim=1)[1:]
        sum(model(x, labels=x, use_cache=False).loss * (x.shape[1] - 1) for x in documents).backward()
        return {name: weight.grad.float().cpu().numpy() for name, weight in model.named_parameters()}

    model, params = jgdn.load(reference.folder, dtype="bfloat16", param_dtype="float32")

    def loss(params):
        return -model.apply({"params": params}, ids, segment_ids=segments, method="logprobs").sum()

    got = named_tensors(model.config, jax.jit(jax.grad(loss))(params))
    assert len(model.kernels.choices) == 3 and not model.kernels.fallbacks and not model.kernels.failed
    want, peer = theirs(torch.float32), theirs(torch.bfloat16)
    errors = {name: [relative_error(each[name], want[name]) for each in (got, peer)] for name in want}
    for name, pair in errors.items():
        print(name, np.round(pair, 4))
    ours, bfloat16 = np.array(list(errors.values())).T
    assert ours.mean() < 1.1 * bfloat16.mean() and ours.max() < 1.5 * bfloat16.max()


def test_the_command_trains_an_adapter_and_the_mtp_head_over_an_fp8_base(make_reference, tmp_path):
    command = [sys.executable, "-m", "jgdn", "train", make_reference("0.8B", True).folder, EXAMPLE, tmp_path / "out"]
    done = subprocess.run([*command, "--learning-rate", "1e-3"], capture_output=True, text=True)
    print(output := done.stdout + done.stderr)
    assert done.returncode == 0 and "slower" not in output
    before, after = np.array(re.findall(r"held out: loss (\S+)  MTP loss (\S+)", output), float)
    assert after[0] < before[0] - 1 and np.isfinite(after[1]) and (tmp_path / "out" / "adapter").is_dir()
