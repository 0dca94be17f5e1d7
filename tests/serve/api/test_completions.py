"""/v1/completions and the small routes, on a real server through the openai client."""

import importlib.metadata
import math
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.serve.conftest import DRAFTS
from tests.serve.process import MAX_MODEL_LEN, eventually
from tests.text.demo import TOKENIZER, encode_chat

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # OpenAI has retired this route

PROMPT = "class Point:\n    def __init__(self, x, y):\n"
EXTRA = {"ignore_eos": True, "return_token_ids": True}


def complete(client, prompt=PROMPT, max_tokens=24, extra=(), **fields):
    fields = {"temperature": 0, **fields}
    return client.completions.create(
        model="demo", prompt=prompt, max_tokens=max_tokens, extra_body={**EXTRA, **dict(extra)}, **fields
    )


def stream(client, **fields):
    """(each event's choice, the usage)."""
    *events, last = complete(client, stream=True, stream_options={"include_usage": True}, **fields)
    assert last.choices == [] and len({event.id for event in (*events, last)}) == 1
    return [choice for event in events for choice in event.choices], last.usage


def test_a_stream_has_one_event_for_each_token_and_adds_up_to_the_whole(client):
    whole = complete(client, logprobs=2)
    events, usage = stream(client, logprobs=2)
    choice = whole.choices[0]
    assert [event.token_ids for event in events] == [[token] for token in choice.token_ids]
    assert "".join(event.text for event in events) == choice.text
    assert choice.text == TOKENIZER.decode(id for id in choice.token_ids if id not in TOKENIZER.special)
    assert [event.finish_reason for event in events] == [None] * 23 + ["length"]
    assert [event.logprobs.token_logprobs[0] for event in events] == pytest.approx(
        choice.logprobs.token_logprobs, abs=1e-3
    )
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(TOKENIZER.encode(PROMPT)), 24)
    assert usage.completion_tokens_details.accepted_prediction_tokens == sum(event.drafted for event in events) > 0


def test_defaults_nulls_and_unknown_fields(server):
    body = {"prompt": PROMPT, "ignore_eos": True, "stop": [], "n": None, "suffix": None, "best_of": 1, "colour": 3}
    assert server.call("/v1/completions", body).json["usage"]["completion_tokens"] == 16


def test_lists_of_prompts_with_n_and_a_seed(client):
    ids = TOKENIZER.encode("import os\n")
    reply = complete(client, [PROMPT, ids], 8, n=2, seed=5, temperature=1.5)
    solo = [
        complete(client, prompt, 8, seed=seed, temperature=1.5).choices[0].token_ids
        for prompt in (PROMPT, ids)
        for seed in (5, 6)
    ]
    assert [(choice.index, choice.token_ids) for choice in reply.choices] == list(enumerate(solo))
    assert solo[0] != solo[1]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(TOKENIZER.encode(PROMPT) + ids), 32)


def test_echo_scores_a_prompt_as_generation_did(client):
    first = complete(client, max_tokens=70, logprobs=1).choices[0]
    ids = first.prompt_token_ids + first.token_ids  # longer than one chunk
    reply = complete(client, ids, 0, echo=True, logprobs=1)
    scored = reply.choices[0].logprobs
    assert (reply.choices[0].text, reply.usage.completion_tokens) == (TOKENIZER.decode(ids), 0)
    assert scored.token_logprobs[0] is None and scored.top_logprobs[0] is None
    assert scored.token_logprobs[-70:] == pytest.approx(first.logprobs.token_logprobs, abs=1e-3)
    assert [max(top.values()) for top in scored.top_logprobs[-70:]] == scored.token_logprobs[-70:]
    events, _ = stream(client, prompt=ids, max_tokens=0, echo=True, logprobs=1)
    assert [(event.text, event.finish_reason) for event in events] == [(reply.choices[0].text, "length")]


def test_prompt_logprobs_are_echos_in_vllms_form(client):
    choice = complete(client, max_tokens=1, extra={"prompt_logprobs": 2}, echo=True, logprobs=0).choices[0]
    first, *scored = choice.prompt_logprobs
    assert first is None and all(len(top) == 1 for top in choice.logprobs.top_logprobs[1:])
    for token, scores, logprob in zip(
        choice.prompt_token_ids[1:], scored, choice.logprobs.token_logprobs[1:-1], strict=True
    ):
        assert (scores[str(token)]["logprob"], scores[str(token)]["decoded_token"]) == (
            logprob,
            TOKENIZER.decode([token]),
        )
        assert sorted(entry["rank"] for entry in scores.values() if entry["rank"]) == [1, 2]


