import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from jgdn.common.workers import Workers


def test_threads_share_a_few_processes_which_end_when_dismissed():
    workers = Workers(2)
    with ThreadPoolExecutor(4) as threads:
        processes = set(threads.map(lambda _: workers.call(os.getpid), range(8)))
    assert len(processes) == 2 and os.getpid() not in processes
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
