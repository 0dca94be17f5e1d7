"""The Ray Serve application: one front, and the replicas behind it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ray import serve as ray_serve
from ray.serve.config import RequestRouterConfig

NAME = "jgdn"
_BY_SESSION = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"


class Sizes(NamedTuple):
    replicas: int
    gpus_each: float
    requests_each: int
    requests: int
    shutdown_seconds: float


def build(
    front: type, front_arguments: Sequence[Any], replica: type, replica_arguments: Sequence[Any], sizes: Sizes
) -> ray_serve.Application:
    """The front is made with a handle on the replicas, and then its own arguments."""
    common: dict[str, Any] = {
        "graceful_shutdown_timeout_s": sizes.shutdown_seconds,
        "graceful_shutdown_wait_loop_s": 0.2,
        "logging_config": {"enable_access_log": False},
    }
    replicas = ray_serve.deployment(
        replica,
        num_replicas=sizes.replicas,
        ray_actor_options={"num_cpus": 0, "num_gpus": sizes.gpus_each},
        # A replica whose slots are all taken passes a request on to the next in the ring.
        max_ongoing_requests=sizes.requests_each,
        request_router_config=RequestRouterConfig(
            request_router_class=_BY_SESSION, request_router_kwargs={"num_fallback_replicas": sizes.replicas - 1}
        ),
        health_check_period_s=2,
        **common,
    )
    fronts = ray_serve.deployment(
        front,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=2 * sizes.requests,  # so that its own limit answers first, with a 429
        **common,
    )
    return fronts.bind(replicas.bind(*replica_arguments), *front_arguments)


@contextlib.contextmanager
def running(app: ray_serve.Application, host: str, port: int) -> Iterator[None]:
    """Ready during the block, and drained after it. A cluster's other applications are left alone."""
    ray_serve.start(http_options={"host": host, "port": port})
    try:
        ray_serve.run(app, name=NAME)
        yield
    finally:
        ray_serve.delete(NAME)


def abandon() -> None:
    """Have the cluster remove it, without waiting for that."""
    ray_serve.delete(NAME, _blocking=False)
