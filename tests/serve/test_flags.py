"""The commands' flags: those that have been released, and vLLM's."""

import json
import re
import shlex
import subprocess
import sys

import pytest

from jgdn.engine.command import version
from serve import flags
from serve.app import serving
from serve.flags import parse
from serve.settings import Settings
from tests.serve.conftest import FLAGS
from tests.serve.process import ROOT, run, running_server

RELEASED_OPTIONS = {
    **{"dtype": "bfloat16", "quantization": "fp8", "load_format": "dummy", "mtp_model": "a/b", "max_model_len": 99},
    **{"max_num_seqs": 3, "max_num_batched_tokens": 128, "num_speculative_tokens": 2, "draft_vocab_size": 512},
    **{"gpu_memory_utilization": 0.5, "num_gpu_blocks_override": 7, "tensor_parallel_size": 2, "kernels": "xla"},
}
RELEASED_SWITCHES = ["--enable-prefix-caching", "--no-enable-prefix-caching", "--warmup", "--no-warmup"]
RELEASED_ENGINE = [
    f"--{name.replace('_', '-')}={value}" for name, value in RELEASED_OPTIONS.items()
] + RELEASED_SWITCHES
RELEASED_SERVER = """
    --host 0.0.0.0 --port 9 --served-model-name a b --api-key k l --allowed-origins '["https://app.example"]'
    --default-chat-template-kwargs '{"enable_thinking": false}' --max-concurrent-requests 5 --shutdown-timeout 1.5
    --enable-auto-tool-choice --enable-chunked-prefill --language-model-only --reasoning-parser q --tool-call-parser q
"""


def launch(line):
    return parse(shlex.split(line))


def refusal(capsys, line):
    with pytest.raises(SystemExit) as exit:
        launch(line)
    (message,) = capsys.readouterr().err.splitlines()
    assert exit.value.code == 2
    return message


@pytest.mark.parametrize("replicated", [False, True])
def test_every_released_flag_of_the_servers_keeps_its_meaning(replicated):
    replicas = ["--num-replicas", "3", "--ray-address", "auto", "--gpus-per-replica", "0.5"] * replicated
    given = parse(["a/model", *shlex.split(RELEASED_SERVER), *RELEASED_ENGINE, *replicas], replicated=replicated)
    assert (given.model, given.host, given.port) == ("a/model", "0.0.0.0", 9)
    assert given.options.items() >= (RELEASED_OPTIONS | {"enable_prefix_caching": False, "warmup": False}).items()
    settings = given.settings
    assert (settings.model_names, settings.api_keys) == (("a", "b"), ("k", "l"))
    assert (settings.allowed_origins, settings.template_defaults) == (
        ("https://app.example",),
        {"enable_thinking": False},
    )
    assert (settings.max_concurrent_requests, settings.shutdown_timeout) == (5, 1.5)
    assert (given.replicas, given.ray_address, given.gpus_per_replica) == (
        (3, "auto", 0.5) if replicated else (0, None, None)
    )

    plain = parse([], replicated=replicated)
    assert (plain.model, plain.host, plain.port, plain.replicas) == ("demo", "127.0.0.1", 8000, 2 * replicated)


@pytest.mark.parametrize("variable", ["JGDN_API_KEY", "VLLM_API_KEY"])
def test_a_key_in_the_environment_is_trimmed_and_must_not_be_empty(monkeypatch, capsys, variable):
    monkeypatch.setenv(variable, " k\r\n")
    assert launch("").settings.api_keys == ("k",)
    for empty in ("", " \r"):
        monkeypatch.setenv(variable, empty)
        assert f"{variable} is empty" in refusal(capsys, "")
        with pytest.raises(ValueError, match=f"{variable} is empty"):
            serving(None)


@pytest.mark.parametrize(
    "value", ["#Xy12!", "", "''", "' '", "null", "~", "[]", "[a, '']", "[a, ~]", "\n  - a\n  - #b"]
)
def test_an_empty_key_in_a_config_file_stops_start_up(tmp_path, capsys, value):
    (tmp_path / "c.yaml").write_text(f"api-key: {value}\n")
    assert "an API key is empty" in refusal(capsys, f"--config {tmp_path}/c.yaml")


def test_other_keys_are_trimmed_and_must_not_be_empty(tmp_path, capsys):
    (tmp_path / "c.yaml").write_text("""api-key: ['#Xy12!', "-a_b\\r", 0123]""")
    assert launch(f"--config {tmp_path}/c.yaml").settings.api_keys == ("#Xy12!", "-a_b", "0123")
    assert launch("demo --api-key 'a\r' ' b'").settings.api_keys == ("a", "b")
    for line in ("--api-key ''", "--api-key=", "demo --api-key a ' '"):
        assert "an API key is empty" in refusal(capsys, line)
    with pytest.raises(ValueError, match="an API key is empty"):
        Settings(api_keys=("",))


