"""The chat format's options, and every spelling of them: whether the model thinks, how hard, and for how long."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from jgdn.errors import RequestError, validate
from jgdn.text.schema import Json

Effort = Literal["none", "off", "minimal", "low", "medium", "high", "xhigh", "max"]
Budget = Annotated[int, Meta(ge=-1, lt=2**31)]  # -1 is no limit


class _Reasoning(Struct):
    """`reasoning`, as in OpenAI's Responses API and OpenRouter."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: Budget | None = None
    exclude: bool | None = None


class _Thinking(Struct):
    """Anthropic's `thinking`, which some clients send in a chat too."""

    type: Literal["enabled", "disabled", "adaptive", "between_tools"] | None = None
    budget_tokens: Budget | None = None
    display: str | None = None
    clear_thinking: bool | None = None


class _OutputConfig(Struct):
    effort: Effort | None = None


class _Switches(Struct):
    """The thinking fields. They may be at a request's top level, in its chat_template_kwargs, or in the defaults."""

    enable_thinking: bool | None = None
    thinking: bool | _Thinking | None = None
    think: bool | Effort | None = None
    reasoning: _Reasoning | None = None
    reasoning_effort: Effort | None = None
    output_config: _OutputConfig | None = None
    thinking_token_budget: Budget | None = None
    thinking_budget: Budget | None = None
    preserve_thinking: bool | None = None
    clear_thinking: bool | None = None
    include_reasoning: bool | None = None

    @property
    def _output_effort(self) -> Effort | None:
        return self.output_config.effort if self.output_config else None

    def settings(self) -> Json:
        """The settings, each under one name. Where two spellings differ, the first here wins."""
        reasoning = self.reasoning or _Reasoning()
        block = self.thinking if isinstance(self.thinking, _Thinking) else _Thinking()
        effort = _first(self.reasoning_effort, reasoning.effort, self.think if isinstance(self.think, str) else None)
        effort, unswitched = ("none" if each == "off" else each for each in (effort, self._output_effort))
        switches = (self.enable_thinking, self.thinking, self.think, reasoning.enabled)
        by_type = block.type and block.type in ("enabled", "adaptive")
        cleared = _first(self.clear_thinking, block.clear_thinking)
        settings = {
            "enable_thinking": _first(*(switch for switch in switches if isinstance(switch, bool)), by_type),
            "implied": _first(effort and effort != "none", True if reasoning.max_tokens else None),
            # Anthropic's effort says nothing of whether to think.
            "reasoning_effort": _first(effort, unswitched),
            "preserve_thinking": _first(self.preserve_thinking, None if cleared is None else not cleared),
            "budget": _first(
                self.thinking_token_budget, self.thinking_budget, block.budget_tokens, reasoning.max_tokens
            ),
            "shown": _first(
                self.include_reasoning,
                None if reasoning.exclude is None else not reasoning.exclude,
                False if block.display == "omitted" else None,
            ),
        }
        return {name: value for name, value in settings.items() if value is not None}


class _TemplateFields(Struct):
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    split_special_tokens: bool | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)


CHAT_TYPES = _Switches, _TemplateFields
CHAT_FIELDS = (*_Switches.__struct_fields__, *_TemplateFields.__struct_fields__)


@dataclass(frozen=True)
class ChatOptions:
    variables: Json  # for the chat format
    budget: int | None
    shown: bool  # the client gets the thinking
    asked: Json  # what this request itself said
    contradictory: bool  # it has a switch and an effort, of which only one turns thinking on

    @classmethod
    def of(cls, body: Json, defaults: Mapping[str, Any]) -> "ChatOptions":
        """A request's chat_template_kwargs override its other fields, and those override the defaults."""
        fields = validate(body, _TemplateFields)
        kwargs = fields.chat_template_kwargs
        for name in kwargs.keys() & {"padding", "max_length", "tokenizer_kwargs"}:
            message = f"chat_template_kwargs.{name} is not supported: it is for the tokenizer, not the template."
            raise RequestError(message, "chat_template_kwargs")
        said = validate(body, _Switches).settings() | validate(kwargs, _Switches, "chat_template_kwargs").settings()
        asked = _with_switch(said)
        contradictory = "reasoning_effort" in said and said.get("implied") not in (None, asked.get("enable_thinking"))
        settings = default_settings(defaults) | asked
        budget, shown = settings.pop("budget", -1), settings.pop("shown", True)
        top = {name: body[name] for name in fields.__struct_fields__ if name in body and name != "chat_template_kwargs"}
        return cls(
            {**defaults, **top, **kwargs, **settings}, None if budget < 0 else budget, shown, asked, contradictory
        )


def default_settings(defaults: Mapping[str, Any]) -> Json:
    return _with_switch(validate(defaults, _Switches).settings())


def _with_switch(said: Json) -> Json:
    """Where nothing says on or off, asking for an effort says on."""
    settings = dict(said)
    if (implied := settings.pop("implied", None)) is not None:
        settings.setdefault("enable_thinking", implied)
    return settings


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)
