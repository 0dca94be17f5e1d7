"""The Ray Serve application: one ingress, and the engine replicas behind it."""

import contextlib
import socket
from collections.abc import Iterator
from typing import Any

import ray
from ray import serve as ray_serve
from ray.serve.config import RequestRouterConfig
from ray.serve.context import _get_global_client

from jgdn.engine.options import MOST_REQUESTS
from jgdn.errors import EngineError
from serve.flags import Launch
from serve.ray.deployments import Ingress, Replica
from serve.settings import Settings

NAME = "jgdn"
_BY_SESSION = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"


def _build(launch: Launch, settings: Settings) -> ray_serve.Application:
    available, gpus = ray.cluster_resources().get("GPU", 0), launch.gpus_per_replica
    if gpus is None:
        gpus = launch.options["tensor_parallel_size"] if available else 0
    if launch.ray_address is None and gpus * launch.replicas > available:  # a cluster may grow to fit
        raise EngineError(f"{launch.replicas} replicas need {gpus * launch.replicas:g} GPUs. There are {available:g}.")
    common: dict[str, Any] = {
        "graceful_shutdown_timeout_s": settings.shutdown_timeout,
        "graceful_shutdown_wait_loop_s": 0.2,
        "logging_config": {"enable_access_log": False},
    }
    replica = ray_serve.deployment(Replica, **common).options(
        num_replicas=launch.replicas,
        ray_actor_options={"num_cpus": 0, "num_gpus": gpus},
        # A replica whose slots are all taken passes a request on to the next in the ring.
        max_ongoing_requests=launch.options["max_num_seqs"] or MOST_REQUESTS,
        request_router_config=RequestRouterConfig(
            request_router_class=_BY_SESSION, request_router_kwargs={"num_fallback_replicas": launch.replicas - 1}
        ),
        health_check_period_s=2,
    )
    most = 2 * settings.max_concurrent_requests  # so that the server's own limit answers first, with a 429
    ingress = ray_serve.deployment(Ingress, ray_actor_options={"num_cpus": 0}, max_ongoing_requests=most, **common)
    return ingress.bind(replica.bind(launch.model, launch.options, settings), settings)


@contextlib.contextmanager
def running(launch: Launch, settings: Settings, listener: socket.socket) -> Iterator[None]:
    """Serves during the block, and drains after it. A cluster's other applications are left alone."""
    app, port = _build(launch, settings), listener.getsockname()[1]
    listener.close()  # Ray's proxy takes the port over, before any replica loads its model
    ray_serve.start(http_options={"host": launch.host, "port": port})
    host = _get_global_client().http_config.host  # a Serve that was running already keeps its own
    if host != launch.host and not settings.api_keys:
        raise EngineError(f"Ray Serve already listens on {host}. Pass --api-key, or --host {host} to need no key.")
    try:
        ray_serve.run(app, name=NAME)
        yield
    finally:
        ray_serve.delete(NAME)


def abandon() -> None:
    """Asks the cluster to remove the application, without waiting for that."""
    ray_serve.delete(NAME, _blocking=False)
