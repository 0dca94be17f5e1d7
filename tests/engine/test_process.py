"""An engine inside someone's program: it changes no setting, and nothing that goes wrong leaves a caller waiting."""

import os
import subprocess
import sys
import threading

import pytest

import jgdn
from tests.checkpoints import BLOCK_SHAPE, TWO_LAYERS, write_checkpoint
from tests.compiling import FLAGS
from tests.engine.conftest import PLAIN, start
from tests.engine.driver import on_its_thread, submit

GUEST = """
import asyncio, gc, logging, os, signal, sys, threading, urllib.request, warnings
import jax

def settings():
    return dict(
        environment=dict(os.environ), jax=dict(jax.config.values), switch=sys.getswitchinterval(),
        recursion=sys.getrecursionlimit(), gc=(gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        signals=[signal.getsignal(number) for number in signal.valid_signals()],
        hooks=(sys.excepthook, threading.excepthook),
        logging=(logging.root.level, list(logging.root.handlers)), policy=type(asyncio.get_event_loop_policy()),
    )

body = b'{{"messages": [{{"role": "user", "content": "a"}}], "max_tokens": 2}}'
before = settings()
import jgdn
from serve.app import serving
with jgdn.Engine(sys.argv[1], **{options}) as engine, serving(engine, port=0) as url:
    urllib.request.urlopen(url + "/v1/chat/completions", body)
    after = settings()
    if not (child := os.fork()):
        for use in (lambda: engine.generate([1]), lambda: next(engine.stream([1])), lambda: jgdn.Engine(sys.argv[1])):
            try:
                use()
            except jgdn.EngineError as error:
                print(error, flush=True)
        engine.close()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0 and engine.generate([1], max_tokens=1).token_ids
after["jax"] = {{name: after["jax"][name] for name in before["jax"]}}  # libraries add their own
assert after == before, [(before[name], after[name]) for name in before if before[name] != after[name]]
"""


def run(program, *arguments, **environment):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_serving_changes_no_global_setting_and_a_forked_child_is_refused(tiny):
    refusals = run(GUEST.format(options=PLAIN | {"max_num_batched_tokens": 128, "warmup": False}), tiny).splitlines()
    assert len(refusals) == 3 and all("fork" in line for line in refusals)


def test_a_step_that_does_not_return_ends_every_request(tiny):
    engine, released = start(tiny, **PLAIN, step_timeout=1), threading.Event()
    assert engine.generate([1], max_tokens=2).token_ids  # compiling takes longer, and is not counted
    engine._loop.runner.finish = lambda *_: released.wait()
    replies = on_its_thread(engine, lambda: [submit(engine, [1]) for _ in range(3)])
    assert all("within 1 seconds" in str(reply.wait().updates[-1].error) for reply in replies)
    with pytest.raises(jgdn.EngineError, match="step_timeout"):
        engine.generate([1])
    engine.close()
    released.set()


@pytest.mark.slow
def test_as_many_devices_as_cores_do_not_wait_for_each_other(tmp_path):
    """A LAPACK call waits for XLA's thread pool. With a device on each of its threads, none is left to serve it."""
    program = """
import os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import jgdn
with jgdn.Engine(sys.argv[1], tensor_parallel_size=2, max_num_seqs=8, warmup=False, step_timeout=30) as engine:
    print(len(engine.generate([[1] * n for n in (1, 7, 63, 64, 130, 300)], max_tokens=20)))
    assert not any("lapack" in program.result().as_text() for program in engine._loop.runner._compiled.values())
"""
    folder = write_checkpoint(tmp_path, moe=True, **BLOCK_SHAPE, **TWO_LAYERS)
    assert run(program, folder, XLA_FLAGS=f"{FLAGS} --xla_force_host_platform_device_count=2") == "6\n"
