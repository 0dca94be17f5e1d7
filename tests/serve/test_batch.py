"""`jgdn run-batch`. The command is real, and the model is scripted unless a test says otherwise."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import tracemalloc

import pytest

from jgdn.checkpoint.locate import DEMO
from jgdn.errors import EngineError
from serve.batch import answer
from serve.batch_files import BatchFiles
from serve.settings import Settings
from tests.serve.conftest import FLAGS
from tests.serve.process import ROOT, eventually, run
from tests.serve.scripted import ScriptedEngine

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 12}


def line(id, url=COMPLETIONS, **body):
    fields = {"custom_id": id, "method": "POST", "url": url, "body": body or {"prompt": f"é\u2028{id}"}}
    return json.dumps(fields, ensure_ascii=False) + "\n"


def results(file):
    return [json.loads(text) for text in file.read_text().splitlines()]


def texts(file):
    return {each["custom_id"]: each["response"]["body"]["choices"][0]["text"] for each in results(file)}


@pytest.fixture
def batch(tmp_path):
    """Runs a batch in this process, with a model that repeats each prompt."""

    def run_batch(content, model="demo", **settings):
        run_batch.engine.submitted.clear()
        (tmp_path / "in.jsonl").write_bytes(content.encode() if isinstance(content, str) else content)
        files = BatchFiles(tmp_path / "in.jsonl", run_batch.output, model)
        try:
            asyncio.run(answer(run_batch.engine, Settings(model_names=("demo",), **settings), files))
        finally:
            files.close()
        return results(run_batch.output)

    run_batch.output = tmp_path / "out.jsonl"
    with ScriptedEngine(lambda prompt: prompt, context=512) as run_batch.engine:
        yield run_batch


def test_a_real_model_gives_the_servers_replies(server, tmp_path):
    bodies = {
        COMPLETIONS: {"prompt": "import os\n", "n": 2, "seed": 3, "temperature": 1},
        CHAT: HELLO,
        "/v1/messages": HELLO,
    }
    (tmp_path / "in").write_text("".join(line(url, url, **body) for url, body in bodies.items()))
    done = run("jgdn", "run-batch", "-i", f"{tmp_path}/in", "-o", f"{tmp_path}/out", "--model", "demo", *FLAGS)
    assert done.returncode == 0 and "3 of 3 lines are answered" in done.stderr and "\r" not in done.stderr

    def said(reply):
        return reply.get("content") or [choice.get("text", choice.get("message")) for choice in reply["choices"]]

    for result, (url, body) in zip(results(tmp_path / "out"), bodies.items(), strict=True):
        assert (result["custom_id"], result["error"], result["response"]["status_code"]) == (url, None, 200)
        assert said(result["response"]["body"]) == said(server.call(url, body).json)


def test_a_bad_line_gets_its_own_error_and_the_rest_go_on(batch):
    cases = [
        (line("slow", prompt="word " * 100, max_tokens=200), "slow", None),
        ('{"custom_id": "torn", "bo\n', None, "The line is not valid JSON"),
        ("[1]\n", None, "must be a JSON object"),
        ('{"url": "/v1/completions", "body": {}}\n', None, "custom_id is not valid. It is required"),
        (line("slow"), "slow", "Line 1 has the same custom_id"),
        (line("route", "/v1/embeddings"), "route", "url must be one of /v1/completions"),
        (line("get").replace("POST", "GET"), "get", "method is not valid"),
        (line("hot", prompt="x", temperature=-1), "hot", "temperature is not valid"),
        (line("long", prompt="word " * 600), "long", "maximum context length is 512"),
        (line("other", prompt="x", model="gpt"), "other", "This server has demo"),
        (line("regex", prompt="x", guided_regex="("), "regex", "guided_regex"),
        (line(7, prompt="x", stream=True, stream_options={"include_usage": True}), 7, None),
        (line("input", "/v1/responses", input="Hi", max_output_tokens=5), "input", None),
    ]
    found = batch("".join(text for text, *_ in cases).encode() + line("latin", prompt="é").encode("cp1252"))
    for number, (result, (_, id, words)) in enumerate(zip(found, [*cases, ("", None, "not UTF-8")], strict=True), 1):
        assert result["custom_id"] == id
        if words:
            assert words in result["error"]["message"] + str(result["error"]["param"])
            assert result["error"]["line"] == number
        else:
            assert (result["error"], result["response"]["status_code"]) == (None, 200)
    assert found[8]["response"]["status_code"] == 400 and found[8]["error"]["code"] == "context_length_exceeded"
    assert found[11]["response"]["body"]["choices"][0]["text"] == "x"


@pytest.mark.parametrize(
    ("encoding", "between"),
    [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\n"), ("utf-8", "\r"), ("utf-8", " \n\n\t\n\ufeff")],
)
def test_files_as_people_save_them(batch, encoding, between):
    batch(between.join(line(id).strip() for id in "ab").encode(encoding))
    assert texts(batch.output) == {"a": "é\u2028a", "b": "é\u2028b"}
    batch(line("a") + line("b"))
    assert not batch.engine.submitted  # it is the same input


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("\n", "has no requests"),
        (json.dumps([json.loads(line("a"))], indent=2), "Line 1: The line is not valid JSON.*jq -c"),
        (b"\x1f\x8b\x08\x08", "uncompressed"),
        (line("a").encode("utf-16")[:-1], "is not valid utf-16"),
    ],
)
def test_a_file_of_another_kind_is_refused_with_the_cause(batch, content, words):
    with pytest.raises(ValueError, match=words):
        batch(content)
    assert not batch.output.exists()


@pytest.mark.parametrize("left", [0, 5, 60, -1])
def test_a_run_resumes_after_a_torn_line_and_with_mended_and_added_lines(batch, left):
    first = batch(line("a") + line("b", prompt="x", top_p=9) + line("c"))
    *whole, last = batch.output.read_bytes().splitlines(keepends=True)
    batch.output.write_bytes(b"".join(whole) + last[:left])
    batch.output.chmod(0o640)
    second = batch(line("new") + line("a") + line("b") + line("c"))
    assert list(texts(batch.output).items()) == [(id, f"é\u2028{id}") for id in ("new", "a", "b", "c")]
    assert second[1] == first[0] and len(batch.engine.submitted) == (2 if left == -1 else 3)
    assert batch.output.stat().st_mode & 0o777 == 0o640 and len(os.listdir(batch.output.parent)) == 2


def test_an_output_that_belongs_to_something_else_is_left_alone(batch):
    batch(line("a") + line("b"))
    ours = batch.output.read_text()
    batch.output.unlink()
    batch(line("a", prompt="x", top_p=9))
    for output, content, model in [
        (ours, line("a") + line("b", prompt="changed"), "demo"),
        (ours, line("a"), "demo"),
        (ours, line("a") + line("b"), "another model"),
        (batch.output.read_text(), line("a"), "demo"),  # nothing but another input's errors
        (line("a"), line("a"), "demo"),
        ("notes", line("a"), "demo"),
        (ours[:50] + "\n" + ours, line("a") + line("b"), "demo"),
    ]:
        batch.output.write_text(output)
        with pytest.raises(ValueError, match="has not been changed"):
            batch(content, model)
        assert batch.output.read_text() == output


def test_two_runs_cannot_share_an_output(batch):
    batch(line("a"))
    running = BatchFiles(batch.output.with_name("in.jsonl"), batch.output, "demo")
    with pytest.raises(ValueError, match="Another run is writing"):
        batch(line("a"))
    running.close()


def test_a_failed_engine_stops_the_run_and_blames_no_line(batch):
    batch.engine._loop.error = EngineError("The engine failed")
    with pytest.raises(EngineError, match="The engine failed"):
        batch(line("a"))
    assert results(batch.output) == []


def test_a_seed_gives_a_line_the_same_draws_wherever_it_is(batch):
    seeds = []
    for ids in ("ab", "b"):
        batch.output.unlink(missing_ok=True)
        batch("".join(map(line, ids)), seed=1)
        seeds.append({each.params.seed for each in batch.engine.submitted})
    assert len(seeds[0]) == 2 and seeds[1] < seeds[0]


def test_the_files_take_no_more_memory_for_ten_times_the_lines(tmp_path):
    def peak(count):
        (tmp_path / "in").write_text("".join(line(str(id)) for id in range(count)))
        tracemalloc.start()
        for _ in range(2):  # the second resumes
            files = BatchFiles(tmp_path / "in", tmp_path / str(count), "demo")
            for each in files.unanswered():
                files.write(each, 200, b"{}")
            files.close()
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert files.kept == count
        return most

    assert peak(200) + 50_000 > peak(2000)


@pytest.mark.slow
def test_the_command_keeps_what_it_finished_through_signals_and_writes_to_a_pipe(tmp_path):
    content = "".join(line(str(id), prompt=f"<say 1 times>{id}</say>") for id in range(1500))
    (tmp_path / "in").write_text(content)
    output, kept = tmp_path / "out", []
    command = [sys.executable, "-m", "tests.serve.scripted", "run-batch", "--model", str(DEMO)]
    files = ["-i", f"{tmp_path}/in", "-o", str(output)]
    output.touch()
    for number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        with subprocess.Popen([*command, *files], cwd=ROOT) as process:
            eventually(lambda kept=kept: output.read_bytes().count(b"\n") > len(kept) + 100)
            process.send_signal(number)
            assert process.wait(10) == status
        before, kept = kept, output.read_text().split("\n")[:-1]
        assert set(before) < set(kept) and len(kept) < 1500
    done = subprocess.run([*command, *files], cwd=ROOT, capture_output=True, text=True, check=True)
    assert f"Answering {1500 - len(kept)} lines" in done.stderr and set(kept) < set(output.read_text().split("\n"))
    assert list(texts(output).items()) == [(str(id), str(id)) for id in range(1500)]

    piped = [*command, "-i", "/dev/stdin", "-o", "/dev/stdout"]
    done = subprocess.run(piped, cwd=ROOT, input=line("a", prompt="x", model="gpt"), capture_output=True, text=True)
    assert (done.returncode, json.loads(done.stdout)["error"]["code"]) == (1, "model_not_found")
    assert "WARNING 0 of 1 lines" in done.stderr