def test_stop_reason_names_the_requests_own_stop_whose_text_can_be_kept(scripted):
    two = TOKENIZER.encode(scripted.engine.script)[1]
    for fields, text, reason in (
        ({}, "one two three", None),
        ({"max_tokens": 1}, "one", None),
        ({"stop": ["x", "wo"]}, "one t", "wo"),
        ({"stop_token_ids": [two]}, "one", two),
        ({"stop_token_ids": [two], "include_stop_str_in_output": True}, "one two", two),
        ({"include_stop_str_in_output": True, "skip_special_tokens": False}, "one two three<|im_end|>", None),
    ):
        choice = scripted.call("/v1/completions", {"prompt": "x", **fields}).json["choices"][0]
        last = scripted.call("/v1/completions", {"prompt": "x", "stream": True, **fields}).events[-1]["choices"][0]
        assert (choice["text"], choice["stop_reason"], last["stop_reason"]) == (text, reason, reason)


def test_the_prefix_cache_is_shared_only_under_one_salt(client):
    usages = [complete(client, PROMPT * 12, 1, {"cache_salt": salt}).usage for salt in ("ours", "theirs", "ours")]
    assert [usage.prompt_tokens_details.cached_tokens > 0 for usage in usages] == [False, False, True]


def test_a_cache_salt_reaches_the_engine_from_every_route(scripted):
    body = {"prompt": "x", "input": "x", "messages": [{"role": "user", "content": "x"}], "cache_salt": "ours"}
    for route in ("completions", "chat/completions", "messages", "responses"):
        scripted.call(f"/v1/{route}", body | {"prompt": None} if route == "responses" else body)
    assert ["'ours'" in each.params.cache_salt for each in scripted.engine.submitted] == [True] * 4


def test_text_offsets_point_at_their_tokens(client):
    choice = complete(client, "x = 'é😀' + y\n", 8, {"skip_special_tokens": False}, echo=True, logprobs=0).choices[0]
    table = choice.logprobs
    assert any(token.startswith("bytes:") for token in table.tokens)
    for token, offset in zip(table.tokens, table.text_offset, strict=True):
        assert token.startswith("bytes:") or choice.text.startswith(token, offset)


def test_logprobs_are_the_models_own(client):
    plain = complete(client, max_tokens=1, logprobs=20).choices[0].logprobs.top_logprobs[0]
    biased = complete(client, max_tokens=1, logprobs=20, temperature=0.3, logit_bias={"65": 100}).choices[0]
    assert biased.token_ids == [65]
    assert {token: biased.logprobs.top_logprobs[0][token] for token in plain} == pytest.approx(plain, abs=1e-3)
    assert len(plain) == 20 and sum(map(math.exp, plain.values())) <= 1.001


@pytest.mark.parametrize("how", ["string", "token", "limit"])
def test_a_stop_inside_an_accepted_run_ends_text_logprobs_and_usage(client, how):
    events, _ = stream(client, max_tokens=48)
    ids, texts = [event.token_ids[0] for event in events], [event.text for event in events]
    full = "".join(texts)
    # A draft is always followed by another token of the same step.
    inside = [i for i, event in enumerate(events) if event.drafted and ids[i] not in ids[:i] and texts[i]]
    assert inside
    for at in inside[:3]:
        before, through = "".join(texts[:at]), "".join(texts[: at + 1])
        stop = texts[at - 1] + texts[at]
        if how == "string" and full.index(stop) + len(stop) != len(through):
            stop = through
        fields, text, reason = {
            "string": ({"stop": [stop], "max_tokens": 48}, through.removesuffix(stop), "stop"),
            "token": ({"extra": {"stop_token_ids": [ids[at]]}, "max_tokens": 48}, before, "stop"),
            "limit": ({"max_tokens": at + 1}, through, "length"),
        }[how]
        cut, usage = stream(client, logprobs=0, **fields)
        assert ("".join(event.text for event in cut), cut[-1].finish_reason) == (text, reason)
        assert sum(len(event.logprobs.tokens) for event in cut) == len(cut) == usage.completion_tokens == at + 1


def test_continuous_usage_counts_each_token(client):
    options = {"include_usage": True, "continuous_usage_stats": True}
    events = complete(client, max_tokens=6, stream=True, stream_options=options)
    assert [event.usage.completion_tokens for event in events] == [1, 2, 3, 4, 5, 6, 6]


