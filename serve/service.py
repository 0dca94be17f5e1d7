"""The routes, apart from any HTTP library: app.py and deployments.py both hand requests to a `Service`."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from prometheus_client import CONTENT_TYPE_LATEST

from jgdn.errors import EngineError, RequestError
from jgdn.schedule.sampling_params import refusal
from jgdn.text.grammar import GrammarCompiler
from serve.api.chat import plan_chat, render_prompt
from serve.api.choice import Plan
from serve.api.completions import plan_completion
from serve.api.delivery import event_stream, whole_body
from serve.api.protocol import Json, optional, parse_body, token_ids
from serve.errors import HttpError
from serve.gate import Gate, Request, Response, Route
from serve.metrics import Metrics
from serve.settings import Settings
from serve.worker import Worker

if TYPE_CHECKING:
    from jgdn.engine.engine import Engine

T = TypeVar("T")

_LARGE_BODY = 256 * 2**10
_PAGE = Path(__file__).with_name("chat.html")


class Service:
    """Make it on the event loop that will call it."""

    def __init__(self, engine: "Engine", settings: Settings) -> None:
        self.engine = engine
        self.settings = settings
        self._names = settings.model_names or ("default",)
        self.gate = Gate(settings, self._dispatch)
        self._started = int(time.time())
        self.metrics = Metrics(self._names[0], engine.stats)
        self._worker = Worker(engine, self.metrics)
        self._logging = asyncio.create_task(self.metrics.log_forever())
        # Large bodies have a thread of their own, so that they cannot hold up ordinary requests.
        self._small, self._large = ThreadPoolExecutor(4, "tokenize"), ThreadPoolExecutor(1, "tokenize-large")
        self._draining = False

        compiler = GrammarCompiler(engine.tokenizer, engine.config.vocab_size, engine.end_tokens)
        completion = partial(plan_completion, engine=engine, compiler=compiler)
        chat = partial(plan_chat, engine=engine, compiler=compiler, template_defaults=settings.template_defaults)
        self._routes: dict[str, tuple[str, Route]] = {
            "/": ("GET", self._page),
            "/health": ("GET", self._health),
            "/metrics": ("GET", self._scrape),
            "/v1/models": ("GET", self._models),
            "/v1/completions": ("POST", partial(self._generate, completion)),
            "/v1/chat/completions": ("POST", partial(self._generate, chat)),
            "/tokenize": ("POST", partial(self._compute, self._tokenize)),
            "/detokenize": ("POST", partial(self._compute, self._detokenize)),
        }

    def check_health(self) -> None:
        if self.engine.error is not None:
            raise EngineError(f"The engine has failed: {self.engine.error}")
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

    async def _dispatch(self, request: Request, held: contextlib.AsyncExitStack) -> Response:
        path = "/v1/models" if request.path.startswith("/v1/models/") else request.path
        if path not in self._routes:
            raise HttpError(404, f"There is no route {path[:200]}.")
        method, route = self._routes[path]
        if request.method.replace("HEAD", "GET") != method:
            raise HttpError(405, f"{path} takes {method}.")
        return await route(request, held)

    def _check_model(self, name: str) -> None:
        if name and self.settings.model_names and name not in self._names:
            message = f"The model {name[:200]!r} does not exist. This server has {', '.join(self._names)}."
            raise HttpError(404, message, "model", "model_not_found")

    async def _prepare(self, work: Callable[[Json], T], request: Request, held: contextlib.AsyncExitStack) -> T:
        """Admit a request and read its body. Parsing, templates, tokenising and grammars run off the event loop."""
        self.check_health()
        held.enter_context(self.gate.places(1))
        data = await request.read()

        def run() -> T:
            body = parse_body(data)
            self._check_model(optional(body, "model", ""))
            return work(body)

        pool = self._large if len(data) > _LARGE_BODY else self._small
        return await asyncio.get_running_loop().run_in_executor(pool, run)

    async def _generate(
        self, planner: Callable[[Json], Plan], request: Request, held: contextlib.AsyncExitStack
    ) -> Response:
        arrived = time.monotonic()
        plan = await self._prepare(planner, request, held)
        if len(plan.choices) > self.settings.max_concurrent_requests:
            raise RequestError(f"This server takes {self.settings.max_concurrent_requests} choices at most.", "n")
        held.enter_context(self.gate.places(len(plan.choices) - 1))
        job = held.enter_context(self._worker.run(plan.choices, arrived))
        if not plan.delivery.stream:
            return Response.json(await whole_body(plan, job, self._names[0]))
        events = await held.enter_async_context(contextlib.aclosing(event_stream(plan, job, self._names[0])))
        return Response(events, "text/event-stream", headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def _compute(
        self, work: Callable[[Json], Json], request: Request, held: contextlib.AsyncExitStack
    ) -> Response:
        return await self._prepare(lambda body: Response.json(work(body)), request, held)

    def _tokenize(self, body: Json) -> Json:
        tokenizer = self.engine.tokenizer
        chat = "messages" in body
        text = render_prompt(body, tokenizer, self.settings.template_defaults) if chat else body.get("prompt")
        if not isinstance(text, str):
            raise refusal("prompt", "text, unless there are messages", text)
        tokens = tokenizer.encode(text)
        spelt = [tokenizer.decode([token]) for token in tokens] if optional(body, "return_token_strs", False) else None
        return {"count": len(tokens), "max_model_len": self.engine.max_model_len, "tokens": tokens, "token_strs": spelt}

    def _detokenize(self, body: Json) -> Json:
        return {"prompt": self.engine.tokenizer.decode(token_ids("tokens", body.get("tokens")))}

    async def _models(self, request: Request, held: contextlib.AsyncExitStack) -> Response:
        card = {"object": "model", "created": self._started, "owned_by": "jgdn"}
        card["max_model_len"] = self.engine.max_model_len
        if name := request.path.removeprefix("/v1/models").removeprefix("/"):
            self._check_model(name)
            return Response.json({"id": name, **card})
        return Response.json({"object": "list", "data": [{"id": name, **card} for name in self._names]})

    async def _health(self, request: Request, held: contextlib.AsyncExitStack) -> Response:
        self.check_health()
        return Response.json({"status": "ok"})

    async def _scrape(self, request: Request, held: contextlib.AsyncExitStack) -> Response:
        return Response(self.metrics.render(), CONTENT_TYPE_LATEST)

    async def _page(self, request: Request, held: contextlib.AsyncExitStack) -> Response:
        return Response(_PAGE.read_bytes(), "text/html; charset=utf-8")
