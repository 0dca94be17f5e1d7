"""Run the reply's parser, and add up its events as a client would."""

import json

import pytest

from jgdn.text.events import Arguments, CallClosed, CallCutOff, CallOpened, End, Text, Thinking
from jgdn.text.reply import ReplyParser

CUT_OFF = "cut off"


def parse_with(use, pieces, finish="stop", *, thinking=False, interrupted=False, **options):
    """(thinking, text, [(name, arguments or CUT_OFF)], finish reason), having checked the order of the events."""
    parser = ReplyParser(thinking=thinking, use=use, **options)
    *events, end = [event for piece in pieces for event in parser.feed(piece)] + parser.end(
        finish, interrupted=interrupted
    )
    thoughts, texts, calls, name, arguments = [], [], [], None, []
    for event in events:
        assert (name is not None) == isinstance(event, Arguments | CallClosed | CallCutOff)
        match event:
            case Thinking(text):
                assert not texts and not calls
                thoughts.append(text)
            case Text(text):
                texts.append(text)
            case CallOpened():
                name, arguments = event.name, []
            case Arguments(text):
                arguments.append(text)
            case CallClosed():
                calls.append((name, json.loads("".join(arguments))))
                name = None
            case CallCutOff(source):
                assert event is events[-1] and "".join(pieces).endswith(source) and name in source
                with pytest.raises(json.JSONDecodeError):
                    json.loads("".join(arguments))
                assert arguments, "clients take no arguments for {}"
                calls.append((name, CUT_OFF))
                name = None
    assert isinstance(end, End) and name is None
    return "".join(thoughts) or None, "".join(texts) or (None if calls else ""), calls, end.reason
