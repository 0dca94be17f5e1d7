"""A checkpoint's chat template, rendered by transformers."""

import contextlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import jinja2

from jgdn.errors import RequestError
from jgdn.text.chat_format import ChatFormat, opens_reply
from jgdn.text.messages import Turn, last_question, normalise
from jgdn.text.tags import END_THINK, FUNCTION, THINK, TOOL_CALL
from jgdn.text.thinking import ChatOptions

# What an effort becomes where the template does not name it. Qwen's take only low, medium and xhigh.
EFFORTS = {"minimal": "low", "high": "xhigh", "max": "xhigh"}

_WORDS = ("name", "string")


class ChatTemplate(ChatFormat):
    def __init__(self, source: str, special_tokens: Mapping[str, str] | None = None) -> None:
        self.source = source
        self._special_tokens = dict(special_tokens or {})
        self.tool_format = "xml" if FUNCTION in source else "json" if TOOL_CALL in source else None

    @cached_property
    def words(self) -> set[str]:
        """The names and string literals in its code. Those in its comments and its output do not count."""
        with contextlib.suppress(jinja2.TemplateSyntaxError):  # rendering reports this
            return {text.strip("'\"") for _, kind, text in jinja2.Environment().lex(self.source) if kind in _WORDS}
        return set()

    @cached_property
    def switch(self) -> str | None:
        """The variable with which it turns thinking on and off, if it has one."""
        if "enable_thinking" in self.words:
            return "enable_thinking"
        # This name is also common for a message's field or a local variable, so its effect is tried.
        with contextlib.suppress(RequestError):
            on, off = (self._render([{"role": "user", "content": "?"}], True, thinking=each) for each in (True, False))
            return "thinking" if on != off else None
        return None

    def turns(self, messages: Sequence[Mapping[str, Any]]) -> list[Turn]:
        return normalise(messages)

    def pieces(self, turns: Sequence[Turn], /, **variables: Any) -> list[str]:
        return [self.render(turns, **variables)]

    def warnings(self, options: ChatOptions, thinks: bool) -> list[str]:
        warnings = []
        if options.asked.get("enable_thinking") and not self.switch and not thinks:
            warnings.append("This model's chat template cannot turn thinking on.")
        if options.asked.get("enable_thinking") is False and thinks:
            warnings.append("This model's chat template left thinking on.")
        if options.asked.get("reasoning_effort", "none") != "none" and "reasoning_effort" not in self.words:
            warnings.append(
                "This model's chat template has no reasoning effort. A thinking budget limits its thinking."
            )
        return warnings

    def render(self, turns: Sequence[Turn], /, **given: Any) -> str:
        """The prompt for normalised messages. `given` are the template's variables, such as tools or enable_thinking.

        A template with a switch of its own has the last word. Turning thinking off, and keeping or dropping earlier
        thinking, are emulated only for one that has none.
        """
        opens = opens_reply(given)
        variables = {name: each for name, each in given.items() if each is not None and name != "add_generation_prompt"}
        if (effort := variables.pop("reasoning_effort", "none")) != "none":  # which has set enable_thinking
            variables["reasoning_effort"] = effort if effort in self.words else EFFORTS.get(effort, effort)
        if (keep := variables.get("preserve_thinking")) is not None and "preserve_thinking" not in self.words:
            variables["clear_thinking"] = not keep
            turns = turns if "clear_thinking" in self.words else _with_earlier_thinking(turns, keep=bool(keep))
        if (on := variables.get("enable_thinking")) is not None and self.switch:
            variables[self.switch] = on
        text = self._render(turns, opens, **variables)
        if opens and on is False and not self.switch and text.endswith(f"{THINK}\n"):
            text += f"\n{END_THINK}\n\n"
        return text

    def _render(self, turns: Sequence[Turn], opens: bool, /, **variables: Any) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template as render

        variables = self._special_tokens | variables
        try:
            return render([[*turns]], chat_template=self.source, add_generation_prompt=opens, **variables)[0][0]
        except Exception as error:  # a template is a program, and fails on odd input in any way that Python can
            raise RequestError(f"The chat template refused these messages: {str(error)[:500]}", "messages") from error


def _with_earlier_thinking(turns: Sequence[Turn], *, keep: bool) -> list[Turn]:
    """Emulates preserve_thinking: thinking from before the last question is moved into the content, or dropped."""
    result = list(turns)
    for index, turn in enumerate(turns[: last_question(turns)]):
        if thinking := turn.get("reasoning_content"):
            block = f"{THINK}\n{thinking.strip()}\n{END_THINK}\n\n" if keep else ""
            result[index] = turn | {"content": block + turn["content"].strip(), "reasoning_content": ""}
    return result
