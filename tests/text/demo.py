"""The built-in model's tokenizer, and calls written as its template writes them."""

from pathlib import Path

import jgdn
from jgdn.text.tokenizer import Tokenizer

DEMO = Path(jgdn.__file__).parent / "demo"
TOKENIZER = Tokenizer(DEMO)
SIZE = TOKENIZER._backend.get_vocab_size()
BYTES = {TOKENIZER.token_bytes(id)[0]: id for id in range(SIZE) if len(TOKENIZER.token_bytes(id)) == 1}


def render_chat(tokenizer, messages, **variables):
    return "".join(tokenizer.render_turns(tokenizer.chat_format.turns(messages), **variables))


def encode_chat(tokenizer, messages, **variables):
    return tokenizer.encode_apart(tokenizer.render_turns(tokenizer.chat_format.turns(messages), **variables)).tolist()


def spelt(text):
    """One token for each byte."""
    return [BYTES[byte] for byte in text.encode()]


def call(name="run", /, **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"
