import os

import pytest

from tests.serve.process import SMALL, running_server
from tests.serve.scripted import ScriptedEngine, scripted_server

DRAFTS = 4
FLAGS = (*SMALL, "--num-speculative-tokens", str(DRAFTS), "--dtype", "float32")


@pytest.fixture(scope="session")
def server():
    """`demo` in a real server process, with speculation on."""
    # Otherwise glibc keeps a step's freed 15 MiB in one thread's arena after another, which the soak takes for a leak.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(8 << 20)}
    with running_server("demo", *FLAGS, env=environment) as server:
        yield server
        assert server.metric("jgdn:compilations_after_ready_total") == 0
        assert "Traceback" not in server.log.read_text()


@pytest.fixture(scope="session")
def client(server):
    with server.client() as client:
        yield client


@pytest.fixture(scope="session")
def _scripted():
    engine = ScriptedEngine(context=4096)
    with scripted_server(engine, api_keys=("secret",)) as server:
        server.engine = engine
        yield server


@pytest.fixture
def scripted(_scripted):
    """A server with a key, whose `engine` takes a script."""
    _scripted.engine.script, _scripted.engine.run, _scripted.engine.step_seconds = "one two three", 3, 0.001
    _scripted.engine.submitted.clear()
    return _scripted
