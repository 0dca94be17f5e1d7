import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from jgdn.common.workers import Workers


def test_threads_share_a_few_processes_which_end_when_dismissed(tmp_path):
    workers, pipe, before = Workers(2), tmp_path / "pipe", set(psutil.Process().children())
    os.mkfifo(pipe)  # each of its ends waits for the other, so two calls must run at once
    with ThreadPoolExecutor(8) as threads:
        read = threads.submit(workers.call, Path.read_text, pipe)
        workers.call(Path.write_text, pipe, "met")
        assert read.result() == "met"
        list(threads.map(lambda _: workers.call(time.sleep, 0.02), range(8)))
    processes = {child.pid for child in set(psutil.Process().children()) - before}
    assert len(processes) == 2 and workers.call(os.getpid) in processes
    assert workers.call(os.write, 1, b"noise") == 5 and workers.call(os.getenv, "JAX_PLATFORMS") == "cpu"
    workers.dismiss()
    assert not any(map(psutil.pid_exists, processes))


def test_a_task_that_fails_or_ends_its_process_says_so_and_the_next_one_runs():
    workers = Workers(1)
    with pytest.raises(RuntimeError, match="ValueError: invalid literal"):
        workers.call(int, "x")
    with pytest.raises(RuntimeError, match="ended with status 3"):
        workers.call(os._exit, 3)
    assert workers.call(abs, -2) == 2
    workers.dismiss()