def test_requests_together_equal_requests_alone(client):
    prompts = [PROMPT[:end] for end in range(5, 40, 5)]
    alone = [complete(client, prompt, 12).choices[0].text for prompt in prompts]
    with ThreadPoolExecutor(len(prompts)) as pool:
        assert list(pool.map(lambda prompt: complete(client, prompt, 12).choices[0].text, prompts)) == alone


@pytest.mark.parametrize("streamed", [False, True])
def test_a_prompt_that_is_too_long_is_refused_before_the_stream(client, streamed):
    with pytest.raises(openai.BadRequestError) as refusal:
        complete(client, [7] * 2000, stream=streamed)
    assert refusal.value.code == "context_length_exceeded"
    assert all(part in refusal.value.message for part in ("maximum context length", str(MAX_MODEL_LEN), "2000"))


@pytest.mark.parametrize(
    ("field", "value"), [("prompt", ""), ("prompt", [10**6]), ("logit_bias", {"999999": 1}), ("max_tokens", 0)]
)
def test_the_engines_refusals_name_the_field(server, field, value):
    reply = server.call("/v1/completions", {"prompt": "x", field: value})
    assert (reply.status, reply.json["error"]["param"]) == (400, field)


def test_models_and_version(client, server):
    assert server.call("/version").json == {"version": importlib.metadata.version("jgdn")}
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [("demo", MAX_MODEL_LEN)]
    assert client.models.retrieve("demo").id == "demo"
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="other", prompt="x")


def test_tokenize_and_detokenize(server):
    reply = server.call("/tokenize", {"prompt": "é😀 x"}).json
    assert (reply["count"], reply["max_model_len"]) == (len(reply["tokens"]), MAX_MODEL_LEN)
    assert server.call("/detokenize", {"tokens": reply["tokens"]}).json == {"prompt": "é😀 x"}
    messages = [{"role": "user", "content": "Hi"}]
    assert server.call("/tokenize", {"messages": messages}).json["tokens"] == encode_chat(TOKENIZER, messages)


def test_metrics_count_what_was_served(server, client):
    def read():
        return {(s.name, *sorted(s.labels.items())): s.value for s in server.samples() if s.name.startswith("vllm:")}

    def added(name, **labels):
        key = (f"vllm:{name}", *sorted({"model_name": "demo", "engine": "0", **labels}.items()))
        return after[key] - before[key]

    server.wait_until_idle()
    before = read()
    usage = complete(client).usage
    after = read()
    accepted = usage.completion_tokens_details.accepted_prediction_tokens
    assert (added("prompt_tokens_total"), added("generation_tokens_total")) == (usage.prompt_tokens, 24)
    assert added("request_success_total", finished_reason="length") == 1
    by_position = [added("spec_decode_num_accepted_tokens_per_pos_total", position=str(i)) for i in range(DRAFTS)]
    assert sum(by_position) == added("spec_decode_num_accepted_tokens_total") == accepted
    assert added("spec_decode_num_draft_tokens_total") >= added("spec_decode_num_drafts_total") > 0
    for name in ("time_to_first_token", "e2e_request_latency", "request_queue_time"):
        assert added(f"{name}_seconds_count") == 1
    sizes = [added(f"request_{name}_tokens_sum") for name in ("prompt", "generation", "max_num_generation")]
    assert sizes == [usage.prompt_tokens, 24, 24]
    phases = [added(f"request_{name}_time_seconds_sum") for name in ("queue", "prefill", "decode")]
    assert min(phases[1:]) > 0 and sum(phases) <= added("e2e_request_latency_seconds_sum")
    assert added("inter_token_latency_seconds_count") == 23 - accepted
    assert added("prefix_cache_queries_total") == usage.prompt_tokens
    assert added("prefix_cache_hits_total") == usage.prompt_tokens_details.cached_tokens
    assert added("num_preemptions_total") == 0


@pytest.mark.parametrize("streamed", [False, True])
def test_clients_that_leave_free_their_slots_and_their_places_in_the_queue(server, streamed):
    aborted = server.metric("vllm:request_success_total", finished_reason="abort")
    body = {"prompt": PROMPT, "max_tokens": 1000, "ignore_eos": True, "stream": streamed, "n": 20}
    connection = server.open("/v1/completions", body)
    eventually(lambda: server.metric("vllm:num_requests_waiting") == 16)
    generated = server.metric("vllm:generation_tokens_total")
    connection.close()
    server.wait_until_idle()
    assert server.metric("vllm:request_success_total", finished_reason="abort") == aborted + 20
    assert server.metric("vllm:generation_tokens_total") - generated < 1000
