"""`jgdn run-batch`: answers a file of requests. Each goes to a `Service`, as it would in the server."""

import asyncio
import hashlib
import logging
import os
import sqlite3
import sys
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from jgdn.common.progress import progress_bar
from jgdn.engine.command import interruptible, leave
from jgdn.engine.options import Options
from jgdn.errors import EngineError
from serve import access_log, flags, process
from serve.api.protocol import to_json
from serve.batch_files import BatchFiles, Line
from serve.gate import Incoming
from serve.service import Service
from serve.settings import Settings

if TYPE_CHECKING:
    from jgdn.engine.engine import Engine

log = logging.getLogger("jgdn.serve")

_LINES_PER_SLOT = 3  # open at a time, so that the next is tokenised and queued when a slot comes free
# The engine's options that decide what a reply says, and so must be the same when a run resumes.
_ANSWER_OPTIONS = """
    revision load_format quantization hf_overrides generation_config override_generation_config chat_template
"""


def main(argv: Sequence[str] | None = None) -> None:
    with interruptible("jgdn run-batch: interrupted. The same command goes on from here."):
        launch, source, destination = flags.parse_batch(argv)
        process.set_up(launch.settings.log_level, launch.environment, launch.notes)
        for name in (access_log.log.name, "jgdn.serve.stats"):  # the output and the progress bar say as much
            logging.getLogger(name).disabled = True
        try:
            files = _run(launch, source, destination)
        except (ValueError, OSError, EngineError, sqlite3.Error) as error:
            leave(f"jgdn run-batch: {error}")
        counts = f"{files.total - files.failed} of {files.total} lines are answered in {destination}"
        if files.failed:
            log.warning("%s. Errors: %d, as on %s", counts, files.failed, files.first_error)
        else:
            log.info("%s.", counts)
        leave("jgdn run-batch: every line failed." if files.failed == files.total else None)


def _run(launch: flags.Launch, source: Path, destination: Path) -> BatchFiles:
    files = BatchFiles(source, destination, _identity(launch))  # first, since loading a model can take minutes
    if files.kept:
        log.info("%d of %d lines are answered already.", files.kept, files.total)
    if files.kept < files.total:
        from jgdn.engine.engine import Engine

        log.info("Answering %d lines with %s.", files.total - files.kept, launch.model)
        engine = Engine(launch.model, **launch.options)
        process.tune_interpreter()
        asyncio.run(answer(engine, launch.settings, files))
    files.close()
    return files


def _identity(launch: flags.Launch) -> str:
    model, settings = os.path.realpath(launch.model) if os.path.isdir(launch.model) else launch.model, launch.settings
    options = [launch.options[name] for name in _ANSWER_OPTIONS.split()]
    if launch.options["lora_modules"] or launch.options["logprobs_mode"] != Options.logprobs_mode:
        options += [launch.options["lora_modules"], launch.options["logprobs_mode"]]
    return repr((model, options, settings.template_defaults, settings.seed))


async def answer(engine: "Engine", settings: Settings, files: BatchFiles) -> None:
    """Writes a result for each line that has none. If the engine fails, this raises, and the open lines get none."""
    service = Service(engine, replace(settings, api_keys=(), max_concurrent_requests=sys.maxsize))
    lines = files.unanswered()

    async def work() -> None:
        for line in lines:
            if line.fault:
                files.write(line)
            else:
                files.write(line, *await _respond(service, line))
            bar.update()

    with progress_bar("Answering", files.total, "line", initial=files.kept, smoothing=0) as bar:
        await asyncio.gather(*(work() for _ in range(_LINES_PER_SLOT * engine.max_num_seqs)))


async def _respond(service: Service, line: Line) -> tuple[int, bytes]:
    """The status and the body that the server gives this line."""

    async def body() -> AsyncIterator[bytes]:
        yield data

    url, data = await asyncio.to_thread(_request, line, service.settings.seed)
    while True:
        async with service.gate.respond(Incoming("POST", url, {"x-request-id": line.id}, body())) as response:
            whole = response.body if isinstance(response.body, bytes) else b"".join([x async for x in response.body])
        if response.status >= 500:
            service.check_health()
        if response.status != 429:
            return response.status, whole
        await asyncio.sleep(0.1)  # other lines' images fill the memory for now


def _request(line: Line, seed: int | None) -> tuple[str, bytes]:
    url, body = line.request()
    if seed is not None and body.get("seed") is None:  # from the line, so that it is the same after a resume
        body["seed"] = int.from_bytes(hashlib.sha256(b"%d %s" % (seed, line.custom_id)).digest()[:8])
    return url, to_json(body | {"stream": False, "stream_options": None, "store": False})


if __name__ == "__main__":
    main()
