"""Parses a reply's Markdown into trees of elements, from which the page builds its DOM. No HTML is made or parsed."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec
from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

Element = dict[str, Any]  # its `tag` and `children`, which are elements and text, and a few properties

# Raw HTML stays text. So do link references, which would let a later block change one that is already final.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable("reference")
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
_LINES_TO_DECIDE = 2  # a block's kind is certain after so many whole lines: a table shows only in its second
# TeX between $$, \( \), \[ \] or single dollars. Unlike two prices, those have no space inside and no digit after.
_FORMULA = re.compile(
    r"\$\$[^$`]+\$\$|\\\([^`]{1,500}?\\\)|\\\[[^`]{1,500}?\\\]|\$(?!\s)[^$`\n]+(?<!\s)\$(?!\d)",
)


def _keep_formula(state: StateInline, silent: bool) -> bool:
    """An inline rule that leaves a formula as written. Markdown would eat its backslashes and stars."""
    if found := _FORMULA.match(state.src, state.pos, state.posMax):
        state.pending += "" if silent else found[0]
        state.pos = found.end()
    return bool(found)


_PARSER.inline.ruler.before("escape", "formula", _keep_formula)


def blocks(text: str) -> list[dict[str, Any]]:
    """The top-level blocks of a reply so far, each with its `source`, its `element`, and whether it is `final`.

    The sources add up to the text. No later text can change a final block, so the page does not send it again.
    """
    tokens, lines = _PARSER.parse(text), _LINE.findall(text)
    starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
    if not starts:
        return []
    last_decided = text.count("\n") - _LINES_TO_DECIDE
    return [
        {"source": "".join(lines[start:end]), "element": element, "final": end <= last_decided}
        for element, start, end in zip(_elements(tokens), [0, *starts[1:]], [*starts[1:], len(lines)], strict=True)
    ]


def blocks_as_json(text: str) -> bytes:
    return msgspec.json.encode({"blocks": blocks(text)})


def _elements(tokens: Sequence[Token]) -> list[Element | str]:
    """Nests the parser's flat list of opening and closing tokens."""
    stack: list[list[Element | str]] = [[]]
    for token in tokens:
        if token.hidden:  # the paragraph round an item of a tight list
            continue
        if token.nesting == 1:
            stack[-1].append(element := _opened(token))
            stack.append(element["children"])
        elif token.nesting == -1:
            stack.pop()
        else:
            stack[-1] += _leaves(token)
    return stack[0]


def _opened(token: Token) -> Element:
    element: Element = {"tag": token.tag, "children": []}
    if token.tag in ("a", "img"):  # an image becomes a link, which loads nothing until it is followed
        address = str(token.attrs.get("href", token.attrs.get("src")))
        element |= {"tag": "a", "href": address} if _SAFE_LINK.match(address) else {"tag": "span"}
    if "start" in token.attrs:
        element["start"] = token.attrs["start"]
    if "style" in token.attrs:
        element["align"] = str(token.attrs["style"]).removeprefix("text-align:")
    return element


def _leaves(token: Token) -> list[Element | str]:
    match token.type:
        case "inline":
            return _elements(token.children or ())
        case "fence" | "code_block":
            return [{"tag": "pre", "children": [token.content], "language": token.info.strip()}]
        case "code_inline":
            return [{"tag": "code", "children": [token.content]}]
        case "image":
            return [_opened(token) | {"children": [token.content or str(token.attrs["src"])]}]
        case "hr":
            return [_opened(token)]
        case "softbreak" | "hardbreak":
            return ["\n"]
    return [token.content]
