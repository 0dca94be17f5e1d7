"""The replies of one call from Python, while they are under way."""

import asyncio
import contextlib
import queue
import secrets
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

from jgdn.engine.prompts import Order
from jgdn.engine.results import Completion, Token, Update
from jgdn.schedule.request import Request
from jgdn.text.events import Arguments, CallCutOff, CallOpened, End, Text, Thinking
from jgdn.text.grammar import Grammar, GrammarConstraint
from jgdn.text.reply import ReplyParser

if TYPE_CHECKING:
    from jgdn.engine.engine import Engine

News = tuple[int, Update]  # an order's index, and what a step gave it


class Batch:
    """A grammar is a process that holds each of its replies, so orders with one wait until they are near a slot."""

    def __init__(self, engine: "Engine", orders: list[Order]) -> None:
        self._engine, self._orders, self._left = engine, orders, len(orders)
        self._held = deque(index for index, order in enumerate(orders) if order.format)
        self._requests: dict[int, Request] = {}
        self._grammars: dict[str, Grammar] = {}  # by their format
        self._constraints: dict[int, tuple[Grammar, GrammarConstraint]] = {}

    def updates(self) -> Generator[News, None, None]:
        """Every update as it comes. Closing this cancels what is left."""
        inbox: queue.SimpleQueue[News] = queue.SimpleQueue()
        with self._running(inbox.put):
            while self._left:
                yield self._take(*inbox.get())

    async def async_updates(self) -> AsyncGenerator[News, None]:
        inbox: asyncio.Queue[News] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        with self._running(lambda news: loop.call_soon_threadsafe(inbox.put_nowait, news)):
            while self._left:
                yield self._take(*await inbox.get())

    @contextlib.contextmanager
    def _running(self, post: Callable[[News], Any]) -> Iterator[None]:
        self._post = post
        try:
            for index, order in enumerate(self._orders):
                if not order.format:
                    self._submit(index, None)
            self._admit()
            yield
        finally:
            for request in self._requests.values():
                self._engine.cancel(request)
            for grammar in self._grammars.values():
                grammar.close()

    def _submit(self, index: int, constraint: GrammarConstraint | None) -> None:
        ids, params, images, *_ = self._orders[index]
        self._requests[index] = self._engine.submit(ids, params, lambda u: self._post((index, u)), constraint, images)

    def _admit(self) -> None:
        while self._held and len(self._constraints) < 2 * self._engine.max_num_seqs:
            wanted = self._orders[index := self._held.popleft()].format
            assert wanted
            if (key := repr(wanted)) not in self._grammars:
                in_use = [grammar for grammar, _ in self._constraints.values()]
                for idle in [name for name, grammar in self._grammars.items() if grammar not in in_use]:
                    self._grammars.pop(idle).close()
                self._grammars[key] = self._engine.grammars.compile(wanted)
            self._constraints[index] = self._grammars[key], self._grammars[key].constraint()
            self._submit(index, self._constraints[index][1])

    def _take(self, index: int, update: Update) -> News:
        grammar, constraint = self._constraints.get(index, (None, None))
        if update.error:
            raise (grammar and grammar.compiled.done() and grammar.compiled.exception()) or update.error
        if update.finish_reason:
            self._left -= 1
            del self._requests[index]
            if constraint:
                constraint.release()
                del self._constraints[index]
                self._admit()
        return index, update


def completion(order: Order, updates: list[Update]) -> Completion:
    tokens, last = [token for update in updates for token in update.tokens], updates[-1]
    text, scores = "".join(token.text for token in tokens), updates[0].prompt_logprobs
    parts = _parts(order.rules.parser(), tokens, last) if order.rules else {"content": text}
    return Completion(
        text=text,
        token_ids=[token.id for token in tokens],
        # The first token comes from the prompt's pass, which verifies no drafts.
        tokens_per_step=(len(tokens) - 1) / (len(updates) - 1) if len(updates) > 1 else float(len(tokens)),
        usage=last.usage,
        logprobs=[token.logprobs for token in tokens if token.logprobs] or None,
        prompt_logprobs=None if scores is None else list(scores),
        **{"finish_reason": last.finish_reason, **parts},
    )


def _parts(parser: ReplyParser, tokens: list[Token], last: Update) -> dict[str, Any]:
    """A call that was cut off must not be run, so it is left as the text that the model wrote."""
    events = [event for token in tokens for event in parser.feed(token.text, token.id)]
    events += parser.end(str(last.finish_reason), interrupted=last.stop_reason is not None)
    thoughts, content, calls, reason = [], [], list[tuple[str, list[str]]](), None
    for event in events:
        match event:
            case Thinking(text):
                thoughts.append(text)
            case Text(text):
                content.append(text)
            case CallOpened(name):
                calls.append((name, []))
            case Arguments(text):
                calls[-1][1].append(text)
            case CallCutOff(source):
                calls.pop()
                content.append(source)
            case End():
                reason = event.reason
    functions = [{"name": name, "arguments": "".join(pieces)} for name, pieces in calls]
    return {
        "content": "".join(content),
        "reasoning": "".join(thoughts) or None,
        "tool_calls": [{"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": f} for f in functions],
        "finish_reason": reason,
    }
