"""What the three chat dialects share: a conversation becomes a prompt, and its reply's tokens become events."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jgdn.engine.results import Token, Update
from jgdn.schedule.sampling_params import SamplingParams
from jgdn.text.events import Event
from jgdn.text.formats import Asked
from jgdn.text.image_options import BOUNDS
from jgdn.text.images import Chat
from jgdn.text.reply import ReplyParser
from jgdn.text.rules import ReplyRules
from jgdn.text.tags import THINK
from jgdn.text.tools import ToolUse
from serve.api.handler import ApiHandler, Choice
from serve.api.model import ServedModel
from serve.api.protocol import Json, frame
from serve.api.thinking import ChatOptions


@dataclass(frozen=True)
class Conversation:
    """A request of any dialect, in the terms of a chat."""

    messages: Sequence[Json]
    options: ChatOptions
    tools: Sequence[Json] = ()  # as the template shows them
    use: ToolUse = field(default_factory=ToolUse)
    asked: Asked | None = None

    def encode(self, model: ServedModel, body: Json, *, whole: bool = False) -> Chat:
        tools: Json = {"tools": list(self.tools)} if self.tools else {}
        return model.chat(self.messages, tools | self.options.variables, body.get(BOUNDS), whole=whole)


class ChatPrompt:
    """A conversation's tokens, and how a reply to them is to be sampled, held and read."""

    def __init__(self, model: ServedModel, conversation: Conversation, body: Json) -> None:
        self._model, self._conversation, self._body = model, conversation, body
        self.ids, self._decode_images = conversation.encode(model, body)
        self._rules = ReplyRules(model.tokenizer, self.ids, body, conversation.use, conversation.asked)
        assert model.tokenizer.template
        self.format = self._rules.format
        self.warnings = conversation.options.warnings(model.tokenizer.template.source, self._rules.thinking)

    def params(self, **fields: Any) -> SamplingParams:
        conversation, added = self._conversation, self._model.tokenizer.added
        budget = conversation.options.budget if THINK in added else None  # with no tag, there is no thinking to limit
        params = self._model.params(self._body, thinking_token_budget=budget, **fields)
        return self._rules.restrained(params, bool(conversation.tools))

    def choices(self, params: SamplingParams, n: int = 1) -> list[Choice]:
        """Images are decoded last, once the prompt is known to fit."""
        choices = self._model.choices([self.ids], params, n)
        images = self._decode_images(params.cache_salt)
        return [replace(choice, images=images) for choice in choices]

    def room(self, limit: int | None) -> int | None:
        """Agents ask for more tokens than a small context has, so their limit is cut to what is left."""
        return limit and max(1, min(limit, self._model.context - len(self.ids)))

    def reply(self) -> "Reply":
        return Reply(self._rules.parser())


class Reply:
    def __init__(self, parser: ReplyParser) -> None:
        self._parser = parser
        self.thinking_tokens = 0

    def events(self, token: Token, update: Update) -> list[Event]:
        was_thinking = self._parser.thinking
        events = self._parser.feed(token.text, token.id)
        self.thinking_tokens += was_thinking or self._parser.thinking
        if token.finish_reason:
            events += self._parser.end(token.finish_reason, interrupted=update.stop_reason is not None)
        return events


class PartsExchange(ApiHandler):
    """One reply as a list of parts, each opened, written and closed by named events: Messages and Responses."""

    def __init__(self, prompt: ChatPrompt, choices: Sequence[Choice], stream: bool) -> None:
        super().__init__(choices, stream, prompt.format if choices else None, prompt.warnings)
        self._reply = prompt.reply()
        self._pieces: list[str] = []  # of the part under way

    def events(self, index: int, update: Update) -> Iterator[Json]:
        for token in update.tokens:
            for event in self._reply.events(token, update):
                yield from self._translate(event, update)

    def frame(self, events: Iterable[Json]) -> bytes:
        return frame(events, named=True)

    def _take(self) -> str:
        text, self._pieces = "".join(self._pieces), []
        return text

    @abstractmethod
    def _translate(self, event: Event, update: Update) -> Iterator[Json]: ...
