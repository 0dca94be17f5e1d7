"""Joins a Ray cluster, or starts one on this machine. It must be the first to import ray."""

import contextlib
import os
import signal
from collections.abc import Iterator
from unittest import mock

import psutil


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Connects to Ray during the block. A local Ray keeps to loopback, and contacts nothing beyond this machine."""
    if address is None:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # despite its name, this keeps Linux on loopback too
    import ray

    handler = signal.getsignal(signal.SIGTERM)
    try:
        # With the dashboard and usage statistics both off, Ray still starts the dashboard's process, which asks the
        # AWS, Azure and Google metadata services where it runs. No option stops that, and Serve does not need the
        # process. Looking for TPUs can ask Google's too.
        with mock.patch("ray._private.node.Node.start_api_server"):
            if address is None:
                ray.init(address="local", include_dashboard=False, resources={"TPU": 0}, object_store_memory=2**30)
            else:
                ray.init(address=address)
        signal.signal(signal.SIGTERM, handler)  # Ray has put in its own
        yield
    finally:
        ray.shutdown()


def kill_local() -> None:
    """Ends a local Ray at once. Its processes are this one's descendants, and may be starting more."""
    stopped: set[psutil.Process] = set()
    while found := set(psutil.Process().children(recursive=True)) - stopped:
        for process in found:
            with contextlib.suppress(psutil.Error):
                process.suspend()
        stopped |= found
    for process in stopped:
        with contextlib.suppress(psutil.Error):
            process.kill()
