"""/v1/chat/completions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from jgdn.device.table import MAX_LOGPROBS
from jgdn.engine.results import Token, Update
from jgdn.errors import RequestError
from jgdn.schedule.sampling_params import MAX_BIAS, SamplingParams, integer
from jgdn.text.grammar import GrammarCompiler
from jgdn.text.template import END_THINK, TOOL_CALL, ends_in_thinking
from jgdn.text.tokenizer import Tokenizer
from serve.api.choice import Choice, Generation, Plan, finite
from serve.api.formats import asked_format, request_grammar
from serve.api.protocol import Delivery, Json, optional, refuse_unsupported, sampling_fields
from serve.reply import ReplyParser
from serve.tools import ToolUse

if TYPE_CHECKING:
    from jgdn.engine.engine import Engine


def plan_chat(body: Json, engine: "Engine", compiler: GrammarCompiler, template_defaults: Mapping[str, Any]) -> Plan:
    refuse_unsupported(body)
    if body.get("echo"):
        raise RequestError("echo is supported only on /v1/completions.", "echo", "unsupported_parameter")
    tokenizer, delivery, use = engine.tokenizer, Delivery.parse(body), ToolUse.parse(body)
    params = _params(body, engine)
    text = render_prompt(body, tokenizer, template_defaults)
    tool_format = tokenizer.template.tool_format if tokenizer.template else None
    if use.tools and tool_format is None:
        raise RequestError("This model's chat template has no format for tool calls.", "tools")
    if body.get("tools") and not use.tools and TOOL_CALL in tokenizer.added:
        # With tool_choice "none" the tools stay in the prompt, which keeps its cached prefix, and cannot be called.
        params = replace(params, logit_bias={**params.logit_bias, tokenizer.added[TOOL_CALL]: -MAX_BIAS})
    prompt = tokenizer.encode(text)
    engine.check(prompt, params)

    thinking, verbatim = ends_in_thinking(text), asked_format(body) is not None
    grammar = request_grammar(body, compiler, use, tool_format, thinking=thinking)
    with_reasoning = optional(body, "include_reasoning", True)
    choices = []
    for index, generation in enumerate(Generation(prompt, params, grammar).copies(delivery.n)):
        parser = ReplyParser(thinking=thinking, use=use, end_think=tokenizer.added.get(END_THINK), verbatim=verbatim)
        choices.append(ChatChoice(index, generation, tokenizer, delivery, parser, with_reasoning))
    return Plan(choices, delivery, "chatcmpl", "chat.completion", "chat.completion.chunk", prompt_ids_on_top=True)


def render_prompt(body: Json, tokenizer: Tokenizer, template_defaults: Mapping[str, Any]) -> str:
    reasoning: Json = optional(body, "reasoning", {})
    variables: Json = {"reasoning_effort": body.get("reasoning_effort", reasoning.get("effort"))}
    for name in ("enable_thinking", "add_generation_prompt", "continue_final_message"):
        variables[name] = optional(body, name, False) if name in body else None
    variables["tools"] = optional(body, "tools", []) or None
    given = {name: value for name, value in variables.items() if value is not None}
    if "reasoning_effort" in given:  # asking for an effort overrides a server that does not think by default
        given.setdefault("enable_thinking", given["reasoning_effort"] != "none")
    variables = {**template_defaults, **given, **optional(body, "chat_template_kwargs", {})}
    return tokenizer.render_chat(body.get("messages", ()), **variables)


def _params(body: Json, engine: "Engine") -> SamplingParams:
    limit = "max_completion_tokens" if "max_completion_tokens" in body else "max_tokens"
    logprobs = optional(body, "logprobs", False)
    top = integer("top_logprobs", body.get("top_logprobs", 0), 0, MAX_LOGPROBS)
    if top and not logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    max_tokens = integer(limit, body[limit], 1, 2**31 - 1) if limit in body else None
    return engine.params(**sampling_fields(body), max_tokens=max_tokens, logprobs=top if logprobs else None)


class ChatChoice(Choice):
    def __init__(
        self,
        index: int,
        generation: Generation,
        tokenizer: Tokenizer,
        delivery: Delivery,
        parser: ReplyParser,
        with_reasoning: bool,
    ) -> None:
        super().__init__(index, generation, tokenizer, delivery)
        self._parser = parser
        self._with_reasoning = with_reasoning

    def _opening(self, update: Update) -> Iterator[Json]:
        delta = {"role": "assistant", "content": ""}
        yield {"index": self.index, "delta": delta, "logprobs": None, "finish_reason": None}

    def _event(self, token: Token) -> Json:
        parser, was_thinking = self._parser, self._parser.thinking
        delta = parser.feed(token.text, token.id, token.finish_reason)
        self.reasoning_tokens += was_thinking or parser.thinking
        if not self._with_reasoning and "reasoning" in delta:
            del delta["reasoning"], delta["reasoning_content"]
        logprobs = None
        if token.logprobs:
            top = [self._logprob(*alternative) for alternative in token.logprobs.top]
            logprobs = {"content": [self._logprob(token.id, token.logprobs.logprob) | {"top_logprobs": top}]}
        return {"index": self.index, "delta": delta, "logprobs": logprobs, "finish_reason": parser.finish_reason}

    def _joined(self, events: Sequence[Json]) -> Json:
        return {"message": join_deltas([event["delta"] for event in events])}

    def _logprob(self, token: int, logprob: float) -> Json:
        data = list(self._tokenizer.token_bytes(token))
        return {"token": self._token_name(token), "logprob": finite(logprob), "bytes": data}


def join_deltas(deltas: Sequence[Json]) -> Json:
    """The message that a client builds from a stream."""
    content = "".join(delta.get("content", "") for delta in deltas)
    reasoning = "".join(delta.get("reasoning", "") for delta in deltas) or None
    calls: dict[int, list[Json]] = {}
    for delta in deltas:
        for piece in delta.get("tool_calls", ()):
            calls.setdefault(piece["index"], []).append(piece)
    message: Json = {"role": "assistant", "content": content or (None if calls else "")}
    message |= {"reasoning": reasoning, "reasoning_content": reasoning}
    for pieces in calls.values():
        arguments = "".join(piece["function"]["arguments"] for piece in pieces)
        function = {"name": pieces[0]["function"]["name"], "arguments": arguments}
        message.setdefault("tool_calls", []).append({"id": pieces[0]["id"], "type": "function", "function": function})
    return message
