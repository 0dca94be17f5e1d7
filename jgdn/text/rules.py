"""What a chat's prompt, tools and format mean for its reply: how that is held, and how it is read."""

from collections.abc import Sequence

from jgdn.errors import RequestError
from jgdn.schedule.sampling_params import MAX_BIAS, SamplingParams
from jgdn.text.formats import Asked, Json, grammar_format
from jgdn.text.reply import ReplyParser
from jgdn.text.tags import END_THINK, TOOL_CALL
from jgdn.text.tokenizer import Tokenizer
from jgdn.text.tools import ToolUse


class ReplyRules:
    def __init__(self, tokenizer: Tokenizer, ids: Sequence[int], body: Json, use: ToolUse, asked: Asked | None) -> None:
        self._added, self._use, self._asked, template = tokenizer.added, use, asked, tokenizer.template
        assert template  # or the prompt could not have been rendered
        if use.tools and template.tool_format is None:
            raise RequestError("This model's chat template has no format for tool calls.", "tools")
        self.thinking = tokenizer.ends_in_thinking(ids)
        self.format = grammar_format(body, asked, use, template.tool_format, thinking=self.thinking)

    def restrained(self, params: SamplingParams, shows_tools: bool) -> SamplingParams:
        """With tool_choice "none" the tools stay in the prompt, which keeps its cached prefix, and cannot be called."""
        if shows_tools and not self._use.tools and TOOL_CALL in self._added:
            return params.changed(logit_bias=params.logit_bias | {self._added[TOOL_CALL]: -MAX_BIAS})
        return params

    def parser(self) -> ReplyParser:
        return ReplyParser(
            thinking=self.thinking,
            use=self._use,
            end_think=self._added.get(END_THINK),
            verbatim=self._asked is not None,
            exact=self.format is not None,
        )
