"""vLLM's routes for a trainer that samples from this server: pausing it, and giving it adapters and weights."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from jgdn.errors import RequestError, refusal, validate
from serve.api.errors import HttpError
from serve.api.protocol import Json, parse_body
from serve.gate import Incoming, Response, Route
from serve.settings import Settings

if TYPE_CHECKING:
    from jgdn.engine.engine import Engine

FLAG = "--allowed-local-weights-path"


class _Unload(Struct):
    lora_name: str


class _Load(_Unload):
    lora_path: str
    load_inplace: bool = False


class _Update(Struct):
    weight_dir: str


def allowed_folder(settings: Settings) -> Path:
    """The folder that the routes may read. Without it, or without a key, a server with them does not start."""
    given = settings.allowed_local_weights_path or ""
    if not os.path.isdir(os.path.expanduser(given)):
        raise ValueError(f"{FLAG} must be a folder, not {given!r}")
    if not settings.api_keys:
        raise ValueError(f"{FLAG} needs --api-key, or anyone who reaches the server could replace its model")
    return Path(given).expanduser().resolve()


class Rollouts:
    def __init__(self, engine: "Engine", settings: Settings) -> None:
        self._engine, self._names, self._root = engine, settings.model_names, allowed_folder(settings)

    @property
    def routes(self) -> dict[str, tuple[str, Route]]:
        """They take no place among the open requests, which a pause may have brought to their limit."""
        engine = self._engine
        actions: dict[str, Callable[[Json], None]] = {
            "/pause": lambda fields: engine.pause_generation(fields.get("mode", "abort")),
            "/resume": lambda _: engine.resume_generation(),
            "/sleep": lambda _: engine.sleep(),
            "/wake_up": lambda _: engine.wake_up(),
            "/reset_prefix_cache": lambda _: engine.reset_prefix_cache(),
            "/update_weights": self._update_weights,
            **dict.fromkeys(("/v1/load_lora_adapter", "/load_lora_adapter"), self._load_adapter),
            "/v1/unload_lora_adapter": lambda fields: engine.unload_lora_adapter(validate(fields, _Unload).lora_name),
        }
        states = {f"/{name}": ("GET", self._state(name)) for name in ("is_paused", "is_sleeping")}
        return states | {path: ("POST", _off_the_loop(action)) for path, action in actions.items()}

    def _state(self, name: str) -> Route:
        async def route(request: Incoming, held: contextlib.AsyncExitStack) -> Response:
            return Response.json({name: getattr(self._engine, name)})

        return route

    def _update_weights(self, fields: Json) -> None:
        self._engine.update_weights(self._folder(validate(fields, _Update).weight_dir, "weight_dir"))

    def _load_adapter(self, fields: Json) -> None:
        body = validate(fields, _Load)
        if body.lora_name in self._names:
            raise refusal("lora_name", "another name than the model's own", body.lora_name)
        folder = self._folder(body.lora_path, "lora_path")
        self._engine.load_lora_adapter(body.lora_name, folder, load_inplace=body.load_inplace)

    def _folder(self, given: str, field: str) -> Path:
        """A folder from which no path leads out of the root. Its one refusal tells nothing of what is outside."""
        with contextlib.suppress(OSError, ValueError, RuntimeError):  # a loop of links is one of these
            folder = (self._root / given).resolve(strict=True)
            is_in_a_hub_cache = (folder / "refs").exists()  # whose text would name the folder to read
            if folder.is_dir() and not is_in_a_hub_cache and self._is_confined(folder, set()):
                return folder
        message = f"{field} must be a folder of plain files under {FLAG}, with no link that leads out of that."
        raise RequestError(message, field)

    def _is_confined(self, path: Path, seen: set[Path]) -> bool:
        if not (path := path.resolve(strict=True)).is_relative_to(self._root):
            return False
        if path in seen or not path.is_dir():
            return path in seen or path.is_file()  # reading a pipe would never end
        seen.add(path)
        return all(self._is_confined(entry, seen) for entry in path.iterdir())


def _off_the_loop(action: Callable[[Json], None]) -> Route:
    """A route whose fields are in its query or its body, and which answers once the action is done."""

    async def route(request: Incoming, held: contextlib.AsyncExitStack) -> Response:
        data = await request.read()

        def run() -> None:
            try:
                action({**request.query, **(parse_body(data) if data else {})})
            except RequestError as error:
                raise HttpError(
                    404 if error.code == "model_not_found" else 400, str(error), error.param, error.code
                ) from None
            except ValueError as error:  # a checkpoint or an adapter that is refused
                raise RequestError(str(error)) from None

        await asyncio.to_thread(run)
        return Response.json({"status": "ok"})

    return route
