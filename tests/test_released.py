"""What a release's docs have shown keeps working. The servers' flags are in `serve/test_flags.py`, and format 1
checkpoints in `checkpoint/test_convert.py`."""

import json
import re
import subprocess
import sys
import urllib.request

import pytest

import jgdn
from serve.app import serving
from tests.serve.test_flags import RELEASED_OPTIONS

SAMPLING = {
    **{"max_tokens": 4, "temperature": 0.5, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "seed": 1, "min_tokens": 1},
    **{"presence_penalty": 0.1, "frequency_penalty": 0.1, "repetition_penalty": 1.1, "logit_bias": {7: 1.0}},
    **{"stop": ["never said"], "stop_token_ids": [9], "ignore_eos": True, "include_stop_str_in_output": True},
    **{"skip_special_tokens": False, "chat_template_kwargs": {}, "logprobs": 1, "prompt_logprobs": 1},
}
FLAGS = {
    "scripts.convert_checkpoint": "mtp-model quantization",
    "scripts.train_demo": "length rows seconds",
    "scripts.demo.corpus": "tokens",
    "serve.app": "host port",
    "serve.replicas": "num-replicas",
}


def test_the_python_names():
    options = {"dtype": "float32", "max_num_seqs": 1, "max_model_len": 2048, "warmup": False}
    with jgdn.Engine(model="demo", **options) as engine:
        assert (engine.backend, engine.max_model_len, engine.num_speculative_tokens) == ("xla", 2048, 19)
        (out,) = engine.generate(prompts=["import os"], **SAMPLING)
        tokens = list(engine.stream(prompt="import os", **SAMPLING))
        with pytest.raises(jgdn.RequestError) as refusal:
            engine.generate("a", top_p=7)
        with serving(engine, host="127.0.0.1", port=0) as url, urllib.request.urlopen(f"{url}/v1/models") as answer:
            assert json.load(answer)["data"]
    with pytest.raises(jgdn.EngineError):
        engine.generate("a")

    assert isinstance(refusal.value, ValueError) and refusal.value.param == "top_p"
    assert isinstance(out, jgdn.Completion) and isinstance(tokens[0], jgdn.Token)
    assert (out.text, out.token_ids) == ("".join(t.text for t in tokens), [t.id for t in tokens])
    assert out.finish_reason == tokens[-1].finish_reason == "length" and out.tokens_per_step >= 1
    assert out.logprobs[0].logprob == tokens[0].logprobs.logprob and not tokens[0].drafted
    assert len(out.prompt_logprobs) == out.usage.prompt_tokens


@pytest.mark.parametrize("call", [jgdn.Engine, lambda **given: jgdn.generate(prompts="a", **given, **SAMPLING)])
def test_every_option_is_taken(call):
    with pytest.raises(ValueError, match="mtp_model has no use with random weights"):
        call(model="demo", **RELEASED_OPTIONS, enable_prefix_caching=False, warmup=False)


@pytest.mark.slow
@pytest.mark.parametrize("command", FLAGS)
def test_every_command_has_its_flags(command):
    usage = subprocess.run([sys.executable, "-m", command, "--help"], capture_output=True, text=True, check=True).stdout
    assert set(re.findall(r"--([\w-]+)", usage)) >= set(FLAGS[command].split())
