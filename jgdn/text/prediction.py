"""OpenAI's `prediction` field: text that the reply is expected to hold. It only gives drafts, and changes no token."""

from typing import Literal

import msgspec

from jgdn.errors import RequestError, validate
from jgdn.schedule.request import Limits
from jgdn.text.schema import Json
from jgdn.text.tokenizer import Tokenizer

PREDICTION = "prediction"


class _Part(msgspec.Struct):
    type: Literal["text"]
    text: str


class _Prediction(msgspec.Struct):
    content: str | list[_Part]
    type: Literal["content"] = "content"


Predicted = _Prediction | str


def predicted_ids(fields: Json, tokenizer: Tokenizer, limits: Limits) -> list[int]:
    """The field may also be the text alone. What is longer than any reply could be is left unread."""
    given = validate(fields.get(PREDICTION), Predicted | None, PREDICTION) or ""
    content = given if isinstance(given, str) else given.content
    text = content if isinstance(content, str) else "".join(part.text for part in content)
    try:
        ids = tokenizer.encode(text, limits.max_model_len) if text else []
    except RequestError as error:
        raise RequestError(f"{PREDICTION} cannot be tokenised. {error}", PREDICTION) from None
    return [id for id in ids if id < limits.vocab_size]
