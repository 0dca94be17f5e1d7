"""/tokenize and /detokenize."""

from jgdn.errors import refusal, validate
from jgdn.schedule.sampling_params import Count
from serve.api.chat_input import conversation
from serve.api.long_answers import MANY_TOKENS
from serve.api.model import ServedModel, at_most
from serve.api.protocol import Json


def tokenize(model: ServedModel, fields: Json) -> Json:
    if "messages" in fields:
        tokens = model.tokenize(conversation(fields), fields)
    elif isinstance(text := fields.get("prompt"), str):
        tokens = model.tokenize(text, fields)
    else:
        raise refusal("prompt", "text, unless there are messages", text)
    spelt = None
    if validate(fields.get("return_token_strs", False), bool, "return_token_strs"):
        spellings = {token: model.builder.tokenizer.spelling(token) for token in set(tokens)}
        spelt = [spellings[token] for token in tokens]
    return {"count": len(tokens), "max_model_len": model.builder.max_model_len, "tokens": tokens, "token_strs": spelt}


def detokenize(model: ServedModel, fields: Json) -> Json:
    tokens = validate(fields.get("tokens"), list[Count], "tokens")
    at_most("tokens", "The number of tokens", len(tokens), model.builder.max_prompt_tokens)
    runs = (tokens[start : start + MANY_TOKENS] for start in range(0, len(tokens), MANY_TOKENS))
    return {"prompt": model.builder.tokenizer.decode_runs(runs)}
