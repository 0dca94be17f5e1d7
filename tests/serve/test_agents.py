"""Real coding agents, set up as docs/agents.md says, against a scripted model. `.ci/agents` installs them."""

import itertools
import logging
import os
import re
import socket
import subprocess

import pytest

from jgdn.text.tokenizer import Tokenizer
from serve import service
from tests.pdfs import pdf_of
from tests.pictures import TEMPLATE, file_of, picture
from tests.serve.process import ROOT
from tests.serve.scripted import ScriptedEngine, scripted_server, seeing_engine
from tests.text.demo import call

PACKAGES = ROOT / ".agents" / "node_modules"
CLAUDE = ["node", PACKAGES / "@anthropic-ai/claude-code/cli-wrapper.cjs"]
CODEX = ["node", PACKAGES / "@openai/codex/bin/codex.js"]
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PACKAGES.is_dir(), reason="run .ci/agents first")]

GUIDE = (ROOT / "docs" / "agents.md").read_text()
NOTE, TASK = "The word is pelican.", "What does note.txt say?"


@pytest.fixture
def run_agent(tmp_path):
    """Its home is empty. Its proxy is a socket here, which shows whether it tried to reach more than the server."""
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "note.txt").write_text(NOTE)
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        proxies = dict.fromkeys(
            ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"), f"http://127.0.0.1:{proxy.getsockname()[1]}"
        )
        base = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "NO_PROXY": "127.0.0.1", **proxies}

        def run(*command, **environment):
            options = {"capture_output": True, "text": True, "stdin": subprocess.DEVNULL, "timeout": 120}
            done = subprocess.run(command, cwd=tmp_path / "work", env=base | environment, **options)
            print(done.stdout, done.stderr)
            return done

        yield run
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            print(proxy.accept()[0].recv(200))


def documented(language, server):
    (block,) = [block for block in re.findall(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL) if "127.0.0.1" in block]
    return block.replace("http://127.0.0.1:8000", server.url).replace("Qwen/Qwen3.5-27B-FP8", "demo")


def claude_environment(server):
    return dict(re.findall(r"(\w+)=(\S+)", documented("sh", server)))


def configure_codex(server, home, context=262_144):
    (home / ".codex").mkdir()
    (home / ".codex" / "config.toml").write_text(documented("toml", server).replace("262144", str(context)))


def reading(tool_call):
    """A model that thinks, makes this call, and then says what the result held."""

    def script(prompt):
        thinking = "I should look.\n</think>\n\n" if prompt.endswith("<think>\n") else ""
        result = re.search(r"<tool_response>\n.*?The word is (\w+)", prompt.partition(TASK)[2], re.DOTALL)
        return thinking + (f"It names a {result[1]}." if result else tool_call)

    return script


def assert_one_conversation(engine):
    """The second prompt goes on from the first and its reply, so a prefix cache can serve it."""
    first, second = (engine.tokenizer.decode(each.prompt) for each in engine.submitted)
    assert second.startswith(first + engine.script(first)) and "billing" not in first


def test_claude_code_reads_a_file_and_goes_on(run_agent, tmp_path):
    engine = ScriptedEngine(reading(call("Read", file_path=tmp_path / "work" / "note.txt", limit="5")))
    with scripted_server(engine, api_keys=("secret",)) as server:
        done = run_agent(*CLAUDE, "--print", TASK, **claude_environment(server))
    assert (done.returncode, done.stdout.strip()) == (0, "It names a pelican.")
    assert_one_conversation(engine)


def test_codex_runs_a_command_and_goes_on(run_agent, tmp_path):
    engine = ScriptedEngine(reading(call("exec_command", cmd="cat note.txt", login="false")))
    with scripted_server(engine, api_keys=("secret",)) as server:
        configure_codex(server, tmp_path)
        done = run_agent(*CODEX, "exec", "--skip-git-repo-check", "--strict-config", TASK, JGDN_API_KEY="secret")
    assert (done.returncode, done.stdout.strip()) == (0, "It names a pelican.")
    assert_one_conversation(engine)


def test_claude_code_reads_a_pdf_and_sixty_screenshots_and_goes_on(run_agent, tmp_path, monkeypatch):
    sizes, parse = [], service.parse_body
    monkeypatch.setattr(service, "parse_body", lambda data: sizes.append(len(data)) or parse(data))
    work, names = tmp_path / "work", ["note.pdf", *(f"{number}.png" for number in range(60))]
    (work / "note.pdf").write_bytes(pdf_of(NOTE, "The end."))
    for number in range(60):
        (work / f"{number}.png").write_bytes(file_of(picture(420, 300, number)))
    batches = [names[:1], *(names[start : start + 10] for start in range(1, 61, 10))]

    def script(prompt):
        if (turn := prompt.count("<|im_start|>assistant") - 1) < len(batches):
            return "\n".join(call("Read", file_path=work / name) for name in batches[turn])
        return f"It names a {re.search(r'The word is (.*)[.]', prompt)[1]}."

    (folder := tmp_path / "model").mkdir()
    engine = seeing_engine(folder, script=script, run=100, context=262_144)
    engine.tokenizer._chat_format = Tokenizer(folder, TEMPLATE + "{# <function= <parameter= #}").chat_format
    with scripted_server(engine) as server:
        done = run_agent(*CLAUDE, "--print", TASK, **claude_environment(server))
    assert (done.returncode, done.stdout.strip()) == (0, "It names a pelican.")
    assert len({image.digest for _, image in engine.submitted[-1].images.placed}) == 62 and max(sizes) > 28 * 2**20


def never_done(tool_call):
    """A model that makes call after call, sums up when it is asked to, and finishes once it sees its summary."""
    numbers = itertools.count()

    def script(prompt):
        thinking = "</think>\n\n" if prompt.endswith("<think>\n") else ""
        if "So far, so good." in prompt:
            return thinking + "Finished."
        if "<tool_response>" in prompt and "summary" in prompt.rpartition("</tool_response>")[2]:
            return thinking + "<summary>So far, so good.</summary>"
        return thinking + tool_call(next(numbers))

    return script


def write_long_files(folder):
    for number in range(20):
        (folder / f"{number}.txt").write_text(f"line {number}\n" * 600)


def test_claude_code_shortens_its_history_when_the_context_is_full(run_agent, tmp_path, caplog):
    caplog.set_level(logging.INFO, "jgdn")
    write_long_files(tmp_path / "work")
    engine = ScriptedEngine(
        never_done(lambda n: call("Read", file_path=tmp_path / "work" / f"{n}.txt")), context=40_000
    )
    with scripted_server(engine) as server:
        done = run_agent(*CLAUDE, "--print", TASK, **claude_environment(server))
    assert done.stdout.strip() == "Finished." and "400 in" in caplog.text and "context_length_exceeded" in caplog.text


@pytest.mark.parametrize("knows_the_size", [True, False])
def test_codex_shortens_its_history_in_time_or_sees_that_the_context_is_full(run_agent, tmp_path, knows_the_size):
    write_long_files(tmp_path / "work")
    engine = ScriptedEngine(never_done(lambda n: call("exec_command", cmd=f"cat {n}.txt")), context=40_000)
    with scripted_server(engine) as server:
        configure_codex(server, tmp_path, 40_000 if knows_the_size else 262_144)
        done = run_agent(*CODEX, "exec", "--skip-git-repo-check", TASK, JGDN_API_KEY="secret")
    assert done.stdout.strip() == "Finished." if knows_the_size else "ran out of room" in done.stderr