TAKING_SEVERAL = [action.option_strings[0] for action in flags._parser(False)._actions if action.nargs == "+"]
TAKING_SEVERAL.remove("--lora-modules")  # which refuses a value that is not NAME=PATH


@pytest.mark.parametrize("flag", TAKING_SEVERAL)
def test_no_flag_with_several_values_swallows_the_model(capsys, flag):
    assert {"--api-key", "--served-model-name", "--allowed-media-domains", "--cuda-graph-sizes"} < set(TAKING_SEVERAL)
    for values in ("a b Qwen/X", "a Qwen/X", "a misspelt-folder", "Qwen/X", "a Qwen/X --port 1"):
        message = refusal(capsys, f"{flag} {values}")
        assert f"jgdn serve MODEL {flag}" in message and "Qwen/X" not in message
    for line in (f"Qwen/X {flag} a b", f"{flag} a b --model Qwen/X", f"{flag} a b -- Qwen/X", f"{flag}=a Qwen/X"):
        assert launch(line).model == "Qwen/X"
    assert launch(f"{flag} a").model == "demo"


@pytest.mark.parametrize(
    "flag", ["--hf-token", "--download-dir", "--revision", "--reasoning-parser", "--host", "--api-key"]
)
def test_no_flag_whose_value_is_missing_swallows_the_model(capsys, flag, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ckpt").mkdir()
    for model in ("Qwen/X", "ckpt", "27B"):
        assert f"jgdn serve MODEL {flag}" in refusal(capsys, f"{flag} {model}")


def test_a_config_files_model_does_not_hide_a_swallowed_one(tmp_path, capsys):
    (tmp_path / "c.yaml").write_text("model: a/model")
    assert "Put the model first" in refusal(capsys, f"--config {tmp_path}/c.yaml --api-key a Qwen/X")
    assert launch(f"--config {tmp_path}/c.yaml --api-key a b --served-model-name Qwen/X").model == "a/model"


def test_the_text_command_takes_every_released_flag():
    own = ["--model", "./no/such/model", "--chat", "--max-tokens", "3", "--temperature", "1", "--seed", "2"]
    done = run("jgdn", "Hi", *own, *RELEASED_ENGINE, "--load-format=auto")
    assert done.returncode == 1 and done.stderr.startswith("jgdn: There is no folder")


@pytest.mark.slow
def test_a_subcommand_is_not_taken_for_a_prompt():
    assert "--api-key" in run("jgdn", "serve", "--help").stdout
    assert "destination" in run("jgdn", "convert", "--help").stdout
    for arguments in (["--max-tokens", "3", "serve"], ["bench", "latency"]):
        done = run("jgdn", *arguments)
        assert (done.returncode, done.stdout) == (2, "") and "jgdn -- " in done.stderr
    assert run("jgdn", *FLAGS, "--max-tokens", "2", "--", "serve").stdout.startswith("serve")
    assert run("jgdn", "--version").stdout == run("jgdn", "serve", "--version").stdout == f"{version()}\n"


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 262144}
TABLE = [[1, 8, 3], [9, 32, 1]]


