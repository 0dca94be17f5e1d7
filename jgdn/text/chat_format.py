"""`ChatFormat`: how a model's conversations are written, and how its replies are read."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from jgdn.errors import RequestError
from jgdn.text.messages import Turn
from jgdn.text.reply import ReplyParser
from jgdn.text.tags import END_THINK
from jgdn.text.thinking import ChatOptions
from jgdn.text.tools import ToolFormat


class ChatFormat(ABC):
    """A Jinja template (template.py), or a format that is built in (qwen4.py). loading.py chooses a checkpoint's."""

    tool_format: ToolFormat | None
    own_turns = 0  # how many it writes before the caller's first
    takes_tags = True  # whether a message may write a tag such as <think> on purpose, and get that token

    @abstractmethod
    def turns(self, messages: Sequence[Mapping[str, Any]]) -> list[Turn]:
        """Validates messages, and gives them in the form and the order in which they are written."""

    @abstractmethod
    def pieces(self, turns: Sequence[Turn], /, **variables: Any) -> list[str]:
        """The prompt's text, in pieces that are tokenised apart. The caller's text has been escaped already."""

    def check(self, options: ChatOptions) -> None:  # noqa: B027
        """Refuses options that this format gives no meaning."""

    def warnings(self, options: ChatOptions, thinks: bool) -> list[str]:
        """What was asked for and not done. `thinks` says that the prompt opened the thinking."""
        return []

    def parser(self, added: Mapping[str, int], **options: Any) -> ReplyParser:
        """A parser for one reply. `added` has the added tokens' ids, and `options` are those of `ReplyParser`."""
        return ReplyParser(end_think=added.get(END_THINK), **options)


def opens_reply(variables: Mapping[str, Any]) -> bool:
    """Whether the prompt ends with the start of a new message of the assistant's."""
    continues, opens = variables.get("continue_final_message"), variables.get("add_generation_prompt")
    if continues and opens:
        message = "continue_final_message and add_generation_prompt cannot both be true."
        raise RequestError(message, "continue_final_message")
    return not continues and opens is not False
