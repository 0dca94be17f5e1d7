"""What the two generating routes have in common: a plan of choices, each turning tokens into events."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from jgdn.engine.results import Token, Update, Usage
from jgdn.schedule.sampling_params import SamplingParams
from jgdn.text.grammar import Grammar
from jgdn.text.tokenizer import Tokenizer
from serve.api.protocol import Delivery, Json


@dataclass(frozen=True)
class Generation:
    """One request to the engine."""

    prompt: list[int]
    params: SamplingParams
    grammar: Grammar | None = None

    def copies(self, n: int) -> Iterator["Generation"]:
        """`n` replies to one prompt. The i-th is the reply that seed + i gives alone."""
        yield self
        for i in range(1, n):
            seed = None if self.params.seed is None else (self.params.seed + i) % 2**64
            yield Generation(self.prompt, replace(self.params, seed=seed), self.grammar and self.grammar.copy())


class Choice(ABC):
    """One entry of `choices`. A whole response is made by joining the events that a stream would have sent."""

    def __init__(self, index: int, generation: Generation, tokenizer: Tokenizer, delivery: Delivery) -> None:
        self.index = index
        self.generation = generation
        self.usage = Usage(len(generation.prompt), 0, 0, 0, 0, 0, 0.0)
        self.sent = 0  # tokens that have become events
        self.reasoning_tokens = 0
        self._tokenizer = tokenizer
        self._delivery = delivery

    def events(self, update: Update) -> Iterator[Json]:
        if not self.sent:
            yield from self._opening(update)
        self.usage = update.usage
        for token in update.tokens:
            self.sent += 1
            event = self._event(token)
            event["drafted"] = token.drafted
            if self._delivery.token_ids:
                event["token_ids"] = [token.id]
            yield event

    def whole(self, events: Sequence[Json]) -> Json:
        choice = {"index": self.index, **self._joined(events), "finish_reason": events[-1]["finish_reason"]}
        logprobs = [event["logprobs"] for event in events if event["logprobs"]]
        keys = logprobs[0] if logprobs else ()
        choice["logprobs"] = {key: [entry for part in logprobs for entry in part[key]] for key in keys} or None
        if self._delivery.token_ids:
            choice["token_ids"] = [token for event in events for token in event.get("token_ids", ())]
        return choice

    def _token_name(self, token: int) -> str:
        """A token as logprobs name it. No two tokens share a name, though some are only part of a character."""
        data = self._tokenizer.token_bytes(token)
        if self._delivery.tokens_as_ids or not data:
            return f"token_id:{token}"
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    @abstractmethod
    def _opening(self, update: Update) -> Iterator[Json]:
        """Events that come before the first token's."""

    @abstractmethod
    def _event(self, token: Token) -> Json: ...

    @abstractmethod
    def _joined(self, events: Sequence[Json]) -> Json:
        """The text or the message that the events add up to."""


@dataclass(frozen=True)
class Plan:
    """A request that has been checked and tokenised."""

    choices: Sequence[Choice]  # n for each prompt in turn
    delivery: Delivery
    id_prefix: str
    whole_object: str
    event_object: str
    prompt_ids_on_top: bool = False  # vLLM puts chat's prompt_token_ids beside the choices, and not in each

    def usage(self) -> Json:
        prompts = [choice.usage for choice in self.choices[:: self.delivery.n]]
        usage = counts(sum(usage.prompt_tokens for usage in prompts), sum(choice.sent for choice in self.choices))
        usage["prompt_tokens_details"] = {"cached_tokens": sum(usage.cached_tokens for usage in prompts)}
        usage["completion_tokens_details"] = {
            "reasoning_tokens": sum(choice.reasoning_tokens for choice in self.choices),
            "accepted_prediction_tokens": sum(choice.usage.accepted_drafts for choice in self.choices),
            "rejected_prediction_tokens": sum(choice.usage.rejected_drafts for choice in self.choices),
        }
        return usage


def counts(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def finite(logprob: float) -> float:
    """JSON has no -Infinity. This is the floor that OpenAI and vLLM use."""
    return max(-9999.0, logprob)