@pytest.mark.parametrize(
    ("line", "options", "notes"),
    [
        (
            """--tensor-parallel-size 8 --max-model-len 262144 --reasoning-parser qwen3 --language-model-only
            --speculative-config '{"method":"qwen3_next_mtp","num_speculative_tokens":2}'""",
            {"tensor_parallel_size": 8, "max_model_len": 262144, "num_speculative_tokens": 2}
            | {"language_model_only": True},
            ["--reasoning-parser"],
        ),
        (
            "-tp 2 --trust-remote-code --mm-encoder-tp-mode data --load-format fastsafetensors -O3 -cc.mode=3 -ep",
            {"tensor_parallel_size": 2, "load_format": "auto"},
            [f"--{name}" for name in ("trust-remote-code", "mm-encoder-tp-mode", "optimization-level")]
            + ["--enable-expert-parallel", "--compilation-config", "--load-format"],
        ),
        (
            f"--hf-overrides '{json.dumps({'text_config': {'rope_parameters': YARN}})}' --max-model-len 1.01m",
            {"hf_overrides": {"text_config": {"rope_parameters": YARN}}, "max_model_len": 1_010_000},
            [],
        ),
        (
            """--limit-mm-per-prompt.image 4 --limit-mm-per-prompt.video 0 --mm-processor-kwargs '{"max_pixels": 9}'""",
            {"limit_mm_per_prompt": {"image": 4, "video": 0}, "mm_processor_kwargs": {"max_pixels": 9}},
            [],
        ),
        (f"--rope-scaling '{json.dumps(YARN)}'", {"hf_overrides": {"rope_scaling": YARN}}, []),
        (
            f"-sc.method mtp -sc.num_speculative_tokens=3 -sc.num_speculative_tokens_per_batch_size '{TABLE}' -sc.x 1",
            {"num_speculative_tokens": 3, "num_speculative_tokens_per_batch_size": TABLE},
            ["--speculative-config's"],
        ),
        (
            """-sc '{"method": "ngram", "num_speculative_tokens": 30}'""",
            {"num_speculative_tokens": None},
            ["--speculative-config"],
        ),
        ("""-sc '{"method": "mtp", "model": "a/base"}'""", {"mtp_model": "a/base"}, []),
        ("--max_model_len=32k --no-enable-chunked-prefill", {"max_model_len": 32_000}, ["--no-enable-chunked-prefill"]),
        (
            "--max-model-len 32K --max-num-batched-tokens 2K",
            {"max_model_len": 32_768, "max_num_batched_tokens": 2048},
            [],
        ),
        ("--hf-overrides.a.b.c 1 --hf-overrides.a.d 2", {"hf_overrides": {"a": {"b": {"c": 1}, "d": 2}}}, []),
        ("--kv-cache-memory-bytes 1.5G --cpu-offload-gb 0.0", {"kv_cache_memory_bytes": 3 << 29}, []),
        ("--num-gpu-blocks-override 400 --block-size 16", {"num_gpu_blocks_override": 100}, ["--block-size"]),
        (
            """--media-io-kwargs '{"video":{"num_frames":-1}}' --structured-outputs-config.backend xgrammar""",
            {},
            ["--structured-outputs-config"],
        ),
        *((f"--max-model-len {word}", {"max_model_len": None}, []) for word in ("auto", "-1")),
        (
            "--kv-cache-dtype auto -pp 1 --tokenizer a/model --dtype float --revision v2",
            {"dtype": "float32", "revision": "v2"},
            [],
        ),
    ],
)
def test_a_line_of_vllms_is_understood_with_one_line_for_each_flag_that_has_no_effect(line, options, notes):
    for given in (launch(f"a/model {line}"), launch(f"{line} --model a/model")):
        assert given.model == "a/model" and {name: given.options[name] for name in options} == options
        assert [note.split()[0] for note in given.notes] == notes and all("no effect" in note for note in given.notes)


def test_image_flags_are_checked_and_allow_no_place_by_default(capsys, tmp_path):
    for line in ("", "--allowed-local-media-path ''"):
        assert not launch(line).settings.allowed_media_domains and not launch(line).options["allowed_local_media_path"]
    assert "is not a folder" in refusal(capsys, f"--allowed-local-media-path {tmp_path / 'absent'}")
    assert "limit_mm_per_prompt.image" in refusal(capsys, "--limit-mm-per-prompt.image many")
    assert "more than max_pixels" in refusal(capsys, """--mm-processor-kwargs '{"min_pixels": 9, "max_pixels": 8}'""")


def test_help_starts_with_what_most_people_need():
    for parser, needed in ((flags._parser(False), "--api-key"), (flags._batch_parser(), "--output-file")):
        top = "\n".join(parser.format_help().splitlines()[:30])
        assert needed in top and "--max-model-len" in top and "--draft-vocab-size" not in top


def test_the_log_level_holds_and_a_redirected_log_has_lines_for_a_bar():
    script = """
import logging, sys, time, warnings
from jgdn.common import progress
from serve import flags, process
process.configure_logging(flags.parse(sys.argv[1:]).settings.log_level)
progress.LOG_SECONDS = 0.01
for _ in progress.progress_bar("Compiling", 2, "program", iterable=range(2), leave=False):
    time.sleep(0.02)
logging.getLogger("a.library").warning("careful")
"""

    def lines(*arguments):
        done = subprocess.run([sys.executable, "-c", script, *arguments], cwd=ROOT, capture_output=True, check=True)
        return [
            re.fullmatch(r"[-\d]{10} [:\d]{8} ([^,\r]*)[^\r]*", x)[1] for x in done.stderr.decode().split("\n")[:-1]
        ]

    assert lines() == ["INFO Compiling: 50%", "INFO Compiling: 100%", "WARNING careful"]
    assert lines("--log-level", "WARNING") == ["WARNING careful"]


