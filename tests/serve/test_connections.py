"""More connections than the process may have open files."""

import contextlib
import logging
import resource
import socket
import time
from urllib.parse import urlsplit

import psutil
import pytest

from jgdn.checkpoint.locate import DEMO
from serve import access_log, listener
from serve.process import raise_file_limit
from tests.serve.process import eventually, running_server
from tests.serve.scripted import ScriptedEngine, scripted_server

LIMIT = 1024
ENDLESS = b'{"prompt": "x", "max_tokens": 200000, "ignore_eos": true, "stream": true}'
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"


@pytest.fixture(scope="module")
def limited():
    """The server's command, with a hard limit that it cannot raise."""
    raise_file_limit()
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 2 * LIMIT:
        pytest.skip("this process may not open enough connections")
    with running_server(str(DEMO), "--shutdown-timeout", "0", module="tests.serve.scripted", files=LIMIT) as server:
        assert psutil.Process(server.process.pid).rlimit(resource.RLIMIT_NOFILE) == (LIMIT, LIMIT)
        yield server
        assert "Traceback" not in server.log.read_text()


@contextlib.contextmanager
def connections(server, count, sent):
    address = urlsplit(server.url)
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(socket.create_connection((address.hostname, address.port), timeout=60)).sendall(sent)
        yield


@pytest.mark.parametrize("sent", [b"", b"POST /v1/comp", HEAD % 9], ids=["silent", "half a line", "no body"])
def test_idle_connections_block_neither_health_nor_a_stream(limited, sent):
    with contextlib.closing(limited.open("/v1/completions", ENDLESS)) as connection:
        stream, before = connection.getresponse(), limited.log.read_text()
        with connections(limited, 1100, sent):
            start = time.monotonic()
            assert limited.call("/health").status == 200 and time.monotonic() - start < 5
            assert limited.call("/v1/completions", {"prompt": "x"}).json["choices"][0]["text"] == "one two three"
            assert len(stream.read(2**20)) == 2**20 and psutil.Process(limited.process.pid).num_fds() < 0.6 * LIMIT
    assert limited.call("/health").status == 200
    assert limited.log.read_text().count("\n") < before.count("\n") + 20


def test_requests_with_no_body_are_counted_in_one_line_and_malformed_ones_in_none(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(access_log, "WINDOW_SECONDS", 2.0)
    with scripted_server(ScriptedEngine(), api_keys=("key",)) as server:
        with connections(server, 30, HEAD % 9), connections(server, 30, b"GET / HTTP/1.1\r\nBad Header\r\n\r\n"):
            assert [server.call("/tokenize", {"prompt": "x"}).status for _ in range(12)] == [200] * 12
        eventually(lambda: "20 more requests with no body had status 401" in caplog.text)
        assert (caplog.text.count(" 401 in 0"), caplog.text.count(" 200 in "), len(caplog.records)) == (10, 12, 23)
        server.call("/v1/models", headers={})
        eventually(lambda: "GET /v1/models 401" in caplog.text)


def test_requests_beyond_the_limit_get_429_and_leave_room_for_health(monkeypatch):
    monkeypatch.setattr(listener, "MAX_OPEN_FILES", 40)
    with scripted_server(ScriptedEngine(run=1, step_seconds=0.1)) as server, contextlib.ExitStack() as stack:
        streams = [stack.enter_context(contextlib.closing(server.open("/v1/completions", ENDLESS))) for _ in range(18)]
        assert {stream.getresponse().status for stream in streams} == {200}
        assert (server.call("/v1/completions", ENDLESS).status, server.call("/health").status) == (429, 200)
