"""A checkpoint's chat template, rendered by transformers."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, Literal

from jgdn.errors import RequestError, refusal
from jgdn.text.messages import Turn, last_question
from jgdn.text.tags import END_THINK, FUNCTION, THINK, TOOL_CALL

ToolFormat = Literal["xml", "json"]

# Templates take only low, medium and xhigh.
EFFORTS = {"minimal": "low", "low": "low", "medium": "medium", "high": "xhigh", "xhigh": "xhigh", "max": "xhigh"}

_importing = threading.Lock()


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str] | None = None) -> None:
        self.source = source
        self._special_tokens = dict(special_tokens or {})

    @property
    def tool_format(self) -> ToolFormat | None:
        """What stands inside <tool_call>: function and parameter tags, or one JSON object."""
        return "xml" if FUNCTION in self.source else "json" if TOOL_CALL in self.source else None

    def compile(self) -> None:
        """Spares the first chat a second of importing, and raises a ValueError if this is not a Jinja template."""
        try:
            _renderer()([], chat_template=self.source)
        except Exception as error:
            raise ValueError(f"line {getattr(error, 'lineno', 1)} is not valid Jinja: {error}") from error

    def render(
        self,
        turns: Sequence[Turn],
        /,
        *,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | None = None,
        **given: Any,
    ) -> str:
        """The prompt for normalised messages. `given` goes to the template: tools, enable_thinking or any other."""
        if continue_final_message and add_generation_prompt:
            message = "continue_final_message and add_generation_prompt cannot both be true."
            raise RequestError(message, "continue_final_message")
        variables = self._special_tokens | _with_effort(given)
        if "preserve_thinking" in variables and "preserve_thinking" not in self.source:
            turns = _with_earlier_thinking(turns, keep=bool(variables["preserve_thinking"]))
        opens_reply = not continue_final_message and add_generation_prompt is not False
        render = _renderer()
        try:
            (text,), _ = render(
                [turns],
                chat_template=self.source,
                add_generation_prompt=opens_reply,
                continue_final_message=bool(continue_final_message),
                **variables,
            )
        except Exception as error:  # a template is a program, and fails on odd input in any way that Python can
            raise RequestError(f"The chat template refused these messages: {str(error)[:500]}", "messages") from error
        if opens_reply and variables.get("enable_thinking") is False and text.endswith(f"{THINK}\n"):
            text += f"\n{END_THINK}\n\n"  # this template has no switch of its own
        return text


@cache
def _renderer() -> Callable[..., Any]:
    """Importing transformers takes a second, so it waits for the first chat. This module of it leaves torch alone."""
    with importing_transformers():
        from transformers.utils.chat_template_utils import render_jinja_template
    return render_jinja_template


@contextlib.contextmanager
def importing_transformers() -> Iterator[None]:
    """One thread at a time, and without its warning that there is no PyTorch."""

    def about_something_else(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()

    logger = logging.getLogger("transformers")
    with _importing:
        logger.addFilter(about_something_else)
        try:
            yield
        finally:
            logger.removeFilter(about_something_else)


def _with_effort(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out variables that are None, and give the template a reasoning effort that it knows."""
    given = {name: value for name, value in variables.items() if value is not None}
    effort = given.pop("reasoning_effort", None)
    if effort == "none":
        given.setdefault("enable_thinking", False)
    elif effort is not None:
        if not isinstance(effort, str) or effort not in EFFORTS:
            raise refusal("reasoning_effort", f"one of none, {', '.join(EFFORTS)}", effort)
        given["reasoning_effort"] = EFFORTS[effort]
    return given


def _with_earlier_thinking(turns: Sequence[Turn], *, keep: bool) -> list[Turn]:
    """preserve_thinking, for a template that lacks it: thinking from before the last question is written in or cut."""
    result = list(turns)
    for index, turn in enumerate(turns[: last_question(turns)]):
        if thinking := turn.get("reasoning_content"):
            block = f"{THINK}\n{thinking.strip()}\n{END_THINK}\n\n" if keep else ""
            result[index] = turn | {"content": block + turn["content"].strip(), "reasoning_content": ""}
    return result