def test_data_parallelism_means_replicas():
    assert launch("-dp 8 --enable-expert-parallel").replicas == 8


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--kv-cache-dtype fp8_e5m2", "--kv-cache-dtype"),
        ("--lora-dtype float16", "--lora-dtype float16 is not supported"),
        ("--lora-modules a=x Qwen/X", "must be NAME=PATH"),
        ("--lora-modules a=x a=y", "one name to two adapters"),
        ("--served-model-name a --lora-modules a=x", "the model's own name"),
        ("--tokenizer other/model", "--tokenizer other/model is not supported"),
        ("--ssl-keyfile key.pem", "--ssl-keyfile"),
        ("""--hf-overrides '{"a": 1}' --hf-overrides.b 2""", "both whole and by its keys"),
        ("--cpu-offload-gb 10", "--cpu-offload-gb 10 is not supported"),
        ("--mamba-ssm-cache-dtype bfloat16", "--mamba-ssm-cache-dtype bfloat16 is not supported"),
        ("--media-io-kwargs.video.num_frames 8", "--media-io-kwargs"),
        ("--structured-outputs-config.disable_any_whitespace true", "disable_any_whitespace is not supported"),
        ("--kv-cache-memory-bytes 1g --num-gpu-blocks-override 9", "give one"),
        ("--shutdown-timeout nan", "--shutdown-timeout: must be from 0 up"),
        ("--port 65536", "--port: must be from 0 to 65535"),
        ("-pp 2", "--pipeline-parallel-size 2"),
        ("--dtype half", "dtype must be one of"),
        ("--made-up 1", "--made-up"),
        ("--max-model-len long", "--max-model-len"),
        ("-sc '{bad'", "--speculative-config: is not JSON"),
        ("""-sc '{"num_speculative_tokens": 2}' --num-speculative-tokens 3""", "disagree"),
        ("""--default-chat-template-kwargs '{"enable_thinking": "no"}'""", "enable_thinking"),
    ],
)
def test_a_flag_that_cannot_be_served_is_refused_by_name(capsys, line, words):
    assert words in refusal(capsys, line)


CONFIG = """# é
model: a/model
port: 9001
api-key: 0123
served_model_name: [a, 1.10]
max-model-len: 32k
enable-prefix-caching: no
trust-remote-code: true
revision:
allowed-origins: ["*"]
speculative-config:
  method: mtp
  num_speculative_tokens: 2
hf-overrides: '{"a": 1}'
"""
SAME = """a/model --port 9001 --api-key 0123 --served-model-name a 1.10 --max-model-len 32000 --no-enable-prefix-caching
--trust-remote-code --allowed-origins '["*"]' --num-speculative-tokens 2 --hf-overrides '{"a": 1}'"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_config_file_says_what_its_flags_would_and_the_command_line_wins(tmp_path, encoding, newline):
    (file := tmp_path / "my config.yaml").write_text(CONFIG, encoding=encoding, newline=newline)
    assert parse(["--config", str(file)]) == launch(SAME)
    given = parse(["other/model", "--port", "1", "--config", str(file)])
    assert (given.model, given.port, given.options["max_model_len"]) == ("other/model", 1, 32_000)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file"),
        ("port: 1\n\thost: x", "line 2"),
        ("--port 1", "a line like `port: 8000`"),
        ("", "a line like `port: 8000`"),
        ("prot: 1", "prot is not a flag"),
        ("warmup: perhaps", "warmup must be true or false"),
        ("port: many", "--port: must be from 0"),
    ],
)
def test_a_config_file_that_cannot_be_used_says_why(tmp_path, capsys, content, words):
    if content is not None:
        (tmp_path / "c.yaml").write_text(content)
    assert words in refusal(capsys, f"--config {tmp_path}/c.yaml")


def test_a_pasted_line_serves_with_its_template_and_its_defaults(tmp_path):
    (tmp_path / "chat.jinja").write_text("{% for message in messages %}# {{ message.content }}\n{% endfor %}")
    line = f"""serve --model demo --trust-remote-code -tp 1 --chat-template {tmp_path}/chat.jinja
    --generation-config vllm
    --override-generation-config '{{"temperature": 3, "max_new_tokens": 5}}' --seed 0 --no-warmup"""
    with running_server(*shlex.split(line), *FLAGS, module="jgdn") as server:
        body = {"messages": [{"role": "user", "content": "Hi"}], "return_token_ids": True, "ignore_eos": True}
        first, second = (server.call("/v1/chat/completions", body).json for _ in range(2))
        assert server.call("/detokenize", {"tokens": first["prompt_token_ids"]}).json == {"prompt": "# Hi\n"}
        assert first["usage"]["completion_tokens"] == 5 and first["choices"] != second["choices"]  # `demo` is greedy
        assert "--trust-remote-code has no effect: no code" in server.log.read_text()
