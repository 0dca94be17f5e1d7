"""The chat page's files and its Markdown route, without a browser."""

import re
import time

from hypothesis import given, settings
from hypothesis import strategies as st

from serve.page.files import FILES
from serve.page.markdown import blocks
from serve.page.routes import MAX_MARKDOWN

MARKDOWN = "/page/markdown"
PIECES = ["\n", "\n", "\n\n", "\r\n", "\r", "a", " ", "  ", "    ", "1. ", "2", ". ", "- ", "-", "> ", "# ", "#", "```"]
PIECES += ["|a|b|\n", "|-|-", "=", "**", "[a]", "[a]: http://b", "<b>", "\u2028", "😀"]


@settings(max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=25))
def test_keeping_the_final_blocks_of_a_stream_gives_what_parsing_it_whole_does(pieces):
    final, rest = [], ""
    for piece in pieces:
        found = blocks(rest := rest + piece)
        assert "".join(block["source"] for block in found) == rest or rest.isspace()
        for block in found:
            if block["final"]:
                final.append(block)
                rest = rest.removeprefix(block["source"])
    assert [block["element"] for block in final + blocks(rest)] == [b["element"] for b in blocks("".join(pieces))]


def test_a_formula_keeps_its_backslashes_and_stars_and_prices_are_no_formula():
    for formula in (r"$a*b*c \, \{x\}$", r"\(a*b*c\)", r"\[a \\ b\]", "$$\na \\\\ *b*\n$$"):
        assert blocks(f"So {formula}.")[0]["element"]["children"] == [f"So {formula}."]
    assert blocks("$5 *or* $6")[0]["element"]["children"] == ["$5 ", {"tag": "em", "children": ["or"]}, " $6"]


def test_the_files_need_no_key_and_allow_no_foreign_or_inline_code(scripted):
    for path, file in FILES.items():
        reply = scripted.call(path, headers={})
        assert reply.data == file.read_bytes()
        assert re.fullmatch(r"default-src 'none'(?!.*(unsafe|\*|http)).*", reply.headers["Content-Security-Policy"])
    assert [scripted.call(path).status for path in ("/page/routes.py", "/page/../gate.py")] == [404, 404]


def test_the_markdown_route_needs_the_key_and_a_text_of_bounded_size(scripted):
    assert scripted.call(MARKDOWN, {"text": "a"}, {}).status == 401
    bodies = [{}, {"text": 1}, {"text": "a" * (MAX_MARKDOWN + 1)}, {"text": ""}, {"text": ">" * 999 + "*a " * 999}]
    assert [scripted.call(MARKDOWN, body).status for body in bodies] == [400, 400, 413, 200, 200]


def test_parsing_takes_no_time_from_the_servers_process(scripted):
    text = "*a* " * 5000
    start = time.process_time()
    expected = blocks(text)
    parsed = time.process_time()
    reply = scripted.call(MARKDOWN, {"text": text})
    assert time.process_time() - parsed < (parsed - start) / 2
    assert reply.json == {"blocks": expected}
