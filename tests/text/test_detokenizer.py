"""A reply's text as its tokens arrive, and where stop strings end it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jgdn.schedule.sampling_params import SamplingParams
from jgdn.text.detokenizer import Detokenizer
from tests.text.demo import BYTES, SIZE, TOKENIZER, spelt


def stream(ids, thinking=False, **fields):
    """(the pieces released, the stop string that ended them)."""
    text, pieces = Detokenizer(TOKENIZER, SamplingParams(**fields), thinking=thinking), []
    for id in ids:
        piece, stopped = text.push(id)
        pieces.append(piece)
        if stopped:
            return pieces, stopped
    return [*pieces, text.flush()], None


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.text("ab é😀", max_size=16), st.lists(st.text("ab é😀", min_size=1, max_size=4), max_size=3), st.booleans())
def test_text_ends_at_the_first_stop_string_however_it_is_cut(text, stops, include):
    spans = sorted((text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text)
    expected = text[: spans[0][0 if include else 1]] if spans else text
    for ids in (TOKENIZER.encode(text), spelt(text)):
        pieces, stopped = stream(ids, stop=stops, include_stop_str_in_output=include)
        assert ("".join(pieces), stopped) == (expected, text[spans[0][1] : spans[0][0]] if spans else None)


def test_only_what_is_in_doubt_is_held_back():
    assert stream(spelt("aé"))[0] == ["a", "", "é", ""]
    assert stream(spelt("xaabx"), stop="abc")[0] == ["x", "", "a", "", "abx", ""]
    assert stream(spelt("😀")[:2])[0] == ["", "", ""]
    assert "".join(stream([BYTES[0xC3], *spelt("a")])[0]) == "\ufffda"


def test_stop_strings_wait_for_min_tokens():
    assert "".join(stream(spelt("a.b.c"), stop=".", min_tokens=2)[0]) == "a.b"


def test_special_tokens_and_ids_without_text():
    ids = [TOKENIZER.message_start, SIZE + 5, TOKENIZER.added["</think>"]]
    assert "".join(stream(ids)[0]) == "</think>"
    assert "".join(stream(ids, skip_special_tokens=False)[0]) == "<|im_start|></think>"


@pytest.mark.parametrize("opened_by", ["prompt", "model"])
@pytest.mark.parametrize("stop", [".", "\n"])
def test_stop_strings_can_leave_the_thinking_alone(opened_by, stop):
    before = "<think>" * (opened_by == "model") + "a.\nb\n</think>\n\n"
    ids, thinking = TOKENIZER.encode(f"{before}c{stop}d"), opened_by == "prompt"
    assert "".join(stream(ids, thinking, stop=stop, stop_in_thinking=False)[0]) == f"{before}c"
    assert "".join(stream(ids, thinking, stop=stop)[0]) == before.partition(stop)[0]
