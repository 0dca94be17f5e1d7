"""What runs in Ray's actors: an ingress that checks the key and hashes each request's prefix, and the engine replicas.

Ray routes, restarts and drains. Each replica is a `Service`, as a lone server is.
"""

import asyncio
import contextlib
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
from ray.serve._private import replica as ray_replica
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from jgdn.errors import EngineError, RequestError
from serve.api import stored
from serve.api.errors import HttpError
from serve.api.protocol import parse_body
from serve.api.routes import dialect_of
from serve.gate import Gate, Incoming, Response
from serve.metrics import HttpMetrics, render_replicas
from serve.process import configure_logging, tune_interpreter
from serve.ray.affinity import prefix_key
from serve.service import Service
from serve.settings import Settings, is_loopback

_PROBE_SECONDS = 10.0

Lent = tuple[str | None, list[stored.Entries]]  # a key, and what the replicas have stored that its request names


def _set_up_actor(settings: Settings) -> None:
    configure_logging(settings.log_level)
    if is_loopback(ray.util.get_node_ip_address()):  # Serve would open each actor's gRPC port on every interface
        add_port = ray_replica.add_port_to_grpc_server
        ray_replica.add_port_to_grpc_server = lambda server, at: add_port(server, at.replace("[::]", "127.0.0.1"))


class Replica:
    async def __init__(self, model: str, options: Mapping[str, Any], settings: Settings) -> None:  # type: ignore[misc]
        from jgdn.engine.engine import Engine

        _set_up_actor(settings)
        self._name = ray_serve.get_replica_context().replica_id.unique_id
        self._service = Service(await asyncio.to_thread(Engine, model, **options), settings)
        tune_interpreter()

    async def respond(
        self, method: str, path: str, headers: Mapping[str, str], data: bytes, lent: Lent
    ) -> AsyncIterator[Response | bytes]:
        """Yields the whole response, or one with an empty body and then the chunks of a stream or a long answer."""

        async def body() -> AsyncIterator[bytes]:
            yield data

        for entries in lent[1]:
            self._service.stores[lent[0]].update(entries)
        async with self._service.gate.respond(Incoming(method, path, headers, body())) as response:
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

    async def export(self, key_id: str | None, ids: list[str]) -> stored.Entries:
        return await asyncio.to_thread(self._service.stores[key_id].export, ids)

    async def forget(self, key_id: str | None, id: str) -> None:
        with contextlib.suppress(HttpError):
            self._service.stores[key_id].delete(id)

    async def scrape(self) -> tuple[str, list[Metric]]:
        return self._name, self._service.metrics.families()


class Ingress:
    def __init__(self, replicas: DeploymentHandle, settings: Settings) -> None:
        _set_up_actor(settings)
        self._replicas, self._root = replicas, settings.root_path
        self._http = HttpMetrics()
        self._gate = Gate(settings, self._route, self._http.observe)

    async def __call__(self, request: starlette.requests.Request) -> starlette.responses.Response:
        headers = {
            name.decode("latin-1"): value.decode(errors="surrogateescape") for name, value in request.headers.raw
        }
        incoming = Incoming(request.method, request.url.path, headers, request.stream())
        incoming.outcome = None  # a replica logs what reaches it
        async with contextlib.AsyncExitStack() as held:
            response = await held.enter_async_context(self._gate.respond(incoming))
            head = (response.status, response.headers, response.content_type)
            if isinstance(response.body, bytes):
                return starlette.responses.Response(response.body, *head)
            return _Stream(held.pop_all(), response.body, *head)

    async def _route(self, request: Incoming, held: contextlib.AsyncExitStack) -> Response:
        if request.path == "/health":
            if None not in await self._ask_all("check_health"):
                raise EngineError("No replica is healthy.")
            return Response.json({"status": "ok"})
        if request.path == "/metrics":
            scraped = [answer for answer in await self._ask_all("scrape") if isinstance(answer, tuple)]
            return Response(render_replicas(dict(scraped)) + self._http.render(), CONTENT_TYPE_LATEST)

        held.enter_context(self._gate.places(1))
        data = await request.read()
        prefix, ids = await asyncio.to_thread(_about, data)
        ids += filter(None, [in_path := stored.response_id_in(request.path)])
        session = request.headers.get("x-session-id") or prefix or uuid.uuid4().hex
        route = stored.route_in(ids) or stored.route_of(session)
        # A full replica's requests spill over to another, so stored responses travel with those that name them.
        found = await self._ask_all("export", request.key_id, ids) if ids else []
        lent = request.key_id, [entries for entries in found if isinstance(entries, dict)]
        headers = {**request.headers, "content-encoding": "identity", "x-request-id": request.id}
        headers[stored.ROUTE_HEADER] = route
        call = self._forward(route, request.method, self._root + request.path, headers, data, lent)
        response = await anext(await held.enter_async_context(contextlib.aclosing(call)))
        if in_path and request.method == "DELETE":
            await self._ask_all("forget", request.key_id, in_path)
        if response.content_type == "text/event-stream":
            response.body = await held.enter_async_context(contextlib.aclosing(_relay(call, request.path)))
        elif not response.body:
            response.body = call  # a client sees from its Content-Length if the replica is lost part-way
        return response

    async def _forward(self, session: str, *request: Any) -> AsyncGenerator[Any]:
        """Streams `respond` from this session's replica. Closing the generator cancels the call."""
        call: Any = self._replicas.options(method_name="respond", stream=True, session_id=session).remote(*request)
        try:
            async for item in call:
                yield item
        except (RayError, RayServeException) as error:
            message = f"The replica that served this request was lost ({type(error).__name__}). Send it again."
            raise EngineError(message) from error
        finally:
            call.cancel()

    async def _ask_all(self, method: str, *arguments: Any) -> list[Any]:
        """Calls a method on every replica, for its answer or exception. These calls do not wait behind requests."""
        with contextlib.suppress(TimeoutError, RayError, RayServeException):
            async with asyncio.timeout(_PROBE_SECONDS):
                return await self._replicas.broadcast(method, *arguments).results_async(return_exceptions=True)
        return []


def _about(data: bytes) -> tuple[str | None, list[str]]:
    """A body's prefix key, and the stored responses and items that it names."""
    try:
        return prefix_key(body := parse_body(data)), stored.stored_ids(body)
    except (RequestError, HttpError):
        return None, []  # a replica will say what is wrong


async def _relay(call: AsyncIterator[bytes], path: str) -> AsyncGenerator[bytes]:
    try:
        async for chunk in call:
            yield chunk
    except EngineError as error:
        yield dialect_of(path).error_event(HttpError.of(error))


class _Stream(starlette.responses.StreamingResponse):
    """A streamed response that frees what its request holds when it has been sent, or its client has left."""

    def __init__(self, held: contextlib.AsyncExitStack, *response: Any) -> None:
        super().__init__(*response)
        self._held = held

    async def __call__(self, *asgi: Any) -> None:  # type: ignore[override]
        async with self._held:
            await super().__call__(*asgi)
