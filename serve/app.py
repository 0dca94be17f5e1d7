"""The server: `python -m serve.app [MODEL] [flags]`, or `serving` inside a program of your own.

Its imports wait until they are needed, so that the command can answer Ctrl-C from its first moment.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from jgdn.engine.command import interruptible
from serve.settings import Settings

if TYPE_CHECKING:
    from jgdn.engine.engine import Engine


def serving(
    engine: "Engine", settings: Settings | None = None, *, host: str = "127.0.0.1", port: int = 0
) -> AbstractContextManager[str]:
    """Serve an engine from a background thread during a `with` block, which gets its URL. The engine is left open."""
    from serve.listener import in_background

    return in_background(engine, settings or Settings(), host, port)


def main(argv: Sequence[str] | None = None, *, replicated: bool = False) -> None:
    with interruptible("Interrupted before the server was ready.") as on_interrupt:
        from serve import command, flags

        launch = flags.parse(argv, replicated=replicated)
        if replicated or launch.replicas.count > 1:
            command.serve_replicas(launch, on_interrupt)
        else:
            command.serve_alone(launch)


if __name__ == "__main__":
    main()
