"""The server: `python -m serve.app [MODEL] [flags]`, or `serving` inside a program of your own.

Its imports wait until they are needed, so that the command can answer Ctrl-C from its first moment.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from jgdn.engine.command import interruptible
from serve.settings import Settings, environment_keys

if TYPE_CHECKING:
    from jgdn.engine.engine import Engine


def serving(
    engine: "Engine", settings: Settings | None = None, *, host: str = "127.0.0.1", port: int = 0
) -> AbstractContextManager[str]:
    """Serves an engine from a background thread during a `with` block, which gets its URL. The engine stays open."""
    from serve.listener import in_background

    return in_background(engine, settings or Settings(api_keys=environment_keys()), host, port)


def main(argv: Sequence[str] | None = None, *, replicated: bool = False) -> None:
    with interruptible("Interrupted before the server was ready.") as on_interrupt:
        from serve import command, flags

        command.serve(flags.parse(argv, replicated=replicated), on_interrupt)


if __name__ == "__main__":
    main()
