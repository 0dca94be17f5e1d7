"""The Ray Serve application: a front that checks the key and names each request's prefix, and the engine replicas.

Ray routes, restarts and drains. Each replica is a `Service`, as in app.py.
"""

import asyncio
import contextlib
import ipaddress
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from dataclasses import replace
from typing import Any

import ray
import starlette.requests
import starlette.responses
from prometheus_client import CONTENT_TYPE_LATEST, Metric
from ray import serve as ray_serve
from ray.exceptions import RayError
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from jgdn.errors import EngineError
from serve.api.delivery import error_event
from serve.app import configure_logging, tune_interpreter
from serve.gate import Gate, Request, Response
from serve.metrics import render_replicas
from serve.ray.affinity import prefix_key
from serve.service import Service
from serve.settings import Settings

_BY_SESSION = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_PROBE_SECONDS = 10.0


def _stay_on_loopback() -> None:
    """Serve opens a gRPC port on every interface in each replica, even on a Ray that is bound to loopback."""
    if not ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback:
        return
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", "127.0.0.1"))


class Replica:
    async def __init__(self, model: str, options: Mapping[str, Any], settings: Settings) -> None:  # type: ignore[misc]
        from jgdn.engine.engine import Engine

        _stay_on_loopback()
        configure_logging()
        self._name = ray_serve.get_replica_context().replica_id.unique_id
        self._service = Service(await asyncio.to_thread(Engine, model, **options), settings)
        tune_interpreter()

    async def respond(
        self, method: str, path: str, headers: Mapping[str, str], data: bytes
    ) -> AsyncIterator[Response | bytes]:
        """The whole response, or a stream's response with an empty body and then its chunks."""

        async def body() -> AsyncIterator[bytes]:
            yield data

        async with self._service.gate.respond(Request(method, path, headers, body())) as response:
            response.headers["X-Replica"] = self._name
            if isinstance(response.body, bytes):
                yield response
                return
            yield replace(response, body=b"")
            async for chunk in response.body:
                yield chunk

    async def check_health(self) -> None:
        """Ray calls this, and replaces a replica that raises."""
        self._service.check_health()

    async def scrape(self) -> tuple[str, list[Metric]]:
        return self._name, self._service.metrics.families()


class Front:
    def __init__(self, replicas: DeploymentHandle, settings: Settings) -> None:
        _stay_on_loopback()
        self._replicas = replicas
        self._gate = Gate(settings, self._route)

    async def __call__(self, incoming: starlette.requests.Request) -> starlette.responses.Response:
        request = Request(incoming.method, incoming.url.path, incoming.headers, incoming.stream())
        async with contextlib.AsyncExitStack() as held:
            response = await held.enter_async_context(self._gate.respond(request))
            head = (response.status, response.headers, response.content_type)
            if isinstance(response.body, bytes):
                return starlette.responses.Response(response.body, *head)
            return _Stream(held.pop_all(), response.body, *head)

    async def _route(self, request: Request, held: contextlib.AsyncExitStack) -> Response:
        if request.path == "/health":
            if None not in await self._ask_all("check_health"):
                raise EngineError("No replica is healthy.")
            return Response.json({"status": "ok"})
        if request.path == "/metrics":
            scraped = [answer for answer in await self._ask_all("scrape") if isinstance(answer, tuple)]
            return Response(render_replicas(dict(scraped)), CONTENT_TYPE_LATEST)

        held.enter_context(self._gate.places(1))
        data = await request.read()
        session = request.headers.get("x-session-id") or await asyncio.to_thread(prefix_key, data) or uuid.uuid4().hex
        handle = self._replicas.options(method_name="respond", stream=True, session_id=session)
        call: Any = handle.remote(request.method, request.path, dict(request.headers), data)
        held.callback(call.cancel)
        try:
            response = await anext(call)
        except (RayError, RayServeException) as error:
            raise _lost(error) from error
        if response.content_type == "text/event-stream":
            response.body = await held.enter_async_context(contextlib.aclosing(_relay(call)))
        return response

    async def _ask_all(self, method: str) -> list[Any]:
        """Each replica's answer or exception. These calls do not wait behind requests."""
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                return await self._replicas.broadcast(method).results_async(return_exceptions=True)
        except (TimeoutError, RayError, RayServeException):
            return []


class _Stream(starlette.responses.StreamingResponse):
    """Frees what its request holds when it has been sent, or its client has left."""

    def __init__(self, held: contextlib.AsyncExitStack, *response: Any) -> None:
        super().__init__(*response)
        self._held = held

    async def __call__(self, *asgi: Any) -> None:  # type: ignore[override]
        async with self._held:
            await super().__call__(*asgi)


async def _relay(call: AsyncIterator[bytes]) -> AsyncGenerator[bytes]:
    try:
        async for chunk in call:
            yield chunk
    except (RayError, RayServeException) as error:
        yield error_event(_lost(error))


def _lost(error: Exception) -> EngineError:
    return EngineError(f"The replica that served this request was lost ({type(error).__name__}). Send it again.")


def application(
    model: str, options: Mapping[str, Any], settings: Settings, *, replicas: int, gpus_per_replica: float
) -> ray_serve.Application:
    """`options` are the keywords of each replica's `Engine`."""
    common: dict[str, Any] = {
        "graceful_shutdown_timeout_s": settings.shutdown_timeout,
        "graceful_shutdown_wait_loop_s": 0.2,
        "logging_config": {"enable_access_log": False},
    }
    engines = ray_serve.deployment(
        Replica,
        num_replicas=replicas,
        ray_actor_options={"num_cpus": 0, "num_gpus": gpus_per_replica},
        # A replica whose slots are all taken passes a request on to the next in the ring.
        max_ongoing_requests=options["max_num_seqs"],
        request_router_config=RequestRouterConfig(
            request_router_class=_BY_SESSION, request_router_kwargs={"num_fallback_replicas": replicas - 1}
        ),
        health_check_period_s=2,
        **common,
    )
    front = ray_serve.deployment(
        Front,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=2 * settings.max_concurrent_requests,  # so that its own limit answers first, with a 429
        **common,
    )
    return front.bind(engines.bind(model, options, settings), settings)
