"""Qwen4's chat format. Its checkpoints define it in Python, which is never run.

    <|im_start|>system\\n¦Reasoning effort is set to EFFORT.¦TOOLS<|im_end|>\\n
    <|im_start|>user\\n¦TEXT<|im_end|>\\n                     and so for a system message, wherever it stands
    <|im_start|>assistant\\n<think>THINKING</think>TEXT CALLS<|im_end|>\\n
    <|im_start|>tool\\n¦TEXT¦\\n<|im_end|>\\n

No token reaches across a ¦ or from one content part into the next, and the caller's text never becomes an added token.
So tokenising a template's text would give other ids than the model was trained on.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from jgdn.errors import RequestError, validate
from jgdn.text.calls import Head
from jgdn.text.chat_format import ChatFormat, opens_reply
from jgdn.text.events import Event
from jgdn.text.messages import Turn, parts_of, read_turns
from jgdn.text.prose import Prose
from jgdn.text.reader import Parsing
from jgdn.text.reply import ReplyParser
from jgdn.text.schema import Json
from jgdn.text.tags import (
    END_FUNCTION,
    END_PARAMETER,
    END_THINK,
    END_TOOL_CALL,
    FUNCTION,
    IMAGE_TAGS,
    MESSAGE_END,
    MESSAGE_START,
    PARAMETER,
    THINK,
    TOOL_CALL,
    VIDEO_TAGS,
)
from jgdn.text.thinking import ChatOptions

MODEL_TYPES = ("qwen4", "qwen4_text", "qwen4_moe", "qwen4_moe_text")  # not qwen4_exp, which has a template
TAGS = (MESSAGE_START, MESSAGE_END, THINK, END_THINK, TOOL_CALL, END_TOOL_CALL)

_EFFORTS = {"minimal": "low", "low": "low", "xhigh": "xhigh", "max": "xhigh"}  # any other is high
_MEDIA = {"image": "".join(IMAGE_TAGS), "video": "".join(VIDEO_TAGS)}
_END = f"{MESSAGE_END}\n"
_BEFORE_TOOLS = (
    "# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
    "You are provided with function signatures within <tools></tools> XML tags:\n<tools>\n"
)
_AFTER_TOOLS = "</tools>\n\nIf you choose to call a function, use exactly this format:\n"


class Qwen4Format(ChatFormat):
    tool_format = "qwen4"
    own_turns = 1
    takes_tags = False

    def turns(self, messages: Sequence[Mapping[str, Any]]) -> list[Turn]:
        """Adjacent results are put in the order of their calls, if each of them names one."""
        turns: list[Turn] = []
        places: dict[str | None, int] = {}
        for role, group in groupby(read_turns(messages), lambda turn: turn["role"]):
            run = list(group)
            if role == "assistant":
                calls = reversed(list(enumerate(run[-1].get("tool_calls", ()))))  # so that an id's first place wins
                places = {call["id"]: place for place, call in calls if call["id"] is not None}
            elif role == "tool" and all(turn.get("tool_call_id") in places for turn in run):
                run.sort(key=lambda turn: places[turn["tool_call_id"]])
            turns += run
        return turns

    def pieces(self, turns: Sequence[Turn], /, **variables: Any) -> list[str]:
        asked, switch = variables.get("reasoning_effort"), variables.get("enable_thinking")
        thinks = asked != "none" if switch is None else switch
        effort = _EFFORTS.get(asked or "high", "high") if thinks else "off"
        pieces = [_start("system"), f"Reasoning effort is set to {effort}.", *_tools(variables.get("tools")), _END]

        questions = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
        first_kept = max(questions, default=0) if variables.get("preserve_thinking") is False else 0
        opens, continues = opens_reply(variables), variables.get("continue_final_message")
        if continues and (turns[-1]["role"] != "assistant" or "tool_calls" in turns[-1]):
            message = "continue_final_message needs a last message that is the assistant's, and has no tool calls."
            raise RequestError(message, "continue_final_message")
        for index, turn in enumerate(turns):
            if turn["role"] == "assistant":
                is_open = bool(continues) and index == len(turns) - 1
                pieces += _assistant(turn, with_thinking=index >= first_kept, is_open=is_open)
            else:
                pieces += [_start(turn["role"]), *_content(turn), f"\n{_END}" if turn["role"] == "tool" else _END]
        return [*pieces, _start("assistant") + THINK + ("" if thinks else END_THINK)] if opens else pieces

    def check(self, options: ChatOptions) -> None:
        if options.contradictory:
            message = "This request turns thinking on and sets its effort to none, or off and sets another effort."
            raise RequestError(f"{message} Give one of the two.", "reasoning_effort")

    def parser(self, added: Mapping[str, int], **options: Any) -> ReplyParser:
        return _Parser(added[TOOL_CALL], **options | {"end_think": added[END_THINK], "exact": True})


def is_written_by(template: ChatFormat) -> bool:
    """Whether a template is this format in Jinja, like the one that Qwen publishes for other programs."""
    question = [{"role": "user", "content": "?"}]
    with contextlib.suppress(RequestError):
        return "".join(template.pieces(question)) == "".join(Qwen4Format().pieces(question))
    return False


def _start(role: str) -> str:
    return f"{MESSAGE_START}{role}\n"


def _content(turn: Turn) -> list[str]:
    return [_MEDIA.get(part["type"]) or part["text"] for part in parts_of(turn["content"])]


def _tools(tools: Any) -> Iterator[str]:
    if tools:
        yield from ("\n\n", _BEFORE_TOOLS)
        for tool in validate(tools, list[Json], "tools"):
            yield from (_json(tool, "tools"), "\n")
        yield _AFTER_TOOLS
        yield from _call("{function-name}", {"{parameter-name}": "{parameter-value}"})


def _assistant(turn: Turn, *, with_thinking: bool, is_open: bool) -> Iterator[str]:
    """`is_open` says that the reply continues it, so its end stays as it is."""
    thinking = turn.get("reasoning_content", "").strip() if with_thinking else ""
    yield f"{_start('assistant')}{THINK}{thinking}{END_THINK}"
    texts = _content(turn)
    if filled := [index for index, text in enumerate(texts) if text.strip()]:
        first, last = filled[0], len(texts) - 1 if is_open else filled[-1]
        texts[first] = texts[first].lstrip()
        texts[last] = texts[last] if is_open else texts[last].rstrip()
        yield from texts[first : last + 1]
    for call in turn.get("tool_calls", ()):
        yield from _call(**call["function"])
    if not is_open:
        yield _END


def _call(name: str, arguments: Mapping[str, Any]) -> list[str]:
    values = {key: value if isinstance(value, str) else _json(value, "messages") for key, value in arguments.items()}
    parameters = "".join(f"{PARAMETER}{key}>\n{value}\n{END_PARAMETER}\n" for key, value in values.items())
    return [f"{TOOL_CALL}\n", f"{FUNCTION}{name}>\n{parameters}{END_FUNCTION}\n{END_TOOL_CALL}"]


def _json(value: Any, field: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as error:  # only Python's callers can pass such a value
        raise RequestError(f"{field} holds a value that is not JSON: {error}", field) from None


class _Parser(ReplyParser):
    """Reads a reply in which only the token `opening` starts a call, and only after the thinking.

    The model writes text about a call in other tokens, so where that token stands need not be weighed.
    """

    _may_open_thinking = False

    def __init__(self, opening: int, **options: Any) -> None:
        super().__init__(**options)
        self._opening = opening
        self._openings: set[int] = set()  # their positions in the text
        self._awaited = 0  # those whose text has not arrived, since it may be the start of a stop string
        self._arrived = ""  # since the first of those

    def feed(self, text: str, token: int | None = None) -> list[Event]:
        self._awaited += token == self._opening
        self._arrived = self._arrived + text if self._awaited else ""
        while self._awaited and TOOL_CALL in self._arrived:
            self._arrived = self._arrived.partition(TOOL_CALL)[2]
            self._openings.add(self._read.length + len(text) - len(self._arrived) - len(TOOL_CALL))
            self._awaited -= 1
        return super().feed(text, token)

    def _head(self, prose: Prose) -> Parsing[Head | None]:
        if self.thinking or self._read.position not in self._openings:
            return None
        head = yield from self._calls.head(at_line_start=False)
        return head if head and head.arguments is None else None  # this format has no calls in JSON
