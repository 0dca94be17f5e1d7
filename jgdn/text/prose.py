"""Tracks a reply's free text: its trailing white space, and whether it is inside Markdown code."""

import re

from jgdn.text.reader import Emit

# A fence starts its line, perhaps in a list or a quotation, or ends it with nothing after it but a language's name.
_LEADING_FENCE = re.compile(r"[ \t>]*+(?:(?:[-*+]|\d+[.)])[ \t]+)?(`{3,}+(?=[^`]*+$)|~{3,})")
_TRAILING_FENCE = re.compile(r"(?<!`)(`{3,}+)[\w+-]*+\s*+$")
_BACKTICKS = re.compile(r"`+")


class Prose:
    """Passes text on to `emit`, but holds back the `blank` characters at its end, which a tag after them may drop."""

    def __init__(self, emit: Emit, blank: str) -> None:
        self._emit, self._blank = emit, blank
        self._held: list[str] = []
        self._written = False  # any text at all
        self._after_call = False  # and none since
        self._fence: str | None = None  # the one that opened the code block that we are in
        self._start_line()

    @property
    def at_line_start(self) -> bool:
        return not self._line_has_text

    @property
    def quoting(self) -> bool:
        """Whether what comes next is inside a code block or a code span."""
        indented = self.at_line_start and self._indent >= 4 and self._written
        return self._fence is not None or self._backtick_runs % 2 == 1 or indented

    def add(self, text: str) -> None:
        self._follow(text)
        if body := text.rstrip(self._blank):
            self._emit("".join(self._held) + body)
            self._held, self._written, self._after_call = [], True, False
        self._held.append(text[len(body) :])

    def interrupt(self) -> None:
        """Marks a tool call here. The space before it is kept only to separate the text on its two sides."""
        self._held, self._after_call = self._held if self._written else [], True
        self._start_line()

    def finish(self) -> None:
        """The reply ends here, and keeps its trailing space unless that only surrounded a call."""
        if not self._after_call:
            self._emit("".join(self._held))

    def _start_line(self) -> None:
        self._line: list[str] = []
        self._line_has_text, self._indent, self._backtick_runs = False, 0, 0

    def _follow(self, text: str) -> None:
        for index, part in enumerate(text.split("\n")):
            if index:
                self._end_line("".join(self._line))
            if not part:
                continue
            if not self._line_has_text:
                self._line_has_text = not part.isspace()
                self._indent += len(part) + 3 * part.count("\t")
            if "`" in part:
                continues_run = part[0] == "`" and bool(self._line) and self._line[-1][-1] == "`"
                self._backtick_runs += len(_BACKTICKS.findall(part)) - continues_run
            self._line.append(part)

    def _end_line(self, line: str) -> None:
        if self._fence:
            self._fence = None if line.rstrip().endswith(self._fence) else self._fence
        elif found := _LEADING_FENCE.match(line) or (self._backtick_runs % 2 and _TRAILING_FENCE.search(line)):
            self._fence = found[1]
        self._start_line()
