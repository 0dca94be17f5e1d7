"""Run a real server on loopback, and speak plain HTTP to it."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from tests.compiling import as_for_users

MAX_MODEL_LEN = 1024
SMALL = ("--max-num-seqs", "4", "--max-model-len", str(MAX_MODEL_LEN), "--max-num-batched-tokens", "64")
ROOT = Path(__file__).parents[2]


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    data: bytes

    @property
    def json(self) -> Any:
        return json.loads(self.data, parse_constant=_not_json)

    @property
    def events(self) -> list[Any]:
        """A stream's events, having checked its framing."""
        *events, done, rest = self.data.replace(b": keep-alive\n\n", b"").decode().split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        assert all(event.startswith("data: ") for event in events)
        return [json.loads(event[6:], parse_constant=_not_json) for event in events]

    @property
    def named_events(self) -> list[Any]:
        """The events of a stream in which each has an `event:` line, having checked that against its type."""
        *blocks, rest = self.data.decode("ascii").split("\n\n")
        pairs = [re.fullmatch(r"event: (.*)\ndata: (.*)", block).groups() for block in blocks]
        events = [json.loads(data, parse_constant=_not_json) for _, data in pairs]
        assert not rest and [name for name, _ in pairs] == [event["type"] for event in events]
        return events


def _not_json(constant: str) -> None:
    raise AssertionError(f"JSON has no {constant}")


@dataclass
class Server:
    url: str
    process: subprocess.Popen | None = None
    log: Path | None = None
    key: str | None = None

    def open(self, path: str, body: Any = None, headers: Mapping[str, str] | None = None, method: str | None = None):
        """A connection on which a request has been sent: a POST if it has a body."""
        address = urlsplit(self.url)
        connection = http.client.HTTPConnection(address.hostname, address.port, timeout=120)
        if headers is None:
            headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, dict(headers))
        return connection

    def call(self, *request: Any, **options: Any) -> Reply:
        with contextlib.closing(self.open(*request, **options)) as connection:
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def client(self):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0, timeout=120)

    def anthropic(self):
        import anthropic

        return anthropic.Anthropic(base_url=self.url, api_key=self.key or "none", max_retries=0, timeout=120)

    def samples(self) -> list[Any]:
        families = text_string_to_metric_families(self.call("/metrics").data.decode())
        return [sample for family in families for sample in family.samples]

    def metric(self, name: str, **labels: str) -> float:
        found = [s.value for s in self.samples() if s.name == name and labels.items() <= s.labels.items()]
        assert found, f"There is no series {name} with {labels}"
        return sum(found)

    def wait_until_idle(self) -> None:
        gauges = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
        eventually(lambda: not any(map(self.metric, gauges)))


def eventually(condition: Callable[[], Any], seconds: float = 60) -> Any:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Not true within {seconds} seconds"
        time.sleep(0.02)
    return result


def run(module: str, *arguments: str) -> subprocess.CompletedProcess:
    command = [sys.executable, "-m", module, *arguments]
    return subprocess.run(command, cwd=ROOT, env=_environment(arguments), capture_output=True, text=True, timeout=300)


def _environment(arguments: tuple[str, ...], env: Mapping[str, str] | None = None) -> Mapping[str, str] | None:
    """Those with the SMALL sizes share their programs, which are worth compiling well."""
    shared = " ".join(SMALL) in " ".join(arguments) and arguments.count("--max-model-len") == 1
    return as_for_users(env) if shared else env


@contextlib.contextmanager
def running_server(
    *arguments: str, module: str = "serve.app", env: Mapping[str, str] | None = None, files: int | None = None
) -> Iterator[Server]:
    """`python -m MODULE ARGUMENTS` on a free port, from when it is ready until the block ends.

    `files` is its limit on open files.
    """
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log.txt"
        with log.open("wb") as output:
            command = [sys.executable, "-m", module, *arguments, "--port", "0"]
            if files:
                command = ["sh", "-c", f'ulimit -n {files} && exec "$@"', "sh", *command]
            env = _environment(arguments, env)
            process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=output, stderr=subprocess.STDOUT)

        def ready() -> re.Match | None:
            assert process.poll() is None, log.read_text()
            return re.search(r"Serving .* at (https?://\S+)\n", log.read_text())

        try:
            key = arguments[arguments.index("--api-key") + 1] if "--api-key" in arguments else None
            yield Server(eventually(ready, 600)[1], process, log, key)
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()
            print(log.read_text()[-20_000:])  # shown if the test failed
