"""The routes, apart from any HTTP library: listener.py and ray/deployments.py both hand requests to a `Service`."""

import asyncio
import contextlib
import random
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from prometheus_client import CONTENT_TYPE_LATEST

from jgdn.engine.command import version
from jgdn.errors import EngineError, RequestError
from serve import delivery, openapi
from serve.api.errors import HttpError
from serve.api.handler import ApiHandler
from serve.api.model import ServedModel
from serve.api.protocol import Json, parse_body
from serve.api.routes import COMPUTING, GENERATING
from serve.api.stored import ROUTE_HEADER, STORE_BYTES, ResponseStore, Storage, response_id_in, stored_ids
from serve.gate import Gate, Incoming, Response, Route
from serve.media import Fetcher, Found, media_parts
from serve.metrics import HttpMetrics, Metrics
from serve.page import routes as page
from serve.rollouts import Rollouts
from serve.settings import Settings
from serve.worker import Worker

if TYPE_CHECKING:
    from jgdn.engine.engine import Engine

T = TypeVar("T")

MAX_IMAGE_BYTES = 8 * 2**30  # of decoded pixels, in all open requests: a small file can hold a great many
_LARGE_BODY = 256 * 2**10


class Service:
    """The HTTP API of one engine. Make it on the event loop that will call it."""

    def __init__(self, engine: "Engine", settings: Settings) -> None:
        self.engine = engine
        self.settings = settings
        defaults = {**engine.builder.sampling_defaults, "stop_in_thinking": settings.stop_in_thinking}
        builder = replace(engine.builder, sampling_defaults=defaults, template_defaults=settings.template_defaults)
        seeds = None if settings.seed is None else random.Random(settings.seed)
        replies = settings.return_tokens_as_token_ids, settings.enable_force_include_usage
        self.model = ServedModel(builder, settings.model_names, seeds, *replies)
        self._http = HttpMetrics()
        self.gate = Gate(settings, self._dispatch, self._http.observe)
        self._card = {"object": "model", "created": int(time.time()), "owned_by": "jgdn"}
        self._card["max_model_len"] = engine.max_model_len
        self.metrics = Metrics(self.model.names[0], engine.max_model_len, engine.stats)
        self._worker = Worker(engine, self.metrics)
        self._logging = asyncio.create_task(self.metrics.log_forever())
        # Large bodies have a thread of their own, so that they cannot hold up ordinary requests.
        self._small, self._large = ThreadPoolExecutor(4, "tokenize"), ThreadPoolExecutor(1, "tokenize-large")
        self._images, self._image_bytes = ThreadPoolExecutor(4, "images"), 0
        self._draining = False
        share = STORE_BYTES // max(1, len(settings.api_keys))
        self.stores = defaultdict[str | None, ResponseStore](lambda: ResponseStore(share))  # by key

        self._routes: dict[str, tuple[str, Route]] = {
            **dict.fromkeys(page.FILES, ("GET", self._page)),
            "/page/markdown": ("POST", self._markdown),
            "/health": ("GET", self._health),
            "/metrics": ("GET", self._scrape),
            "/version": ("GET", self._version),
            **({"/openapi.json": ("GET", self._openapi)} if settings.openapi else {}),
            "/v1/models": ("GET", self._models),
            **dict.fromkeys(GENERATING, ("POST", self._generate)),
            **dict.fromkeys(COMPUTING, ("POST", self._compute)),
            **(Rollouts(engine, settings).routes if settings.allowed_local_weights_path is not None else {}),
        }

    def check_health(self, *, generating: bool = True) -> None:
        """Raises the error behind a 503. A sleeping engine can tokenize, and holds requests back while it wakes."""
        if reason := self.engine.unavailable_reason if generating else self.engine.error:
            raise EngineError(str(reason))
        if self._draining:
            raise EngineError("The server is shutting down.")

    async def drain(self) -> None:
        """Refuse new requests, let open ones finish, and end those that outlast the timeout with an error."""
        self._draining = True
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.gate.idle.wait(), self.settings.shutdown_timeout)
        finally:
            self._worker.abort_all(EngineError("The server shut down before this request finished."))
            self._logging.cancel()

    async def _dispatch(self, request: Incoming, held: contextlib.AsyncExitStack) -> Response:
        if id := response_id_in(request.path):
            return self._stored(request, id)
        path = "/v1/models" if request.path.startswith("/v1/models/") else request.path
        if path not in self._routes:
            raise HttpError(404, f"There is no route {path[:200]!a}.")
        method, route = self._routes[path]
        if request.method.replace("HEAD", "GET") != method:
            raise HttpError(405, f"{path} takes {method}.")
        return await route(request, held)

    async def _prepare(
        self, work: Callable[[ServedModel, Json], T], request: Incoming, held: contextlib.AsyncExitStack
    ) -> T:
        """Admit a request and read its body. Parsing, templates, tokenising and images run off the event loop."""
        self.check_health(generating=False)
        held.enter_context(self.gate.places(1))
        data = await request.read()
        scope, abandoned = None if self.settings.shared_prefix_cache else request.key_id, threading.Event()
        held.callback(abandoned.set)
        builder = replace(self.model.builder, caller=request.key_id, cache_scope=scope, abandoned=abandoned)
        storage = Storage.of(self.stores[request.key_id], request.headers.get(ROUTE_HEADER))
        model = replace(self.model, builder=builder, storage=storage)

        def run() -> tuple[ServedModel, list[Found] | None, Any]:
            """The model named. Then the result or, if the body or its history may have files, its parts and itself."""
            named = model.named((body := parse_body(data)).get("model", ""))
            parts = list(media_parts(body))
            return (named, parts, body) if parts or stored_ids(body) else (named, None, work(named, body))

        off_loop = asyncio.get_running_loop().run_in_executor
        model, parts, result = await off_loop(self._large if len(data) > _LARGE_BODY else self._small, run)
        if parts is not None:
            await Fetcher(self.settings, model.builder.images).fill_in(parts)
            result = await off_loop(self._images, work, model, result)
        request.hold(0)
        return result

    @contextlib.contextmanager
    def _holding_images(self, handler: ApiHandler) -> Iterator[None]:
        size = sum(image.patches.nbytes for request in handler.requests[:1] for _, image in request.images.placed)
        if size and self._image_bytes and self._image_bytes + size > MAX_IMAGE_BYTES:
            raise HttpError(429, "The server holds as many images as it can.", code="rate_limit_exceeded")
        self._image_bytes += size
        try:
            yield
        finally:
            self._image_bytes -= size

    async def _generate(self, request: Incoming, held: contextlib.AsyncExitStack) -> Response:
        arrived, translate = time.monotonic(), GENERATING[request.path]
        handler = await self._prepare(lambda model, body: translate(model, body, request.id), request, held)
        if len(handler.requests) > self.settings.max_concurrent_requests:
            raise RequestError(f"This server takes {self.settings.max_concurrent_requests} choices at most.", "n")
        held.enter_context(self.gate.places(max(0, len(handler.requests) - 1)))
        held.enter_context(self._holding_images(handler))
        job = await held.enter_async_context(self._worker.run(handler, arrived, delivery.KEEP_ALIVE_SECONDS))

        def report(failure: HttpError | None = None) -> None:
            request.outcome = request.outcome or (failure.summary if failure else delivery.summary(handler))

        held.callback(report)
        headers = {"X-Jgdn-Warning": " ".join(handler.warnings)} if handler.warnings else {}
        if not handler.stream:
            response = await delivery.whole_response(handler, job)
            response.headers |= headers
            return response
        events = await held.enter_async_context(contextlib.aclosing(delivery.event_stream(handler, job, report)))
        headers |= {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return Response(events, "text/event-stream", headers=headers)

    async def _compute(self, request: Incoming, held: contextlib.AsyncExitStack) -> Response:
        work = COMPUTING[request.path]
        return await self._prepare(lambda model, body: Response.json(work(model, body)), request, held)

    def _stored(self, request: Incoming, id: str) -> Response:
        store = self.stores[request.key_id]
        if request.method in ("GET", "HEAD"):
            return Response(store.get(id))
        if request.method != "DELETE":
            raise HttpError(405, "A stored response takes GET or DELETE.")
        store.delete(id)
        return Response.json({"id": id, "object": "response.deleted", "deleted": True})

    async def _models(self, request: Incoming, held: contextlib.AsyncExitStack) -> Response:
        cards = {name: {"id": name, **self._card} for name in self.model.names}
        for name, adapter in dict(self.model.builder.adapters).items():
            cards[name] = {"id": name, **self._card, "root": adapter.path, "parent": self.model.names[0]}
        if name := request.path.removeprefix("/v1/models").removeprefix("/"):
            self.model.named(name)
            return Response.json(cards.get(name, {"id": name, **self._card}))
        return Response.json({"object": "list", "data": list(cards.values())})

    async def _health(self, request: Incoming, held: contextlib.AsyncExitStack) -> Response:
        request.outcome = None
        self.check_health()
        return Response.json({"status": "ok"})

    async def _scrape(self, request: Incoming, held: contextlib.AsyncExitStack) -> Response:
        request.outcome = None
        return Response(self.metrics.render() + self._http.render(), CONTENT_TYPE_LATEST)

    async def _openapi(self, request: Incoming, held: contextlib.AsyncExitStack) -> Response:
        return Response.json(openapi.document(self.settings.root_path, bool(self.settings.api_keys)))

    async def _version(self, request: Incoming, held: contextlib.AsyncExitStack) -> Response:
        return Response.json({"version": version()})

    async def _page(self, request: Incoming, held: contextlib.AsyncExitStack) -> Response:
        return page.send_file(request)

    async def _markdown(self, request: Incoming, held: contextlib.AsyncExitStack) -> Response:
        held.enter_context(self.gate.places(1))
        return await page.parse_markdown(request)
