"""Turn the messages that clients send into the prompt that a checkpoint's chat template writes."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from jgdn.errors import RequestError
from jgdn.schedule.sampling_params import refusal

if TYPE_CHECKING:
    import jinja2

Message = Mapping[str, Any]
ToolFormat = Literal["xml", "json"]

THINK, END_THINK = "<think>", "</think>"
TOOL_CALL, END_TOOL_CALL = "<tool_call>", "</tool_call>"
MESSAGE_START = "<|im_start|>"

_ROLES = {"developer": "system", "function": "tool"} | {role: role for role in ("system", "user", "assistant", "tool")}
# Templates take only low, medium and xhigh.
_EFFORTS = {"minimal": "low", "low": "low", "medium": "medium", "high": "xhigh", "xhigh": "xhigh", "max": "xhigh"}
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}  # and its field
_CONTINUE_HERE = "\ue000continue here\ue000"


class ChatTemplate:
    """A Jinja template, rendered in a sandbox with the settings and helpers that transformers gives it."""

    def __init__(self, source: str, special_tokens: Mapping[str, str] | None = None) -> None:
        self.source = source
        self._special_tokens = dict(special_tokens or {})

    @property
    def tool_format(self) -> ToolFormat | None:
        """What stands inside <tool_call>: function and parameter tags, or one JSON object."""
        return "xml" if "<function=" in self.source else "json" if TOOL_CALL in self.source else None

    def render(
        self,
        messages: Sequence[Message],
        /,
        *,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> str:
        """The prompt. `variables` go to the template: tools, enable_thinking, reasoning_effort or any other."""
        turns = normalise(messages)
        if continue_final_message:
            if add_generation_prompt:
                message = "continue_final_message and add_generation_prompt cannot both be true."
                raise RequestError(message, "continue_final_message")
            turns[-1]["content"] += _CONTINUE_HERE + " "  # the space shows whether the template trims
        elif add_generation_prompt is None:
            add_generation_prompt = True
        context = self._special_tokens | _with_effort(variables)
        try:
            text = self._compiled.render(context, messages=turns, add_generation_prompt=bool(add_generation_prompt))
        except Exception as error:  # a template is a program, and fails on odd input in any way that Python can
            raise RequestError(f"The chat template refused these messages: {error}", "messages") from error
        if not continue_final_message:
            return text
        head, found, tail = text.rpartition(_CONTINUE_HERE)
        if not found:
            raise RequestError("The chat template leaves out the final message.", "continue_final_message")
        return head if tail.startswith(" ") else head.rstrip()

    @cached_property
    def _compiled(self) -> "jinja2.Template":
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise
        environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
        return environment.from_string(self.source)


def ends_in_thinking(prompt: str) -> bool:
    """Whether the prompt's last message leaves a thinking block open, so that the reply starts inside it."""
    last = prompt[prompt.rfind(MESSAGE_START) + 1 :]
    return last.rfind(THINK) > last.rfind(END_THINK)


def normalise(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Messages in the one form that Qwen's templates take: text content, and a system message first or nowhere."""
    if not isinstance(messages, list | tuple) or not messages:
        raise refusal("messages", "a list of at least one message", messages)
    turns: list[dict[str, Any]] = []
    for index, message in enumerate(messages):
        turn = _turn(message, f"messages[{index}]")
        if turn["role"] != "system" or not turns:
            turns.append(turn)
        elif turns[-1]["role"] == "system":
            turns[-1]["content"] = "\n\n".join(filter(None, (turns[-1]["content"], turn["content"])))
        else:  # moving it to the front would change its meaning, and the cached prefix
            turns.append(turn | {"role": "user"})
    return turns


def _turn(message: Message, name: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise refusal(name, "an object", message)
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise refusal(f"{name}.role", "system, developer, user, assistant or tool", role)
    for unsupported in ("audio", "function_call"):
        if message.get(unsupported):
            raise RequestError(f"{name}.{unsupported} is not supported.", f"{name}.{unsupported}")
    turn: dict[str, Any] = {"role": _ROLES[role], "content": _text(message.get("content"), f"{name}.content")}
    turn |= {key: message[key] for key in ("name", "tool_call_id") if message.get(key) is not None}
    if role == "assistant":
        if reasoning := message.get("reasoning_content") or message.get("reasoning"):
            turn["reasoning_content"] = _text(reasoning, f"{name}.reasoning")
        if calls := message.get("tool_calls"):
            if not isinstance(calls, list | tuple):
                raise refusal(f"{name}.tool_calls", "a list", calls)
            turn["tool_calls"] = [_call(call, f"{name}.tool_calls[{i}]") for i, call in enumerate(calls)]
    return turn


def _text(content: Any, name: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise refusal(name, "text or a list of parts", content)
    texts = []
    for index, part in enumerate(content):
        if isinstance(part, Mapping):
            kind = str(part.get("type", "text"))
            if kind not in _TEXT_PARTS:
                message = f"Content of type {kind[:40]!r} is not supported: this model takes text only."
                raise RequestError(message, f"{name}[{index}]")
            part = part.get(_TEXT_PARTS[kind])
        if not isinstance(part, str):
            raise refusal(f"{name}[{index}]", "a text part", content[index])
        texts.append(part)
    return "".join(texts)  # as the templates join parts


def _call(call: Any, name: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise refusal(name, "a function call with a name", call)
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments) if arguments.strip() else None
        except (ValueError, RecursionError):
            raise refusal(f"{name}.function.arguments", "valid JSON", arguments) from None
    if not isinstance(arguments, Mapping | None):
        raise refusal(f"{name}.function.arguments", "a JSON object", arguments)
    function = {"name": function["name"], "arguments": arguments or {}}
    return {"id": call.get("id"), "type": "function", "function": function}


def _with_effort(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out variables that are None, and give the template a reasoning effort that it knows."""
    given = {name: value for name, value in variables.items() if value is not None}
    effort = given.pop("reasoning_effort", None)
    if effort == "none":
        given.setdefault("enable_thinking", False)
    elif effort is not None:
        if not isinstance(effort, str) or effort not in _EFFORTS:
            raise refusal("reasoning_effort", f"one of none, {', '.join(_EFFORTS)}", effort)
        given["reasoning_effort"] = _EFFORTS[effort]
    return given


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which the model never saw in training."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _raise(message: str) -> NoReturn:
    raise ValueError(message)
