"""Every request field that vLLM 0.36 declares is read, refused by name, or known to leave the answer as it is."""

import pytest

from serve.api.unsupported import UNSUPPORTED
from serve.flags import parse
from tests.serve.scripted import ScriptedEngine, scripted_server
from tests.text.demo import TOKENIZER

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
ASK = [{"role": "user", "content": "Hello."}]
BODIES = {CHAT: {"messages": ASK}, COMPLETIONS: {"prompt": "a"}, RESPONSES: {"input": "a"}, MESSAGES: {"messages": ASK}}

EVERYWHERE = """
    model stream temperature top_p top_k min_tokens cache_salt watermarking mm_payload return_mm_kwargs vllm_xargs
    kv_transfer_params ec_transfer_params lora_request
"""
OPENAI = """
    frequency_penalty presence_penalty repetition_penalty logit_bias seed stop stop_token_ids user min_p ignore_eos
    include_stop_str_in_output skip_special_tokens spaces_between_special_tokens structured_outputs priority request_id
    session_id thinking_token_budget
"""
CHOICES = """
    logprobs max_tokens n response_format stream_options use_beam_search length_penalty truncate_prompt_tokens echo
    truncation_side prompt_logprobs logprob_token_ids allowed_token_ids bad_words add_special_tokens stream_interval
    return_tokens_as_token_ids return_token_ids return_weight_versions routed_experts_prompt_start return_token_offsets
    repetition_detection
"""
CONVERSATION = """
    tools tool_choice parallel_tool_calls top_logprobs include_reasoning chat_template_kwargs media_io_kwargs
    mm_processor_kwargs
"""
DECLARED = {
    CHAT: f"""{OPENAI} {CHOICES} {CONVERSATION} messages max_completion_tokens reasoning_effort add_generation_prompt
        continue_final_message documents chat_template return_prompt_text""",
    COMPLETIONS: f"{OPENAI} {CHOICES} prompt suffix prompt_embeds",
    RESPONSES: f"""{OPENAI} {CONVERSATION} background include input instructions max_output_tokens max_tool_calls
        metadata previous_response_id prompt reasoning service_tier store text truncation prompt_cache_key
        prompt_cache_options prompt_cache_retention safety_identifier enable_response_messages
        previous_input_messages""",
    MESSAGES: """messages max_tokens metadata output_config thinking stop_sequences system tool_choice tools
        chat_template_kwargs""",
}
HARMLESS = {
    "labels for the caller's own use": "user session_id metadata safety_identifier request_id",
    "hints about speed and caching": """service_tier stream_interval prompt_cache_key
        prompt_cache_options prompt_cache_retention""",
    "for routes, flags and tools that jgdn lacks": """mm_payload return_mm_kwargs return_token_offsets
        routed_experts_prompt_start max_tool_calls""",
    "read with the images and videos that they are for": "mm_processor_kwargs media_io_kwargs",
    "these tokenizers add no special tokens, and no spaces": "add_special_tokens spaces_between_special_tokens",
}


@pytest.mark.parametrize("route", BODIES)
def test_no_declared_field_is_dropped_in_silence(scripted, route):
    """A field that is read is checked, so one that takes a value of no valid type has been dropped."""
    dropped = set()
    for name in {*EVERYWHERE.split(), *DECLARED[route].split()} - {*" ".join(HARMLESS.values()).split()}:
        reply = scripted.call(route, BODIES[route] | {name: [[[1.5]]]})
        if reply.status != 400 or name not in reply.json["error"]["message"]:
            dropped.add(name)
    assert dropped == set()


@pytest.mark.parametrize("route", BODIES)
def test_an_unsupported_field_is_served_only_at_a_value_that_does_nothing(scripted, route):
    idle = {name: values[0] for name, values in UNSUPPORTED.items() if values}
    assert scripted.call(route, BODIES[route] | idle).status == 200
    reply = scripted.call(route, BODIES[route] | {"lora_request": {"lora_name": "a"}})
    assert reply.status == 400 and reply.json["error"]["message"] == "lora_request is not supported."


def test_each_dialect_says_that_a_repetition_cut_the_reply_short(scripted):
    scripted.engine.script, fields = (
        "a a a a a a a a",
        {"repetition_detection": {"max_pattern_size": 1, "min_count": 3}},
    )
    chat, completion, response, message = (scripted.call(route, body | fields).json for route, body in BODIES.items())
    for choice in (chat["choices"][0], completion["choices"][0]):
        assert (choice["finish_reason"], choice["stop_reason"]) == ("repetition", "repetition_detected")
    assert completion["choices"][0]["text"] == "a a a a"
    assert (response["status"], message["stop_reason"]) == ("incomplete", "max_tokens")
    assert scripted.metric("vllm:request_success_total", finished_reason="repetition") >= 4


def test_a_chat_can_echo_the_reply_so_far_and_show_its_prompt(scripted):
    messages = [*ASK, {"role": "assistant", "content": "zero "}]
    fields = {"continue_final_message": True, "echo": True, "return_prompt_text": True, "request_id": "mine"}
    reply = scripted.call(CHAT, {"messages": messages} | fields).json
    assert reply["choices"][0]["message"]["content"] == "zero one two three"
    assert (reply["prompt_text"], reply["id"]) == (scripted.engine.prompt, "chatcmpl-mine")


def test_a_reply_has_vllms_keys_even_when_they_are_null(scripted):
    chat, completion = (scripted.call(route, BODIES[route]).json for route in (CHAT, COMPLETIONS))
    for about_prompt, choice in ((chat, chat["choices"][0]), (completion["choices"][0],) * 2):
        assert about_prompt["prompt_logprobs"] is about_prompt["prompt_token_ids"] is choice["token_ids"] is None


def test_two_flags_set_how_tokens_are_named_and_when_usage_is_sent():
    settings = parse(["demo", "--return-tokens-as-token-ids", "--enable-force-include-usage"]).settings
    with scripted_server(ScriptedEngine("a b"), **vars(settings)) as server:
        body = BODIES[COMPLETIONS] | {"logprobs": 1, "stream": True}
        events = server.call(COMPLETIONS, body).events
        plain = server.call(COMPLETIONS, body | {"return_tokens_as_token_ids": False}).events
    assert [event["usage"]["completion_tokens"] for event in events] == [1, 2, 3, 3]
    assert events[0]["choices"][0]["logprobs"]["tokens"] == [f"token_id:{TOKENIZER.encode('a')[0]}"]
    assert list(plain[0]["choices"][0]["logprobs"]["top_logprobs"][0]) == ["a", TOKENIZER.decode([0])]


def test_a_tokenizers_option_is_not_taken_for_a_templates_variable(scripted):
    reply = scripted.call(CHAT, BODIES[CHAT] | {"chat_template_kwargs": {"max_length": 4}})
    assert (reply.status, reply.json["error"]["param"]) == (400, "chat_template_kwargs")


def test_tokens_are_spelt_as_in_the_vocabulary(scripted):
    assert scripted.call("/tokenize", {"prompt": "a b", "return_token_strs": True}).json["token_strs"] == ["a", "Ġb"]


def test_a_completion_echoes_the_prompt_as_it_was_truncated(scripted):
    reply = scripted.call(COMPLETIONS, {"prompt": "a b c", "truncate_prompt_tokens": 2, "echo": True, "max_tokens": 0})
    assert reply.json["choices"][0]["text"] == " b c"
