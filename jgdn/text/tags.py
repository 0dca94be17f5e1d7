"""The tags of Qwen's chat format, and `Markers`, which finds any of several strings in streamed text."""

import re
from bisect import bisect_left
from collections.abc import Iterable
from functools import cached_property

MESSAGE_START, MESSAGE_END = "<|im_start|>", "<|im_end|>"
IMAGE_TAGS = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
VIDEO_PAD = "<|video_pad|>"  # in place of the second, for a video
VIDEO_TAGS = IMAGE_TAGS[0], VIDEO_PAD, IMAGE_TAGS[2]
THINK, END_THINK = "<think>", "</think>"
TOOL_CALL, END_TOOL_CALL = "<tool_call>", "</tool_call>"
FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"


class Markers:
    def __init__(self, strings: Iterable[str]) -> None:
        self.strings = sorted(strings)
        self._longest = max(map(len, self.strings), default=0)
        self._initials = {string[0] for string in self.strings}

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self.strings)))

    def safe_length(self, text: str) -> int:
        """How much of `text` cannot be the start of a marker, whatever follows.

        A caller that keeps only the rest pays once for each character, however nearly the text matches.
        """
        for start in range(max(0, len(text) - self._longest), len(text)):
            if text[start] in self._initials:
                rest = text[start:]
                at = bisect_left(self.strings, rest)
                if at < len(self.strings) and self.strings[at].startswith(rest):
                    return start
        return len(text)
